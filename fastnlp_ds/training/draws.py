"""The random draws of a pass. Each replica has its own for its rows, and all share one that decides for the batch.

Such a decision is LayerDrop's, for which all ranks must skip the same layer at stage 3. Between passes the generators
are left as the script has seeded them, so a callback draws the same on every rank.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.tensors import saving_hooks, without_mode
from fastnlp_ds.training.chunks.meter import checkpointed_block

DRAWS = {"rand", "randn", "randint", "bernoulli", "multinomial", "normal", "randperm"}
DRAWS |= {"rand_like", "randn_like", "randint_like", "uniform_", "normal_", "bernoulli_", "random_"}


def is_one_decision(drawn: torch.Tensor) -> bool:
    """Whether a draw is a single number."""
    return drawn.shape in ((), (1,))


class Draws:
    """Seeds a replica's generators for each pass. `shared` names those that only ever decide for the whole batch."""

    def __init__(self, device: torch.device, replica: int) -> None:
        self._device = device
        self._replica = replica
        self.shared = {"python", "numpy"} if device.type == CPU else {"python", "numpy", CPU}
        self.has_decisions = True  # whether torch's generators may make any. Watching for them slows every operation

    @contextmanager
    def apart(self) -> Iterator[None]:
        """A block in which this replica draws its own numbers."""
        seed = randomness.next_seed()
        decisions = _SharedDecisions(seed, self._device)
        reseeded = randomness.reseeded(self._device, (seed, self._replica), but=self.shared)
        with reseeded, decisions if self.has_decisions else nullcontext():
            yield
        self.has_decisions &= decisions.count > 0

    def join(self, seed: int | None = None) -> None:
        """Put the generators of all ranks into one state. Collective, unless they have a `seed` in common."""
        seed = collectives.maximum([randomness.next_seed()])[0] if seed is None else seed
        randomness.seed_from(seed)
        torch.manual_seed(seed)


def unwatched() -> AbstractContextManager[None]:
    """A block in which decisions are not looked for. A compiled graph would be made anew when the looking ends."""
    modes = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, _SharedDecisions)]
    return without_mode(modes[-1]) if modes else nullcontext()


class _SharedDecisions(TorchFunctionMode):
    """Repeats each draw of a single number from a seed that all replicas have."""

    def __init__(self, seed: int, device: torch.device) -> None:
        super().__init__()
        self._seed = seed
        self._device = device
        self.count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        # A block that is recomputed would not draw the same again.
        return self.draw(func, args, kwargs) if _has_decided(func, kwargs, result) and not saving_hooks() else result

    def draw(self, func: Any, args: Any, kwargs: Any) -> Any:
        self.count += 1
        with randomness.reseeded(self._device, (self._seed, -self.count), but={"python", "numpy"}):
            return func(*args, **kwargs)


class RepeatedDecisions(TorchFunctionMode):
    """Gives each chunk of one call, and each replay, the decisions of the first. Enter it anew for each."""

    def __init__(self) -> None:
        super().__init__()
        shared = [mode for mode in _get_current_function_mode_stack() if isinstance(mode, _SharedDecisions)]
        self._shared = shared[-1] if shared else None
        self._made: list[torch.Tensor] = []
        self._next = 0
        self._hooks: Any = None

    def __enter__(self) -> "RepeatedDecisions":
        self._next = 0
        self._hooks = saving_hooks()
        return super().__enter__()  # type: ignore[no-untyped-call,no-any-return]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        is_recomputed = saving_hooks() != self._hooks and checkpointed_block()  # by itself, and so without this mode
        if is_recomputed or not _has_decided(func, kwargs, result):
            return result
        if self._next == len(self._made):
            self._made.append((self._shared.draw(func, args, kwargs) if self._shared else result).detach().clone())
        result.detach().copy_(self._made[self._next].reshape(result.shape))
        self._next += 1
        return result


def _has_decided(func: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if torch.compiler.is_compiling() or getattr(func, "__name__", "") not in DRAWS or kwargs.get("generator"):
        return False
    return is_one_decision(result)

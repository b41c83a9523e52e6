"""How many rows a pass may take at a time, by `micro_batch_size` or by the memory that is free.

A model that cuts its batches itself has the attribute `cuts_its_batches = True`, and calls `runs` in its forward pass.
The backbones of any other model are cut by `training/chunks/`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config.memory import gib
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.chunks import room
from fastnlp_ds.training.chunks.costs import Cost, Size
from fastnlp_ds.training.chunks.meter import Meter

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

CUTS_ITSELF = "cuts_its_batches"
CHUNKS_SHARE = 0.5  # of the room. A larger chunk would save no work
_passes: list["Allowance"] = []


def runs(module: nn.Module, lengths: Sequence[int], probe: Callable[[int], Any]) -> list[range]:
    """The runs of consecutive rows that a model is to take at a time. There is one if nothing is to be cut.

    Call it within a forward pass of training or evaluation, and run each of several runs through `recompute.run`.
    Where the ranks keep step, as at stage 3, it is collective and all get equally many runs. The last ones are then
    empty on a rank that has too few rows. For each of those, run a short row, and give its outputs a gradient of 0.

    :param module: the one that does the work. What is measured is kept for it, with gradients and without.
    :param lengths: the number of tokens of each row. For rows that will be padded, give the padded length.
    :param probe: runs the row of this index alone, as a chunk would but not through `recompute.run`. It is called
        once, on all ranks that keep step, and only if a batch might not fit. Its random draws are undone. All that it
        allocates counts for each token, so leave out what has a fixed size, such as a head that works in chunks.
    """
    if not _passes or _passes[-1].budget.runtime.trial:
        return [range(len(lengths))]
    allowance = _passes[-1]
    most = allowance.budget.most_rows
    found = _filled([1] * len(lengths), most) if most else _by_memory(allowance, module, lengths, probe)
    count = allowance.maximum([len(found)])[0]
    while len(found) < count:
        at = max(range(len(found)), key=lambda number: len(found[number]))
        half = (len(found[at]) + 1) // 2
        found[at : at + 1] = found[at][:half], found[at][half:]
    return sorted(found, key=lambda run: not run)


def _by_memory(
    allowance: "Allowance", module: nn.Module, lengths: Sequence[int], probe: Callable[[int], Any]
) -> list[range]:
    budget = allowance.budget
    size = Size.of_rows(lengths)
    key = f"{budget.names.get(module)}, {'with' if torch.is_grad_enabled() else 'without'} gradients"
    if key not in allowance.costs:
        if not allowance.maximum([len(lengths) > 1 and budget.bound_for(module).of(size) > allowance.room])[0]:
            return [range(len(lengths))]
        longest = max(range(len(lengths)), key=lengths.__getitem__)
        cost = allowance.costs[key] = _measured(budget.runtime, functools.partial(probe, longest), size)
        if allowance.is_training:
            num_tokens = (allowance.room - cost.fixed) // cost.for_entry
            budget.show(f"a batch of over {num_tokens:,.0f} tokens is cut, as {gib(allowance.room)} are free for it")
    cost = allowance.costs[key]
    if cost.of(size) <= allowance.room:
        return [range(len(lengths))]
    needs = [cost.of(Size.of_rows([length])) - cost.fixed for length in lengths]
    return _filled(needs, CHUNKS_SHARE * (allowance.room - cost.fixed))


def _measured(runtime: "Runtime", run: Callable[[], Any], size: Size) -> Cost:
    unseen = runtime.zero.on_trial(()) if torch.is_grad_enabled() else nullcontext()
    meter = Meter({size.length})
    with randomness.preserved(runtime.device), torch.compiler.set_stance("force_eager"), unseen, meter:
        run()
    torch.clear_autocast_cache()
    return meter.total.cost(Size.of_rows([size.length]))


def _filled(needs: Sequence[float], most: float) -> list[range]:
    """Runs that each need at most so much, or have a single row."""
    found = []
    start = 0
    total = 0.0
    for at, need in enumerate(needs):
        if total + need > most and at > start:
            found.append(range(start, at))
            start = at
            total = 0
        total += need
    return [*found, range(start, len(needs))]


@dataclass
class Allowance:
    """What one kind of pass may take. `maximum` gives the largest of some integers among the ranks that keep step."""

    budget: "Budget"
    is_training: bool
    maximum: Callable[[Sequence[int]], Sequence[int]]
    costs: dict[str, Cost] = field(default_factory=dict)  # that have been measured
    known_room: int | None = None

    @property
    def room(self) -> int:
        """The bytes for its activations. The first use is collective among those ranks."""
        if self.known_room is None:
            own = (room.for_training if self.is_training else room.for_evaluation)(self.budget.runtime)
            self.known_room = -self.maximum([-own])[0]
        return self.known_room


class Budget:
    """One model's `most_rows` in a chunk, or else what each kind of pass may take."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime
        self.most_rows: int | None = None
        self.names = {module: name for name, module in runtime.model.named_modules()}
        self._allowances: dict[tuple[bool, Any], Allowance] = {}
        self._bounds: dict[nn.Module, Cost] = {}
        self._shown: set[str] = set()

    def allowance(self, *, is_training: bool, with_all_ranks: bool = True) -> Allowance:
        """That of a pass which all ranks make together, or else only those that share its batch."""
        runtime = self.runtime
        maximum: Callable[[Sequence[int]], Sequence[int]] = list
        if runtime.mesh.size > 1 and not runtime.runs_alone and not collectives.alone():
            if with_all_ranks:
                maximum = _maximum_of_all
            elif runtime.group.size > 1:
                maximum = self._maximum_of_group
        if (is_training, maximum) not in self._allowances:
            self._allowances[is_training, maximum] = Allowance(self, is_training, maximum)
        return self._allowances[is_training, maximum]

    def _maximum_of_group(self, values: Sequence[int]) -> list[int]:
        return self.runtime.group.maximum(*values)

    @contextmanager
    def in_pass(self, *, with_all_ranks: bool) -> Iterator[Allowance]:
        """A forward pass."""
        _passes.append(self.allowance(is_training=torch.is_grad_enabled(), with_all_ranks=with_all_ranks))
        try:
            yield _passes[-1]
        finally:
            _passes.pop()

    def begin_evaluation(self) -> None:
        """Look at the free memory anew."""
        for allowance in self._allowances.values():
            if not allowance.is_training:
                allowance.known_room = None

    def bound_for(self, module: nn.Module) -> Cost:
        """More than a module can cost."""
        if module not in self._bounds:
            self._bounds[module] = Cost.bound_for(module)
        return self._bounds[module]

    def show(self, line: str) -> None:
        """Log a line of the run's summary, once."""
        if line not in self._shown:
            messages.table({"Chunks:": line})
        self._shown.add(line)


def _maximum_of_all(values: Sequence[int]) -> list[int]:
    return consistency.compare("the cutting of a batch", None, *values).maxima

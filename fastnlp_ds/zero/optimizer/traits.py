"""Finding out what an optimizer needs: slices or whole tensors, and how much state. Trials run on a copy of it."""

import copy
import enum
import re
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn, optim
from torch.utils._pytree import tree_leaves

from fastnlp_ds.config.optimizers import UncorrectedAdam
from fastnlp_ds.devices import randomness
from fastnlp_ds.zero.attributes import shape_of

ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, UncorrectedAdam),
}
_DEEPSPEED_ELEMENTWISE = re.compile(r"deepspeed\.ops\..*\.(Fused|DeepSpeedCPU)(Adam|Lion|Adagrad)")
_TRIAL_STEPS = 12


class Needs(enum.Enum):
    """What an optimizer must see at once to compute a parameter's update."""

    ELEMENTS = enum.auto()
    WHOLE_TENSORS = enum.auto()
    ALL_PARAMETERS = enum.auto()


def needs_of(optimizer: optim.Optimizer) -> Needs:
    """Classify an optimizer. One that cannot be tried gets all its parameters, which is exact for any."""
    kind = type(optimizer)
    if getattr(optimizer, "mixes_parameters", False):
        return Needs.ALL_PARAMETERS
    if kind in ELEMENTWISE or _DEEPSPEED_ELEMENTWISE.fullmatch(f"{kind.__module__}.{kind.__name__}"):
        return Needs.ELEMENTS
    try:
        apart = not _held(optimizer) and all(_steps_each_apart(optimizer, *case) for case in _unlike_cases(optimizer))
    except Exception:
        apart = False
    return Needs.WHOLE_TENSORS if apart else Needs.ALL_PARAMETERS


def _unlike_cases(optimizer: optim.Optimizer) -> list[tuple[dict[str, Any], tuple[int, ...]]]:
    """A group of each kind, with a small shape for each number of dimensions that it holds."""
    cases = [(g, (6, 5, 2, 2, 2, 2)[: len(shape_of(p))]) for g in optimizer.param_groups for p in g["params"]]
    return list({(repr(settings(group) | {"lr": 0}), shape): (group, shape) for group, shape in cases}.values())


def _steps_each_apart(optimizer: optim.Optimizer, group: dict[str, Any], shape: tuple[int, ...]) -> bool:
    """Whether a parameter ends the same, to the last digit, alone and among others of far larger or smaller scale."""

    def run(scale: float | None) -> list[Any]:
        with randomness.seeded(0):
            own, *others = (nn.Parameter(torch.randn(shape)) for _ in range(4))
            gradients = torch.randn(_TRIAL_STEPS, 4, *shape)
        held = [[], [own]] if scale is None else [[others[0]], [others[1], own, others[2]]]
        rate = {"lr": 0.01} if group.get("lr") is not None and not group["lr"] else {}  # as a warm-up begins
        trial = clone(optimizer, [settings(group) | rate] * len(held), held)
        with randomness.seeded(0):
            for first, *rest in gradients:
                own.grad = first
                for other, gradient in zip(others, rest, strict=True):
                    other.grad = gradient * (scale or 0)
                trial.step()
        return [own, *tree_leaves(trial.state[own])]

    alone, *among_others = map(run, (None, 1e-4, 1e6))
    pairs = [pair for outcome in among_others for pair in zip(alone, outcome, strict=True)]
    return all(torch.equal(one, other) if torch.is_tensor(one) else one == other for one, other in pairs)


def _held(optimizer: optim.Optimizer) -> list[Any]:
    """The tensors and other optimizers among its own attributes."""
    own = [value for key, value in vars(optimizer).items() if key not in ("state", "param_groups", "defaults")]
    return [leaf for leaf in tree_leaves(own) if isinstance(leaf, torch.Tensor | optim.Optimizer)]


def keeps_state_elsewhere(optimizer: optim.Optimizer) -> bool:
    """Whether some of its state lies outside `optimizer.state`, as Lookahead's slow weights do."""
    return any(
        value.state is not optimizer.state
        if isinstance(value, optim.Optimizer)
        else not isinstance(value, nn.Parameter)
        for value in _held(optimizer)
    )


def shared_state(optimizer: optim.Optimizer) -> dict[Any, Any]:
    """The entries of its state that belong to no parameter, such as a count of steps."""
    return {key: value for key, value in optimizer.state.items() if not torch.is_tensor(key)}


def num_states(optimizer: optim.Optimizer) -> int:
    """How many tensors of a parameter's size the optimizer keeps."""
    trial = nn.Parameter(torch.ones(8, 8))
    trial.grad = torch.ones_like(trial)
    try:
        other = clone(optimizer, [settings(optimizer.param_groups[0])], [[trial]])
        with randomness.seeded(0):
            other.step()
    except Exception:
        return 2
    return sum(torch.is_tensor(value) and value.numel() == trial.numel() for value in other.state[trial].values())


def settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def clone(optimizer: optim.Optimizer, options: list[dict[str, Any]], held: list[list[nn.Parameter]]) -> optim.Optimizer:
    """Make an optimizer of the same kind on other groups, without state or hooks."""
    if _held(optimizer):
        raise TypeError("Stepping a copy would change what it holds.")
    other = object.__new__(type(optimizer))
    vars(other).update({key: copy.copy(v) if type(v) in (list, dict, set) else v for key, v in vars(optimizer).items()})
    other.param_groups = [copy.deepcopy(own) | {"params": group} for own, group in zip(options, held, strict=True)]
    other.state = defaultdict(dict)
    vars(other).update(_optimizer_step_pre_hooks=OrderedDict(), _optimizer_step_post_hooks=OrderedDict())
    for name in [name for name in vars(other) if callable(getattr(type(other), name, None))]:
        delattr(other, name)  # a wrapper, such as a scheduler's around `step`, which is bound to the original
    return other

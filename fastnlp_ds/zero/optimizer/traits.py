"""Finding out what an optimizer needs: slices or whole tensors, and how much state."""

import copy
import enum
import inspect
import re
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn, optim
from torch.utils._pytree import tree_leaves

from fastnlp_ds.config.optimizers import Lamb, UncorrectedAdam
from fastnlp_ds.devices import randomness
from fastnlp_ds.zero.optimizer.state_view import own_state

ELEMENTWISE = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD, UncorrectedAdam),
}
_BY_TENSOR = {optim.Adafactor, optim.Muon, Lamb}
_OTHERS_ELEMENTWISE = re.compile(r"deepspeed\.ops\..*\.(Fused|DeepSpeedCPU)(Adam|Lion|Adagrad)")
_OTHERS_BY_TENSOR = re.compile(r"transformers\.optimization\.Adafactor|bitsandbytes\.optim\..*")
_AROUND_THE_STEP = ("state_dict", "load_state_dict", "zero_grad", "add_param_group")
_TORCHS_ATTRIBUTES = ("state", "param_groups", "defaults")


class Needs(enum.Enum):
    """What an optimizer must see at once to compute a parameter's update."""

    ELEMENTS = enum.auto()
    WHOLE_TENSORS = enum.auto()
    ALL_PARAMETERS = enum.auto()


def needs_of(optimizer: optim.Optimizer) -> Needs:
    """Classify an optimizer. An unknown one gets all its parameters, since no trial shows that it never mixes them."""
    mixes = getattr(optimizer, "mixes_parameters", None)
    by_position = getattr(getattr(optimizer, "mng", None), "index2config", None)  # bitsandbytes' settings
    if mixes or by_position or wrapped_by(optimizer):
        return Needs.ALL_PARAMETERS
    if _is_elementwise(type(optimizer)):
        return Needs.ELEMENTS
    return Needs.WHOLE_TENSORS if mixes is False or has_known_step(optimizer) else Needs.ALL_PARAMETERS


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _is_elementwise(kind: type) -> bool:
    return kind in ELEMENTWISE or bool(_OTHERS_ELEMENTWISE.fullmatch(_full_name(kind)))


def _is_known(kind: type) -> bool:
    return _is_elementwise(kind) or kind in _BY_TENSOR or bool(_OTHERS_BY_TENSOR.fullmatch(_full_name(kind)))


def has_known_step(optimizer: optim.Optimizer) -> bool:
    """Whether it steps as a class that is known to call any closure first, and then update each parameter by itself."""
    own = type(optimizer)
    known = next(filter(_is_known, own.__mro__), None)
    if known is None:
        return False
    methods = dict(inspect.getmembers(known, inspect.isfunction))
    names = [name for name in methods if not name.startswith("__") and name not in _AROUND_THE_STEP]
    return all(inspect.unwrap(getattr(own, name)) is inspect.unwrap(methods[name]) for name in names)


def attributes_of(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Its attributes, without those in which every optimizer has its settings and state."""
    return {key: value for key, value in vars(optimizer).items() if key not in _TORCHS_ATTRIBUTES}


def wrapped_by(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """The optimizers among its attributes, and among theirs."""
    found = [optimizer]
    for each in found:
        leaves = tree_leaves(attributes_of(each))
        found += dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, optim.Optimizer) and leaf not in found)
    return found[1:]


def shared_state(optimizer: optim.Optimizer) -> dict[Any, Any]:
    """The entries of its state that belong to no parameter, such as a count of steps."""
    return {key: value for key, value in own_state(optimizer).items() if not torch.is_tensor(key)}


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
    if any(isinstance(leaf, torch.Tensor | optim.Optimizer) for leaf in tree_leaves(attributes_of(optimizer))):
        raise TypeError("Stepping a copy would change what it holds.")
    other = object.__new__(type(optimizer))
    vars(other).update({key: copy.copy(v) if type(v) in (list, dict, set) else v for key, v in vars(optimizer).items()})
    other.param_groups = [copy.deepcopy(own) | {"params": group} for own, group in zip(options, held, strict=True)]
    other.state = defaultdict(dict)
    vars(other).update(_optimizer_step_pre_hooks=OrderedDict(), _optimizer_step_post_hooks=OrderedDict())
    for name in [name for name in vars(other) if callable(getattr(type(other), name, None))]:
        delattr(other, name)  # a wrapper, such as a scheduler's around `step`, which is bound to the original
    return other

"""What an optimizer of the user's keeps outside `optimizer.state`, such as Lookahead's slow weights and its base."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from fastnlp_ds.tensors import moved
from fastnlp_ds.zero.optimizer.traits import attributes_of, has_known_step, settings

_PARAMETER = "$parameter"
_ID = "$id"
_OPTIMIZER = "$optimizer"
_PLAIN = (torch.Tensor, Optimizer, int, float, str, type(None))


def _is_state(value: Any) -> bool:
    """Whether an attribute is made of plain values, and has a tensor or an optimizer, or is a collection of numbers."""
    leaves = tree_leaves(value)
    if not all(isinstance(leaf, _PLAIN) for leaf in leaves):
        return False
    if any(isinstance(leaf, torch.Tensor | Optimizer) and not isinstance(leaf, nn.Parameter) for leaf in leaves):
        return True
    return isinstance(value, list | dict | deque) and bool(leaves) and all(type(x) in (int, float) for x in leaves)


def pack(optimizer: Optimizer, names: Mapping[nn.Parameter, str]) -> dict[str, Any]:
    """Those attributes, with a name in place of each parameter. A class that is known has only constants there."""
    by_id = {id(parameter): name for parameter, name in names.items()}
    seen = [optimizer]

    def packed(value: Any) -> Any:
        if id(value) in by_id:
            return _PARAMETER, by_id[id(value)]
        if type(value) is int and value in by_id:
            return _ID, by_id[value]
        if isinstance(value, Optimizer):
            return _OPTIMIZER, None if value in seen else of_wrapped(value)
        if isinstance(value, Mapping):
            return {packed(key): packed(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return (tuple if isinstance(value, tuple) else list)(map(packed, value))
        return value

    def attributes(owner: Optimizer) -> dict[str, Any]:
        own = {} if has_known_step(owner) else attributes_of(owner)
        return {key: packed(value) for key, value in own.items() if _is_state(value)}

    def of_wrapped(wrapped: Optimizer) -> dict[str, Any]:
        is_shared = any(wrapped.state is getattr(other, "state", None) for other in seen)
        seen.append(wrapped)
        numbers = {key: value for key, value in vars(wrapped).items() if type(value) in (int, float)}
        state = {} if is_shared else {"state": packed(wrapped.state)}
        return {
            "attributes": attributes(wrapped) | numbers | state,
            "groups": list(map(settings, wrapped.param_groups)),
        }

    return attributes(optimizer)


def unpack(optimizer: Optimizer, saved: Mapping[str, Any], names: Mapping[nn.Parameter, str], device: Any) -> None:
    """Give an optimizer what `pack` has returned. Tensors go to `device`, unless they are counts of steps."""
    parameters = {name: parameter for parameter, name in names.items()}

    def unpacked(value: Any, old: Any) -> Any:
        tag = value[0] if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) else None
        if tag in (_PARAMETER, _ID):
            return parameters[value[1]] if tag == _PARAMETER else id(parameters[value[1]])
        if tag == _OPTIMIZER:
            if value[1] is not None:
                for group, earlier in zip(old.param_groups, value[1]["groups"], strict=False):
                    group.update(earlier)
                unpack(old, value[1]["attributes"], names, device)
            return old
        if isinstance(value, dict):
            before = dict(old) if isinstance(old, dict) else {}
            result = old if isinstance(old, dict) else {}  # which may be a defaultdict
            result.clear()
            for key, item in value.items():
                own_key = unpacked(key, None)
                result[own_key] = (
                    item if isinstance(key, str) and key == "step" else unpacked(item, before.get(own_key))
                )
            return result
        if isinstance(value, list | tuple):
            before_items = [*(old if isinstance(old, list | tuple) else ()), *[None] * len(value)]
            items = map(unpacked, value, before_items)
            return deque(items, old.maxlen) if isinstance(old, deque) else type(value)(items)
        return moved(value.clone(), device) if isinstance(value, torch.Tensor) else value

    for key, value in saved.items():
        vars(optimizer)[key] = unpacked(value, vars(optimizer).get(key))

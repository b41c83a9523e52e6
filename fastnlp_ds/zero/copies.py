"""Making `copy.deepcopy` and `pickle` give an ordinary model, without what an engine has attached to it."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fastnlp_ds.authorship import OURS, package_of
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.parameters import own_class

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_state_dict_pre_hooks")
M = TypeVar("M", bound=nn.Module)
Cleaner = Callable[[nn.Module, dict[str, Any]], None]


def install(model: nn.Module, clean: Cleaner) -> None:
    """Apply this to a model until it is stripped. `clean` takes anything further out of a module's attributes."""
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            # Only what its class has. A wrapper such as peft's passes a missing `__deepcopy__` on to its child.
            for name in (name for name in ("__reduce_ex__", "__deepcopy__") if hasattr(type(module), name)):
                vars(module)[name] = functools.partial(_as_ordinary, module, clean, getattr(type(module), name))
    for parameter in model.parameters():
        vars(parameter)["__deepcopy__"] = functools.partial(_copy_parameter, parameter)
        vars(parameter)["__reduce_ex__"] = functools.partial(_reduce_parameter, parameter)


def copy_with_weights(module: M, weight_for: Callable[[nn.Parameter], torch.Tensor]) -> M:
    """An ordinary copy in which each parameter is `weight_for(parameter)`. It shares the buffers and configs."""
    weights: dict[Any, Any] = {parameter: weight_for(parameter) for parameter in module.parameters()}
    copies: dict[Any, Any] = {original: object.__new__(type(original)) for original in module.modules()}
    for original, made in copies.items():
        own = {k: v for k, v in vars(original).items() if not attributes.is_module_mark(k) and k != "forward"}
        own |= {name: copy.copy(value) for name, value in own.items() if type(value) in (list, dict, set)}
        own |= {name: {key: hook for key, hook in own[name].items() if not _is_engines(hook)} for name in _HOOKS}
        own["_parameters"] = {name: weights.get(parameter) for name, parameter in own["_parameters"].items()}
        own["_modules"] = {name: copies.get(child) for name, child in own["_modules"].items()}
        vars(made).update(own)
    return copies[module]  # type: ignore[no-any-return]


def _as_ordinary(module: nn.Module, clean: Cleaner, function: Callable[..., Any], argument: Any) -> Any:
    own = vars(module)
    plain = {name: value for name, value in own.items() if not attributes.is_module_mark(name)}
    plain["_parameters"] = dict(own["_parameters"].items())
    for name in _HOOKS:
        plain[name] = OrderedDict((key, hook) for key, hook in own[name].items() if not _is_engines(hook))
    clean(module, plain)
    object.__setattr__(module, "__dict__", plain)
    try:
        return function(module, argument)
    finally:
        object.__setattr__(module, "__dict__", own)


def _is_engines(hook: Any) -> bool:
    return package_of(hook) in ("deepspeed", OURS)


def _ordinary(parameter: nn.Parameter, values: torch.Tensor) -> Any:
    return torch.Tensor._make_subclass(own_class(parameter), values, parameter.requires_grad)


def _copy_parameter(parameter: nn.Parameter, memo: dict[int, Any]) -> Any:
    made = memo[id(parameter)] = _ordinary(parameter, parameter.detach().clone())
    if "__deepcopy__" in vars(own_class(parameter)) and own_class(parameter) is not nn.Parameter:
        vars(made).update(copy.deepcopy(_own_attributes(parameter), memo))  # such as a 4-bit weight's scales
    return made


def _own_attributes(parameter: nn.Parameter) -> dict[str, Any]:
    return {key: value for key, value in vars(parameter).items() if not attributes.is_parameter_mark(key, value)}


def _reduce_parameter(parameter: nn.Parameter, protocol: int) -> Any:
    values = parameter.detach()
    is_part = values.untyped_storage().nbytes() > values.nbytes  # of a flat buffer, all of which would be written
    plain = _ordinary(parameter, values.clone() if is_part else values)
    vars(plain).update(_own_attributes(parameter))
    return plain.__reduce_ex__(protocol)

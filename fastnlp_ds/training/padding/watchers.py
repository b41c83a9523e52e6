"""Finding the hooks and patches of the user's that would see whether a stack runs on its padding."""

import operator
from typing import Any

from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.authorship import HOOKS, global_hooks, hooks_of, is_users, is_users_hook, modules_of

_hook_tables = operator.attrgetter(*HOOKS)


def sees_states(model: nn.Module, stack: nn.Module, unchanged: set[nn.Module]) -> bool:
    """Whether there is any, on other modules than the `unchanged` ones."""
    hooked = (module for module in modules_of(model) if any(_hook_tables(module)))
    watched = {module for module in hooked if any(map(_may_see_states, hooks_of(module)))}
    watched.update(module for module in modules_of(stack) if "forward" in vars(module) and _has_users_forward(module))
    return bool(watched - unchanged) or any(map(_may_see_states, global_hooks()))


def _may_see_states(hook: Any) -> bool:
    return is_users_hook(hook) and not type(hook).__module__.startswith("torch.nn.utils.")  # such as weight_norm's


def _has_users_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    while isinstance(forward, overrides.Forward):
        forward = forward.__wrapped__
    function = getattr(forward, "__func__", None) or getattr(forward, "func", forward)  # of a method, or of a partial
    return function is not None and function is not type(module).forward and is_users(function)

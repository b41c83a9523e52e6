"""Finding the hooks and patches of the user's that would see whether a stack runs on its padding."""

from typing import Any

from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.authorship import global_hooks, hook_tables, hooks_of, is_users, is_users_hook, modules_of

# The hooks of known libraries that go by the states: NEFTune, the overflow detector, and those that gather statistics.
_WATCHING = {"transformers.integrations.neftune", "transformers.debug_utils"}
_WATCHING |= {f"peft.tuners.lora.{name}" for name in ("eva", "corda", "loraga", "astra")}


def sees_states(model: nn.Module, stack: nn.Module, unchanged: set[nn.Module]) -> bool:
    """Whether there is any, on other modules than the `unchanged` ones."""
    hooked = (module for module in modules_of(model) if any(hook_tables(module)))
    watched = {module for module in hooked if any(map(may_see_states, hooks_of(module)))}
    watched.update(module for module in modules_of(stack) if "forward" in vars(module) and has_users_forward(module))
    return bool(watched - unchanged) or any(map(may_see_states, global_hooks()))


def may_see_states(hook: Any) -> bool:
    """Whether a hook's effect may depend on the shape or the order of the states."""
    if getattr(hook, "__module__", None) in _WATCHING:
        return True
    return is_users_hook(hook) and not type(hook).__module__.startswith("torch.nn.utils.")  # such as weight_norm's


def has_users_forward(module: nn.Module) -> bool:
    """Whether the user has patched this module's forward."""
    forward = vars(module).get("forward")
    while isinstance(forward, overrides.Forward):
        forward = forward.__wrapped__
    function = getattr(forward, "__func__", None) or getattr(forward, "func", forward)  # of a method, or of a partial
    return function is not None and function is not type(module).forward and is_users(function)

"""The engine takes `torch.autograd.grad` for a backward pass, rescales it, and reduces."""

from collections.abc import Callable
from typing import Any


def mute_backward_hooks(engine: Any, is_muted: Callable[[], bool]) -> None:
    """Skip the hooks that do so whenever `is_muted` says to."""
    for name in ("_backward_prologue", "_backward_prologue_per_tensor"):
        hook = getattr(engine, name)
        setattr(engine, name, lambda *args, hook=hook: None if is_muted() else hook(*args))

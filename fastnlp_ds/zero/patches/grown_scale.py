"""In a step at which fp16's loss scale grows, DeepSpeed divides the gradients by the new scale, and so halves them."""

from typing import Any

from fastnlp_ds import overrides


def update_scale_last(zero: Any) -> None:
    """Have stages 1 to 3 change the scale once the step is over."""
    original = zero.step

    def step(*args: Any, **kwargs: Any) -> None:
        with overrides.own_attribute(zero, "_update_scale", lambda _: None):
            original(*args, **kwargs)
        zero._update_scale(zero.overflow)

    zero.step = step

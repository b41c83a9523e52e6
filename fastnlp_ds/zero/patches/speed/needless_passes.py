"""Stages 1 and 2 go over all parameters twice for nothing.

Each backward pass counts those that it will reach, which only a pass outside `engine.backward` needs. Each step points
the weights at the flat buffer, in which they lie already.
"""

from collections.abc import Callable
from typing import Any

from fastnlp_ds import overrides


def skip_them(engine: Any) -> None:
    """Skip both. A weight that the user has moved was put back as the step began."""
    zero = engine.optimizer
    should_count: Callable[[], bool] = zero.should_refresh_expected_hook_count
    original = zero.step

    def step(*args: Any, **kwargs: Any) -> None:
        with overrides.own_attribute(zero, "_update_model_bit16_weights", lambda _: None):
            original(*args, **kwargs)

    zero.should_refresh_expected_hook_count = lambda: not engine._running_engine_backward and should_count()
    zero.step = step

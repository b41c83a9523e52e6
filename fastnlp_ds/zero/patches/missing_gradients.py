"""Stage 1 pairs the gradients that the ranks happen to have, and lacks its buckets if there are none."""

from collections.abc import Callable
from typing import Any

from fastnlp_ds import overrides


def fill_before_reducing(zero: Any, fill: Callable[[], object]) -> None:
    """Make the buckets, and call `fill` to give every parameter a gradient, before it reduces."""

    def prepare(**_: Any) -> None:
        zero.setup_buckets()
        fill()

    overrides.call_before(zero, "reduce_gradients", prepare)

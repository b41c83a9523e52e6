"""Stepping in where a Transformers model makes its attention mask, and reading what a mask's function allows."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from fastnlp_ds.devices.fused.attention import Band
from fastnlp_ds.hf.attention import implementation_of, registered

MaskFunction = Callable[[Any, Any, Any, Any], Any]
"""Says for a row, a head, a query's place and a key's place whether that query attends to that key."""


def masks_made_by(config: Any, make: Callable[..., Any]) -> AbstractContextManager[None]:
    """A block in which such a model gets its mask from `make(usual, ...)`, where `usual` is its own function."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    return registered(ALL_MASK_ATTENTION_FUNCTIONS, implementation_of(config), make)


def made_without_a_wait(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The usual mask. Transformers would read a padding mask, to see whether it has any padding."""
    if kwargs.get("attention_mask") is not None:
        kwargs |= {name: False for name in kwargs if name.startswith("allow_is_")}
    return make(*args, **kwargs)


def is_causal(function: MaskFunction) -> bool:
    """Whether it is known to hide all later tokens."""
    from transformers.masking_utils import causal_mask_function

    return causal_mask_function in _conditions_of(function)


def band_of(function: MaskFunction | None) -> Band | None:
    """What a token attends to, if the function is known to go by nothing but the distance."""
    from transformers import masking_utils

    before = []
    after = []
    for condition in _conditions_of(function):
        if condition is masking_utils.causal_mask_function:
            after.append(0)
        elif _maker_of(condition) in ("sliding_window_overlay", "sliding_window_bidirectional_overlay"):
            size = _closure_of(condition)["sliding_window"]
            before.append(size if condition(0, 0, size, 0) else size - 1)
            after += [] if condition(0, 0, 0, size + 1) else [size if condition(0, 0, 0, size) else size - 1]
        elif condition is not masking_utils.bidirectional_mask_function:
            return None
    return Band(min(before, default=None), min(after, default=None))


def _conditions_of(function: Any) -> list[Any]:
    """The functions that must all allow a pair."""
    if _maker_of(function) != "and_masks":
        return [function]
    return [condition for part in _closure_of(function)["mask_functions"] for condition in _conditions_of(part)]


def _maker_of(function: Any) -> str | None:
    """The name of the function of Transformers that has made a mask's function."""
    is_known = inspect.isfunction(function) and function.__module__ == "transformers.masking_utils"
    return function.__qualname__.partition(".")[0] if is_known else None


def _closure_of(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in cells}

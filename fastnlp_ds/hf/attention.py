"""Stepping in where a Transformers model looks up its attention function, and where it makes its mask."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@functools.cache
def wrap_attention(dispatch: Callable[..., Any]) -> None:
    """Have every model call `dispatch(attention, ...)`. Registering one would change a user's config for good."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    look_up = ALL_ATTENTION_FUNCTIONS.get_interface

    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(dispatch, look_up(*args, **kwargs))

    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = get_interface


def implementation_of(config: Any) -> str:
    """The name of a model's attention function, such as "sdpa"."""
    return str(config.get_text_config()._attn_implementation)


@contextmanager
def masks_made_by(config: Any, make: Callable[..., Any]) -> Iterator[None]:
    """A block in which such a model gets its mask from `make(usual, ...)`, where `usual` is its own function."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    name = implementation_of(config)
    usual = ALL_MASK_ATTENTION_FUNCTIONS[name]
    ALL_MASK_ATTENTION_FUNCTIONS[name] = functools.partial(make, usual)
    try:
        yield
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS.pop(name)
        if ALL_MASK_ATTENTION_FUNCTIONS[name] is not usual:
            ALL_MASK_ATTENTION_FUNCTIONS[name] = usual

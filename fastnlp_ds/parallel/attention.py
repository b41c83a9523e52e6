"""Letting a mask take charge of a Transformers model's attention. Models with ordinary masks are not affected."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..tensors import uncompiled


class Attending:
    """Stands in for an attention mask. So it reaches each layer, also one that is run again in backward."""

    def attend(
        self, attention: Callable[..., Any], module: Any, states: Any, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """The output for these queries, keys and values, by way of the model's own `attention` function."""
        raise NotImplementedError


@functools.cache
def install() -> None:
    """Wrap the lookup of attention functions. Registering one would mean changing the user's config for good."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    look_up = ALL_ATTENTION_FUNCTIONS.get_interface
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = lambda *args, **kwargs: functools.partial(
        dispatch, look_up(*args, **kwargs)
    )


def dispatch(attention: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an attention function, or hand it to its mask."""
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    return _hand_over(mask, attention, args, kwargs) if isinstance(mask, Attending) else attention(*args, **kwargs)


@uncompiled  # or each batch's lengths would be compiled in
def _hand_over(mask: Attending, attention: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs.pop("attention_mask", None)
    return mask.attend(attention, args[0], args[1:4], *args[5:], **kwargs), None

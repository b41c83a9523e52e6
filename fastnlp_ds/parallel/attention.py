"""Stepping in before a Transformers model's attention, where a mask or a split asks for it. Others are not affected."""

from collections.abc import Callable
from typing import Any

import torch

from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.hf.attention import wrap_attention
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.tensors import uncompiled

HEADS_AMONG = "ds_heads_among"
"""Under tensor parallelism, the attribute of an attention module that names the ranks which share out its heads."""


class Attending:
    """Stands in for an attention mask. So it reaches each layer, also one that is run again in backward."""

    def attend(
        self, attention: Callable[..., Any], module: Any, states: Any, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """The output for these queries, keys and values, by way of the model's own `attention` function."""
        raise NotImplementedError


def install() -> None:
    """Have all Transformers models call `dispatch`."""
    wrap_attention(dispatch)


def dispatch(attention: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an attention function, or hand it to its mask."""
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    has_heads = isinstance(mask, torch.Tensor) and mask.dim() == 4 and mask.shape[1] > 1
    if (kwargs.get("dropout") or has_heads) and args and hasattr(args[0], HEADS_AMONG):
        return _on_own_heads(attention, mask, args, kwargs)
    return _hand_over(mask, attention, args, kwargs) if isinstance(mask, Attending) else attention(*args, **kwargs)


def for_own_heads(mask: Any, peers: Peers) -> Any:
    """This rank's part of a mask, if that differs by head."""
    has_heads = isinstance(mask, torch.Tensor) and mask.dim() == 4 and mask.shape[1] > 1
    return mask.chunk(peers.size, 1)[peers.rank] if has_heads else mask


@uncompiled
def _on_own_heads(attention: Callable[..., Any], mask: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    peers = Peers() if in_user_code() else getattr(args[0], HEADS_AMONG)
    kwargs.pop("attention_mask", None)
    with randomness.apart(args[1].device, peers.rank):
        if isinstance(mask, Attending):
            return _hand_over(mask, attention, args, kwargs)
        return attention(*args[:4], for_own_heads(mask, peers), *args[5:], **kwargs)


@uncompiled  # or each batch's lengths would be compiled in
def _hand_over(mask: Attending, attention: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs.pop("attention_mask", None)
    return mask.attend(attention, args[0], args[1:4], *args[5:], **kwargs), None

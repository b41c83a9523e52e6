"""Running a Transformers model on packed documents, with its own attention and mask for each document in turn."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .prefixes import Sharing

_DENSE = ("sdpa", "eager")  # the others, such as flash attention, skip what lies between documents by themselves


class _Masks:
    """Stands in for the mask of a packed batch. It reaches each layer, also one that is run again in backward."""

    def __init__(self, make: Callable[..., Any], lengths: list[int], sharing: Sharing | None, **arguments: Any) -> None:
        if sharing and arguments["mask_function"](*sharing.sources.new_tensor([0, 0, 0, 1])):
            raise ValueError("The model's tokens attend to later ones, so its documents cannot share a prefix.")
        self.lengths, self.sharing = lengths, sharing
        alone = arguments | {"attention_mask": None}
        self.by_length = {n: make(**alone | {"q_length": n, "kv_length": n}) for n in set(lengths)}


def is_split(config: Any) -> bool:
    """Whether a model's attention is run here for each document in turn, which sharing prefixes needs."""
    return config.get_text_config()._attn_implementation in _DENSE


@contextmanager
def packed(
    config: Any, input_ids: torch.Tensor, lengths: list[int], sharing: Sharing | None
) -> Iterator[dict[str, torch.Tensor]]:
    """A block for one forward pass over documents of these lengths. It gives the model's inputs."""
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(input_ids.device)
    if not is_split(config):
        yield {"input_ids": input_ids, "position_ids": positions}
        return
    if sharing:
        input_ids, positions = input_ids[:, sharing.distinct], positions[:, sharing.distinct]
    name = config.get_text_config()._attn_implementation
    _split_attention()
    usual = ALL_MASK_ATTENTION_FUNCTIONS[name]
    ALL_MASK_ATTENTION_FUNCTIONS[name] = functools.partial(_Masks, usual, lengths, sharing)
    try:  # given a padding mask, the model describes the mask of a single document, sliding window and all
        yield {"input_ids": input_ids, "position_ids": positions, "attention_mask": torch.ones_like(positions)}
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS.pop(name)
        if ALL_MASK_ATTENTION_FUNCTIONS[name] is not usual:
            ALL_MASK_ATTENTION_FUNCTIONS[name] = usual


@functools.cache
def _split_attention() -> None:
    """Wrap the lookup of attention functions. Registering one would mean changing the user's config for good."""
    look_up = ALL_ATTENTION_FUNCTIONS.get_interface
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = lambda *args, **kwargs: functools.partial(
        _attend, look_up(*args, **kwargs)
    )


def _attend(attention: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    masks = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    if not isinstance(masks, _Masks):
        return attention(*args, **kwargs)
    kwargs.pop("attention_mask", None)
    sharing, inputs = masks.sharing, args[1:4]
    if sharing:  # attention gets whole documents, and so keeps its fast causal kernel
        inputs = tuple(states.transpose(1, 2).index_select(1, sharing.sources).transpose(1, 2) for states in inputs)
    documents = zip(masks.lengths, *(states.split(masks.lengths, dim=2) for states in inputs), strict=True)
    outputs = [attention(args[0], *states, masks.by_length[n], *args[5:], **kwargs)[0] for n, *states in documents]
    joined = torch.cat(outputs, dim=1)
    return joined.index_select(1, sharing.distinct) if sharing else joined, None

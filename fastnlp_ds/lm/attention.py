"""Running a Transformers model on packed documents, with its own attention and mask for each document in turn."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastnlp_ds.hf.attention import implementation_of, masks_made_by
from fastnlp_ds.lm.prefixes import Sharing
from fastnlp_ds.parallel.attention import Attending, install

_DENSE = ("sdpa", "eager")  # the others, such as flash attention, skip what lies between documents by themselves


class _Masks(Attending):
    """The mask of each document of a packed batch."""

    def __init__(self, lengths: list[int], sharing: Sharing | None, make: Callable[..., Any], **arguments: Any) -> None:
        if sharing and arguments["mask_function"](*sharing.sources.new_tensor([0, 0, 0, 1])):
            raise ValueError("The model's tokens attend to later ones, so its documents cannot share a prefix.")
        self.lengths = lengths
        self.sharing = sharing
        alone = arguments | {"attention_mask": None}
        self.by_length = {n: make(**alone | {"q_length": n, "kv_length": n}) for n in set(lengths)}

    def attend(
        self, attention: Callable[..., Any], module: Any, states: Any, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if sharing := self.sharing:  # attention gets whole documents, and so keeps its fast causal kernel
            states = [each.transpose(1, 2).index_select(1, sharing.sources).transpose(1, 2) for each in states]
        documents = zip(self.lengths, *(each.split(self.lengths, dim=2) for each in states), strict=True)
        joined = torch.cat([attention(module, *own, self.by_length[n], *args, **kwargs)[0] for n, *own in documents], 1)
        return joined.index_select(1, sharing.distinct) if sharing else joined


def is_split(config: Any) -> bool:
    """Whether a model's attention is run here for each document in turn, which sharing prefixes needs."""
    return implementation_of(config) in _DENSE


@contextmanager
def packed(
    config: Any, input_ids: torch.Tensor, lengths: list[int], sharing: Sharing | None
) -> Iterator[dict[str, torch.Tensor]]:
    """A block for one forward pass over documents of these lengths. It gives the model's inputs."""
    positions = torch.cat([torch.arange(length)[None] for length in lengths], 1).to(input_ids.device)
    if not is_split(config):
        yield {"input_ids": input_ids, "position_ids": positions}
        return
    if sharing:
        input_ids = input_ids[:, sharing.distinct]
        positions = positions[:, sharing.distinct]
    install()
    with masks_made_by(config, functools.partial(_Masks, lengths, sharing)):
        # Given a padding mask, the model describes the mask of a single document, sliding window and all.
        yield {"input_ids": input_ids, "position_ids": positions, "attention_mask": torch.ones_like(positions)}

"""Running the embedding of a packed batch on padded rows, for hooks that go by their shape, as NEFTune's does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.kernels import upload
from fastnlp_ds.hf.models import padding_token


@contextmanager
def padded(model: Any, lengths: list[int], width: int, device: torch.device) -> Iterator[None]:
    """A block in which the embedding and its hooks get each document in a row of this width. The layers stay packed."""
    module = model.get_input_embeddings()
    (places,) = upload([np.flatnonzero(np.arange(width) < np.array(lengths)[:, None])], device)
    is_padded = False  # a model may also look up single tokens

    def pad(_: Any, args: tuple[Any, ...]) -> Any:
        nonlocal is_padded
        is_padded = bool(args) and args[0].shape == (1, len(places))
        if not is_padded:
            return None
        ids = args[0].new_full((len(lengths) * width,), padding_token(model))
        return ids.index_copy_(0, places, args[0][0]).view(len(lengths), width), *args[1:]

    def pack(_: Any, __: Any, states: torch.Tensor) -> torch.Tensor | None:
        return states.flatten(0, 1).index_select(0, places)[None] if is_padded else None

    with module.register_forward_pre_hook(pad, prepend=True), module.register_forward_hook(pack):
        yield

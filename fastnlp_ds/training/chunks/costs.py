"""What a batch or a module's call costs in memory, judging by its shapes alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.zero.attributes import shape_of

_BYTES_FOR_A_FEATURE = 32  # eight numbers in fp32, where a Transformer keeps about one
_FEATURES_OF_A_HEAD = 64


@dataclass(frozen=True)
class Size:
    """The `entries` of all fields together, padding included. The largest has `tokens`, in rows of up to `length`."""

    entries: int = 0
    tokens: int = 0
    length: int = 1

    @classmethod
    def of(cls, value: Any) -> "Size":
        """The size of a batch or of a call's arguments. Vectors and features only count where there are no ids."""
        tensors = [tensor for tensor in tensors_in(value) if not tensor.is_nested and tensor.ndim]
        fields = [_tokens_in(tensor) for tensor in tensors if tensor.ndim > 1 + tensor.is_floating_point()]
        fields = fields or [(tensor.numel(), tensor.shape[-1] if tensor.ndim > 1 else 1) for tensor in tensors]
        counts, lengths = zip((0, 1), *fields, strict=True)
        return cls(sum(counts), max(counts), max(lengths))

    @classmethod
    def of_rows(cls, lengths: Sequence[int]) -> "Size":
        """The size of rows that have these numbers of tokens."""
        return cls(sum(lengths), sum(lengths), max([1, *lengths]))


def _tokens_in(tensor: torch.Tensor) -> tuple[int, int]:
    """Their number and the length of a row. The last dimension may be of features, or pair each token with each."""
    shape = tensor.shape
    if tensor.is_floating_point() or (tensor.ndim > 2 and shape[-1] == shape[-2]):
        shape = shape[:-1]
    return math.prod(shape), shape[-1]


@dataclass(frozen=True)
class Cost:
    """The bytes that were measured on rows of one `length`. A share of them, such as attention's, grows with that."""

    for_entry: float
    fixed: float = 0
    length: int = 1
    growing_share: float = 0

    def of(self, size: Size) -> float:
        """The bytes for another size. Shorter rows are taken to cost no less for each token."""
        growth = 1 + self.growing_share * max(size.length / self.length - 1, 0)
        return self.fixed + self.for_entry * size.entries * growth

    @classmethod
    def bound_for(cls, module: nn.Module) -> "Cost":
        """Far more than a pass keeps, even if it has a vector for each pair of tokens. It needs no measuring."""
        widths = [
            sum(shape[hasattr(inner, "num_embeddings") :])
            for inner in module.modules()
            for shape in map(shape_of, inner.parameters(recurse=False))
        ]
        for_pair = max(widths, default=0) + sum(widths) / _FEATURES_OF_A_HEAD
        for_token = max(sum(widths) + for_pair, 1)
        return cls(_BYTES_FOR_A_FEATURE * for_token, growing_share=for_pair / for_token)

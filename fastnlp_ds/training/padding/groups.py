"""Running a whole stack on groups of rows of like length, each cut to its longest. This needs nothing of its layers."""

from typing import Any

import numpy as np
import torch

from fastnlp_ds.devices.kernels import upload
from fastnlp_ds.hf.stacks import Call, Stack, names_of
from fastnlp_ds.tensors import map_tensors, raw, tensors_in
from fastnlp_ds.training.attention.groups import Rows
from fastnlp_ds.training.padding.filling import Filling, keeping_indices
from fastnlp_ds.training.padding.tokens import Gaps, Tokens


def run_in_groups(stack: Stack, call: Call, tokens: Tokens, groups: list[Rows], filling: Filling) -> Any:
    """The call's outputs. Only padding on the right is cut, since that on the left moves the positions."""
    num_rows, width = tokens.real.shape
    stops = tokens.stops
    lengths = [int(stops[rows].max()) for rows in groups]
    numbers = np.arange(num_rows * width).reshape(num_rows, width)
    kept = np.concatenate([numbers[rows, :length].ravel() for rows, length in zip(groups, lengths, strict=True)])
    device = tensors_in(call.arguments)[0].device
    gaps = Gaps.of(tokens.real, device, kept)
    returns, *row_lists = upload([np.concatenate(groups).argsort(), *groups], device)
    filling.check_mask(call.arguments.get("attention_mask"), gaps)

    def part_of(name: str, tensor: torch.Tensor, rows: torch.Tensor, length: int) -> torch.Tensor:
        if tensor.ndim > 1 and tensor.shape[1] == width and not name.startswith("encoder_"):
            tensor = tensor[:, :length]
        return tensor.index_select(0, rows) if tensor.ndim > 1 and len(tensor) == num_rows else tensor

    no_cache = {"use_cache": False} if "use_cache" in names_of(stack.model) else {}
    given = {name: value for name, value in call.arguments.items() if isinstance(value, torch.Tensor)}
    outputs = [
        call(**{name: part_of(name, tensor, rows, length) for name, tensor in given.items()}, **no_cache)
        for rows, length in zip(row_lists, lengths, strict=True)
    ]

    def joined(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        shapes = [(len(rows), length) for rows, length in zip(groups, lengths, strict=True)]
        if all(part.ndim == 3 and part.shape[:2] == shape for part, shape in zip(parts, shapes, strict=True)):
            return filling.padded(torch.cat([part.flatten(0, 1) for part in parts]), gaps)
        if all(part.ndim == 2 and len(part) == shape[0] for part, shape in zip(parts, shapes, strict=True)):
            with keeping_indices():
                return torch.cat(parts).index_select(0, returns)
        raise ValueError("An output has neither a state for each token nor one for each row.")

    columns = zip(*map(tensors_in, outputs), strict=True)
    with raw():
        return map_tensors(outputs[0], lambda _: joined(next(columns)))

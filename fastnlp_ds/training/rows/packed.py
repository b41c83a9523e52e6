"""Giving rows to the PackedSequence that a recurrent backbone takes and gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def by_rows(run: Callable[..., Any], forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`run(forward, args, kwargs)`, where a first argument that is packed shows as padded rows and their lengths."""
    if not (args and isinstance(args[0], PackedSequence)):
        return run(forward, args, kwargs)
    is_sorted = args[0].sorted_indices is None
    rows, lengths = pad_packed_sequence(args[0], batch_first=True)
    places: list[int] = []  # of the packed ones among the outputs

    def on_rows(rows: torch.Tensor, lengths: torch.Tensor, *rest: Any, **named: Any) -> Any:
        outputs = forward(pack_padded_sequence(rows, lengths, True, is_sorted), *rest, **named)
        if type(outputs) is not tuple:
            places[:] = [-1] * isinstance(outputs, PackedSequence)
            return _padded(outputs, rows)
        places[:] = [at for at, output in enumerate(outputs) if isinstance(output, PackedSequence)]
        return tuple(_padded(output, rows) for output in outputs)

    outputs = run(on_rows, (rows, lengths, *args[1:]), kwargs)
    if type(outputs) is not tuple:
        return pack_padded_sequence(outputs, lengths, True, is_sorted) if places else outputs
    return tuple(
        pack_padded_sequence(own, lengths, True, is_sorted) if at in places else own for at, own in enumerate(outputs)
    )


def _padded(output: Any, rows: torch.Tensor) -> Any:
    return (
        pad_packed_sequence(output, True, total_length=rows.shape[1])[0]
        if isinstance(output, PackedSequence)
        else output
    )

"""Knowing a batch's tokens on the host, where lengths, positions, labels' places and prefixes are worked out.

A Trainer keeps the host's copy of what it moves to a card. So a step needs no wait, whatever has collated the batch,
and what a callback has changed since is read from the card.
"""

import math
from typing import Any

import torch

from fastnlp_ds import messages
from fastnlp_ds.devices.accelerator import CPU, Accelerator
from fastnlp_ds.devices.kernels import sent
from fastnlp_ds.lm.packing import BY_TOKEN
from fastnlp_ds.training.padding import host_copies


def on_host(fields: dict[str, Any]) -> dict[str, Any]:
    """A batch's fields, with those that describe its tokens on the host. It waits for a card once."""
    wanted = _on_card(fields)
    if not wanted:
        return fields
    parts = _joined(wanted).to(CPU).split([tensor.numel() for tensor in wanted.values()])
    return fields | {
        name: part.view(own.shape).to(own.dtype) for (name, own), part in zip(wanted.items(), parts, strict=True)
    }


class Reader:
    """Gives the same without a wait, from the host's copies. The card checks them for an edit through `.data`."""

    def __init__(self) -> None:
        self._is_trusted: bool | None = None  # None until the first batch has been compared
        self._checks: list[tuple[Any, torch.Tensor]] = []  # a moment of the card's, and whether it had found an edit

    def read(self, fields: dict[str, Any]) -> tuple[dict[str, Any], torch.Tensor | None]:
        """The fields, and any factor for their loss: NaN if the card holds other values, and otherwise 1."""
        wanted = _on_card(fields)
        self._follow_checks()
        found = {name: host_copies.find(tensor) for name, tensor in wanted.items()}
        copies = {name: copy for name, copy in found.items() if copy is not None}
        if not copies or len(copies) < len(wanted) or self._is_trusted is False:
            return on_host(fields), None
        values = _joined(wanted)
        is_edited = (values != sent(_joined(copies), values.device)).any()
        if self._is_trusted is None:
            self._is_trusted = not is_edited
            return on_host(fields), None
        answer = is_edited.to(CPU, non_blocking=True)
        self._checks.append((Accelerator(values.device.type).now(), answer))
        return fields | copies, values.new_ones((), dtype=torch.float32).masked_fill_(is_edited, math.nan)

    def _follow_checks(self) -> None:
        while self._checks and self._checks[0][0].query():
            if self._checks.pop(0)[1] and self._is_trusted:
                self._is_trusted = False
                messages.alert(
                    "A batch was changed on the card through `.data`, which was seen too late, so its step was "
                    "skipped. Later batches are read from the card. Change the tensor itself, and no step is lost."
                )


def _on_card(fields: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {
        name: value
        for name, value in fields.items()
        if name.removeprefix("rejected_") in BY_TOKEN
        and isinstance(value, torch.Tensor)
        and value.device.type != CPU
        and value.ndim <= 2
    }


def _joined(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten().long() for tensor in tensors.values()])

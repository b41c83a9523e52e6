"""Sorting tokens by expert, and summing them back, each in one kernel of Ascend's."""

from dataclasses import dataclass

import torch

from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.devices.fused.proof import Kernel, is_proven

_MOST_PERMUTED = 2**24 - 2
_MOST_CHOICES = 512
_TRIAL_CHOICES = ((2, 0), (1, 2), (0, 3), (2, 1), (2, 3))


@dataclass(frozen=True, kw_only=True)
class Permutation(Kernel):
    """Both directions."""

    def describe(self) -> str:
        return f"npu_moe_token_permute and _unpermute ({self.dtype})"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(5, 64), (10, 64), (5, 2)]

    def fused(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        x, outputs, weights = inputs
        rows, places = permute(x, torch.tensor(_TRIAL_CHOICES, device=self.device))
        return [rows, unpermute(outputs, places, weights)]

    def plain(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        x, outputs, weights = inputs
        order = torch.tensor(_TRIAL_CHOICES, device=x.device).flatten().argsort(stable=True)
        return [x[order // 2], (outputs[order.argsort().view(5, 2)] * weights[..., None]).sum(1)]


def is_offered(device: torch.device) -> bool:
    """Whether the device has these kernels."""
    return ascend.chip_of(device) is not None


def can_permute(rows: torch.Tensor, choices: torch.Tensor) -> bool:
    """Whether the kernels may get these tensors."""
    sized = 0 < choices.numel() <= _MOST_PERMUTED and choices.shape[1] <= _MOST_CHOICES and rows.numel() > 0
    fits = is_offered(rows.device) and sized and rows.dtype in ascend.DTYPES
    return fits and is_proven(Permutation(device=rows.device, dtype=rows.dtype))


def permute(x: torch.Tensor, expert_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort the tokens' copies by expert, and return them with each choice's place among them."""
    rows, places = ascend.operator("npu_moe_token_permute")(x, expert_ids)
    return rows, places.view(expert_ids.shape)


def unpermute(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sum each token's weighted rows. The operator takes its weights in the dtype of the rows."""
    call = ascend.operator("npu_moe_token_unpermute")
    return call(rows, places.flatten().int(), probs=weights.to(rows.dtype))  # type: ignore[no-any-return]

"""Ascend's fused dispatch and combine, and their limits. None of this has met hardware."""

import functools
import operator
import os
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds import messages
from fastnlp_ds.devices.fused import ascend
from fastnlp_ds.nn.exchange import Peers

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MIB = 2**20


@dataclass(frozen=True)
class _Variant:
    """One form of the fused dispatch and combine, with its limits."""

    chip: str
    suffix: str
    comm_alg: str
    ranks: Container[int]
    most_tokens: int
    hidden: Container[int]
    most_choices: int
    most_experts: int
    most_local_experts: int = 1024

    @property
    def wants_weights(self) -> bool:
        return self.chip == "A2" or self.comm_alg == "hierarchy"

    @property
    def reports_waits(self) -> bool:
        return bool(self.suffix) and (self.chip, self.comm_alg) != ("A3", "hierarchy")

    def buffer_bytes(self, tokens: int, hidden: int, k: int, num_experts: int, size: int) -> int:
        """What HCCL_BUFFSIZE must hold for this many tokens a rank. Where releases of CANN differ, it is the most."""
        row = 2 * hidden
        scales = 4 * _round_up(k, 8)
        full_mesh = 2 * tokens * size * min(num_experts // size, k) * row + 4 * _MIB
        if self.chip == "A3" and self.comm_alg == "hierarchy":
            return num_experts * tokens * (row + 3 * scales + 64) + 404 * _MIB
        if self.chip == "A3":
            sent = _round_up(row, 32) + 64
            sent = _round_up(sent, 480) // 480 * 512 if self.comm_alg == "fullmesh_v2" else _round_up(sent, 512)
            return max(2 * tokens * (num_experts * sent + (k + 1) * _round_up(row, 512)), full_mesh)
        if self.comm_alg == "hierarchy" or (not self.comm_alg and os.environ.get("HCCL_INTRA_PCIE_ENABLE") == "1"):
            block = _round_up(tokens * (row + 4 * scales), 512)
            return max(num_experts * block + 104 * _MIB, (num_experts + size // 4) * block + 8 * _MIB)
        return full_mesh


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


_A3_HIDDEN = range(1024, 8193)
_VARIANTS = (  # in order of preference
    _Variant("A2", "_v2", "fullmesh", (*range(2, 9), 16, 32, 64, 128, 256), 256, range(32, 7169, 32), 16, 1024),
    _Variant("A2", "_v2", "hierarchy", (16, 32, 64), 512, range(32, 10241, 32), 16, 1024),
    _Variant("A3", "_v2", "", range(2, 769), 512, _A3_HIDDEN, 16, 1024),
    _Variant("A3", "_v2", "hierarchy", range(16, 257, 16), 256, _A3_HIDDEN, 16, 512),
    _Variant("A3", "_v2", "fullmesh_v1", range(2, 769), 256, _A3_HIDDEN, 12, 1024),
    _Variant("A3", "_v2", "fullmesh_v2", range(2, 769), 256, _A3_HIDDEN, 12, 1024),
    _Variant("A2", "", "", (16, 32, 64), 256, range(32, 7169, 32), 16, 512, 24),
    _Variant("A3", "", "", (8, 16, 32, 64, 128, 144, 256, 288), 512, (7168,), 8, 512),
)
_EXPERTS_IN_7_3: dict[str, Any] = {"most_experts": 512, "most_local_experts": 24}
_LIMITS_IN_7_3: dict[tuple[str, str], Any] = {  # the limits of op-plugin 7.3, where they are narrower
    ("A2", "fullmesh"): _EXPERTS_IN_7_3 | {"ranks": (16, 32, 64, 128, 256)},
    ("A2", "hierarchy"): _EXPERTS_IN_7_3 | {"most_tokens": 256, "hidden": range(32, 7169, 32)},
    ("A3", "hierarchy"): {"ranks": ()},
}
_ALGORITHMS = sorted({variant.comm_alg for variant in _VARIANTS} - {""})
_DEFAULT_ALGORITHMS = ("", "fullmesh")  # the others need a newer driver or another network, so they must be named


def _variants() -> Sequence[_Variant]:
    """With the limits of the installed release. torch-npu 2.9 came with op-plugin 7.3."""
    if not ascend.operator("__version__").startswith("2.9."):
        return _VARIANTS
    return [replace(variant, **_LIMITS_IN_7_3.get((variant.chip, variant.comm_alg), {})) for variant in _VARIANTS]


@dataclass(frozen=True, kw_only=True)
class FusedOptions:
    """The arguments that only the fused operators use."""

    weights: torch.Tensor | None = None
    comm_alg: str | None = None
    performance_info: torch.Tensor | None = None

    def problem(self, expert_ids: torch.Tensor, size: int) -> str | None:
        """What is wrong with them, if anything."""
        info = self.performance_info
        if self.comm_alg and self.comm_alg not in _ALGORITHMS:
            return f"Unknown comm_alg {self.comm_alg!r}. {messages.suggestion(self.comm_alg, _ALGORITHMS)}"
        if self.weights is not None and self.weights.shape != expert_ids.shape:
            return f"weights must be {list(expert_ids.shape)} like expert_ids, not {list(self.weights.shape)}."
        if info is not None and (info.dtype, info.shape, info.device) != (torch.int64, (size,), expert_ids.device):
            return f"performance_info must be int64 [{size}] on {expert_ids.device}, with a place for each rank."
        return None


def fusable(x: torch.Tensor, expert_ids: torch.Tensor, num_experts: int, size: int, options: FusedOptions) -> int:
    """A bit for each variant that this rank could take."""
    if ascend.chip_of(x.device) is None or x.dtype not in _HALF_DTYPES or not len(x):
        return 0
    return sum(
        1 << bit
        for bit, variant in enumerate(_variants())
        if variant.chip == ascend.chip_of(x.device)
        and (variant.comm_alg == options.comm_alg if options.comm_alg else variant.comm_alg in _DEFAULT_ALGORITHMS)
        and (variant.reports_waits or options.performance_info is None)
        and (options.weights is not None or not variant.wants_weights)
        and size in variant.ranks
        and len(x) <= variant.most_tokens
        and x.shape[1] in variant.hidden
        and expert_ids.shape[1] <= variant.most_choices
        and num_experts <= min(variant.most_experts, variant.most_local_experts * size)
        and ascend.operator(f"npu_moe_distribute_dispatch{variant.suffix}")
    )


def fuse(
    x: torch.Tensor,
    fusables: Sequence[int],
    sizes: Sequence[int],
    choices: Sequence[int],
    num_experts: int,
    peers: Peers,
    options: FusedOptions,
) -> "Fused | None":
    """The fused route, if all ranks can take one. It is decided from every rank's figures, so all decide alike."""
    shared = functools.reduce(operator.and_, fusables)
    room = int(os.environ.get("HCCL_BUFFSIZE", 200)) * _MIB
    if shared and len(set(choices)) == 1:
        variant = _VARIANTS[(shared & -shared).bit_length() - 1]
        is_uneven = (variant.chip, variant.comm_alg) == ("A3", "hierarchy") and min(sizes) < max(sizes)
        if variant.buffer_bytes(max(sizes), x.shape[1], choices[0], num_experts, peers.size) <= room and not is_uneven:
            return Fused(variant, peers, num_experts, max(sizes) * peers.size, options)
    if options.comm_alg or options.performance_info is not None:
        messages.warn_once(
            "A dispatch without gradients lay outside the limits of the NPU's fused operators, so comm_alg and "
            "performance_info had no effect on it. Its results are the same. docs/layers.md lists the limits."
        )
    return None


@functools.cache
def _private_group_name(group: dist.ProcessGroup) -> str:
    """The fused pair needs a communicator that no other collective uses. Only the members call this."""
    private: Any = dist.new_group(dist.get_process_group_ranks(group), use_local_synchronization=True)
    return str(private._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank(), init_comm=True))


class Fused:
    """One fused dispatch and its combine. They pass no gradient."""

    def __init__(
        self, variant: _Variant, peers: Peers, num_experts: int, global_bs: int, options: FusedOptions
    ) -> None:
        self._variant = variant
        self._weights = options.weights
        self._shared: dict[str, Any] = {
            "group_ep": _private_group_name(peers.group or dist.group.WORLD),
            "ep_world_size": peers.size,
            "ep_rank_id": peers.rank,
            "moe_expert_num": num_experts,
            "global_bs": global_bs,
        }
        if variant.suffix:
            self._shared |= {"comm_alg": variant.comm_alg, "performance_info": options.performance_info}

    def dispatch(self, x: torch.Tensor, expert_ids: torch.Tensor) -> torch.Tensor:
        """Send the tokens, and return this rank's rows, which padding follows."""
        self._ids = expert_ids.int().contiguous()
        early = (
            self._weights.float().contiguous() if self._weights is not None and self._variant.wants_weights else None
        )
        call = ascend.operator(f"npu_moe_distribute_dispatch{self._variant.suffix}")
        outputs = call(x.contiguous(), self._ids, expert_scales=early, expert_token_nums_type=1, **self._shared)
        self._padded, _, self._index, _, self._received, _, self._scales = outputs
        return self._padded  # type: ignore[no-any-return]

    def problem(self, expert_output: torch.Tensor, weights: torch.Tensor) -> str | None:
        """Why these cannot be combined, if they cannot."""
        if torch.is_grad_enabled():
            return "These tokens were dispatched without gradients, by operators that pass none. Combine them so too."
        if self._variant.wants_weights and self._weights is not None and not torch.equal(weights, self._weights):
            return "combine must get the same weights that dispatch got."
        if (expert_output.shape[1], expert_output.dtype) != (self._padded.shape[1], self._padded.dtype):
            return (
                "The NPU's fused combine needs rows of the width and dtype that were sent. For others, call dispatch "
                "under torch.enable_grad()."
            )
        return None

    def combine(self, expert_output: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return the rows to their ranks, and sum each token's by weight."""
        padded = torch.zeros_like(self._padded)
        padded[: len(expert_output)] = expert_output
        keywords = self._shared | ({"expand_scales": self._scales} if self._variant.wants_weights else {})
        if self._variant.comm_alg.startswith("fullmesh_v"):  # only the dispatch knows those
            keywords["comm_alg"] = ""
        call = ascend.operator(f"npu_moe_distribute_combine{self._variant.suffix}")
        return call(padded, self._ids, self._index, self._received, weights.float().contiguous(), **keywords)  # type: ignore[no-any-return]

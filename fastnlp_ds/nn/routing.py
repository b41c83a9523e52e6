"""Tokens to their experts and back, with none dropped and nothing padded."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fastnlp_ds.devices.fused import permutation
from fastnlp_ds.devices.kernels import without_waiting
from fastnlp_ds.nn import npu
from fastnlp_ds.nn.exchange import FLOATS, Peers, inverse, stable_order, with_gradient
from fastnlp_ds.nn.spread import refuse_unlinked


@dataclass(frozen=True, kw_only=True)
class _Route:
    """Where tokens went, by which their outputs find the way back."""

    places: torch.Tensor  # [tokens, k]: the row that each choice has among those sent
    sent: list[int]
    arrived: list[list[int]]  # by source rank, then local expert


@dataclass(frozen=True, eq=False)
class Dispatched:
    """The tokens that arrived at this rank's experts, with what `combine` needs."""

    tokens: torch.Tensor
    """This rank's rows: by local expert, then source rank, then the order of sending."""
    tokens_per_expert: torch.Tensor
    _counts: list[int] = field(repr=False)
    _peers: Peers = field(repr=False)
    _choices: torch.Size = field(repr=False)
    _route: "_Route | npu.Fused" = field(repr=False)

    @property
    def fused(self) -> bool:
        """Whether the NPU's fused operators carry these tokens."""
        return isinstance(self._route, npu.Fused)


def dispatch(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    num_experts: int,
    group: dist.ProcessGroup | None = None,
    *,
    weights: torch.Tensor | None = None,
    comm_alg: str | None = None,
    performance_info: torch.Tensor | None = None,
) -> Dispatched:
    """Send each token to the ranks of its experts. Every rank of `group` must call it, with any number of tokens.

    :param x: [tokens, hidden].
    :param expert_ids: [tokens, k]. Of N ranks, rank r owns experts r * num_experts / N up to the next rank's first.
    :param group: by default all ranks, or this process alone if none were started.
    :param weights: those that `combine` will get. Only the NPU's fused operators want them this early.
    :param comm_alg: the fused operators' algorithm.
    :param performance_info: int64 [N], to which the fused operators add the microseconds waited for each peer.
    """
    peers = Peers.of(group)
    refuse_unlinked(
        peers,
        "The Trainer knows nothing of the experts behind dispatch, and would average those of different ranks. Use "
        "fastnlp_ds.nn.MoE, whose `router` may be replaced, or a plain torch.distributed loop.",
    )
    options = npu.FusedOptions(weights=weights, comm_alg=comm_alg, performance_info=performance_info)
    return send(x, expert_ids, num_experts, peers, options, training=torch.is_grad_enabled())


def send(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    num_experts: int,
    peers: Peers,
    options: npu.FusedOptions,
    *,
    training: bool,
    trusted: bool = False,
    settings: Mapping[str, int] | None = None,
) -> Dispatched:
    """Dispatch tokens among the given peers.

    `trusted` says that all ranks have the same experts, and that each token chose distinct ones among them. Then the
    counts travel with the checks, and the host waits once for the card. The ranks must agree on the `settings`.
    """
    problem = _problem(x, expert_ids, num_experts, peers.size) or options.problem(expert_ids, peers.size)
    problem = problem or (None if trusted else _unknown_expert(expert_ids, num_experts))
    same: dict[str, Any] = {"num_experts": 0 if problem else num_experts, "the hidden size": x.shape[1:].numel()}
    same |= {"the dtype": x.dtype, "whether gradients are on": torch.is_grad_enabled(), **(settings or {})}
    fusable = 0 if problem or training else npu.fusable(x, expert_ids, num_experts, peers.size, options)
    if fusable and not trusted and (expert_ids.float().sort(1).values.diff(dim=1) == 0).any():
        fusable = 0  # a token may not choose an expert twice
    own = [x.requires_grad and torch.is_grad_enabled(), fusable, *[*expert_ids.shape, 0, 0][:2]]
    reports = peers.compare(x.device, problem, same, own, _counts(expert_ids, num_experts, peers) if trusted else None)
    wants_gradient, fusables, sizes, choices = zip(*(report[: len(own)] for report in reports), strict=True)
    if trusted:
        counted = [report[len(own) :] for report in reports]
    else:
        counted = peers.compare(x.device, None, {}, [], _counts(expert_ids, num_experts, peers))
    sent = counted[peers.rank][: peers.size]
    arrived = [row[peers.size :] for row in counted]
    counts = [sum(column) for column in zip(*arrived, strict=True)]

    route: _Route | npu.Fused | None = None
    if not training and (route := npu.fuse(x, fusables, sizes, choices, num_experts, peers, options)):
        tokens = route.dispatch(x, expert_ids)[: sum(counts)]
    else:
        tokens, route = _send(with_gradient(x, any(wants_gradient)), expert_ids, sent, arrived, peers)
    return Dispatched(tokens, without_waiting(counts, x.device), counts, peers, expert_ids.shape, route)


def count_choices(expert_ids: torch.Tensor, num_experts: int) -> torch.Tensor:
    """How often each expert was chosen. `bincount` would wait for the card."""
    ids = expert_ids.flatten().long()
    return ids.new_zeros(num_experts).scatter_add_(0, ids, torch.ones_like(ids))


def _counts(expert_ids: torch.Tensor, num_experts: int, peers: Peers) -> torch.Tensor:
    """For each rank, a row: how many tokens go to each rank in all, and how many to each of that rank's experts."""
    counts = count_choices(expert_ids, num_experts).view(peers.size, -1)
    return torch.cat([counts.sum(1).expand(peers.size, -1), counts], 1)


def _problem(x: torch.Tensor, expert_ids: torch.Tensor, num_experts: int, size: int) -> str | None:
    if not isinstance(num_experts, int) or num_experts < 1 or num_experts % size:
        return f"num_experts is {num_experts!r}, and must be a positive multiple of the {size} rank(s)."
    if x.dim() != 2 or x.dtype not in FLOATS:
        return f"x must be floating-point [tokens, hidden], not {x.dtype} {list(x.shape)}. Flatten it first."
    if expert_ids.dim() != 2 or len(expert_ids) != len(x) or not expert_ids.shape[1]:
        return f"expert_ids must have the shape [{len(x)}, k], as x has {len(x)} tokens, not {list(expert_ids.shape)}."
    if expert_ids.dtype not in (torch.int32, torch.int64) or expert_ids.device != x.device:
        return f"expert_ids must be int32 or int64 on {x.device}, not {expert_ids.dtype} on {expert_ids.device}."
    return None


def _unknown_expert(expert_ids: torch.Tensor, num_experts: int) -> str | None:
    if len(expert_ids):
        for extreme in torch.stack(expert_ids.aminmax()).tolist():
            if not 0 <= extreme < num_experts:
                return f"expert_ids holds {extreme}, and the experts are numbered from 0 to {num_experts - 1}."
    return None


def _send(
    x: torch.Tensor, expert_ids: torch.Tensor, sent: list[int], arrived: list[list[int]], peers: Peers
) -> tuple[torch.Tensor, _Route]:
    if permutation.can_permute(x, expert_ids):
        rows, places = permutation.permute(x, expert_ids)
    else:
        order = stable_order(expert_ids.flatten())
        places = inverse(order).view(expert_ids.shape)
        rows = _Repeat.apply(x, order // expert_ids.shape[1], places)
    rows = peers.exchange(rows, sent, [sum(row) for row in arrived])
    return _transposed(rows, arrived), _Route(places=places, sent=sent, arrived=arrived)


def _transposed(rows: torch.Tensor, counts: list[list[int]]) -> torch.Tensor:
    """From blocks of `counts[i][j]` rows in the order of i and then j, to the order of j and then i."""
    width = len(counts[0])
    if 1 in (len(counts), width):
        return rows
    blocks = rows.split(list(itertools.chain(*counts)))
    return torch.cat([block for column in range(width) for block in blocks[column::width]])


def combine(expert_output: torch.Tensor, sent: Dispatched, weights: torch.Tensor) -> torch.Tensor:
    """Each token's sum over its experts' outputs, weighted by `weights` [tokens, k] and accumulated in fp32.

    :param expert_output: one row for each row of `sent.tokens`. The result has its width and dtype.
    """
    problem = None
    gradients = torch.is_grad_enabled()
    if expert_output.dim() != 2 or len(expert_output) != len(sent.tokens) or expert_output.dtype not in FLOATS:
        problem = (
            f"expert_output must be floating-point [{len(sent.tokens)}, width], a row for each of sent.tokens, not "
            f"{expert_output.dtype} {list(expert_output.shape)}."
        )
    elif weights.shape != sent._choices or weights.device != expert_output.device:
        problem = (
            f"weights must be {list(sent._choices)} like expert_ids and on {expert_output.device}, not "
            f"{list(weights.shape)} on {weights.device}."
        )
    elif isinstance(sent._route, npu.Fused):
        problem = sent._route.problem(expert_output, weights)
    same = {"the output's width": expert_output.shape[1:].numel(), "its dtype": expert_output.dtype}
    same |= {"whether gradients are on": gradients}
    own = [expert_output.requires_grad and gradients]
    everyones = sent._peers.compare(sent.tokens.device, problem, same, own)  # type: ignore[arg-type]
    return bring_back(with_gradient(expert_output, any(map(any, everyones))), sent, weights)


def bring_back(expert_output: torch.Tensor, sent: Dispatched, weights: torch.Tensor) -> torch.Tensor:
    """Combine the experts' outputs, without checking the arguments."""
    route = sent._route
    if isinstance(route, npu.Fused):
        return route.combine(expert_output, weights)
    rows = _transposed(expert_output, [list(column) for column in zip(*route.arrived, strict=True)])
    rows = sent._peers.exchange(rows, [sum(row) for row in route.arrived], route.sent, after=sent.tokens)
    if permutation.can_permute(rows, route.places):
        return permutation.unpermute(rows, route.places, weights)
    return _WeightedSum.apply(rows, route.places, weights)  # type: ignore[no-any-return]


def _summed(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros((len(places), rows.shape[1]), dtype=wide)
    for choice in range(places.shape[1]):
        chosen = rows.index_select(0, places[:, choice]).to(wide)
        total = total.add_(chosen) if weights is None else total.addcmul_(chosen, weights[:, choice, None].to(wide))
    return total.to(rows.dtype)


class _Repeat(torch.autograd.Function):
    """Copies each token k times. torch's backward would add its gradients in 16 bits, on a GPU in no fixed order."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _summed(gradient, ctx.saved_tensors[0], None), None, None


class _WeightedSum(torch.autograd.Function):
    """Sums each token's rows by weight, keeping no fp32 copy of them for backward."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(rows, places, weights)
        return _summed(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, torch.Tensor]:
        rows, places, weights = ctx.saved_tensors
        gradient = gradient.to(torch.promote_types(rows.dtype, torch.float32))
        to_rows = torch.empty_like(rows)
        to_weights = []
        for place, weight in zip(places.long().unbind(1), weights.to(gradient.dtype).unbind(1), strict=True):
            to_rows.index_copy_(0, place, (gradient * weight[:, None]).to(rows.dtype))
            to_weights.append((gradient * rows.index_select(0, place)).sum(1))
        return to_rows, None, torch.stack(to_weights, 1).to(weights.dtype)

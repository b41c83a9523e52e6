"""A mixture of experts. It is built whole, and a Trainer leaves each rank its own experts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from fastnlp_ds.nn import npu, routing
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.gated import SwiGLU
from fastnlp_ds.nn.spread import SpreadLayer


class MoEOutput(NamedTuple):
    """What an MoE layer returns."""

    output: torch.Tensor
    balance_loss: torch.Tensor
    """1 when the routing is even, and up to num_experts / top_k. Add about 0.01 of it to the loss."""
    tokens_per_expert: torch.Tensor
    """How many of this call's tokens chose each expert."""


class MoE(SpreadLayer):
    """Routes each token to `top_k` of `num_experts` experts, and returns `(output, balance_loss, tokens_per_expert)`.

    :param intermediate_size: of the SwiGLU experts.
    :param expert: in place of that, a function that builds one expert, from [rows, hidden] to [rows, hidden].
    :param num_shared_experts: further experts that every token passes through, unweighted.
    :param expert_parallel_size: over how many ranks a Trainer spreads the experts. By default, the most that divide
        both them and the ranks; at ZeRO stage 3 it is 1, and ZeRO partitions them like any other weight.
    :param normalize_weights: scale a token's top_k probabilities to a sum of 1. A lone one is never scaled, since the
        router would then get no gradient.
    :param comm_alg: as in `dispatch`, like the attribute `performance_info`.
    """

    _spreads = "experts"

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        *,
        num_experts: int,
        top_k: int = 2,
        expert: Callable[[], nn.Module] | None = None,
        num_shared_experts: int = 0,
        expert_parallel_size: int | None = None,
        normalize_weights: bool = True,
        comm_alg: str | None = None,
    ) -> None:
        super().__init__()
        if (intermediate_size is None) == (expert is None) or isinstance(expert, nn.Module):
            raise ValueError(
                "Give MoE either intermediate_size, or a function that builds an expert: expert=lambda: ..."
            )
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts ({num_experts}), not {top_k}.")
        if expert_parallel_size is not None and (expert_parallel_size < 1 or num_experts % expert_parallel_size):
            raise ValueError(f"expert_parallel_size={expert_parallel_size} must divide num_experts={num_experts}.")
        if num_shared_experts < 0:
            raise ValueError(f"num_shared_experts must be 0 or more, not {num_shared_experts}.")
        self.hidden_size = hidden_size
        self.num_experts = num_experts
        self.top_k = top_k
        self.expert_parallel_size = expert_parallel_size
        self.normalize_weights = normalize_weights
        self.comm_alg = comm_alg
        self.performance_info: torch.Tensor | None = None
        build = expert or functools.partial(SwiGLU, hidden_size, intermediate_size or 0)
        self.router = _Router(hidden_size, num_experts, bias=False)
        self.experts = _Experts(build() for _ in range(num_experts))
        self.shared_experts = nn.ModuleList(build() for _ in range(num_shared_experts))

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, top_k={self.top_k}"

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> MoEOutput:
        """Route `x` [..., hidden]. Tokens at which `mask` [...] is false are not routed or counted, and give zeros."""
        if x.shape[-1:] != (self.hidden_size,) or (mask is not None and mask.shape != x.shape[:-1]):
            given = "" if mask is None else f" and a mask of {list(mask.shape)}"
            raise ValueError(f"MoE takes [..., {self.hidden_size}] and a mask of [...], not {list(x.shape)}{given}.")
        flat = x.reshape(-1, self.hidden_size)
        kept = None if mask is None else mask.flatten().nonzero()[:, 0]
        tokens = flat if kept is None else flat.index_select(0, kept)
        probabilities = self.router(tokens).softmax(1)
        if probabilities.shape[1] != self.num_experts:
            raise ValueError(f"The router must score {self.num_experts} experts, not {probabilities.shape[1]}.")
        weights, expert_ids = probabilities.topk(self.top_k)
        if self.normalize_weights and self.top_k > 1:
            weights = weights / weights.sum(1, keepdim=True)
        output = self._announced(x.dtype, lambda: self._route(tokens, expert_ids, weights))
        for shared in self.shared_experts:
            output = output + shared(tokens).to(x.dtype)
        if kept is not None:
            output = torch.zeros_like(flat).index_copy(0, kept, output)
        counts = routing.count_choices(expert_ids, self.num_experts)
        return MoEOutput(output.view(x.shape), *self._balance(probabilities.sum(0), counts, len(tokens)))

    def _balance(self, sums: torch.Tensor, counts: torch.Tensor, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The balance loss and the counts, of all replicas' tokens if a Trainer pools them."""
        scale = self.num_experts / self.top_k
        if self._link is None or self._link.pool is None:
            return (sums * counts).sum() * (scale / max(num_tokens, 1) ** 2), counts
        pooled = self._link.pool(torch.cat([sums, counts.to(sums.dtype), sums.new_full((1,), num_tokens)])).sum(0)
        all_counts, all_tokens = pooled[self.num_experts :].detach().split(self.num_experts)
        loss = (pooled[: self.num_experts] * all_counts).sum() * scale / all_tokens[0].clamp(min=1) ** 2
        return loss, all_counts.to(counts.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _route(self, tokens: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        peers = self._link.peers if self._link else Peers()
        gradients = torch.is_grad_enabled()
        options = npu.FusedOptions(weights=weights, comm_alg=self.comm_alg, performance_info=self.performance_info)
        training = gradients or self.training  # reentrant checkpointing runs a training pass without gradients
        sent = routing.send(tokens, expert_ids, self.num_experts, peers, options, training=training, trusted=True)
        outputs = self.experts(sent.tokens, sent._counts, peers.rank * len(sent._counts))
        return routing.bring_back(outputs, sent, weights)

    def _serve(self, dtype: torch.dtype, variant: int) -> None:
        weight = next(self.parameters())
        no_ids = weight.new_empty((0, self.top_k), dtype=torch.int64)
        low = min(dtype, weight.dtype, key=lambda each: each.itemsize)  # they can only differ under autocast
        with torch.autocast(weight.device.type, low) if dtype != weight.dtype else torch.no_grad():
            self._route(weight.new_empty((0, self.hidden_size), dtype=dtype), no_ids, no_ids.float())


class _Router(nn.Linear):
    """Scores the experts in fp32, since in 16 bits near ties become ties."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        wide = torch.promote_types(input.dtype, torch.float32)
        kind = input.device.type
        if not torch.is_autocast_enabled(kind):
            return functional.linear(input.to(wide), self.weight.to(wide))
        with torch.autocast(kind, enabled=False):
            return self.forward(input)


class _Experts(nn.ModuleList):
    """Runs each of this rank's experts on its rows."""

    def forward(self, tokens: torch.Tensor, counts: list[int], first: int) -> torch.Tensor:
        outputs = []
        for number, rows in enumerate(tokens.split(counts), start=first):
            if len(rows):
                output = self[number](rows)
            else:  # not run, since not every module takes no rows, but tied in so that its gradients are zeros
                output = rows + sum(p.flatten()[:0].sum() for p in self[number].parameters() if p.requires_grad)
            if not isinstance(output, torch.Tensor) or output.shape != rows.shape:
                found = list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
                raise ValueError(f"An expert must return the shape that it is given, {list(rows.shape)}, not {found}.")
            outputs.append(output.to(tokens.dtype))
        return torch.cat(outputs)

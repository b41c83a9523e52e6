"""Statistics of the whole batch, for layers that need no more of the other replicas' rows: batch norm and routers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastnlp_ds import overrides
from fastnlp_ds.hf import routers
from fastnlp_ds.nn import MoE
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.nn.spread import relinked
from fastnlp_ds.tensors import uncompiled
from fastnlp_ds.training.loss.record import noted
from fastnlp_ds.training.rows.exchange import Around
from fastnlp_ds.training.unrounded import plain

ROUTERS = "the routers"

Pool = Callable[[nn.Module, torch.Tensor], torch.Tensor]
"""Takes a layer's vector of statistics, which ends in a count, and stacks those of all replicas."""


def batch_norms(model: nn.Module) -> list[Any]:
    """The layers that normalise as torch's batch norm does."""
    return [m for m in model.modules() if type(m).forward in (_BatchNorm.forward, nn.SyncBatchNorm.forward)]


def meeting_layers(model: nn.Module) -> list[Any]:
    """Those at whose statistics the ranks must check that they have taken the same path."""
    return [*batch_norms(model), *routers.routed_models(model)]


def uses_batch(layer: Any) -> bool:
    """Whether a batch norm now uses the batch's statistics, and not its running ones."""
    return bool(layer.training or layer.running_mean is None)


def experts(model: nn.Module) -> list[MoE]:
    """The MoE layers that are spread over ranks."""
    return [module for module in model.modules() if isinstance(module, MoE) and module._link]


@contextmanager
def pooling(layers: list[Any], pool: Pool, before_write: Callable[[torch.Tensor], None] | None) -> Iterator[None]:
    """Have batch norms and routers use `pool` in a block. Without `before_write`, no running statistic changes."""
    with ExitStack() as stack:
        links = {m: replace(m._link, pool=functools.partial(pool, m)) for m in layers if isinstance(m, MoE) and m._link}
        stack.enter_context(relinked(links))
        for layer in layers:
            if routers.is_routed(layer):
                stack.enter_context(routers.pooling(layer, functools.partial(_pool_routers, layer, pool)))
            elif layer not in links and uses_batch(layer):
                stack.enter_context(overrides.around_forward(layer, _normalise, layer, pool, before_write))
        yield


def _pool_routers(model: nn.Module, pool: Pool, own: torch.Tensor) -> torch.Tensor:
    """The statistics pass for a layer's output, so what a loss makes of them is a term that all replicas have alike."""
    pooled = pool(model, own)
    if pooled.grad_fn is not None:
        noted(pooled).layer = ROUTERS
    return pooled


@uncompiled
def _normalise(
    layer: Any, pool: Pool, before_write: Callable[[torch.Tensor], None] | None, _: Any, input: torch.Tensor
) -> torch.Tensor:
    layer._check_input_dim(input)
    wide = plain(input).float()
    channels = input.shape[1]
    size = input.numel() // channels
    if size:
        variance, mean = torch.var_mean(wide, [0, *range(2, input.ndim)], correction=0)
    else:
        variance = mean = wide.new_zeros(channels) + wide.sum()
    means, variances, counts = pool(layer, torch.cat([mean, variance, wide.new_full((1,), size)])).split(channels, 1)
    total = counts.detach().sum()
    shares = counts.detach() / total.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if before_write and layer.training and layer.track_running_stats:
        _update_running(layer, mean.detach(), variance.detach() * total / (total - 1).clamp(min=1), before_write)

    scale = (variance + layer.eps).rsqrt()
    scale = scale if layer.weight is None else scale * layer.weight
    shape = (-1, *[1] * (input.ndim - 2))
    output: torch.Tensor = (wide - mean.view(shape)) * scale.view(shape)
    if layer.bias is not None:
        output = output + layer.bias.view(shape)
    return output.to(input.dtype)


def _update_running(
    layer: Any, mean: torch.Tensor, variance: torch.Tensor, before_write: Callable[[torch.Tensor], None]
) -> None:
    for buffer in layer.buffers():
        before_write(buffer)
    layer.num_batches_tracked.add_(1)
    rate = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), rate)
    layer.running_var.lerp_(variance.to(layer.running_var.dtype), rate)


def stacked(own: torch.Tensor, replicas: Peers, around: Around, *, counts: bool) -> torch.Tensor:
    """Every replica's vector, with zeros for one that does not count. Collective, and so is its backward."""
    own = own[None] if counts else own[None].masked_fill(own.new_ones((), dtype=torch.bool), 0)
    padded = nn.functional.pad(own, (0, 0, replicas.rank, replicas.size - replicas.rank - 1))
    return summed(padded, replicas, around)


def summed(own: torch.Tensor, replicas: Peers, around: Around = nullcontext) -> torch.Tensor:
    """The sum over the replicas. Collective, and so is its backward."""
    return _Sum.apply(own, replicas, around)  # type: ignore[no-untyped-call,no-any-return]


def averaging_gradient(tensor: torch.Tensor, replicas: Peers, around: Around) -> torch.Tensor:
    """The same values, whose gradient is the mean of all replicas'. Its backward is collective."""

    def average(gradient: torch.Tensor) -> torch.Tensor:
        with around():
            return summed(gradient, replicas) / replicas.size

    alias = tensor.view_as(tensor)
    alias.register_hook(average)
    return alias


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, replicas: Peers, around: Around) -> torch.Tensor:
        ctx.replicas = replicas
        ctx.around = around
        total = own.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=replicas.group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        with ctx.around():
            return summed(gradient, ctx.replicas), None, None


class Replay:
    """A trial's `Pool`. It notes the whole batch's statistics, and then gives them to each part of that batch."""

    def __init__(self) -> None:
        self._whole: list[tuple[nn.Module, torch.Tensor]] = []
        self._counts: list[float] = []  # of the parts so far
        self._next: int | None = None
        self._has_strayed = False

    def begin_part(self) -> None:
        """Give the noted statistics from the start."""
        self._has_strayed |= self._next not in (None, len(self._whole))
        self._next = 0

    def __call__(self, layer: nn.Module, own: torch.Tensor) -> torch.Tensor:
        if self._next is None:
            self._whole.append((layer, own.detach()))
            self._counts.append(0.0)
            return own[None]
        at = self._next
        self._next += 1
        if at >= len(self._whole) or self._whole[at][0] is not layer:
            self._has_strayed = True
            return own[None]
        self._counts[at] += float(own.detach()[-1])
        return (self._whole[at][1] + 0 * own)[None]

    def adds_up(self) -> bool:
        """Whether each part has pooled what the whole has, and their counts make the whole's. Padding upsets that."""
        counts = [float(whole[-1]) for _, whole in self._whole]
        return not self._has_strayed and self._next == len(counts) and counts == self._counts

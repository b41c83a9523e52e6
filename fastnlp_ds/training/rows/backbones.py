"""Running each backbone on this replica's rows of the whole batch, and gathering its outputs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastnlp_ds import overrides
from fastnlp_ds.distributed.consistency import DifferentPlaces
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.tensors import is_raw, map_tensors, tensors_in, uncompiled, without_mode
from fastnlp_ds.training.rows import exchange, packed
from fastnlp_ds.training.rows.exchange import Cut
from fastnlp_ds.training.rows.meeting import Exchanges
from fastnlp_ds.training.rows.plans import Plan, Plans, form_of
from fastnlp_ds.training.unrounded import marked_like, plain
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.parameters import NEEDS_NOTHING, is_gathered_in_step, name_of, tensors_among


class Backbones:
    """Wraps the backbones for the length of a pass. Any call that no plan covers runs on all rows, which is right too.

    :param own_draws: makes the block in which a replica has random draws of its own.
    """

    def __init__(
        self,
        model: nn.Module,
        plans: Plans,
        exchanges: Exchanges,
        own_draws: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.plans = plans
        self.on_gather: Callable[[tuple[str, str], int, torch.Tensor], None] = lambda *_: None
        self._modules = {name: model.get_submodule(name) for name, _ in plans}
        self._exchanges = exchanges
        self._own_draws = own_draws
        self._has_exchanges = is_gathered_in_step(model) or any(isinstance(m, SpreadLayer) for m in model.modules())
        self._has_exchanges |= any(layout_of(parameter).is_exchanged for parameter in model.parameters())
        self._cut: Cut | None = None  # of the backbone that is running
        self._cuts: dict[nn.Module, Cut | None] = {}  # as each layer that pools statistics last ran
        self._unread = _Unread(exchanges)

    @contextmanager
    def running(self) -> Iterator[None]:
        """A forward pass, or a backward pass, which may run a backbone again."""
        with ExitStack() as stack:
            for name, module in self._modules.items():
                stack.enter_context(overrides.around_forward(module, self._run, name))
            yield

    def forward(self, call: Callable[[Any], Any], batch: Any) -> Any:
        """Run `call(batch)`. What it returns is whole."""
        leaves_out = any(plan.unread for plan in self.plans.values())
        try:
            with self.running(), self._unread if leaves_out else nullcontext():
                outputs = call(batch)
            self._unread.fill(tensors_in(outputs))
        finally:
            self._unread.forget()
        return outputs

    def pool(self, layer: nn.Module, own: torch.Tensor) -> torch.Tensor:
        """Within a backbone, all replicas' statistics. Elsewhere each has those of the whole batch already."""
        is_recomputed = self._cut is None and torch._C._current_graph_task_id() >= 0
        cut = self._cuts.get(layer) if is_recomputed else self._cut
        self._cuts[layer] = cut
        return own[None] if cut is None else self._exchanges.pool(layer, own, counts=cut.own_size > 0)

    @uncompiled
    def _run(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._cut is not None or in_user_code():
            return forward(*args, **kwargs)
        return packed.by_rows(functools.partial(self._run_own_rows, name), forward, args, kwargs)

    def _run_own_rows(self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        key = name, form_of((args, kwargs)) or ""
        if (plan := self.plans.get(key)) is None:
            return forward(*args, **kwargs)
        given = tensors_in((args, kwargs))
        sizes = {tensor.shape[dim] for tensor, dim in zip(given, plan.inputs, strict=True) if dim is not None}
        if len(sizes) > 1 or not min(sizes):
            return forward(*args, **kwargs)
        self._unread.fill(given)
        cut = Cut(self._exchanges.replicas, sizes.pop())
        with without_mode(self._unread):
            taken = [self._take(tensor, dim, cut) for tensor, dim in zip(given, plan.inputs, strict=True)]
            inputs = iter(taken)
            own_args, own_kwargs = map_tensors((args, kwargs), lambda _: next(inputs))
            outputs = self._on_own_rows(forward, own_args, own_kwargs, cut)
            if self._fit_plan(name, tensors_in(outputs), plan, cut):
                after = [
                    tensor
                    for tensor, whole in zip(taken, given, strict=True)
                    if tensor is not whole and tensor.requires_grad
                ]
                numbers = iter(range(len(plan.outputs)))
                return map_tensors(outputs, lambda own: self._gather(key, next(numbers), own, cut, after))
        del self.plans[key]  # its shapes follow the data, as when it trims its rows to the longest
        return forward(*args, **kwargs)

    def _on_own_rows(self, forward: Callable[..., Any], args: Any, kwargs: Any, cut: Cut) -> Any:
        """None if it cannot run on these rows alone, as when it counts on one that fills the padded width."""
        try:
            with overrides.attribute(self, "_cut", cut), self._own_draws():
                return forward(*args, **kwargs)
        except (torch.OutOfMemoryError, DifferentPlaces):
            raise
        except (IndexError, RuntimeError, ValueError, AssertionError):
            if self._has_exchanges:
                raise
            return None

    def _take(self, whole: torch.Tensor, dim: int | None, cut: Cut) -> torch.Tensor:
        has_gradient = whole.requires_grad and torch.is_grad_enabled()
        if dim is None:
            return self._exchanges.shared(whole) if has_gradient and whole.grad_fn is not None else whole
        cut = cut.along(dim)
        if has_gradient:
            own = marked_like(
                whole, exchange.take(plain(whole), cut, self._exchanges.expect_backward("a backbone's input"))
            )
        else:
            own = whole.split(cut.sizes, dim)[cut.replicas.rank]
        # A replica without rows runs the first, to keep in step.
        return own if cut.own_size else torch.cat([own, whole.detach().narrow(dim, 0, 1)], dim)

    def _fit_plan(self, name: str, outputs: list[torch.Tensor], plan: Plan, cut: Cut) -> bool:
        """Whether all replicas' outputs have their rows where the plan says, and otherwise one shape. Collective."""
        fits = len(outputs) == len(plan.outputs)
        shapes = []
        for own, rows in zip(outputs, plan.outputs, strict=False):
            shape = list(own.shape)
            if rows is not None:
                fits = fits and rows[0] < own.ndim and shape.pop(rows[0]) == max(cut.own_size, 1) * rows[1]
            shapes.append((shape, own.dtype, own.requires_grad))
        return self._exchanges.meet(f"{name} on {cut.num_rows} rows", shapes if fits else None)

    def _gather(
        self, key: tuple[str, str], number: int, own: torch.Tensor, cut: Cut, after: list[torch.Tensor]
    ) -> torch.Tensor:
        plan = self.plans[key]
        if (rows := plan.outputs[number]) is None:
            return own
        cut = cut.along(*rows)
        part = plain(own).narrow(cut.dim, 0, cut.own_size)
        is_left_out = number in plan.unread and own.is_floating_point() and torch._C._current_graph_task_id() < 0
        values = self._unread.stand_in(part, cut) if is_left_out else None
        whole = marked_like(own, exchange.gather(part, cut, *after if own.requires_grad else (), values=values))
        self.on_gather(key, number, whole)
        return whole


class _Unread(TorchFunctionMode):
    """Stands in for outputs that the script was not seen to use, and gathers one if it is used after all."""

    def __init__(self, exchanges: Exchanges) -> None:
        super().__init__()
        self._exchanges = exchanges
        self._left_out: dict[int, tuple[torch.Tensor, torch.Tensor, Cut]] = {}  # by the stand-in's address

    def stand_in(self, own: torch.Tensor, cut: Cut) -> torch.Tensor:
        """A tensor of the whole's shape, which takes no memory."""
        values = own.new_full((), torch.nan).expand(cut.whole_shape(own))
        self._left_out[values.data_ptr()] = values, own.detach(), cut
        return values

    def fill(self, tensors: list[torch.Tensor]) -> None:
        """Give any stand-ins among these their values. Collective, if there are any."""
        with torch._C.DisableTorchFunction():
            for tensor in tensors if self._left_out else ():
                if tensor.layout is torch.strided and (found := self._left_out.get(tensor.data_ptr())):
                    self._exchanges.meet("a further output of a backbone", True)
                    tensor.data = exchange.all_rows(*found[1:])

    def forget(self) -> None:
        """Let go of this replica's rows."""
        self._left_out = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (torch.compiler.is_compiling() or is_raw() or name_of(func) in NEEDS_NOTHING | {"detach"}):
            self.fill(tensors_among((args, kwargs)))
        return func(*args, **kwargs or {})

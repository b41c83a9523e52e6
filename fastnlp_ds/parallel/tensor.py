"""Tensor parallelism: the layers of a model's plan, each run by a group of ranks on their slices of its weight."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import is_users_hook, users_hooks
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import consistency
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.hf.models import asks_for, transformers_models
from fastnlp_ds.hf.tensor_plan import Plan, Style, dims_of
from fastnlp_ds.parallel import attention, batch_group
from fastnlp_ds.tensors import raw, uncompiled
from fastnlp_ds.zero.optimizer.traits import Needs
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.parallel import autotp
from fastnlp_ds.zero.parallel.slices import SliceLayout, slice_of


def check_optimizers(
    model: nn.Module, weights: Collection[nn.Parameter], optimizers: Optimizers | None, option: str
) -> None:
    """Raise if an optimizer that needs whole tensors trains one of these weights, which the `option` cuts."""
    if optimizers is None:
        return
    held = optimizers.by_parameter()
    names = {p: name for name, p in model.named_parameters()}
    for optimizer, needs in optimizers.needs.items():
        sliced = [names[p] for p in weights if held.get(p) is optimizer and p.requires_grad]
        if sliced and needs is not Needs.ELEMENTS:
            raise ValueError(
                f"{type(optimizer).__name__} needs whole tensors, and {option} leaves each rank a slice of "
                f"{messages.some(sliced, 3)}. Use one of torch's elementwise optimizers, such as AdamW, or strategy "
                f"'deepspeed_stage_3' in place of {option}."
            )


def slices_for(plan: Plan, group: batch_group.BatchGroup) -> dict[nn.Parameter, SliceLayout]:
    """This rank's slice of each weight that the plan cuts."""
    return {p: SliceLayout(p, dim, group.peers, group.replicas) for p, dim in dims_of(plan).items()}


def apply(model: nn.Module, plan: Plan) -> None:
    """Have the layers compute with slices. They keep their classes and their parameters."""
    for module, style in plan.items():
        _Sliced(module, style)
    for adapter in (
        module for module in model.modules() if plan.get(getattr(module, "base_layer", None)) is Style.ROWS
    ):
        for dropout in (each for each in adapter.modules() if isinstance(each, nn.Dropout)):
            _Apart(dropout)
    for part in transformers_models(model):
        if not plan.keys().isdisjoint(part.modules()):
            attention.install()
            _Model(part, plan)


class _Model(overrides.Forward):
    """The forward of a model's body, which looks for whatever would take a slice for the whole."""

    def __init__(self, model: Any, plan: Plan) -> None:
        super().__init__(model.base_model)
        self._config = model.config.get_text_config()
        self._sliced = [parameter for parameter in model.parameters() if slice_of(parameter)]
        self._regions = [m for m in model.modules() if {Style.COLUMNS, Style.ROWS} <= _styles_of_children(m, plan)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if group := batch_group.running():
            if asks_for("output_attentions", self._config, kwargs):
                raise ValueError("With tensor_parallel, output_attentions would cover only one rank's heads.")
            for region in self._regions:
                vars(region)[attention.HEADS_AMONG] = group.peers
            self._check_hooks(group)
        return self.__wrapped__(*args, **kwargs)

    def _check_hooks(self, group: batch_group.BatchGroup) -> None:
        tables = [(parameter, parameter._backward_hooks or {}) for parameter in self._sliced]
        for parameter, hooks in tables:
            hooks.update(
                {key: partial(on_whole, parameter, hook) for key, hook in hooks.items() if is_users_hook(hook)}
            )
        own = consistency.digest([len(hooks) for _, hooks in tables])
        inside = [inner for region in self._regions for inner in region.children()]
        is_hooked, highest, lowest = group.maximum(bool(users_hooks(inside)), own, -own)
        if is_hooked:
            raise ValueError(
                "With tensor_parallel, a forward hook inside attention or an MLP would see only one rank's columns. "
                "Hook the attention, the MLP or the layer as a whole, or use 'deepspeed_stage_3' in its place."
            )
        if highest != -lowest:
            raise ValueError("With tensor_parallel a gradient hook gathers the gradient. Register it on every rank.")


def _styles_of_children(module: nn.Module, plan: Plan) -> set[Style | None]:
    return {plan.get(getattr(child, "base_layer", child)) for child in module.children()}


def on_whole(parameter: nn.Parameter, hook: Callable[..., Any], gradient: torch.Tensor) -> Any:
    """Run a gradient hook of the user's on the replica's whole gradient."""
    if (part := slice_of(parameter)) is None:
        return hook(gradient)
    whole = dict(part.join(gradient / part.peers.size))[parameter]
    edited = hook(whole)
    return part.own(whole if edited is None else edited) * part.peers.size


class _Apart(overrides.Forward):
    """The forward of a dropout that meets a slice of the states."""

    @uncompiled
    def __call__(self, states: torch.Tensor) -> Any:
        with randomness.apart(states.device, 0 if in_user_code() else dist.get_rank()):
            return self.__wrapped__(states)


class _Sliced(overrides.Forward):
    """The forward of a layer that holds a slice. In the user's code its weight reads whole, and it runs as usual."""

    def __init__(self, module: nn.Module, style: Style) -> None:
        super().__init__(module)
        self._style = style

    @uncompiled  # a traced exchange would lose its gradient
    def __call__(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if in_user_code():
            return self.__wrapped__(input, *args, **kwargs)
        if batch_group.running() is None and torch._C._current_graph_task_id() < 0:  # backward may run it again
            raise RuntimeError(
                "With tensor_parallel this rank holds only slices of the model, and this is outside the Trainer's "
                "passes and callbacks. On every rank, call it under `with trainer.driver.weights():`, or call "
                "trainer.driver.close() first for an ordinary model."
            )
        module = self.module
        style = self._style
        part = slice_of(module.weight)
        assert part is not None
        with raw():
            if style is Style.VOCABULARY:
                return self._look_up(input, part)
            if not style.dim:
                own = self.__wrapped__(autotp.enter(input, part.peers))
                return own if style is Style.COLUMNS else autotp.leave_as_columns(own, part.peers, part.sizes)
            own = input if style is Style.ROWS else autotp.enter_in_columns(input, part.peers, part.sizes)
            output = autotp.leave_as_sum(nn.functional.linear(own, module.weight), part.peers)
            return output if module.bias is None else output + module.bias.to(output.dtype)

    def _look_up(self, ids: torch.Tensor, part: SliceLayout) -> torch.Tensor:
        low, high = part.bounds
        padding = self.module.padding_idx
        own_padding = padding - low if padding is not None and low <= padding < high else None
        foreign = belongs_to_others(ids, part)
        with overrides.attribute(self.module, "padding_idx", own_padding):
            rows = self.__wrapped__((ids - low).masked_fill(foreign, 0))
        return autotp.leave_as_sum(rows.masked_fill(foreign[..., None], 0), part.peers)


def belongs_to_others(ids: torch.Tensor, part: SliceLayout) -> torch.Tensor:
    """Which tokens lie in another rank's slice of the vocabulary. One outside it is left for torch to refuse."""
    low, high = part.bounds
    return ((ids < low) & (ids >= 0)) | ((ids >= high) & (ids < part.shape[0]))

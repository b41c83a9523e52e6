"""Gathering stage 3's weights for the uses that DeepSpeed's module hooks do not see, and keeping edits to them."""

import dataclasses
import functools
import numbers
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from deepspeed.runtime.zero import GatheredParameters, parameter_offload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
from deepspeed.utils import z3_leaf_module
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed.job import Job, in_user_code
from fastnlp_ds.tensors import checksum, on_raw, raw, tensors_in
from fastnlp_ds.zero import parameters
from fastnlp_ds.zero.attributes import RESIZED
from fastnlp_ds.zero.parameters import ShardedParameter, TrackedParameter, on_plain_tensors
from fastnlp_ds.zero.patches.speed import draining
from fastnlp_ds.zero.patches.stage3 import module_stack

# Reasons to stay gathered, beside the ids of running modules. A step ends them all.
_FORWARD = "until the forward pass ends"
_STEP = "until the step"
_ALL_FOR_STEP = "with all others, until the step"


class _Users(set[Any]):
    """DeepSpeed's set of the modules that hold a parameter gathered. Without any it is a ShardedParameter."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter
        self.clear()

    def add(self, user: Any) -> None:
        super().add(user)
        if not parameters.is_slice(self._parameter):  # which is no whole weight even now
            parameters.set_class(self._parameter, TrackedParameter)

    def discard(self, user: Any) -> None:
        super().discard(user)
        if not self:
            self.clear()

    def clear(self) -> None:
        super().clear()
        parameters.set_class(self._parameter, ShardedParameter)


class Gathering:
    """Decides with DeepSpeed's `hooks` which weights are whole. Whatever gathers one is collective."""

    def __init__(self, hooks: Any, model: nn.Module) -> None:
        self.hooks = hooks
        self._coordinator = hooks.get_param_coordinator()
        self._names: dict[Any, str] = {parameter: name for name, parameter in model.named_parameters()}
        self._first = next(iter(self._names))
        self._model = model
        self._pass: str | None = None
        self._is_recorded = False  # whether autograd was on as the pass began
        self.is_on_trial = False
        self._for_forward: list[Any] = []
        self.announce: Callable[[nn.Parameter], None] = lambda _: None  # is told of each gathering within a pass
        self.edits: dict[nn.Parameter, torch.Tensor] = {}  # the checksums of weights that were edited while whole
        self.is_whole = False
        self.chunk: object = None  # stands for the chunk of rows that is running for the first time
        self.chunk_uses: dict[Any, Any] = {}  # for each weight's node, the node by which the latest chunk reaches it
        for parameter in self._names:
            parameter.ds_gathering = self
            parameter.ds_active_sub_modules = _Users(parameter)
            parameter.all_gather_coalesced = on_raw(parameter.all_gather_coalesced)
            vars(parameter).pop("item", None)  # DeepSpeed's gathers, also on one rank alone
            with raw():
                parameters.mark_unedited(parameter)

    def take_over_hooks(self) -> None:
        """Put this object in front of DeepSpeed's hooks, and of whatever else has wrapped them."""
        hooks = self.hooks
        for name in ("pre_sub_module_forward_function", "post_sub_module_forward_function"):
            setattr(hooks, name, on_plain_tensors(getattr(hooks, name)))
        for name, wrapper in (("pre", self._before_backward_of), ("post", self._after_backward_of)):
            original = on_plain_tensors(getattr(hooks, f"{name}_sub_module_backward_function"))
            setattr(hooks, f"{name}_sub_module_backward_function", functools.partial(wrapper, original))
        module_stack.let_go_of_root(hooks)
        after_forward = set(hooks.forward_hooks[1::2])
        for handle in (*hooks.forward_hooks, *hooks.backward_hooks, hooks.fwd_pre_hook):
            table = handle.hooks_dict_ref()
            table[handle.id] = self._gated(table[handle.id], sees_output=handle in after_forward)

    def leave_parameters(self) -> None:
        """Take this object off the parameters, which stay sharded."""
        for parameter in self._names:
            parameter.ds_active_sub_modules = set()
            del parameter.ds_gathering

    def _gated(self, hook: Callable[..., Any], *, sees_output: bool) -> Callable[..., Any]:
        def gated(module: nn.Module, *args: Any) -> Any:
            if in_user_code():  # which has whole tensors of its own, and may be on one rank alone
                return None
            if sees_output:
                self._hold_if_backward_is_unseen(module, args[1])
                args = args[0], tensors_in(args[1])
            return hook(module, *args)

        return gated

    def _hold_if_backward_is_unseen(self, module: nn.Module, output: Any) -> None:
        """DeepSpeed gathers for backward when it reaches the output, if it can find the tensors in that."""
        if torch.is_grad_enabled() and not isinstance(output, torch.Tensor) and (output is None or _is_opaque(output)):
            self._hold(iter_params(module, recurse=z3_leaf_module(module)), _STEP)

    def _before_backward_of(self, original: Callable[[nn.Module], None], module: nn.Module) -> None:
        if self._pass == "forward":  # torch.autograd.grad, after which the hooks would miss the real backward pass
            self.hold_all_until_step()
        if _ALL_FOR_STEP not in self._first.ds_active_sub_modules:
            original(module)

    def _after_backward_of(self, original: Callable[[nn.Module], None], module: Any) -> None:
        if self._coordinator._PartitionedParameterCoordinator__active_backward_submodules:
            original(module)

    def name_of(self, parameter: nn.Parameter) -> str:
        """Its name in the model."""
        return self._names[parameter]

    @property
    def is_in_pass(self) -> bool:
        """Whether a forward or backward pass is running."""
        return self._pass is not None

    @contextmanager
    def running(self, kind: str) -> Iterator[None]:
        """A block that is a "forward" or "backward" pass, in which a weight is gathered when it is touched."""
        recorded = overrides.attribute(self, "_is_recorded", torch.is_grad_enabled() or kind == "backward")
        try:
            with overrides.attribute(self, "_pass", kind), recorded, module_stack.unwinding_module_stack():
                yield
        finally:
            held = self._for_forward
            self._for_forward = []
            self.chunk_uses.clear()
            self._let_go(held, _FORWARD)

    def gather_for_pass(self, parameter: Any) -> bool:
        """Gather a weight that a pass touches outside its module. Returns False if no pass is running."""
        if self._pass is None:
            return False
        if not (parameter.ds_persist and parameter.ds_status is ZeroParamStatus.AVAILABLE):
            self.announce(parameter)
        is_recorded = self._is_recorded or torch.is_grad_enabled()  # a use under no_grad hides any later one
        is_recorded &= not self.is_on_trial
        self._hold([parameter], _STEP if is_recorded else _FORWARD)
        self._for_forward += [] if is_recorded else [parameter]
        return True

    def hold_all_until_step(self) -> None:
        """Keep every weight whole, for a graph that is run backward more than once."""
        if _ALL_FOR_STEP not in self._first.ds_active_sub_modules:
            self.announce(self._first)
            self._hold(self._names, _ALL_FOR_STEP)

    @contextmanager
    def holding(self, wanted: Iterable[Any] | None) -> Iterator[None]:
        """Keep these weights whole for a block. With all, the model runs without hooks, and so on any rank alone."""
        held = [p for p in (self._names if wanted is None else wanted) if p in self._names]
        reason = object()
        with ExitStack() as stack:
            stack.callback(self._let_go, held, reason)
            self._hold(held, reason)
            if wanted is None:
                stack.enter_context(_without_hooks(self.hooks))
                stack.enter_context(overrides.attribute(self, "is_whole", True))
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Gather a TransformerEncoder layer by layer. Hooks would keep it off the fused path, whose output differs."""
        with ExitStack() as stack:
            for encoder in (module for module in self._model.modules() if isinstance(module, nn.TransformerEncoder)):
                stack.enter_context(_without_hooks(self.hooks, encoder.layers))
                for module, needed in ((encoder, encoder.layers[0]), *((layer, layer) for layer in encoder.layers)):
                    stack.enter_context(overrides.around_forward(module, self._run_holding, list(needed.parameters())))
            yield

    @contextmanager
    def on_trial(self, kept: Container[nn.Module]) -> Iterator[None]:
        """Gather module by module, unseen by DeepSpeed's hooks. Only the `kept` modules' weights stay for backward.

        Afterwards the same weights are whole as before, since DeepSpeed's record of a pass depends on that.
        """
        reason = object()
        present = [p for p in self._names if p.ds_status is not ZeroParamStatus.NOT_AVAILABLE]
        with ExitStack() as stack:
            for parameter in present:
                set.add(parameter.ds_active_sub_modules, reason)
                stack.callback(parameter.ds_active_sub_modules.discard, reason)
            stack.enter_context(_without_hooks(self.hooks))
            stack.enter_context(self.running("forward"))
            stack.enter_context(overrides.attribute(self, "is_on_trial", True))
            for module in self._model.modules():
                if own := list(module.parameters(recurse=z3_leaf_module(module) and module not in kept)):
                    block = overrides.around_forward(module, self._run_holding, own)
                    stack.enter_context(self.holding(own) if module in kept else block)
            yield

    def _run_holding(self, wanted: list[nn.Parameter], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.announce(wanted[0])
        with self.holding(wanted):
            return forward(*args, **kwargs)

    def _hold(self, wanted: Iterable[Any], reason: object) -> None:
        with raw():
            for parameter in wanted:  # one by one, since NVMe has few buffers
                self._await(parameter)
                parameter.all_gather()
                parameter.ds_active_sub_modules.add(reason)

    def _await(self, parameter: Any) -> None:
        if parameter.ds_status is ZeroParamStatus.INFLIGHT:
            self.hooks.module.ds_inflight_param_registry.pop(parameter).wait()
            draining.await_gathering(self.hooks)

    def _let_go(self, held: Iterable[Any], reason: object) -> None:
        with raw():
            for parameter in held:
                parameter.ds_active_sub_modules.discard(reason)
                if not parameter.ds_active_sub_modules and parameter.ds_status is ZeroParamStatus.AVAILABLE:
                    parameter.partition()

    def keep_edits(self) -> None:
        """Copy what was edited in the weights that are whole into this rank's shards."""
        for parameter in self._names:
            if parameter.ds_status is ZeroParamStatus.AVAILABLE:
                self.keep_edit(parameter)

    def keep_edit(self, parameter: Any, *, surely: bool = False) -> None:
        """Do that for one weight, which is about to be freed."""
        with raw():
            if parameter.ds_status is ZeroParamStatus.AVAILABLE and (surely or parameters.is_edited(parameter)):
                self.edits[parameter] = checksum(parameter)
                self.write(parameter, parameter.data)
            parameters.mark_unedited(parameter)

    def write(self, parameter: Any, whole: torch.Tensor) -> None:
        """Set a weight, which all ranks must do alike. It takes no exchange."""
        if whole.shape != parameter.ds_shape:
            raise RuntimeError(RESIZED.format(self._names[parameter]))
        shard = parameter.ds_tensor
        swapper = parameter.nvme_swapper
        self._await(parameter)
        if shard.status is PartitionedParamStatus.INFLIGHT:
            swapper.synchronize_reads()
        elif shard.status is PartitionedParamStatus.NOT_AVAILABLE:
            swapper.swap_in([parameter], async_op=False)
        first = parameter.partition_numel() * parameter.ds_zero_partition_rank
        own = whole.detach().reshape(-1)[first : first + parameter.partition_numel()]
        shard.data[: len(own)] = own
        if shard.final_location == "nvme":
            swapper.swap_out_and_release([parameter])
        if parameter.ds_status is ZeroParamStatus.AVAILABLE:
            parameter.data = parameter.data.to(shard.dtype).copy_(whole)
        parameter.ds_secondary_tensor = None


def _is_opaque(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple):
        return any(map(_is_opaque, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, torch.Tensor | numbers.Number | str | None)


@contextmanager
def _without_hooks(hooks: Any, root: nn.Module | None = None) -> Iterator[None]:
    """Take stage 3's hooks off every module, or those under `root`, for a block in which their weights are whole."""
    wanted = root and {id(table) for m in root.modules() for table in (m._forward_hooks, m._forward_pre_hooks)}
    tables: dict[int, tuple[Any, dict[int, Any]]] = {}
    handles = [*hooks.forward_hooks, *hooks.backward_hooks, hooks.fwd_pre_hook]
    for handle in handles:
        table = handle.hooks_dict_ref()
        if root is None or id(table) in (wanted or ()):
            tables.setdefault(id(table), (table, dict(table)))
            table.pop(handle.id, None)
    try:
        yield
    finally:
        for table, before in tables.values():
            added = {key: hook for key, hook in table.items() if key not in before}
            table.clear()
            table.update(before | added)


def stop_watching_parameters(block: nn.Module) -> None:
    """Take stage 3's own dicts of parameters out of a block, lest a compiled graph break at each."""
    if isinstance(block._parameters, parameter_offload.ZeROOrderedDict):
        for module in block.modules():
            module._parameters = OrderedDict(module._parameters.items())  # the engine sets an attribute on it


def leave_gathering_to_callbacks() -> None:
    """In the user's callbacks every weight reads whole already. GatheredParameters only says whose edits count."""
    enter = on_raw(GatheredParameters.__enter__)
    leave = on_raw(GatheredParameters.__exit__)

    def begin(context: Any) -> None:
        context.is_idle = context.enabled and in_user_code() and all("ds_gathering" in vars(p) for p in context.params)
        if not context.is_idle:
            enter(context)

    def end(context: Any, *error: Any) -> None:
        if not context.is_idle:
            leave(context, *error)
        elif context.src_rank is not None and error[0] is None:
            Job.latest.access.keep_edits_of(context.src_rank, context.params)  # type: ignore[union-attr]

    GatheredParameters.__enter__ = begin
    GatheredParameters.__exit__ = end

"""Every patch to DeepSpeed, apart from those in `cpu_collectives`. Each names its reason. DeepSpeed 0.20 needs all."""

import bisect
import collections
import dataclasses
import functools
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from deepspeed.runtime import engine as deepspeed_engine
from deepspeed.runtime.zero import (
    GatheredParameters,
    Init,
    parameter_offload,
    partition_parameters,
    partitioned_param_coordinator,
    stage3,
    stage_1_and_2,
)
from deepspeed.runtime.zero import utils as zero_utils
from deepspeed.utils import groups, z3_leaf_module
from fastNLP.core.drivers.torch_driver.utils import _DeepSpeedWrappingModel
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastnlp_ds import overrides
from fastnlp_ds.distributed.job import Job, in_user_code
from fastnlp_ds.nn.moe import MoE
from fastnlp_ds.tensors import is_aliased, map_tensors, on_raw, raw
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.parameters import Idle

RESIZED = (
    "{} has changed its shape, which ZeRO cannot follow. Call trainer.driver.close() first, and build a new Trainer."
)


def _before(owner: Any, name: str, hook: Callable[..., object]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (hook(*args, **kwargs), original(*args, **kwargs))[1])


def patch_process(job: Job) -> None:
    """Apply the patches that are not particular to an engine. Call it once, before DeepSpeed joins the ranks."""
    # On the CPU it would compile a shared-memory operator, which needs a compiler and gains nothing.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    # It would make a second group of all ranks, with a timeout and buffers of its own.
    groups._WORLD_GROUP = groups._WORLD_GROUP or job.mesh.world.group
    for name in ("assert_lst_len_same_as_other_ranks", "get_lst_from_rank0"):  # these run during training
        setattr(zero_utils, name, device_as_local_rank(job)(getattr(zero_utils, name)))
    _see_into_dataclasses()
    for module in (stage_1_and_2, stage3):
        module.count_used_parameters_in_backward = on_plain_tensors(module.count_used_parameters_in_backward)
    _keep_edits()
    _limit_own_linear()
    _pass_over_new_parameters()
    _leave_gathering_to_callbacks()


def device_as_local_rank(job: Job) -> Any:
    """Put the device's index into LOCAL_RANK for a block. Stage 3 reads it there, which is wrong for device=[2, 5]."""
    return overrides.variable("LOCAL_RANK", str(job.local_rank if job.device.index is None else job.device.index))


def is_record(value: Any) -> bool:
    """Whether this is a dataclass instance, in which DeepSpeed finds no tensors."""
    return dataclasses.is_dataclass(value) and not isinstance(value, dict | type)


@functools.cache
def _see_into_dataclasses() -> None:
    """Stage 3 gathers a module's weights for backward when it reaches its outputs, which may be in a dataclass."""
    original = zero_utils.apply_to_tensors_only

    def apply(function: Callable[[torch.Tensor], torch.Tensor], value: Any, warning_msg_fn: Any = None) -> Any:
        return map_tensors(value, function) if is_record(value) else original(function, value, warning_msg_fn)

    zero_utils.apply_to_tensors_only = parameter_offload.apply_to_tensors_only = apply


def on_plain_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a function of DeepSpeed's past our parameter classes, and outside inference mode, lest weights keep it."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with raw():
            if not torch.is_inference_mode_enabled():
                return function(*args, **kwargs)
            with torch.inference_mode(False), torch.no_grad():
                return function(*args, **kwargs)

    return run


@functools.cache
def _keep_edits() -> None:
    """Stage 3 frees a weight whatever was done to it, and fails on one that a block of ours still holds."""
    partition = Init._partition

    def keeping(init: Any, param_list: list[Any], has_been_updated: bool = False, **kwargs: Any) -> None:
        for parameter in param_list:
            if (gathering := vars(parameter).get("ds_gathering")) is None:
                partition(init, [parameter], has_been_updated=has_been_updated, **kwargs)
                continue
            gathering.keep_edit(parameter, surely=has_been_updated)
            if not parameter.ds_active_sub_modules:
                partition(init, [parameter], **kwargs)

    Init._partition, Init._all_gather = on_plain_tensors(keeping), on_plain_tensors(Init._all_gather)


@functools.cache
def _limit_own_linear() -> None:
    """Stage 3 replaces torch's `linear` everywhere, by an autograd function that `__torch_function__` does not see."""
    own = partition_parameters.zero3_linear_wrap

    def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        if torch.compiler.is_compiling():
            return torch._C._nn.linear(input, weight, bias)
        is_held = "ds_id" in vars(weight) and not (isinstance(weight, Idle) or isinstance(bias, Idle) or in_user_code())
        return (own if is_held else torch._C._nn.linear)(input, weight, bias)

    partition_parameters.zero3_linear_wrap = linear
    if nn.functional.linear is own:
        nn.functional.linear = linear


@functools.cache
def _pass_over_new_parameters() -> None:
    """Stage 3 takes every parameter for a sharded one, also those of a head or an adapter that was added since."""

    def sharded(module: Any, recurse: bool = False) -> list[tuple[str, Any]]:
        own = module.named_parameters() if recurse else module._parameters.items()  # the second is much quicker
        return [(name, p) for name, p in (*own, *module.ds_external_parameters()) if hasattr(p, "ds_id")]

    partitioned_param_coordinator.get_all_parameters = sharded


@functools.cache
def _leave_gathering_to_callbacks() -> None:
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

    GatheredParameters.__enter__, GatheredParameters.__exit__ = begin, end


def let_go_of_root(hooks: Any) -> None:
    """Take the model off stage 3's global stack of running modules, which would keep it for ever."""
    stack = parameter_offload.FWD_MODULE_STACK
    stack[:] = [module for module in stack if module is not hooks.module] or [nn.Module()]
    vars(stack[0]).setdefault("_external_params", {})


@contextmanager
def unwinding_module_stack() -> Iterator[None]:
    """Take the modules off that stack that an exception has left on it."""
    depth = len(parameter_offload.FWD_MODULE_STACK)
    try:
        yield
    finally:
        del parameter_offload.FWD_MODULE_STACK[depth:]


def mute_backward_hooks(engine: Any, is_muted: Callable[[], bool]) -> None:
    """Let torch.autograd.grad through. The engine would take it for a backward pass, rescale it, and reduce."""
    for name in ("_backward_prologue", "_backward_prologue_per_tensor"):
        hook = getattr(engine, name)
        setattr(engine, name, lambda *args, hook=hook: None if is_muted() else hook(*args))


class HoldingSlices(_DeepSpeedWrappingModel):  # type: ignore[misc]
    """The engine's module under tensor parallelism, where its slices pass for the weights of one expert."""

    num_experts = 1


def recognising_our_experts() -> AbstractContextManager[None]:
    """Let a new engine take our MoE for its own. It honours expert groups only if it finds such a layer."""
    return overrides.attribute(deepspeed_engine, "MoE", (deepspeed_engine.MoE, MoE, HoldingSlices))


def stop_watching_parameters(block: nn.Module) -> None:
    """Take stage 3's own dicts of parameters out of a block, as a graph would break at each. `Idle` does their job."""
    if isinstance(block._parameters, parameter_offload.ZeROOrderedDict):
        for module in block.modules():
            module._parameters = OrderedDict(module._parameters.items())  # the engine sets an attribute on it


def replace_optimizer(engine: Any, inner: torch.optim.Optimizer) -> None:
    """Put the inner optimizer into an existing engine, wherever DeepSpeed keeps the one that it was given."""
    wrapper = None if engine.optimizer is engine.basic_optimizer else engine.optimizer
    engine.optimizer, engine.basic_optimizer = wrapper or inner, inner
    for owner in filter(None, (wrapper, getattr(wrapper, "optimizer_swapper", None))):
        owner.optimizer, owner.deepspeed_adam_offload = inner, False  # with it, stage 3 calls CPU Adam's own methods


def reduce_those_trained(owner: Any, name: str, is_trained: dict[nn.Parameter, bool]) -> None:
    """Have a method go by `is_trained`, and not by `requires_grad`.

    It would drop what a parameter got before it was frozen, and send one that only some ranks have unfrozen so far.
    """
    original = getattr(owner, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        with attributes.requiring_grad(is_trained):
            return original(*args, **kwargs)

    setattr(owner, name, run)


def copy_shared_gradients(zero: Any) -> None:
    """Copy a gradient whose memory another has too. Stages 1 and 2 reduce it in place if no bucket can hold it."""

    def unshare(parameter: torch.Tensor, _group: int) -> None:
        gradient = parameter.grad
        if gradient is not None and gradient.numel() > zero.reduce_bucket_size and is_aliased(gradient):
            parameter.grad = gradient.clone()

    _before(zero, "reduce_independent_p_g_buckets_and_remove_grads", unshare)


def fill_before_reducing(zero: Any, fill: Callable[[], object]) -> None:
    """Call `fill` before stage 1 reduces. It pairs the gradients that ranks happen to have, and lacks its buckets."""
    _before(zero, "reduce_gradients", lambda **_: (zero.setup_buckets(), fill()))


def divert_gradients(zero: Any, on_gradient: Callable[..., None], on_end: Callable[[], None]) -> Any:
    """Take over stage 2's gradients, which it would reduce as they come. Returns the function that reduces one."""
    reduce, zero.process_gradients = zero.process_gradients, on_gradient
    _before(zero, "overlapping_partition_gradients_reduce_epilogue", on_end)
    return reduce


def offload_gradients_once(zero: Any) -> None:
    """Accumulate stage 2's offloaded gradients in the masters' own, and check them there.

    DeepSpeed keeps a second buffer on the host, and at the step sends each gradient up to the card for its norm, and
    down again. It also waits for the card before each one that it sends down.

    A 16-bit sum that later micro-batches will fetch stays in 16 bits, in the first half of its place. So whatever reads
    that place must first wait for the copies, and then call `zero.widen_sum`.
    """
    accumulate = zero.async_accumulate_grad_in_cpu_via_gpu
    narrow: dict[nn.Parameter, torch.dtype] = {}

    def on_host(parameter: nn.Parameter) -> torch.Tensor:
        group, _, offset, numel = zero.grad_position[zero.get_param_id(parameter)]
        place: torch.Tensor = zero.single_partition_of_fp32_groups[group].grad.view(-1)[offset : offset + numel]
        return place.view(narrow[parameter])[:numel] if parameter in narrow else place

    def send_down(parameter: nn.Parameter) -> None:
        if zero.get_param_id(parameter) not in zero._offload_accumulated_param_ids:
            dtype = zero.get_param_gradient_attribute(parameter).dtype
            if zero.gradient_accumulation_steps == 1 or dtype.itemsize >= zero.master_weights_and_grads_dtype.itemsize:
                zero.async_inplace_copy_grad_to_fp32_buffer_from_gpu(parameter)
                return
            narrow[parameter] = dtype
        accumulate(parameter)

    def widen_sum(parameter: nn.Parameter) -> None:
        if parameter in narrow:
            values = on_host(parameter).clone()
            del narrow[parameter]
            on_host(parameter).copy_(values)

    def check(parameter: nn.Parameter) -> None:
        zero._wait_for_offload_copies()
        widen_sum(parameter)
        norm = torch.linalg.vector_norm(on_host(parameter), dtype=torch.float32)
        zero.norm_for_param_grads[zero.get_param_id(parameter)] = norm
        zero.local_overflow = zero.local_overflow or not norm.isfinite().item()

    _before(zero, "async_inplace_copy_grad_to_fp32_buffer_from_gpu", lambda parameter: narrow.pop(parameter, None))
    zero._get_cpu_offload_accumulator_slice, zero._publish_host_accumulated_grad = on_host, check
    zero.async_accumulate_grad_in_cpu_via_gpu, zero.widen_sum = send_down, widen_sum


def report_moves(zero: Any, hooks: Any, on_move: Callable[[str, Any], None], on_end: Callable[[], None]) -> None:
    """Report each of stage 3's collectives before it starts. It does not check that all ranks are at the same one."""
    _before(hooks, "pre_sub_module_forward_function", functools.partial(on_move, "forward"))
    _before(hooks, "pre_sub_module_backward_function", functools.partial(on_move, "backward"))
    if zero is not hooks:
        _before(zero, "reduce_ready_partitions_and_remove_grads", functools.partial(on_move, "gradient"))
        _before(zero, "overlapping_partition_gradients_reduce_epilogue", on_end)


@contextmanager
def without_hooks(hooks: Any, root: nn.Module | None = None) -> Iterator[None]:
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


def reduce_rnns_in_order(zero: Any, model: nn.Module) -> None:
    """Hold an RNN's gradients until all are there. Stage 3 reduces them as they come, which depends on the lengths."""
    rnns = [[p for p in m.parameters() if p.requires_grad] for m in model.modules() if isinstance(m, nn.RNNBase)]
    rnn_of, waiting = {parameter: rnn for rnn in rnns for parameter in rnn}, set[nn.Parameter]()
    reduce = zero.reduce_ready_partitions_and_remove_grads

    def flush(parameters: Iterable[nn.Parameter] = rnn_of) -> None:
        for parameter in filter(waiting.__contains__, parameters):
            waiting.remove(parameter)
            reduce(parameter)

    def hold(parameter: nn.Parameter) -> None:
        waiting.add(parameter)
        if waiting.issuperset(together := rnn_of.get(parameter, [parameter])):
            flush(together)

    zero.reduce_ready_partitions_and_remove_grads = hold
    _before(zero, "overlapping_partition_gradients_reduce_epilogue", flush)


def reduce_before_second_gradient(zero: Any, parameters: Iterable[nn.Parameter]) -> list[RemovableHandle]:
    """Empty stage 3's bucket when a parameter in it gets another gradient, as from a second reentrant checkpoint."""

    def flush(parameter: nn.Parameter, _: torch.Tensor) -> None:
        with raw():
            for dtype, bucket in zero.ipg_buckets.items() if parameter.grad is not None else ():
                if any(parameter is other for other in bucket.params):
                    zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)

    return [parameter.register_hook(functools.partial(flush, parameter)) for parameter in parameters]


def keep_for_backward(coordinator: Any) -> None:
    """Keep a module's weights during its backward. At stage 3 a recomputation's forward would release them."""
    release = coordinator.release_sub_module

    def release_unless_needed(module: Any, forward: bool = False) -> None:
        if not forward or module.ds_id not in coordinator._PartitionedParameterCoordinator__active_backward_submodules:
            release(module, forward=forward)

    coordinator.release_sub_module = release_unless_needed


def index_reuses(coordinator: Any) -> None:
    """Look up where stage 3 next needs a weight. It scans the rest of the step for each module, in quadratic time."""
    private = "_PartitionedParameterCoordinator__{}".format
    candidates, reach = (
        getattr(coordinator, private(name)) for name in ("params_to_release", "max_reuse_dist_in_numel")
    )

    @functools.cache
    def index(recurse: bool) -> tuple[list[int], dict[int, list[int]]]:
        """How many elements are used before each move of the step, and the moves that use each weight."""
        before, moves = [0], collections.defaultdict(list)
        for move, module in enumerate(getattr(coordinator, private("submodule_order"))):
            used = list(partitioned_param_coordinator.iter_params(module, recurse=recurse))
            before.append(before[-1] + sum(parameter.ds_numel for parameter in used))
            for parameter in used:
                moves[parameter.ds_id].append(move)
        return before, moves

    @functools.cache
    def to_release(module: nn.Module, move: int) -> frozenset[int]:
        before, moves = index(z3_leaf_module(module))

        def is_needed_soon(key: int) -> bool:
            at = bisect.bisect_left(moves[key], move)
            return at < len(moves[key]) and before[moves[key][at]] - before[move] < reach

        with overrides.attribute(coordinator, private("max_reuse_dist_in_numel"), 0):  # which skips its scan
            return frozenset(itertools.filterfalse(is_needed_soon, candidates(module, move)))

    setattr(coordinator, private("params_to_release"), to_release)
    for cached in (index, candidates):  # DeepSpeed clears the cache of `to_release` itself
        _before(coordinator, "_clear_trace_structures", cached.cache_clear)


def reduce_leaves_last(zero: Any) -> None:
    """Reduce a leaf module's gradients once it has them all. Stage 3's hook fires too early if no positional input
    needs a gradient, and never if the output is a dict. The step would get zeros, or the last step's gradients."""
    handles, zero._leaf_module_hooks = zero._leaf_module_hooks, []
    for module, handle in zip(zero.leaf_parameters, handles, strict=True):
        anchor = _Anchor(handle.hooks_dict_ref()[handle.id])
        handle.remove()
        zero._leaf_module_hooks += [
            module.register_forward_pre_hook(anchor.drop),
            module.register_forward_hook(anchor.tie),
        ]


class _Anchor:
    """A node that is older than all of a module's own. Autograd takes the youngest first, so it takes this last."""

    def __init__(self, reduce: Callable[[nn.Module, None, None], None]) -> None:
        self._reduce = reduce
        self._node: torch.Tensor | None = None

    def drop(self, module: nn.Module, inputs: Any) -> None:
        """A module that is called again before backward keeps its first node."""

        def reached(_: torch.Tensor) -> None:
            self._node = None
            self._reduce(module, None, None)

        if self._node is None and torch.is_grad_enabled():
            self._node = next(module.parameters()).new_zeros((), requires_grad=True).clone()
            self._node.register_hook(reached)

    def tie(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        tied: Callable[..., torch.Tensor] = _Tie.apply
        return map_tensors(output, lambda t: tied(t, self._node) if t.requires_grad and self._node is not None else t)


class _Tie(torch.autograd.Function):
    """Passes an output through, and makes the anchor's node a dependency of its gradient."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, node: torch.Tensor) -> torch.Tensor:
        ctx.zero = node.detach()
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, ctx.zero

"""Building a model that no rank could hold whole, with the values that it would have had anyway.

DeepSpeed's zero.Init partitions a module as soon as its constructor returns, so that a parent that initialises its
child's weight silently initialises an empty tensor. Here parameters are partitioned once enough have piled up, and any
torch call that touches one gathers it again. Constructors run on the CPU, on their usual random numbers.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero import Init
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastnlp_ds import overrides
from fastnlp_ds.config.presets import Config
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.nn.embedding import TableWeight
from fastnlp_ds.tensors import is_aliased
from fastnlp_ds.zero import attributes
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.parallel.slices import SliceLayout
from fastnlp_ds.zero.patches.stage3.local_rank import device_as_local_rank
from fastnlp_ds.zero.rounding import Rounding
from fastnlp_ds.zero.views.search import overlapping

_WHOLE_BYTES = 2**26  # of parameters that may be whole at once, besides the one in use
_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "dtype", "device", "layout", "element_size", "__len__"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "is_meta", "is_sparse", "is_floating_point"),
    *("is_complex", "_version", "__hash__"),
}


@contextmanager
def on_each_parameter(function: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Call `function` on each parameter made in a block, even by deepcopy, which a registration hook would miss."""
    original = vars(nn.Parameter)["__new__"]
    thread = threading.get_ident()

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        parameter = original.__func__(cls, *args, **kwargs)
        if threading.get_ident() == thread and not parameter.is_meta:
            function(parameter)
        return parameter

    with overrides.attribute(nn.Parameter, "__new__", staticmethod(new)):
        yield


@contextmanager
def partitioning(job: Job, *, only_stacked: bool = False) -> Iterator[None]:
    """Partition the parameters that are made in a block, apart from any that share memory.

    :param only_stacked: leave whole all but those that have the three dimensions of a stack of experts.
    """
    mode = _Partitioner(job, only_stacked=only_stacked)
    owners: weakref.WeakSet[nn.Module] = weakref.WeakSet()
    # Left alone, Transformers reads the whole checkpoint ahead in threads.
    with (
        overrides.variable("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        register_module_parameter_registration_hook(lambda module, *_: owners.add(module)),
        on_each_parameter(mode.made),
        mode,
    ):
        yield
    whole = [*mode.whole_parameters(), *(buffer for module in owners for buffer in module.buffers(recurse=False))]
    mode.partition(everything=True, spare={id(tensor) for each in overlapping(whole) for tensor in each})
    for module in owners:
        module.register_forward_pre_hook(_refuse_to_run)


def _refuse_to_run(module: nn.Module, _: Any) -> None:
    if any(is_waiting(p) and vars(p)["ds_status"].name != "AVAILABLE" for p in module.parameters(recurse=False)):
        raise RuntimeError(
            f"This {type(module).__name__} was built under sharded_init, and has no weights until a Trainer or "
            f"Evaluator takes its model. Build a teacher outside the block, or make it a frozen part of the model."
        )


class _Partitioner(TorchFunctionMode):
    """Partitions new parameters as they pile up, and gathers any that a torch call touches."""

    def __init__(self, job: Job, *, only_stacked: bool) -> None:
        super().__init__()
        self._only_stacked = only_stacked
        with device_as_local_rank(job):
            self._init = Init(remote_device=CPU, dtype=torch.float32, mem_efficient_linear=False)
        self._whole: list[tuple[weakref.ref[nn.Parameter], int]] = []

    def made(self, parameter: nn.Parameter) -> None:
        if isinstance(parameter, TableWeight):  # which has its own way of being split
            return
        with torch._C.DisableTorchFunction():
            if parameter.ndim == 3 or not self._only_stacked:
                self._make_room()
                self._whole.append((weakref.ref(parameter), parameter.nbytes))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__, "__name__", "") if func.__name__ in ("__get__", "__set__") else func.__name__
        touched = [] if name in _NO_VALUES else [leaf for leaf in tree_leaves((args, kwargs)) if is_waiting(leaf)]
        if touched:
            _agree(("gather", [vars(parameter)["ds_id"] for parameter in touched]))
            self._make_room(spare=tree_leaves((args, kwargs)))
        for parameter in dict.fromkeys(touched):
            device = parameter.device
            _make_whole(parameter)
            parameter.data = parameter.data.to(device)
            self._whole.append((weakref.ref(parameter), parameter.nbytes))
        return func(*args, **(kwargs or {}))

    def whole_parameters(self) -> list[nn.Parameter]:
        return [parameter for reference, _ in self._whole if (parameter := reference()) is not None]

    def _make_room(self, spare: list[Any] | None = None) -> None:
        if sum(num_bytes for _, num_bytes in self._whole) > _WHOLE_BYTES:
            self.partition(everything=False, spare={id(value) for value in spare or []})

    def partition(self, *, everything: bool, spare: set[int]) -> None:
        parameters = [reference() for reference, _ in self._whole]
        # Another tensor on the same memory could still write to it, and that would be lost.
        own = [None if p is None else id(p) in spare or (not everything and is_aliased(p)) for p in parameters]
        _agree(("partition", [num_bytes for _, num_bytes in self._whole]))
        flags = collectives.gather(own)
        kept = []
        for parameter, entry, busy in zip(parameters, self._whole, zip(*flags, strict=True), strict=True):
            if parameter is None or None in busy:
                continue
            if any(busy):
                kept.append(entry)
            elif parameter.is_floating_point():
                device = parameter.device
                shape = parameter.shape
                parameter.data = parameter.data.contiguous()
                self._init._convert_to_zero_parameters([parameter])
                # It keeps its shape, for code that groups parameters by it, and reads as NaN, so that misuse shows.
                parameter.data = torch.full((), torch.nan, dtype=parameter.dtype, device=device).expand(shape)
                vars(parameter)[_WAITING] = parameter._version
        self._whole = kept


def _agree(value: Any) -> None:
    if consistency.compare("a weight under sharded_init", value).differing:
        raise ValueError(
            "The ranks are building different models, or one reads a weight alone. Under sharded_init all must run "
            "the same code."
        )


_WAITING = "ds_waiting_at_version"


def is_waiting(value: Any) -> bool:
    """Whether this is a parameter that was partitioned here, and is in no engine yet."""
    return isinstance(value, nn.Parameter) and _WAITING in vars(value)


def _make_whole(parameter: Any) -> None:
    parameter.data = torch.empty(0, dtype=parameter.ds_tensor.dtype, device=parameter.device)
    parameter.all_gather()
    attributes.strip_parameter(parameter)


def check_untouched(model: nn.Module) -> None:
    """Raise if a parameter was changed after `sharded_init` had partitioned it."""
    for name, parameter in model.named_parameters():
        if not (is_waiting(parameter) and parameter.numel()):  # GatheredParameters leaves it empty, and keeps edits
            continue
        values = parameter.detach() if any(parameter.stride()) else parameter.detach().as_strided([1], [1])
        if parameter._version != vars(parameter)[_WAITING] or not values.isnan().all():
            raise ValueError(f"{name} was changed after sharded_init ended, and that is lost. Change it in the block.")


def is_partitioned(model: nn.Module) -> bool:
    """Whether `sharded_init`, DeepSpeed's zero.Init or a stage 3 engine has partitioned any of its parameters."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def is_partitioned_by_user(model: nn.Module) -> bool:
    """Whether that was not `sharded_init`."""
    return any(hasattr(parameter, "ds_id") and not is_waiting(parameter) for parameter in model.parameters())


def cut_one_by_one(
    model: nn.Module, job: Job, slices: Mapping[nn.Parameter, SliceLayout], *, shards_weights: bool
) -> Iterator[nn.Parameter]:
    """Yield each parameter once it has what this rank holds at stage 0. No two that are cut are whole at once."""
    for hooks in (module._forward_pre_hooks for module in model.modules()):
        for key in [key for key, hook in hooks.items() if hook is _refuse_to_run]:
            del hooks[key]
    for parameter in model.parameters():
        is_same_everywhere = is_waiting(parameter)
        if is_same_everywhere:
            layout = layout_of(parameter)
            _make_whole(parameter)
            layout.attach()
        if part := slices.get(parameter):
            whole = parameter.data if is_same_everywhere else collectives.from_rank_zero(parameter.data, job.device)
            part.cut(whole, shards_weights=shards_weights)
            del whole
        yield parameter


def hand_over(
    model: nn.Module, config: Config, rounding: Rounding, job: Job, slices: Mapping[nn.Parameter, SliceLayout]
) -> None:
    """Round and partition a model for stage 3, a parameter at a time. The engine would move all of it to the device."""
    if is_partitioned_by_user(model):
        return
    with device_as_local_rank(job):
        init = Init(module=nn.Module(), config_dict_or_path=config, dtype=rounding.dtype)
    place = init.remote_device
    for parameter in cut_one_by_one(model, job, slices, shards_weights=True):
        rounding.cast(parameter, shards_weights=True)
        stays_on_host = place == "nvme" and parameter.dtype != rounding.dtype  # the disk's buffers have one type
        with overrides.attribute(init, "remote_device", CPU if stays_on_host else place):
            init._convert_to_zero_parameters([parameter])

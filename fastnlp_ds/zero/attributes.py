"""The attributes that DeepSpeed attaches to modules and parameters: reading them, and removing them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from fastnlp_ds.authorship import package_of

RESIZED = (
    "{} has changed its shape, which ZeRO cannot follow. Call trainer.driver.close() first, and build a new Trainer."
)
_FOR_COPIES = ("__deepcopy__", "__reduce_ex__")
_MODULE_MARKS = {"pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt", "all_parameters", *_FOR_COPIES}
_MODULE_MARKS |= {"_external_params", "_original_parameters"}
_OF_OPTIMIZER = ("_z3_optimizer", "_zero_optimizer", "_hp_mapping", "_dp_group", "_index_in_param_group", "grad_accum")
_PARAMETER_MARKS = {"param_idx_in_group", "is_external_param", "nvme_swapper", "allreduce", "group_name", *_FOR_COPIES}
_PARAMETER_MARKS |= {*_OF_OPTIMIZER, "to"}


def shape_of(parameter: torch.Tensor) -> torch.Size:
    """The shape of a parameter before ZeRO shards it. Under tensor parallelism that is the shape of its slice."""
    shape = vars(parameter).get("ds_shape")
    return parameter.shape if shape is None else shape


def shard_of(parameter: torch.Tensor) -> torch.Tensor:
    """The tensor that holds this rank's part of a parameter."""
    return getattr(parameter, "ds_tensor", parameter)


@contextmanager
def requiring_grad(flags: Mapping[nn.Parameter, bool]) -> Iterator[None]:
    """Set `requires_grad` for a block. DeepSpeed goes by it to tell which parameters it trains."""
    changed = [parameter for parameter, flag in flags.items() if parameter.requires_grad != flag]
    try:
        for parameter in changed:
            parameter.requires_grad_(flags[parameter])
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not flags[parameter])


def is_module_mark(name: str) -> bool:
    """Whether an engine has attached this attribute to a module."""
    return name.startswith("ds_") or name in _MODULE_MARKS


def is_parameter_mark(name: str, value: object) -> bool:
    """Whether an engine has attached this attribute to a parameter."""
    return name.startswith("ds_") or name in _PARAMETER_MARKS or package_of(value) == "deepspeed"


def strip(root: nn.Module, *, keep_shards: bool = False) -> None:
    """Remove them from a model, or a later engine would take it for one of its own. Its parameters may stay sharded."""
    for module in root.modules():
        if isinstance(module._parameters, dict):  # a TorchScript module's is not
            module._parameters = dict(module._parameters.items())
        for name in list(filter(is_module_mark, vars(module))):
            del vars(module)[name]
    for parameter in root.parameters():
        forget_optimizer(parameter)
        if not keep_shards:
            strip_parameter(parameter)


def forget_optimizer(parameter: nn.Parameter) -> None:
    """Remove those of a parameter's that lead to DeepSpeed's optimizer."""
    for name in _OF_OPTIMIZER:
        vars(parameter).pop(name, None)


def strip_parameter(parameter: nn.Parameter) -> None:
    """Remove them from one parameter."""
    for name in [name for name, value in vars(parameter).items() if is_parameter_mark(name, value)]:
        del vars(parameter)[name]

"""Removing what DeepSpeed attached to modules and parameters, by which a later engine would take them for its own."""

from torch import nn

_MODULE_MARKS = {
    "pre_bwd_fn",
    "post_bwd_fn",
    "applied_pre_backward_ref_cnt",
    "_external_params",
    "_original_parameters",
}
_PARAMETER_MARKS = {
    *("_z3_optimizer", "_zero_optimizer", "_hp_mapping", "_dp_group", "_index_in_param_group"),
    *("grad_accum", "param_idx_in_group", "is_external_param", "nvme_swapper", "allreduce", "group_name"),
}


def strip(root: nn.Module) -> None:
    for module in root.modules():
        module._parameters = dict(module._parameters)
        for name in [name for name in vars(module) if name.startswith("ds_") or name in _MODULE_MARKS]:
            del vars(module)[name]
    for parameter in root.parameters():
        strip_parameter(parameter)


def strip_parameter(parameter: nn.Parameter) -> None:
    for name, value in list(vars(parameter).items()):
        origin = getattr(value, "__module__", None) or ""
        if name.startswith("ds_") or name in _PARAMETER_MARKS or origin.startswith("deepspeed"):
            del vars(parameter)[name]

"""Which keys a DeepSpeed config may hold. DeepSpeed itself ignores misspelt ones."""

import re
import typing
from collections.abc import Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from fastnlp_ds.config import unknown_keys
from fastnlp_ds.config.files import check_size
from fastnlp_ds.config.presets import AUTO, Config
from fastnlp_ds.messages import listed, warn_once

# A type stands for a value, and a dict for a section.
_KEYS: dict[str, Any] = {
    "train_batch_size": int,
    "train_micro_batch_size_per_gpu": int,
    "gradient_accumulation_steps": int,
    "gradient_clipping": float,
    "gradient_predivide_factor": float,
    "gradient_allreduce_op": str,
    "communication_data_type": str,
    "seq_parallel_communication_data_type": str,
    "steps_per_print": int,
    "vocabulary_size": int,
    "log_level": str,
    **dict.fromkeys(
        [
            "dataloader_drop_last",
            "deterministic_mode",
            "disable_allgather",
            "disable_python_gc",
            "dump_state",
            "managed_gradient_accumulation",
            "memory_breakdown",
            "prescale_gradients",
            "use_data_before_expert_parallelism",
            "wall_clock_breakdown",
            "zero_allow_untested_optimizer",
            "zero_force_ds_cpu_optimizer",
        ],
        bool,
    ),
    "optimizer": {"type": str, "params": dict, "legacy_fusion": bool},
    "scheduler": {"type": str, "params": dict},
    "data_types": {"grad_accum_dtype": str, "param_dtype": str, "buffer_dtype": str, "keep_in_fp32_modules": object},
    "torch_autocast": {"enabled": bool, "dtype": str, "lower_precision_safe_modules": object},
    "aio": {
        **dict.fromkeys(["block_size", "queue_depth", "intra_op_parallelism"], int),
        **dict.fromkeys(["single_submit", "overlap_events", "use_gds"], bool),
    },
    "activation_checkpointing": {
        **dict.fromkeys(["partition_activations", "contiguous_memory_optimization", "cpu_checkpointing"], bool),
        **dict.fromkeys(["synchronize_checkpoint_boundary", "profile"], bool),
        "number_checkpoints": int,
    },
    "flops_profiler": {
        **dict.fromkeys(["profile_step", "module_depth", "top_modules"], int),
        **dict.fromkeys(["enabled", "detailed"], bool),
        "recompute_fwd_factor": float,
        "output_file": str,
    },
    "sequence_parallel_size": int,
    "tensor_parallel": dict,
    "expert_parallel": dict,
    "compile": dict,
    "timers": {"throughput": {"enabled": bool, "synchronized": bool}},
}
# The sections whose keys come from DeepSpeed's own models.
_MODELLED = ("zero_optimization", "fp16", "bf16", "comms_logger", "tensorboard", "wandb", "csv_monitor", "comet")

# Those that DeepSpeed itself does not get.
AS_OPTIONS = ("sequence_parallel_size", "tensor_parallel", "expert_parallel", "compile")
_REMOVED = "DeepSpeed has removed it"
_OTHER_PARALLELISM = "the Trainer runs ZeRO, sequence_parallel, tensor_parallel and expert_parallel only"
_OWN_CHECKPOINTS = "fastnlp_ds writes its own checkpoints"
_USE_PRECISION = "use deepspeed_kwargs={'precision': 'bf16-mixed'} or 'fp16-mixed' for mixed precision"
_INEXACT = "it would not compute what PyTorch computes"
# Dropped when switched off, and refused otherwise.
UNSUPPORTED = {
    "amp": _USE_PRECISION,
    **dict.fromkeys(["nebula", "compression_training", "quantize_training", "sparse_gradients"], _REMOVED),
    **dict.fromkeys(["eigenvalue", "sparse_attention", "elasticity", "graph_harvesting"], _REMOVED),
    **dict.fromkeys(["curriculum_learning", "progressive_layer_drop"], _REMOVED),
    **dict.fromkeys(["pipeline", "hybrid_engine", "data_parallel_size"], _OTHER_PARALLELISM),
    **dict.fromkeys(["checkpoint", "datastates_ckpt"], _OWN_CHECKPOINTS),
    **dict.fromkeys(["quantization", "weight_quantization", "data_efficiency"], _INEXACT),
    **dict.fromkeys(["low_precision", "hifloat8"], _INEXACT),
    "autotuning": "it takes the training loop away from the Trainer",
    **dict.fromkeys(["zero_optimization.zenflow", "zero_optimization.reflow"], _INEXACT),
    **dict.fromkeys(["fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads"], _INEXACT),
    "bf16.bf16_optimizer_states": _INEXACT,
    "zero_optimization.offload_optimizer.super_offload": "it replaces the optimizer",
    "zero_optimization.legacy_stage1": _REMOVED,
}
TOP_LEVEL_KEYS = frozenset([*_KEYS, *_MODELLED, *(key for key in UNSUPPORTED if "." not in key)])

_RENAMED = {"bfloat16": "bf16", "aio.thread_count": "intra_op_parallelism"}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    dict: "a section of keys",
}


def checked_copy(config: Mapping[str, Any]) -> Config:
    """A deep copy with one spelling for each key and value. Raises one error that lists all that is wrong."""
    check_size(config, "The DeepSpeed config")
    schema, _ = _schema()
    problems: list[str] = []
    copy = _checked_section(config, schema, "", problems)
    _modernise_offload(copy.get("zero_optimization", {}))
    for name in ("optimizer", "scheduler"):
        if "params" in copy.get(name, {}):
            copy[name]["params"] = _with_numbers(copy[name]["params"])
    problems += _lift_clipping(copy)
    if problems:
        raise ValueError(listed("The DeepSpeed config has several problems:", problems))
    return copy


@cache
def _schema() -> tuple[dict[str, Any], dict[str, str]]:
    from deepspeed.comm.config import CommsLoggerConfig
    from deepspeed.monitor.config import CometConfig, CSVConfig, TensorBoardConfig, WandbConfig
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    aliases = dict(_RENAMED)

    def describe(annotation: Any, path: str) -> Any:
        kind = next((a for a in typing.get_args(annotation) if type(None) in typing.get_args(annotation)), annotation)
        if not hasattr(kind, "model_fields"):
            return next((t for t in (bool, int, float) if isinstance(kind, type) and issubclass(kind, t)), object)
        fields = kind.model_fields.items()
        aliases.update({f"{path}.{name}": field.alias for name, field in fields if field.alias})
        return {field.alias or name: describe(field.annotation, f"{path}.{name}") for name, field in fields}

    models = (DeepSpeedZeroConfig, DeepSpeedFP16Config, DeepSpeedBF16Config, CommsLoggerConfig)
    monitors = (TensorBoardConfig, WandbConfig, CSVConfig, CometConfig)
    modelled = {key: describe(model, key) for key, model in zip(_MODELLED, models + monitors, strict=True)}
    return _KEYS | modelled, aliases


def _checked_section(given: Mapping[str, Any], schema: dict[str, Any], prefix: str, problems: list[str]) -> Config:
    root, aliases = _schema()
    result: Config = {}
    for spelling, value in given.items():
        key = aliases.get(f"{prefix}{spelling}", spelling)
        path = f"{prefix}{key}"
        if path in AS_OPTIONS and not _switched_on(value):
            continue
        if path in UNSUPPORTED:
            if _switched_on(value):
                problems.append(f"The config key {path!r} is not supported: {UNSUPPORTED[path]}. Remove it.")
        elif key not in schema:
            matters, hint = unknown_keys.judge(prefix, str(key), value, schema, root)
            is_off = given.get("enabled") is False
            if matters and _switched_on(value) and not is_off:
                problems.append(f"Unknown config key {path!r}. {hint}")
            else:
                warn_once(f"The config key {path!r} is unknown, and is ignored. {hint}".rstrip())
        elif key in result:
            problems.append(f"The config gives {path!r} under two spellings. Keep one.")
        elif value is None:
            continue
        elif isinstance(schema[key], dict) and isinstance(value, Mapping):
            result[key] = _checked_section(value, schema[key], f"{path}.", problems)
        else:
            kind = dict if isinstance(schema[key], dict) else schema[key]
            try:
                result[key] = _converted(value, kind)
            except (ValueError, TypeError, OverflowError):
                problems.append(f"The config key {path!r} must be {_TYPE_NAMES[kind]}, not {value!r}.")
    return result


def _switched_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _switched_on(value["enabled"]) if "enabled" in value else any(map(_switched_on, value.values()))
    return bool(value) and value != AUTO


def _converted(value: Any, kind: type) -> Any:
    if kind is dict and not isinstance(value, Mapping):
        raise TypeError
    if kind in (dict, object) or value == AUTO:
        return _plain_copy(value)
    if kind is bool:
        return ["false", "true", "0", "1"].index(str(value).lower()) % 2 == 1
    if kind is str:
        if not isinstance(value, str | PurePath):
            raise TypeError
        return str(value)
    number = float(value)
    if isinstance(value, bool) or number != number or (kind is int and not number.is_integer()):
        raise ValueError
    return value if type(value) is kind else kind(number)


def _plain_copy(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_copy(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value


def _with_numbers(value: Any) -> Any:
    """Parameters without comments, in which strings such as "0.0002" and "false" are what they spell."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items() if not str(key).startswith("_")}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value.strip()):
        return int(value) if value.strip().isdigit() else float(value)
    return value


def _lift_clipping(config: Config) -> list[str]:
    """Older configs clip by the optimizer's `max_grad_norm`."""
    norm = config.get("optimizer", {}).get("params", {}).pop("max_grad_norm", None)
    stated = config.get("gradient_clipping")
    if norm in (None, 0, AUTO):
        return []
    if type(norm) not in (int, float):
        return [f"The config key 'optimizer.params.max_grad_norm' must be a number, not {norm!r}."]
    if stated not in (None, 0, AUTO, norm):
        return [f"The config has gradient_clipping {stated}, and optimizer.params.max_grad_norm {norm}. Keep one."]
    config["gradient_clipping"] = float(norm)
    return []


def _modernise_offload(zero: Config) -> None:
    pinned = zero.pop("cpu_offload_use_pin_memory", AUTO)
    for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
        if zero.pop(old, False) is True:
            zero.setdefault(new, {"device": "cpu", "pin_memory": pinned})

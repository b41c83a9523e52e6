"""From a strategy, the user's config and the Trainer's arguments to the one config that DeepSpeed gets."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from deepspeed.runtime.config import DeepSpeedConfig

from fastnlp_ds.config.files import read_config
from fastnlp_ds.config.options import AUTO_STRATEGY, Options
from fastnlp_ds.config.presets import AUTO, Config, ModelSize, Strategy, preset, sized_values, strategy_named
from fastnlp_ds.config.schedule import fill_optimizer, fill_scheduler, optimizer_recipe
from fastnlp_ds.config.schema import AS_OPTIONS, checked_copy
from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.messages import listed, suggestion

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
AUTOCAST = "torch_autocast"
_MIXED = {"bf16-mixed": "bfloat16", "fp16-mixed": "float16"}
OFFLOADS = ("offload_optimizer", "offload_param")
DTYPES |= dict.fromkeys(_MIXED, torch.float32)  # of the weights
_ZERO = "zero_optimization"
_BATCH_KEYS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size")
_EASILY_MISSPELT = (  # keys of sections whose other keys are ignored
    ("tensor_parallel", "autotp_size", 0.8),
    ("expert_parallel", "autoep_size", 0.7),
    ("expert_parallel", "enabled", 0.7),
)
_AUTOEP_ROUTING = {  # with the values that change nothing
    **dict.fromkeys(["route_norm", "score_apply", "score_func", "top_k", "routed_scaling_factor", "expert_activation"]),
    **dict.fromkeys(["num_expert_groups", "num_limited_groups", "load_balance_coeff"]),
    **dict.fromkeys(["route_scale", "expert_tensor_parallel_size"], 1),
}


@dataclass(frozen=True, kw_only=True)
class Run:
    """What the Trainer states. None and the defaults state nothing."""

    training: bool | None = True  # None: only if there is an optimizer, here or in the config
    optimizer: Any = None  # one, or several with their `param_groups` joined
    batch_size: int | None = None  # of one replica
    global_batch_size: int | None = None  # if the loader's batches are for all replicas, which split each
    accumulation_steps: int = 1
    num_batches: int | None = None
    fp16: bool = False
    max_grad_norm: float | None = None
    scheduler_callback: str | None = None


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The number and kind of the ranks."""

    world_size: int
    accelerator: Accelerator


def _user_config(options: Options) -> Config:
    source = options.config or {}
    return checked_copy(source if isinstance(source, Mapping) else read_config(source))


def with_config_keys(options: Options, world_size: int) -> Options:
    """The options, with the split and the compilation that their config asks for. Raises if the ranks cannot split."""
    given = _user_config(options)
    for section, meant, likeness in _EASILY_MISSPELT:
        for key in difflib.get_close_matches(meant, set(given.get(section, {})), 1, likeness):
            if key != meant:
                raise ValueError(f"Unknown config key '{section}.{key}'. Did you mean {meant!r}?")
    sizes = {
        "sequence_parallel": ("sequence_parallel_size", given.get("sequence_parallel_size")),
        "tensor_parallel": ("tensor_parallel.autotp_size", given.get("tensor_parallel", {}).get("autotp_size")),
        "expert_parallel": ("expert_parallel.autoep_size", _autoep_size(given.get("expert_parallel", {}))),
    }
    for name, (key, size) in sizes.items():
        if size in (None, 0, 1, AUTO):
            continue
        if type(size) is not int or size < 1:
            raise ValueError(f"The config key {key!r} must be a number of ranks, not {size!r}.")
        if getattr(options, name) not in (getattr(Options, name), size):
            raise ValueError(f"{name} is {getattr(options, name)}, and the config's {key} {size}. Keep one.")
        options = replace(options, **dict[str, Any]({name: size}))
    options.check_split(world_size)
    return replace(options, compile=options.compile or "compile" in given)


def _autoep_size(section: Config) -> Any:
    """The size in a section for AutoEP, if that is enabled. Raises if it asks for other routing than the model's."""
    if str(section.get("enabled")).lower() not in ("true", "1"):
        return None
    for key, usual in _AUTOEP_ROUTING.items():
        if section.get(key) not in (None, AUTO, usual):
            raise ValueError(
                f"The config key 'expert_parallel.{key}' is not supported: the model keeps its own router and "
                f"experts, and only autoep_size says how they are spread. Remove it."
            )
    return section.get("autoep_size")


def stated_stage(options: Options) -> int | None:
    """The stage that the options name, or None if strategy="auto" is to choose."""
    given = _user_config(options)
    if options.strategy == AUTO_STRATEGY and given.get(_ZERO, {}).get("stage", AUTO) == AUTO:
        return None
    return _strategy(options.strategy, given, []).stage


def resolve(options: Options, run: Run, size: ModelSize, hardware: Hardware) -> tuple[Config, list[str]]:
    """The config, and log lines on what was changed. Only `nvme_path` may still be "auto"."""
    given = {key: value for key, value in _user_config(options).items() if key not in AS_OPTIONS}
    notes: list[str] = []
    strategy = _strategy(options.strategy, given, notes)
    if run.training is None:
        run = replace(run, training="optimizer" in given)
    if not run.training:
        given = {key: value for key, value in given.items() if key not in ("optimizer", "scheduler")}
        # Without an optimizer, stages 1 and 2 have nothing to partition.
        strategy = replace(strategy, offload_optimizer=None) if strategy.stage == 3 else Strategy(0)
    config = _merged(preset(strategy), given)
    zero = config[_ZERO]
    zero["stage"] = strategy.stage
    for section in OFFLOADS:
        if getattr(strategy, section) is None:
            zero.pop(section, None)

    conflicts = _settle_precision(config, options.precision, run.fp16)
    conflicts += _settle_batch(config, run, hardware.world_size // options.ranks_per_batch)
    conflicts += _settle_clipping(config, run.max_grad_norm)
    conflicts += _settle_schedule(config, run)
    conflicts += _settle_offload_dir(config, options, notes)
    if conflicts:
        raise ValueError(listed("The Trainer's arguments and the DeepSpeed config conflict:", conflicts))

    sized = sized_values(size, strategy, world_size=hardware.world_size, accelerator=hardware.accelerator)
    _fill_auto_values(config, {f"{_ZERO}.{path}": value for path, value in sized.items()})
    weights_precision = "fp32" if AUTOCAST in config else precision_of(config)
    _make_exact(config, options, sized, weights_precision, notes)
    _check(config, weights_precision)
    return config, notes


def reconcile(built: Config, options: Options, run: Run, world_size: int) -> Config:
    """The config of an engine that already exists, with what the Trainer can still add to it."""
    config = dict(built)
    precision = precision_of(built)
    differing = []
    if run.fp16 and precision not in ("fp16", "fp16-mixed"):
        differing.append("Trainer(fp16=True)")
    if options.precision not in (None, precision):
        differing.append(f"precision={options.precision!r}")
    conflicts = [f"precision: the engine runs in {precision}, and {who} cannot change that." for who in differing]
    if run.training:
        steps = built.get("gradient_accumulation_steps")
        if steps is not None:  # the batch size only feeds the engine's reports, and a lone step states nothing
            config = {key: value for key, value in built.items() if key not in _BATCH_KEYS}
            if steps > 1:
                config["gradient_accumulation_steps"] = steps
        elif "train_batch_size" not in built:
            del config["train_micro_batch_size_per_gpu"]
        conflicts += _settle_batch(config, run, world_size)
    else:
        config = {**dict.fromkeys(_BATCH_KEYS, 1), **config}
    conflicts += _settle_clipping(config, run.max_grad_norm)
    if "scheduler" in built and run.scheduler_callback:
        conflicts.append(f"schedule: both {run.scheduler_callback} and the config's scheduler set the rate.")
    if conflicts:
        raise ValueError(listed("The Trainer's arguments and the engine's config conflict:", conflicts))
    return config


def precision_of(config: Config) -> str:
    """The name of a config's precision."""
    enabled = [name for name in ("bf16", "fp16") if config.get(name, {}).get("enabled") is True]
    return enabled[0] if enabled else _autocast_precision(config)


def _autocast_precision(config: Config) -> str:
    section = config.get(AUTOCAST, {})
    dtype = str(section.get("dtype", "float16")).removeprefix("torch.")
    return ("bf16-mixed" if dtype.startswith("b") else "fp16-mixed") if section.get("enabled") is True else "fp32"


def nvme_sections(config: Config) -> list[Config]:
    """The offload sections of a config that use NVMe."""
    sections = (config[_ZERO].get(name, {}) for name in OFFLOADS)
    return [section for section in sections if section.get("device") == "nvme"]


def _strategy(name: str | None, given: Config, notes: list[str]) -> Strategy:
    strategy = strategy_named("deepspeed" if name in (None, AUTO_STRATEGY) else name)
    zero = given.get(_ZERO, {})
    stage = zero.get("stage", AUTO)
    if stage not in (AUTO, 0, 1, 2, 3):
        raise ValueError(f"zero_optimization.stage must be 0, 1, 2 or 3, not {stage!r}.")
    if stage not in (AUTO, strategy.stage):
        strategy = Strategy(stage)
        if name is not None:
            notes.append(f"The config names ZeRO stage {stage}, which replaces strategy {name!r}.")
    devices = ("none", "cpu", "nvme")
    for section in OFFLOADS:
        device = zero.get(section, {}).get("device", AUTO)
        if device not in (AUTO, *devices):
            raise ValueError(f"Unknown {_ZERO}.{section}.device {device!r}. {suggestion(device, devices)}")
        if device == AUTO:
            continue
        lowest_stage = 3 if device == "nvme" or section == "offload_param" else 1
        if device != "none" and strategy.stage < lowest_stage:
            raise ValueError(
                f"{_ZERO}.{section} to {device!r} does nothing at ZeRO stage {strategy.stage}. "
                f"Use stage {lowest_stage}, or remove it."
            )
        change: dict[str, Any] = {section: None if device == "none" else device}
        strategy = replace(strategy, **change)
    return strategy


def _merged(base: Config, over: Config) -> Config:
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = _merged(base[key], value)
        elif value != AUTO or key not in base:
            result[key] = value
    return result


def _settle_precision(config: Config, option: str | None, fp16: bool) -> list[str]:
    enabled = {name: config[name]["enabled"] for name in ("bf16", "fp16")}
    claims = {f"the config's {name}.enabled": name for name, value in enabled.items() if value is True}
    autocast = _autocast_precision(config)
    if autocast != "fp32":
        claims[f"the config's {AUTOCAST}"] = autocast
    if fp16 and "fp16-mixed" not in (option, autocast):
        claims["Trainer(fp16=True)"] = "fp16"
    if option:
        claims[f"precision={option!r}"] = option
    precision = next(iter(claims.values()), "fp32")
    for name in enabled:
        config[name]["enabled"] = name == precision
    config.pop(AUTOCAST, None)
    if precision in _MIXED:
        config[AUTOCAST] = {"enabled": True, "dtype": _MIXED[precision]}
    if len(set(claims.values())) > 1:
        return ["precision: " + ", but ".join(f"{who} means {name}" for who, name in claims.items()) + ". Keep one."]
    if enabled.get(precision) is False:
        return [f"precision: {next(iter(claims))}, but the config has {precision}.enabled false. Write 'auto' there."]
    return []


def _settle_batch(config: Config, run: Run, world_size: int) -> list[str]:
    keys = _BATCH_KEYS
    stated = {key: config[key] for key in keys if config.get(key, AUTO) != AUTO and run.training}
    conflicts = [f"{key} must be at least 1, not {value}." for key, value in stated.items() if value < 1]
    if run.accumulation_steps < 1:
        conflicts.append(f"accumulation_steps must be at least 1, not {run.accumulation_steps}.")
    if conflicts:
        return conflicts
    micro, steps, total = (stated.get(key) for key in keys)
    if micro and run.batch_size and micro != run.batch_size:
        conflicts.append(
            f"batch size: the dataloader has {run.batch_size}, and the config's {keys[0]} {micro}. Write 'auto' there."
        )
    if steps and run.accumulation_steps not in (1, steps):
        conflicts.append(
            f"accumulation: the Trainer has accumulation_steps={run.accumulation_steps}, and the config's {keys[1]} "
            f"{steps}. Keep one."
        )
    steps = steps or (run.accumulation_steps if run.accumulation_steps > 1 else None)
    micro = run.batch_size or micro or max(1, (total or 1) // (world_size * (steps or 1)))
    steps = steps or max(1, (total or 1) // (world_size * micro))
    if total and total != micro * steps * world_size:
        conflicts.append(
            f"train_batch_size is {total} in the config, but {micro} samples x {steps} accumulation step(s) x "
            f"{world_size} rank(s) make {micro * steps * world_size}. Write 'auto' there."
        )
    config.update(zip(keys, (micro, steps, micro * steps * world_size), strict=True))
    return conflicts


def _settle_clipping(config: Config, max_grad_norm: float | None) -> list[str]:
    stated = config.get("gradient_clipping", 0.0)
    config["gradient_clipping"] = float(stated or max_grad_norm or 0.0)
    if stated < 0:
        return [f"gradient_clipping must be positive, or 0 for none, not {stated}."]
    if stated and max_grad_norm and stated != max_grad_norm:
        return [
            f"clipping: TorchGradClipCallback has {max_grad_norm}, and the config's gradient_clipping {stated}. "
            f"Keep one."
        ]
    return []


def _settle_schedule(config: Config, run: Run) -> list[str]:
    conflicts = fill_optimizer(config["optimizer"], run.optimizer) if "optimizer" in config else []
    if run.training and run.optimizer is None and "optimizer" not in config:
        conflicts.append("There is no optimizer. Pass one as `optimizers`, or name one in the config's 'optimizer'.")
    elif "scheduler" in config:
        if run.scheduler_callback:
            conflicts.append(f"schedule: both {run.scheduler_callback} and the config's scheduler set the rate.")
        if run.optimizer is not None:
            groups = run.optimizer.param_groups
            rates = [group["lr"] for group in groups if any(parameter.requires_grad for parameter in group["params"])]
        else:
            rates = [optimizer_recipe(config["optimizer"])[1].get("lr", 1e-3)]
        steps = config["gradient_accumulation_steps"]  # still "auto" if the batch size has a conflict
        num_steps = run.num_batches and run.num_batches // max(1, run.accumulation_steps, 1 if steps == AUTO else steps)
        conflicts += fill_scheduler(config["scheduler"], rates, num_steps)
    return conflicts


def _settle_offload_dir(config: Config, options: Options, notes: list[str]) -> list[str]:
    sections = nvme_sections(config)
    if options.offload_dir is None:
        return []
    if not sections:
        notes.append("offload_dir is not used: this strategy offloads nothing to NVMe.")
    folder = str(options.offload_dir)
    others = {section["nvme_path"] for section in sections} - {AUTO, folder}
    for section in sections:
        section["nvme_path"] = folder
    return [f"offload folder: offload_dir is {folder}, and the config's nvme_path {path}." for path in others]


def _fill_auto_values(section: Config, values: dict[str, Any], prefix: str = "") -> None:
    """Replace each "auto" with its value. One that has none is dropped, which leaves DeepSpeed's default."""
    for key, value in list(section.items()):
        if isinstance(value, dict):
            _fill_auto_values(value, values, f"{prefix}{key}.")
        elif value == AUTO and prefix + key in values:
            section[key] = values[prefix + key]
        elif isinstance(value, str) and value == AUTO and key != "nvme_path":
            del section[key]


def _make_exact(config: Config, options: Options, sized: dict[str, Any], precision: str, notes: list[str]) -> None:
    """Override the keys that would change the result, and note each."""
    zero = config[_ZERO]

    def force(section: Config, key: str, value: Any, reason: str, *, always: bool = False) -> None:
        if section.get(key, value) != value:
            notes.append(f"The config's {key}={section[key]!r} is overridden with {value!r}: {reason}.")
        if always or key in section:
            section[key] = value

    force(config, "managed_gradient_accumulation", False, "the Trainer decides when to step", always=True)
    force(config, "zero_allow_untested_optimizer", True, "fastnlp_ds checks the optimizer itself", always=True)
    force(config, "zero_force_ds_cpu_optimizer", False, "your optimizer is never replaced", always=True)
    force(config, "dataloader_drop_last", False, "your dataloader's drop_last decides")
    force(zero, "ignore_unused_parameters", True, "a step may leave parameters unused, as in PyTorch")
    recomputing = config.get("activation_checkpointing", {})
    force(recomputing, "contiguous_memory_optimization", False, "it is for Megatron's partitioned activations")
    if not config["fp16"]["enabled"]:
        config["fp16"].pop("auto_cast", None)  # DeepSpeed would round the inputs all the same
    if zero["stage"] < 2:
        force(zero, "overlap_comm", False, "exact accumulation needs that below stage 2")
    if config["gradient_clipping"] or "offload_optimizer" in zero or zero["stage"] not in (1, 2):
        force(zero, "compute_grad_norm", True, "this set-up needs the norm")
    if options.tensor_parallel > 1 or (options.expert_parallel or 1) > 1:
        force(zero, "zero_hpz_partition_size", 1, "slices are sharded over their own ranks")
    for key in ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients"):
        force(zero, key, False, "quantisation changes the result")
    if config.get("communication_data_type", "fp32").lower() != "fp32":
        force(config, "communication_data_type", precision, "another type would round the gradients")
    optimizer, param = (zero.get(section, {}) for section in OFFLOADS)
    force(optimizer, "ratio", 1.0, "partial offload replaces the optimizer")
    for key in ("pipeline_read", "pipeline_write"):
        force(optimizer, key, False, "checkpoints need the optimizer state at rest between steps")
    if optimizer.get("device") == "nvme":
        force(optimizer, "buffer_count", max(optimizer["buffer_count"], 4), "Adam's state needs that many")
    if param.get("device") == "nvme":
        for key in ("buffer_size", "buffer_count"):
            force(param, key, max(param[key], sized[f"offload_param.{key}"]), "this model needs that much")


def _check(config: Config, precision: str) -> None:
    if config.get("gradient_allreduce_op", "mean").lower() != "mean":
        raise ValueError("gradient_allreduce_op must be 'mean': a sum changes with the number of ranks. Remove it.")
    accumulator = config.get("data_types", {}).get("grad_accum_dtype", precision)
    if accumulator != precision and (accumulator != "fp32" or config[_ZERO]["stage"] < 2):
        raise ValueError(
            f"data_types.grad_accum_dtype must be {precision!r} here, not {accumulator!r}. "
            f"Accumulating 16-bit gradients in 'fp32' needs stage 2 or 3."
        )
    try:
        DeepSpeedConfig({key: value for key, value in config.items() if key != "train_batch_size"})
    except (AssertionError, ValueError) as error:
        raise ValueError(f"DeepSpeed refuses this config: {error}") from None

"""`sharded_init`, and the options that it declares for the models built under it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fastnlp_ds import overrides
from fastnlp_ds.config.options import AUTO_STRATEGY, Options, parse_options
from fastnlp_ds.config.presets import strategy_named
from fastnlp_ds.config.resolve import stated_stage, with_config_keys
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.launch import launch
from fastnlp_ds.zero import joining
from fastnlp_ds.zero.stage3 import partitioning


@dataclass
class _Blocks:
    """What is known of this process's `sharded_init` blocks."""

    is_running: bool = False
    options: Any = field(default_factory=WeakIdKeyDictionary)  # by the parameters that were built under them


_BLOCKS = _Blocks()


@contextmanager
def sharded_init(
    device: Any = None, deepspeed_kwargs: Mapping[str, Any] | None = None, *, output_from_new_proc: str = "only_error"
) -> Iterator[None]:
    """Start or join the ranks. At stage 3, a model built in this block is partitioned from the start.

    With `expert_parallel`, so are its experts at any stage.

    Its weights are those that it would have had without the block, `from_pretrained` included. Load, initialise and
    resize it inside the block, on every rank. Give the Trainer the same `device` and `deepspeed_kwargs`.
    """
    if _BLOCKS.is_running:
        raise RuntimeError("sharded_init blocks cannot be nested. Build all parts of the model in one.")
    options = parse_options(deepspeed_kwargs)
    stage = stated_stage(options)
    placement, world_size = launch.plan(device, options.accelerator)
    has_spread_experts = (with_config_keys(options, world_size).expert_parallel or 1) > 1
    placement.accelerator.activate(placement.devices[launch.local_rank()], options.timeout)
    job = joining.join(placement, options.timeout, output_from_new_proc)
    with ExitStack() as stack:
        stack.enter_context(overrides.attribute(_BLOCKS, "is_running", True))
        stack.enter_context(partitioning.on_each_parameter(lambda p: _BLOCKS.options.__setitem__(p, options)))
        if stage in (3, None) or has_spread_experts:
            stack.enter_context(partitioning.partitioning(job, only_stacked=stage not in (3, None)))
        yield


def reopened(model: nn.Module) -> AbstractContextManager[None]:
    """A block in which a model from `sharded_init` can be read and copied, as it could in that block. Collective."""
    if _BLOCKS.is_running or Job.latest is None or not any(map(partitioning.is_waiting, model.parameters())):
        return nullcontext()
    partitioning.check_untouched(model)
    return partitioning.partitioning(Job.latest)


def reconciled(options: Options, model: nn.Module) -> Options:
    """A Trainer's options, with those that it leaves out taken from the block that built its model."""
    if _BLOCKS.is_running:
        raise RuntimeError("Build the Trainer after the sharded_init block, not in it.")
    declared = next((_BLOCKS.options[p] for p in model.parameters() if p in _BLOCKS.options), None)
    if declared is None:
        return options
    default = Options()
    taken = {}
    for key, value in vars(declared).items():
        own = getattr(options, key)
        if own == getattr(default, key):
            taken[key] = value
        elif key in _DEFAULTS and _meaning(key, own) != _meaning(key, value):
            raise ValueError(
                f"The model was built under sharded_init with {key}={value or _DEFAULTS[key]!r}, and the Trainer has "
                f"{own!r}. Give both the same deepspeed_kwargs."
            )
    return replace(options, **taken)


def forget_options(model: nn.Module) -> None:
    """Let later Trainers choose any options for a model, now that one has taken it."""
    for parameter in model.parameters():
        _BLOCKS.options.pop(parameter, None)


_DEFAULTS = {"strategy": "deepspeed", "precision": "fp32", "config": None}


def _meaning(key: str, value: Any) -> Any:
    value = value or _DEFAULTS[key]
    if key == "strategy" and value != AUTO_STRATEGY:
        return strategy_named(value)
    return value if isinstance(value, Mapping) else str(value)

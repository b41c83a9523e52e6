"""The keys of `deepspeed_kwargs`."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from fastnlp_ds.config.presets import STRATEGIES
from fastnlp_ds.devices.accelerator import KINDS
from fastnlp_ds.messages import listed, suggestion

AUTO_STRATEGY = "auto"
_CHOICES = {
    "strategy": (*STRATEGIES, AUTO_STRATEGY),
    "precision": ("fp32", "bf16", "fp16", "bf16-mixed", "fp16-mixed"),
    "accelerator": ("auto", *KINDS),
}
_TYPES: dict[str, tuple[Any, str]] = {
    "config": (Mapping | str | os.PathLike, "a dict, or the path of a JSON or YAML file"),
    "offload_dir": (str | os.PathLike, "the path of a folder"),
    "async_save": (bool, "True or False"),
    "compile": (bool, "True or False"),
    "unpad": (bool, "True or False"),
    "non_blocking": (bool, "True or False"),
    "set_grad_to_none": (bool, "True or False"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The checked options. `strategy` and `precision` stay None when unstated, so that a config can supply them."""

    strategy: str | None = None
    config: Mapping[str, Any] | str | os.PathLike[str] | None = None
    precision: str | None = None
    accelerator: str = "auto"
    offload_dir: str | os.PathLike[str] | None = None
    activation_checkpointing: bool | tuple[type | str, ...] = False
    timeout: float = 1800.0
    logging_level: int | str = logging.ERROR
    non_blocking: bool = True
    set_grad_to_none: bool | None = None
    async_save: bool = False
    sequence_parallel: int = 1
    tensor_parallel: int = 1
    expert_parallel: int | None = None
    compile: bool = False
    unpad: bool = True
    micro_batch_size: int | str = "auto"

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks work on one batch."""
        return self.sequence_parallel * self.tensor_parallel

    def check_split(self, world_size: int) -> None:
        """Raise unless this number of ranks can be split as asked."""
        if min(self.sequence_parallel, self.tensor_parallel) > 1:
            raise ValueError("DeepSpeed cannot run sequence_parallel and tensor_parallel at once. Keep one.")
        if (self.expert_parallel or 1) > 1 and self.ranks_per_batch > 1:
            raise ValueError("expert_parallel cannot be combined with sequence_parallel or tensor_parallel. Keep one.")
        if world_size % self.ranks_per_batch:
            name = "sequence_parallel" if self.sequence_parallel > 1 else "tensor_parallel"
            raise ValueError(
                f"{name}={self.ranks_per_batch} does not divide the {world_size} rank(s). Choose a number that does, "
                f"or run on a multiple of {self.ranks_per_batch} devices."
            )


def parse_options(deepspeed_kwargs: object) -> Options:
    """Check `deepspeed_kwargs`. One error lists all that is wrong."""
    if deepspeed_kwargs is None:
        return Options()
    if not isinstance(deepspeed_kwargs, Mapping):
        raise ValueError(
            f"deepspeed_kwargs must be a dict such as {{'strategy': 'deepspeed_stage_2'}}, not {deepspeed_kwargs!r}."
        )
    problems = [problem for key, value in deepspeed_kwargs.items() if (problem := _problem(key, value))]
    if problems:
        raise ValueError(listed("deepspeed_kwargs has several problems:", problems))
    given = {key: value for key, value in deepspeed_kwargs.items() if value is not None}
    if not isinstance(given.get("activation_checkpointing", False), bool):
        given["activation_checkpointing"] = _as_tuple(given["activation_checkpointing"])
    return Options(**given)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def _problem(key: str, value: Any) -> str | None:
    names = [field.name for field in fields(Options)]
    if key not in names:
        from fastnlp_ds.config.schema import TOP_LEVEL_KEYS

        if key in TOP_LEVEL_KEYS:
            return f"{key!r} is a key of DeepSpeed's config. Pass deepspeed_kwargs={{'config': {{{key!r}: ...}}}}."
        return f"Unknown option {key!r} in deepspeed_kwargs. {suggestion(key, names)}"
    if value is None:
        return None
    if key in _CHOICES and value not in _CHOICES[key]:
        return f"Unknown {key} {value!r}. {suggestion(value, _CHOICES[key])}"
    if key in _TYPES and not isinstance(value, _TYPES[key][0]):
        return f"{key} must be {_TYPES[key][1]}, not {value!r}."
    if key == "activation_checkpointing" and not (
        isinstance(value, bool) or all(isinstance(kind, type | str) for kind in _as_tuple(value))
    ):
        return f"{key} must be True, or the classes of the modules to recompute, not {value!r}."
    if key.endswith("_parallel") and (type(value) is not int or value < 1):
        return f"{key} must be a number of ranks, from 1 up, not {value!r}."
    if key == "micro_batch_size" and value != "auto" and (type(value) is not int or value < 1):
        return f"micro_batch_size must be a number of rows, from 1 up, or 'auto', not {value!r}."
    if key == "timeout" and (isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf):
        return f"timeout must be a finite, positive number of seconds, not {value!r}."
    if key == "logging_level" and not (isinstance(value, int) or isinstance(logging.getLevelName(str(value)), int)):
        return f"logging_level must be a level of the logging module, such as logging.INFO or 'INFO', not {value!r}."
    return None

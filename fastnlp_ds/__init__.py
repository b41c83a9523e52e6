"""fastNLP's Trainer on DeepSpeed. Importing this package is the whole set-up: it patches fastNLP once that loads."""

import importlib
from typing import TYPE_CHECKING, Any

from fastnlp_ds import origin as _origin  # noqa: F401  it notes the working folder now
from fastnlp_ds.integration import patches as _patches
from fastnlp_ds.integration.builtin import fitlog_patches as _fitlog_patches
from fastnlp_ds.reporting import log_format as _log_format

if TYPE_CHECKING:
    from fastNLP import Evaluator, Trainer

    from fastnlp_ds.checkpoint.discovery import latest_checkpoint
    from fastnlp_ds.config.memory import estimate_memory
    from fastnlp_ds.config.presets import STRATEGIES, default_config
    from fastnlp_ds.integration.driver import DeepSpeedDriver
    from fastnlp_ds.zero.stage3.sharded_init import sharded_init

__version__ = "0.1.0"
__all__ = [
    "STRATEGIES",
    "DeepSpeedDriver",
    "Evaluator",
    "Trainer",
    "default_config",
    "estimate_memory",
    "latest_checkpoint",
    "sharded_init",
]

_HOMES = {
    "STRATEGIES": "fastnlp_ds.config.presets",
    "DeepSpeedDriver": "fastnlp_ds.integration.driver",
    "Evaluator": "fastNLP",
    "Trainer": "fastNLP",
    "default_config": "fastnlp_ds.config.presets",
    "latest_checkpoint": "fastnlp_ds.checkpoint.discovery",
    "estimate_memory": "fastnlp_ds.config.memory",
    "sharded_init": "fastnlp_ds.zero.stage3.sharded_init",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "data", "lm", "nn"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_patches.install()
_fitlog_patches.install()
_log_format.install()

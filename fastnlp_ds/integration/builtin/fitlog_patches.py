"""Changes to fitlog, which FitlogCallback writes to. Nothing here runs until fitlog is imported."""

import importlib
import os
from typing import Any

import wrapt

from fastnlp_ds.distributed.launch import slurm


def install() -> None:
    """Arrange for fitlog to be patched as it is imported, or now if it has been."""
    wrapt.register_post_import_hook(_apply, "fitlog")


def _apply(_: Any) -> None:
    module = importlib.import_module("fitlog.fastlog.logger")
    vars(module)["np"] = _NumPyWithStr(module.np)
    _write_on_rank_zero(module.Logger)


class _NumPyWithStr(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """fitlog 0.9.15 tests each value of a dict against `np.str`, which NumPy 1.24 removed."""

    str = str


def _is_rank_zero() -> bool:
    by_slurm = os.environ.get("SLURM_PROCID", "0") if slurm.num_tasks() > 1 else "0"
    return os.environ.get("RANK", by_slurm) == "0"


def _write_on_rank_zero(logger_class: Any) -> None:
    """FitlogCallback mutes the other ranks only in the Trainer. By then each has committed, or begun its own log."""

    def is_muted(logger: Any) -> bool:
        return bool(vars(logger)["_debug"]) or not _is_rank_zero()

    def set_log_dir(original: Any, logger: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        if not _is_rank_zero():  # the script may still ask for its folders
            logger._log_dir = logger._save_log_dir = args[0] if args else kwargs["log_dir"]
            logger.initialized = True

    logger_class._debug = property(is_muted, lambda logger, flag: vars(logger).update(_debug=flag))
    wrapt.wrap_function_wrapper(logger_class, "set_log_dir", set_log_dir)

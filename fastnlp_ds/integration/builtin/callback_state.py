"""The state that fastNLP's own callbacks leave out of a checkpoint."""

import copy
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastNLP import (
    CheckpointCallback,
    HasMonitorCallback,
    LoadBestModelCallback,
    LRSchedCallback,
    MoreEvaluateCallback,
    TorchWarmupCallback,
)
from fastNLP.envs import FASTNLP_MODEL_FILENAME

from fastnlp_ds.authorship import package_of
from fastnlp_ds.callbacks.throughput import ThroughputCallback
from fastnlp_ds.checkpoint import claims
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.builtin.warmup import keep_warmup, stated_warmup

_MONITOR_FIELDS = ("monitor_value", "best_monitor_epoch", "best_monitor_step", "best_results", "meta", "wait")


def _keyed(trainer: Any) -> dict[str, Any]:
    """Unlike fastNLP's own names, these keys tell two callbacks of one class apart."""
    counts: Counter[str] = Counter()
    keyed = {}
    for callback in trainer.callback_manager.all_callbacks:
        kind = type(callback).__name__
        keyed[f"{kind}#{counts[kind]}"] = callback
        counts[kind] += 1
    return keyed


def collect(trainer: Any) -> dict[str, Any]:
    """The state of each callback. Rank 0's stands for all."""
    states: dict[str, Any] = {}
    for key, callback in _keyed(trainer).items():
        state = states[key] = {}
        if isinstance(callback, HasMonitorCallback):
            state["monitor"] = callback.monitor_name
            state["fields"] = {name: getattr(callback, name) for name in _MONITOR_FIELDS if hasattr(callback, name)}
        if isinstance(callback, LoadBestModelCallback):
            state["files"] = _best_model_files(callback)
        if isinstance(callback, CheckpointCallback | MoreEvaluateCallback):  # fastNLP keeps the first of a name alone
            state["saver"] = callback.topk_saver.state_dict()
        if isinstance(callback, LRSchedCallback) and hasattr(callback.scheduler, "state_dict"):
            state["scheduler"] = callback.scheduler.state_dict()
        if isinstance(callback, ThroughputCallback):
            state["records"] = callback._state()
        if isinstance(callback, TorchWarmupCallback):
            state["initial_lrs"] = callback.initial_lrs
            state["warmup"] = stated_warmup(callback)
    return states


@contextmanager
def unchanged(trainer: Any, optimizer: Any) -> Iterator[None]:
    """Undo a block's changes to the optimizer's settings, and to what the user's own callbacks save."""
    callbacks = [c for c in trainer.callback_manager.all_callbacks if _acts_as_an_epoch_begins(c)]
    states = [copy.deepcopy(callback.on_save_checkpoint(trainer)) for callback in callbacks]
    groups = optimizer.param_groups
    settings = [copy.deepcopy({key: value for key, value in group.items() if key != "params"}) for group in groups]
    yield
    for callback, state in zip(callbacks, states, strict=True):
        callback.on_load_checkpoint(trainer, state)
    for group, own in zip(groups, settings, strict=False):
        group.update(own)


def _acts_as_an_epoch_begins(callback: Any) -> bool:
    return package_of(callback.on_train_epoch_begin) != "fastNLP"


def restore(trainer: Any, states: dict[str, Any], first_accumulation: int) -> None:
    """Give the callbacks their state back.

    `first_accumulation` is that of the run whose schedule goes on. Collective.
    """
    for key, callback in _keyed(trainer).items():
        state = states.get(key, {})
        if "fields" in state and state["monitor"] == callback.monitor_name:
            vars(callback).update(state["fields"])
            if state.get("files"):
                _restore_best_model(trainer, callback, state["files"])
        if "saver" in state:
            callback.topk_saver.load_state_dict(state["saver"])
        if "records" in state:
            callback._restore(state["records"])
        if "scheduler" in state:
            callback.scheduler.load_state_dict(state["scheduler"])
        if "initial_lrs" in state:
            callback.initial_lrs = list(state["initial_lrs"])  # on_train_begin appends the decayed rates after these
            if first_accumulation != trainer.accumulation_steps:
                keep_warmup(trainer, callback, state["warmup"], first_accumulation)


def _best_model_files(callback: Any) -> dict[str, torch.Tensor]:
    """The best model so far, byte for byte and without a copy. A `model_save_fn` may have written any files."""
    if hasattr(callback, "buffer") and callback.buffer.getbuffer().nbytes:
        return {FASTNLP_MODEL_FILENAME: torch.from_numpy(np.frombuffer(callback.buffer.getbuffer(), dtype=np.uint8))}
    folder = getattr(callback, "real_save_folder", None)
    files = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()] if folder else []
    files = [path for path in files if path.name != claims.NAME]
    return {
        str(path.relative_to(folder or "")): torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        for path in files
    }


def _restore_best_model(trainer: Any, callback: Any, files: dict[str, torch.Tensor]) -> None:
    callback.prepare_save_folder(trainer)
    if not callback.real_save_folder:
        callback.buffer = io.BytesIO(files[FASTNLP_MODEL_FILENAME].numpy().data)
        return

    def write() -> None:
        root = Path(callback.real_save_folder).resolve()
        for name, content in files.items():
            path = (root / name).resolve()
            if path.is_relative_to(root):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.numpy().data)

    collectives.on_rank_zero(write)

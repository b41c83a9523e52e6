"""The callbacks by which a run keeps its best model and its newest checkpoints."""

import math
from pathlib import Path
from typing import Any

import torch
from fastNLP import Callback, CheckpointCallback

from fastnlp_ds.checkpoint.models.pretrained import save_pretrained
from fastnlp_ds.commands.train.output import Output
from fastnlp_ds.commands.train.tasks.task import Task
from fastnlp_ds.config.resolve import precision_of
from fastnlp_ds.distributed import collectives

SMALLER_IS_BETTER = ("perplexity", "loss")
_WEIGHT_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class KeepBest(Callback):  # type: ignore[misc]
    """Saves the model in its final form whenever an evaluation is the best so far, or as good. Collective."""

    def __init__(self, task: Task, output: Output) -> None:
        super().__init__()
        self._task = task
        self._output = output
        self.metrics = collectives.share(collectives.on_rank_zero(output.best))

    def on_evaluate_end(self, trainer: Any, results: dict[str, float]) -> None:
        scores = {key.partition("#")[0]: value for key, value in results.items()}
        name = self._task.run.metric
        sign = -1 if name in SMALLER_IS_BETTER else 1
        if math.isfinite(scores[name]) and (self.metrics is None or sign * scores[name] >= sign * self.metrics[name]):
            self.save(trainer, scores)

    def save(self, trainer: Any, scores: dict[str, float]) -> None:
        """Keep the model as it is now."""
        task = self._task
        metrics = scores | {"step": trainer.global_forward_batches}
        place = collectives.share(self._output.place_for_model())
        runtime = trainer.driver.runtime
        # Weights that were scored in the base's type are saved as they were scored.
        was_finer = bool(task.run.lora) or _WEIGHT_TYPES.get(precision_of(runtime.config)) != task.base.dtype
        how: dict[str, Any] = {
            "merge": bool(task.run.merge),
            "dtype": task.base.dtype,
            "tokenizer": task.tokenizer_to_save(),
        }
        with runtime.access.paused("the saving of a model"):
            save_pretrained(runtime, place, **how, rounds_at_random=was_finer)
        collectives.on_rank_zero(lambda: self._output.keep(place, metrics, task.files()))
        self.metrics = metrics


class KeepNewest(CheckpointCallback):  # type: ignore[misc]
    """Saves a checkpoint every so many steps and after each epoch, and keeps the last two."""

    def __init__(self, folder: Path, every: int) -> None:
        super().__init__(folder, every_n_batches=every, save_object="trainer", on_exceptions=None)

    def on_train_batch_end(self, trainer: Any) -> None:
        is_epochs_last = trainer.batch_idx_in_epoch == trainer.num_batches_per_epoch
        if trainer.global_forward_batches % self.every_n_batches == 0 and not is_epochs_last:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Any) -> None:
        self._save(trainer)

    def _save(self, trainer: Any) -> None:
        saver = self.topk_saver
        name = f"trainer-step_{trainer.global_forward_batches}"
        earlier = sorted(saver.timestamp_path.glob("trainer-*/manifest.json"), key=lambda path: path.stat().st_mtime_ns)
        kept = {name, *(path.parent.name for path in earlier[-1:])}
        saver.save(trainer, name)
        for path in saver.timestamp_path.glob("trainer-*"):
            if path.name not in kept:
                saver.rm(path.name)  # which waits until the new one is on disk

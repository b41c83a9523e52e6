"""Where a run's time and memory go."""

import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from fastNLP import Callback

from .. import messages
from ..distributed import collectives

_MASKS = ("attention_mask", "input_mask", "mask", "seq_len")
_IDS = ("input_ids", "words", "ids", "chars")


class ThroughputCallback(Callback):  # type: ignore[misc]
    """Reports speed, memory and the optimizer's state. Evaluation and saving are left out of the times.

    :param every: the number of optimizer steps between reports. The last steps of a run get one too.
    :param jsonl: a file that gets one JSON object a report, after those of earlier runs.
    :param tensorboard: a folder for TensorBoard's event files.
    :param count_tokens: gives the number of tokens in a batch. By default they are counted from a field such as
        `attention_mask`, `seq_len` or `input_ids`.
    """

    def __init__(
        self,
        every: int = 50,
        *,
        jsonl: str | os.PathLike[str] | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        count_tokens: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a number of optimizer steps from 1 up, not {every!r}.")
        if tensorboard is not None:
            messages.require("tensorboard", "ThroughputCallback(tensorboard=...)", extra="examples")
        self.every, self.jsonl, self.tensorboard = every, jsonl, tensorboard
        self.count_tokens = count_tokens or _count_tokens
        self.latest: dict[str, Any] | None = None
        self._writer: Any = None

    def on_after_trainer_initialized(self, trainer: Any, driver: Any) -> None:
        if not hasattr(driver, "runtime"):
            raise ValueError("ThroughputCallback needs the DeepSpeed driver. Pass deepspeed_kwargs to the Trainer.")
        self._runtime = driver.runtime
        self._accelerator = self._runtime.job.placement.accelerator

    def on_train_begin(self, trainer: Any) -> None:
        collectives.together(self._open)
        self._start_over()

    def _open(self) -> None:
        if self._runtime.mesh.rank == 0 and self.jsonl is not None:
            Path(self.jsonl).parent.mkdir(parents=True, exist_ok=True)
            open(self.jsonl, "a").close()
        if self._runtime.mesh.rank == 0 and self.tensorboard is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(os.fspath(self.tensorboard))

    def _start_over(self) -> None:
        self._first_step = self._runtime.engine.global_steps
        self._samples, self._data_seconds, self._norm = 0, 0.0, math.nan
        self._tokens: Any = 0  # a tensor on the device, read only for a report, so that no step waits for the device
        self._batches: list[tuple[Any, Any]] = []
        self._forwards: list[tuple[Any, Any]] = []
        self._began: Any = None
        self._meeting_seconds = 0.0  # of those forwards, in which this rank waited for the others' callbacks

    def on_fetch_data_begin(self, trainer: Any) -> None:
        self._began, self._fetch_began = self._accelerator.now(), time.perf_counter()
        self._met_before = self._runtime.access.meetings.seconds

    def on_fetch_data_end(self, trainer: Any) -> None:
        self._data_seconds += time.perf_counter() - self._fetch_began

    def on_train_batch_begin(self, trainer: Any, batch: Any, indices: Any) -> None:
        if trainer.driver._feed.fetched.count and self._runtime.group.leads:  # or it is a repeat
            self._samples += _count_samples(batch) or trainer.driver.train_micro_batch_size
            self._tokens = self._tokens + self.count_tokens(batch)
        self._forward_began = self._began
        if self._runtime.zero.layout.shards_weights:  # then ranks wait for each other in forward too
            self.on_before_backward(trainer, None)

    def on_before_backward(self, trainer: Any, outputs: Any) -> None:
        if self._forward_began is not None:
            self._forwards.append((self._forward_began, self._accelerator.now()))
            self._meeting_seconds += self._runtime.access.meetings.seconds - self._met_before
            self._forward_began = None

    def on_before_optimizers_step(self, trainer: Any, optimizers: Any) -> None:
        due = (self._runtime.engine.global_steps + 1) % self.every == 0
        if (due or trainer.global_forward_batches + 1 == trainer.n_batches) and self._runtime.step.pending:
            with self._runtime.access.paused("the gradients' norm"):
                self._norm = self._runtime.step.gradients.norm()

    def on_after_optimizers_step(self, trainer: Any, optimizers: Any) -> None:
        self._rate = float(self._runtime.optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: Any) -> None:
        self._batches.append((self._began, self._accelerator.now()))
        step = self._runtime.engine.global_steps
        if step > self._first_step and (step % self.every == 0 or trainer.global_forward_batches == trainer.n_batches):
            self.latest = self._report(step)
            collectives.together(lambda: self._write(self.latest or {}) if self._runtime.mesh.rank == 0 else None)
            self._start_over()

    def _report(self, step: int) -> dict[str, Any]:
        seconds, own_seconds = (self._accelerator.seconds_in(spans) for spans in (self._batches, self._forwards))
        own_seconds -= self._meeting_seconds
        own = seconds, own_seconds, self._data_seconds, self._samples, int(self._tokens), self._accelerator.peak_bytes()
        elapsed, alone, waited, samples, tokens, peaks = zip(*collectives.gather(own), strict=True)
        steps = step - self._first_step
        return {
            "step": step,
            "samples_per_second": sum(samples) / max(elapsed),
            "tokens_per_second": sum(tokens) / max(elapsed) or None,
            "step_seconds": max(elapsed) / steps,
            "data_seconds": max(waited) / steps,
            # Ranks wait for each other in backward, so only the time before it tells them apart.
            "slowest_rank": alone.index(max(alone)),
            "slowest_rank_lag_seconds": (max(alone) - min(alone)) / steps,
            "peak_memory_bytes": max(peaks),
            "gradient_norm": self._norm if math.isfinite(self._norm) else None,
            "loss_scale": self._runtime.zero.loss_scale,
            "learning_rate": getattr(self, "_rate", None),
        }

    def _write(self, report: dict[str, Any]) -> None:
        parts = [text.format(**report) for key, text in _SHOWN.items() if report[key] is not None]
        parts.append(f"peak {report['peak_memory_bytes'] / 2**30:.2f} GiB")
        messages.info(f"Step {report['step']}: {', '.join(parts)}")
        if self.jsonl is not None:
            with open(self.jsonl, "a") as file:
                file.write(json.dumps(report) + "\n")
        if self._writer is not None:
            for key, value in report.items():
                if key != "step" and value is not None:
                    self._writer.add_scalar(f"throughput/{key}", value, report["step"])

    def on_train_end(self, trainer: Any) -> None:
        if self._writer is not None:
            self._writer.close()


_SHOWN = {
    "samples_per_second": "{samples_per_second:,.1f} samples/s",
    "tokens_per_second": "{tokens_per_second:,.0f} tokens/s",
    "step_seconds": "{step_seconds:.3f} s a step ({data_seconds:.3f} for data)",
    "slowest_rank": "slowest rank {slowest_rank} (+{slowest_rank_lag_seconds:.3f} s)",
    "gradient_norm": "gradient norm {gradient_norm:.3g}",
    "loss_scale": "loss scale {loss_scale:g}",
    "learning_rate": "lr {learning_rate:.3g}",
}


def _count_samples(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.dim()), 0)


def _count_tokens(batch: Any) -> Any:
    fields = {key: v for key, v in batch.items() if isinstance(v, torch.Tensor)} if isinstance(batch, Mapping) else {}
    mask = next((fields[key] for key in _MASKS if key in fields and fields[key].dim() <= 2), None)
    return mask.long().sum() if mask is not None else next((fields[key].numel() for key in _IDS if key in fields), 0)

"""A run's curves: the loss, evaluation results, speed and memory."""

import functools
import inspect
import json
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from fastNLP import Callback, CheckpointCallback, MoreEvaluateCallback
from fastNLP.core.utils.exceptions import EarlyStopException

from fastnlp_ds import messages, overrides
from fastnlp_ds.distributed import collectives
from fastnlp_ds.reporting.display import plain_results
from fastnlp_ds.reporting.records import Record, Records

_MASKS = ("attention_mask", "input_mask", "mask", "seq_len")
_IDS = ("input_ids", "words", "ids", "chars")


class ThroughputCallback(Callback):  # type: ignore[misc]
    """Records the loss, `train_step`'s other scalars, evaluation results, speed, memory and the optimizer's state.

    :param every: the number of optimizer steps between records. An evaluated step gets one too, and so does the last.
    :param jsonl: a file that gets one JSON object a record, after those of other runs.
    :param tensorboard: a folder for TensorBoard's event files.
    :param log: a function such as `wandb.log`, which rank 0 calls with each record as `log(numbers, step=step)`.
    :param count_tokens: gives the number of tokens in a batch. By default they are counted from a field such as
        `attention_mask`, `seq_len` or `input_ids`.
    """

    def __init__(
        self,
        every: int = 50,
        *,
        jsonl: str | os.PathLike[str] | None = None,
        tensorboard: str | os.PathLike[str] | None = None,
        log: Callable[..., Any] | None = None,
        count_tokens: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a number of optimizer steps from 1 up, not {every!r}.")
        if tensorboard is not None:
            messages.require("tensorboard", "ThroughputCallback(tensorboard=...)", extra="train")
        if log is not None:
            _check_log(log)
        self.every = every
        self.jsonl = jsonl
        self.tensorboard = tensorboard
        self._log = log
        self.count_tokens = count_tokens or _count_tokens
        self.latest: Record | None = None

    def on_after_trainer_initialized(self, trainer: Any, driver: Any) -> None:
        if not hasattr(driver, "runtime"):
            raise ValueError("ThroughputCallback needs the DeepSpeed driver. Pass deepspeed_kwargs to the Trainer.")
        self._runtime = driver.runtime
        self._accelerator = self._runtime.accelerator
        self._means = driver.loss_means
        self._sums = self._means.new_reader()
        self._run = collectives.share(uuid.uuid4().hex[:8])
        self._records = Records(self.jsonl, self.tensorboard, self._log, _tag_of)
        self.latest = None
        self._unwritten: Record | None = None  # until the next step, since an evaluation may add to it
        self._last: Record | None = None
        self._is_open = False
        self._is_continued = False
        self._undo = ExitStack()

    def _state(self) -> dict[str, Any]:
        """What a checkpoint holds, so that a resumed run goes on with the same curves."""
        return {"run": self._run, "last": self._last, "logged": self._records.logged}

    def _restore(self, state: dict[str, Any]) -> None:
        self._run = state["run"]
        self._last = state["last"]
        self._records.logged = state["logged"]
        self._is_continued = True

    def on_train_begin(self, trainer: Any) -> None:
        callbacks = trainer.callback_manager.all_callbacks
        step = self._runtime.engine.global_steps
        savers = [c.topk_saver for c in callbacks if isinstance(c, CheckpointCallback)]
        folder = next((saver.timestamp_path for saver in savers if saver.save_object == "trainer"), None)
        collectives.on_rank_zero(lambda: self._records.open(self._run, step if self._is_continued else None, folder))
        self._unwritten = self._last if self._last and self._last["step"] == step else None
        self._is_open = self._is_continued = True
        self._has_failed = False
        for number, more in enumerate((c for c in callbacks if isinstance(c, MoreEvaluateCallback)), 2):
            run = functools.partial(self._evaluate, f"eval{number}", more.evaluator.run)
            self._undo.enter_context(overrides.own_attribute(more.evaluator, "run", run))
        self._start_over()

    def _start_over(self) -> None:
        self._first_step = self._runtime.engine.global_steps
        self._samples = 0
        self._data_seconds = 0.0
        self._norm = math.nan
        self._tokens: Any = 0  # a tensor on the device, read only for a report, so that no step waits for the device
        self._batches: list[tuple[Any, Any]] = []
        self._forwards: list[tuple[Any, Any]] = []
        self._began: Any = None
        self._meeting_seconds = 0.0  # of those forwards, in which this rank waited for the others' callbacks

    def on_fetch_data_begin(self, trainer: Any) -> None:
        self._began = self._accelerator.now()
        self._fetch_began = time.perf_counter()
        self._met_before = self._runtime.access.meetings.seconds

    def on_fetch_data_end(self, trainer: Any) -> None:
        self._data_seconds += time.perf_counter() - self._fetch_began

    def on_train_batch_begin(self, trainer: Any, batch: Any, indices: Any) -> None:
        own = self._runtime.step.batch
        if own.count and (
            self._runtime.mesh.rank == 0 if own.is_whole else self._runtime.group.leads
        ):  # each counts once
            rows = _count_samples(batch) or trainer.driver.train_micro_batch_size
            self._samples += max(rows, own.count)  # a packed batch has all its samples in one row
            self._tokens = self._tokens + self.count_tokens(batch)
        self._forward_began = self._began
        if self._runtime.sharding.shards_weights:  # then ranks wait for each other in forward too
            self.on_before_backward(trainer, None)

    def on_before_backward(self, trainer: Any, outputs: Any) -> None:
        if self._forward_began is not None:
            self._forwards.append((self._forward_began, self._accelerator.now()))
            self._meeting_seconds += self._runtime.access.meetings.seconds - self._met_before
            self._forward_began = None

    def on_before_optimizers_step(self, trainer: Any, optimizers: Any) -> None:
        due = (self._runtime.engine.global_steps + 1) % self.every == 0
        if (due or trainer.global_forward_batches + 1 == trainer.n_batches) and self._runtime.has_gradients:
            with self._runtime.access.paused("the gradients' norm"):
                self._norm = self._runtime.step.gradients.norm()

    def on_after_optimizers_step(self, trainer: Any, optimizers: Any) -> None:
        self._rate = float(self._runtime.optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer: Any) -> None:
        self._batches.append((self._began, self._accelerator.now()))
        step = self._runtime.engine.global_steps
        if self._unwritten and self._unwritten["step"] != step:
            self._write()
        if step > self._first_step and (step % self.every == 0 or trainer.global_forward_batches == trainer.n_batches):
            self._report()

    def on_evaluate_end(self, trainer: Any, results: Any) -> None:
        self._add("eval", results)

    def _evaluate(self, name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = run(*args, **kwargs)
        self._add(name, results)
        return results

    def _add(self, name: str, results: Any) -> None:
        if self._is_open:  # also without results, which a metric may give on one rank alone
            shown = plain_results(results or {})
            self._record().update(_finite({f"{name}/{key}": value for key, value in shown.items()}))

    def _record(self) -> Record:
        """The record of the current step, which is made if there is none yet. Collective."""
        step = self._runtime.engine.global_steps
        if self._unwritten is None or self._unwritten["step"] != step:
            self._write()
            record: Record = {"step": step, "run": self._run, "loss": None, **dict.fromkeys(_MEASURES)}
            if step > self._first_step and self._batches:
                self._means.collect()
                means = self._sums.take()
                record |= {f"train/{key}" if key in _TAKEN else key: mean for key, mean in means.items()}
                record |= self._measure(step)
                self._start_over()
            self._unwritten = self._last = _finite(record)
        return self._unwritten

    def _write(self) -> None:
        record = self._unwritten
        self._unwritten = None
        if record is not None:
            collectives.on_rank_zero(lambda: self._records.write(record))

    def _measure(self, step: int) -> Record:
        seconds, own_seconds = (self._accelerator.seconds_in(spans) for spans in (self._batches, self._forwards))
        own_seconds -= self._meeting_seconds
        own = seconds, own_seconds, self._data_seconds, self._samples, int(self._tokens), self._accelerator.peak_bytes()
        elapsed, alone, waited, samples, tokens, peaks = zip(*collectives.gather(own), strict=True)
        steps = step - self._first_step
        return {
            "samples_per_second": sum(samples) / max(elapsed),
            "tokens_per_second": sum(tokens) / max(elapsed) or None,
            "step_seconds": max(elapsed) / steps,
            "data_seconds": max(waited) / steps,
            # Ranks wait for each other in backward, so only the time before it tells them apart.
            "slowest_rank": alone.index(max(alone)),
            "slowest_rank_lag_seconds": (max(alone) - min(alone)) / steps,
            "peak_memory_bytes": max(peaks),
            "gradient_norm": self._norm,
            "loss_scale": self._runtime.zero.loss_scale,
            "learning_rate": getattr(self, "_rate", None),
        }

    def _report(self) -> None:
        record = self.latest = self._record()
        means = [(key, value) for key, value in record.items() if key not in _TAKEN and not _is_result(key)]
        parts = [f"{key} {math.nan if value is None else value:.5g}" for key, value in means]
        parts += [text.format(**record) for key, text in _SHOWN.items() if record[key] is not None]
        parts.append(f"peak {(record['peak_memory_bytes'] or 0) / 2**30:.2f} GiB")
        messages.info(f"Step {record['step']}: {', '.join(parts)}")

    def on_exception(self, trainer: Any, exception: BaseException) -> None:
        self._has_failed = not isinstance(exception, EarlyStopException) or self._runtime.supervisor.broken

    def on_train_end(self, trainer: Any) -> None:
        was_open = self._is_open
        self._is_open = False
        with self._undo:
            self._undo.callback(self._records.close)
            if was_open and not self._has_failed:
                if self._runtime.engine.global_steps > self._first_step:  # the run's end was not known beforehand
                    self._report()
                self._write()
            elif was_open and self._unwritten and self._runtime.mesh.rank == 0:
                with suppress(OSError):  # which would hide the error that ends the run
                    self._records.write(self._unwritten, is_final=False)


_MEASURES = (
    *("samples_per_second", "tokens_per_second", "step_seconds", "data_seconds", "slowest_rank"),
    *("slowest_rank_lag_seconds", "peak_memory_bytes", "gradient_norm", "loss_scale", "learning_rate"),
)
_TAKEN = {"step", "run", *_MEASURES}
_SHOWN = {
    "samples_per_second": "{samples_per_second:,.1f} samples/s",
    "tokens_per_second": "{tokens_per_second:,.0f} tokens/s",
    "step_seconds": "{step_seconds:.3f} s a step ({data_seconds:.3f} for data)",
    "slowest_rank": "slowest rank {slowest_rank} (+{slowest_rank_lag_seconds:.3f} s)",
    "gradient_norm": "gradient norm {gradient_norm:.3g}",
    "loss_scale": "loss scale {loss_scale:g}",
    "learning_rate": "lr {learning_rate:.3g}",
}


def _is_result(key: str) -> bool:
    return bool(re.match(r"eval\d*/", key))


def _tag_of(key: str) -> str:
    return f"throughput/{key}" if key in _MEASURES else key if "/" in key else f"train/{key}"


def _finite(record: Record) -> Record:
    """With None for NaN and infinity, which JSON does not have."""
    return dict(json.loads(json.dumps(record), parse_constant=lambda _: None))


def _check_log(log: Any) -> None:
    try:
        with suppress(ValueError):  # some built-in functions do not tell their signature
            inspect.signature(log).bind({}, step=0)
    except TypeError:
        raise TypeError(
            f"log is called as log(numbers, step=step), which {log!r} does not take. Pass a function such as "
            f"wandb.log, or `lambda numbers, step: ...`."
        ) from None


def _count_samples(batch: Any) -> int:
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    return next((len(value) for value in values if isinstance(value, torch.Tensor) and value.dim()), 0)


def _count_tokens(batch: Any) -> Any:
    fields = {key: v for key, v in batch.items() if isinstance(v, torch.Tensor)} if isinstance(batch, Mapping) else {}
    mask = next((fields[key] for key in _MASKS if key in fields and fields[key].dim() <= 2), None)
    return mask.long().sum() if mask is not None else next((fields[key].numel() for key in _IDS if key in fields), 0)

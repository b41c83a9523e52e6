"""Saving and stopping when the scheduler asks for the machine back."""

import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from fastNLP import Callback, CheckpointCallback, MoreEvaluateCallback, logger
from fastNLP.core.utils.exceptions import EarlyStopException
from fastNLP.envs import FASTNLP_LAUNCH_TIME

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import is_users_callback
from fastnlp_ds.callbacks.event_place import EventPlace, RunningHook
from fastnlp_ds.checkpoint import discovery, errors
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.failure.supervisor import PREEMPTED
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.launch import torchrun
from fastnlp_ds.evaluation.entry import Breaks
from fastnlp_ds.training.full_tensors.sources import Kind
from fastnlp_ds.training.full_tensors.user_code import Access

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Preempted(SystemExit):
    """Raised on every rank at the same batch, once the checkpoint is whole."""


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    """fastNLP logs an error for whatever a callback raises."""
    return (
        record.levelno < logging.ERROR
        or not isinstance(sys.exc_info()[1], Preempted)
        or "fastNLP" not in record.pathname
    )


class PreemptionCallback(Callback):  # type: ignore[misc]
    """On SIGTERM or SIGUSR1 to any rank, all ranks save after the current batch and exit with code 75.

    That may be a batch of an evaluation, which the resumed run then does. They stop too when their torchrun has ended,
    as it does on a SIGUSR1 that it was not told to pass on.

    :param folder: where to save, such that `latest_checkpoint(folder)` finds it. By default, the folder of the
        Trainer's CheckpointCallback.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.folder = None if folder is None else Path(folder)
        self._asked = self._stopping = self._is_sanity_check = self._has_trained = False
        self._before_evaluation: Path | None = None  # a checkpoint, during an evaluation that has one
        self._is_temporary = self._is_ending = False
        self.unfinished_event: dict[str, Any] | None = None  # during a save, whose callbacks a resumed run must finish
        self._exception: BaseException | None = None
        self._key = ""
        self._num_weight_changes = 0
        self._handlers: dict[signal.Signals, Any] = {}

    def on_after_trainer_initialized(self, trainer: Any, driver: Any) -> None:
        if not hasattr(driver, "runtime"):
            raise ValueError("PreemptionCallback needs the DeepSpeed driver. Pass deepspeed_kwargs to the Trainer.")
        savers = [c.topk_saver for c in trainer.callback_manager.all_callbacks if isinstance(c, CheckpointCallback)]
        self._savers = savers
        self._job: Job = driver.runtime.job
        self._access: Access = driver.runtime.access
        self._trainer = trainer
        self._events = EventPlace(trainer, self._note_weights)
        if self._job.mesh.size > 1:
            self._store = self._job.supervisor.store.clone()
            self._job.supervisor.every_second(self._spread_request)
        if self.folder is None:
            if not savers:
                raise ValueError("PreemptionCallback has nowhere to save. Pass it a folder: PreemptionCallback('out').")
            self.folder = max(savers, key=lambda saver: saver.save_object == "trainer").folder
        self._agent = torchrun.agent()
        if warning := torchrun.shutdown_warning():
            messages.warn_once(warning)
        loaders = [trainer.dataloader, *(trainer.evaluator.dataloaders.values() if trainer.evaluator else [])]
        for loader in loaders:
            if getattr(loader, "num_workers", 0):
                loader.worker_init_fn = functools.partial(_outlive_signals, loader.worker_init_fn)

    def on_sanity_check_begin(self, trainer: Any) -> None:
        self._listen()
        self._is_sanity_check = True

    def on_train_begin(self, trainer: Any) -> None:
        self._listen()
        self._is_sanity_check = False

    def _listen(self) -> None:
        if not self._handlers:
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
            self._key = f"preempted/{next(self._job.numbers)}"
        Breaks.of(self._job).listen(self._watch_evaluation, self._on_break)
        self._events.follow_hooks()
        self._note_weights()

    def _on_signal(self, *_: Any) -> None:
        self._asked = True

    def _is_asked(self) -> bool:
        return self._asked or (self._agent is not None and self._agent.pid != os.getppid())

    def _spread_request(self) -> None:
        """Tell the other ranks through the store, since in an evaluation they are not in step."""
        if self._handlers:
            key = self._key
            store = self._store
            if self._asked:
                store.set(key, "")
            elif store.check([key]) and key == self._key:
                self._asked = True

    def on_train_batch_end(self, trainer: Any) -> None:
        self._has_trained = True
        self._stop_if_asked()

    def on_train_epoch_end(self, trainer: Any) -> None:
        self._stop_if_asked()

    def on_evaluate_begin(self, trainer: Any) -> None:
        """The user's hooks may now swap in other weights, such as a moving average, which no checkpoint must hold."""
        if not self._is_ending and self._has_users_hooks("on_evaluate_begin"):
            self._save_beforehand("before-evaluation")

    def _has_users_hooks(self, event: str) -> bool:
        """Whether any rank has. Collective."""
        has_own = any(map(is_users_callback, self._trainer.callback_manager.callback_fns[event]))
        return collectives.maximum([has_own]) == [1]

    def _save_beforehand(self, suffix: str) -> None:
        path = self._path(suffix)
        self._is_temporary = not path.exists()  # or the run has resumed from it
        self._trainer.save_checkpoint(path)
        self._before_evaluation = path
        if self._is_temporary:
            discovery.TEMPORARY.add(path.resolve())

    def on_evaluate_end(self, trainer: Any, results: Any) -> None:
        if not self._is_ending:
            path = self._before_evaluation
            self._before_evaluation = None
            self._stop_if_asked()
            self._delete_if_temporary(path)

    def _delete_if_temporary(self, path: Path | None) -> None:
        if path is not None and self._is_temporary and self._job.mesh.rank == 0:
            Background.of(self._job).then(functools.partial(manifest.delete, path))

    def _stop_if_asked(self) -> None:
        self._note_weights()
        if collectives.maximum([self._is_asked()]) == [1]:
            self._exit(self._save())

    def _note_weights(self) -> None:
        self._num_weight_changes = self._access.sources.num_weight_changes

    def _watch_evaluation(self) -> Callable[[], bool]:
        """An evaluation runs to its end if its callback has edited the weights, which may be for its length only."""
        if self._is_ending:
            return self._is_asked if self._before_evaluation or self._stopping else lambda: False
        access = self._access
        with access.meetings.in_session():
            has_edits = any(key.kind is Kind.WEIGHT for key in access.wholes.edited())
        has_edits = has_edits or access.sources.num_weight_changes != self._num_weight_changes
        is_the_trainers = not (access.in_user_code or self._events.running)
        if has_edits and not (is_the_trainers or self._before_evaluation):
            return lambda: False
        return self._is_asked

    def _on_break(self) -> None:
        """Save, and exit if a resume will be exact. Otherwise a better save follows, unless the job is killed first."""
        if self._stopping:
            raise Preempted(PREEMPTED)
        if self._before_evaluation or (self._is_sanity_check and not self._has_trained):
            self._exit(self._before_evaluation)
        with self._as_if_before(hook := self._events.running):
            path = self._save()
        if not self._access.in_user_code or (hook is not None and type(hook.callback) is MoreEvaluateCallback):
            self._exit(path)
        messages.warn(f"Preempted: saved {path}, and letting the callback that is evaluating finish.")

    @contextmanager
    def _as_if_before(self, hook: RunningHook | None) -> Iterator[None]:
        """A run that resumes from a checkpoint that is saved in this block calls the hook again."""
        with ExitStack() as stack:
            if hook is not None:
                stack.enter_context(overrides.attribute(self, "unfinished_event", hook.to_plain()))
            if hook is not None and "monitor_value" in vars(hook.callback):
                stack.enter_context(overrides.attribute(hook.callback, "monitor_value", hook.monitor_value))
            yield

    def _path(self, suffix: str) -> Path:
        assert self.folder is not None
        name = f"trainer-epoch_{self._trainer.cur_epoch_idx}-batch_{self._trainer.global_forward_batches}-{suffix}"
        places = [saver.timestamp_path for saver in self._savers if saver.folder == self.folder]  # the run's own
        return Path(next(iter(places), self.folder / os.environ[FASTNLP_LAUNCH_TIME]), name).absolute()

    def _save(self) -> Path:
        """Save in the foreground, since nothing is left to overlap, and torchrun's store may be gone."""
        path = self._path("preempted")
        background = Background.of(self._job)
        background.wait_and_warn()
        with background.switched_off():
            self._trainer.save_checkpoint(path)
        return path

    def _exit(self, saved: Path | None) -> NoReturn:
        Background.of(self._job).wait()
        outcome = f"saved {saved}" if saved else "nothing was trained yet"
        messages.warn(f"Preempted: {outcome}, and exiting with code {PREEMPTED}.")
        self._stopping = True
        logger.addFilter(_is_no_false_alarm)
        raise Preempted(PREEMPTED)

    def on_exception(self, trainer: Any, exception: BaseException) -> None:
        self._exception = exception

    @contextmanager
    def ending_run(self) -> Iterator[None]:
        """Surround all callbacks' `on_train_end`. The Trainer calls this."""
        self._is_ending = True
        self._before_evaluation = None
        try:
            self._save_before_end()
            yield
            if self._before_evaluation and collectives.maximum([self._is_asked()]) == [1]:
                self._exit(self._before_evaluation)
            self._delete_if_temporary(self._before_evaluation)
        finally:
            self._stop_listening()

    def _save_before_end(self) -> None:
        """The user's hooks may evaluate for long, and by then the best model may have replaced the last."""
        is_early_stop = isinstance(self._exception, EarlyStopException)
        has_failed = sys.exc_info()[1] or self._job.supervisor.broken or (self._exception and not is_early_stop)
        if has_failed or not self._has_users_hooks("on_train_end"):
            return
        try:
            with self._as_if_before(self._events.raised if is_early_stop else None):
                self._save_beforehand("before-end")
        except errors.CheckpointError as error:  # those hooks may save the model elsewhere
            messages.warn(f"A preemption during on_train_end would lose the end of this run. {error}")

    def _stop_listening(self) -> None:
        if not self._job.supervisor.broken:
            discovery.wait_for_writer()  # while a signal still cannot end it
        for number, handler in self._handlers.items():
            # torchrun sends SIGTERM to the other ranks as the first exits, and they should still exit with 75.
            signal.signal(number, signal.SIG_IGN if self._stopping else handler)
        discovery.TEMPORARY.clear()
        self._handlers = {}
        self._key = ""
        self._asked = self._stopping = self._is_ending = False
        self._before_evaluation = self._exception = None
        self._events.forget_raised()
        Breaks.of(self._job).listen(None, None)


def _outlive_signals(then: Callable[[int], None] | None, worker_id: int) -> None:
    """Slurm and torchrun signal a whole process group, and a dead loader worker would fail the rank before it saves."""
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)  # for threads that the worker already has

    def wait() -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
    if then is not None:
        then(worker_id)

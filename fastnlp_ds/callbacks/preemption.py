"""Saving and stopping when the scheduler asks for the machine back."""

import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastNLP import Callback, CheckpointCallback, logger
from fastNLP.envs import FASTNLP_LAUNCH_TIME

from .. import messages, overrides
from ..checkpoint.background import Background
from ..checkpoint.manifest import wait_for_writer
from ..distributed import collectives, torchrun
from ..distributed.supervisor import PREEMPTED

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

    They do so too when their torchrun has ended, as it does on a SIGUSR1 that it was not told to pass on.

    :param folder: where to save, such that `latest_checkpoint(folder)` finds it. By default, the folder of the
        Trainer's CheckpointCallback.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.folder = None if folder is None else Path(folder)
        self._asked = self._stopping = False
        self._handlers: dict[signal.Signals, Any] = {}

    def on_after_trainer_initialized(self, trainer: Any, driver: Any) -> None:
        if not hasattr(driver, "runtime"):
            raise ValueError("PreemptionCallback needs the DeepSpeed driver. Pass deepspeed_kwargs to the Trainer.")
        savers = [c.topk_saver for c in trainer.callback_manager.all_callbacks if isinstance(c, CheckpointCallback)]
        self._savers, self._job = savers, driver.runtime.job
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

    def on_train_begin(self, trainer: Any) -> None:
        self._listen()

    def _listen(self) -> None:
        self._handlers = self._handlers or {number: signal.signal(number, self._on_signal) for number in _SIGNALS}

    def _on_signal(self, *_: Any) -> None:
        self._asked = True

    def on_train_batch_end(self, trainer: Any) -> None:
        is_orphan = self._agent is not None and self._agent.pid != os.getppid()
        if collectives.maximum([self._asked or is_orphan]) == [0]:
            return
        assert self.folder is not None
        name = f"trainer-epoch_{trainer.cur_epoch_idx}-batch_{trainer.global_forward_batches}-preempted"
        places = [saver.timestamp_path for saver in self._savers if saver.folder == self.folder]  # the run's own
        path = next(iter(places), self.folder / os.environ[FASTNLP_LAUNCH_TIME]) / name
        background = Background.of(self._job)
        background.wait_and_warn()
        with overrides.attribute(
            background, "is_off", True
        ):  # nothing is left to overlap, and it needs torchrun's store
            trainer.save_checkpoint(path)
        messages.warn(f"Preempted: saved {path}, and exiting with code {PREEMPTED}.")
        self._stopping = True
        logger.addFilter(_is_no_false_alarm)
        raise Preempted(PREEMPTED)

    def on_train_end(self, trainer: Any) -> None:
        if not self._job.supervisor.broken:
            wait_for_writer()  # while a signal still cannot end it
        for number, handler in self._handlers.items():
            # torchrun sends SIGTERM to the other ranks as the first exits, and they should still exit with 75.
            signal.signal(number, signal.SIG_IGN if self._stopping else handler)
        self._handlers, self._asked, self._stopping = {}, False, False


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

"""Saving and stopping when the scheduler asks for the machine back."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastNLP import Callback, CheckpointCallback
from fastNLP.envs import FASTNLP_LAUNCH_TIME

from .. import messages
from ..runtime import collectives
from ..runtime.supervisor import PREEMPTED

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Preempted(SystemExit):
    """Raised on every rank at the same batch, once the checkpoint is whole."""


class PreemptionCallback(Callback):  # type: ignore[misc]
    """On SIGTERM or SIGUSR1 to any rank, all ranks save after the current batch and exit with code 75.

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
        if self.folder is None:
            savers = [c.topk_saver for c in trainer.callback_manager.all_callbacks if isinstance(c, CheckpointCallback)]
            if not savers:
                raise ValueError("PreemptionCallback has nowhere to save. Pass it a folder: PreemptionCallback('out').")
            self.folder = max(savers, key=lambda saver: saver.save_object == "trainer").folder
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
        if collectives.maximum([self._asked], trainer.driver.model_device) == [0]:
            return
        assert self.folder is not None
        name = f"trainer-epoch_{trainer.cur_epoch_idx}-batch_{trainer.global_forward_batches}-preempted"
        path = self.folder / os.environ[FASTNLP_LAUNCH_TIME] / name
        trainer.save_checkpoint(path)
        messages.warn(f"Preempted: saved {path}, and exiting with code {PREEMPTED}.")
        self._stopping = True
        raise Preempted(PREEMPTED)

    def on_train_end(self, trainer: Any) -> None:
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

"""A job that fails as its arguments say: RANK HOW WHERE. It prints the time at which it did."""

import fastnlp_ds  # noqa: F401, I001

import multiprocessing
import os
import signal
import sys
import threading
import time

from fastNLP import Accuracy, Callback, CheckpointCallback
from fastNLP.core.utils.exceptions import EarlyStopException
from torch.utils.data import DataLoader

from fastnlp_ds.distributed.failure import supervisor
from tests.support import toy

RANK, HOW, WHERE = sys.argv[1:4]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell that runs pytest in the background ignores it
if multiprocessing.parent_process() or "TORCHELASTIC_RUN_ID" in os.environ:  # self-started ones wait as users' do
    supervisor._AGREEMENT_SECONDS, supervisor._GRACE_SECONDS = 0.5, 2.0


def fail_if(where):
    if where == WHERE and os.environ.get("RANK", "0") == RANK:
        os.write(2, f"failing at {time.time()}\n".encode())
        if HOW == "starve":  # as under a `ulimit -d` that is used up
            threading.stack_size(2**46)
        if HOW in ("raise", "starve"):
            raise KeyError("the real cause")
        if HOW == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if HOW in ("exit", "quit"):
            sys.exit(3 if HOW == "exit" else 0)
        if HOW == "stop":
            raise EarlyStopException("enough")
        time.sleep(1000)


class Model(toy.Toy):
    def train_step(self, words, x, target):
        fail_if("training")
        time.sleep(0.02)
        return super().train_step(words, x, target)

    def evaluate_step(self, words, x):
        fail_if("evaluation")
        return super().evaluate_step(words, x)


class Hooks(Callback):
    def on_save_checkpoint(self, trainer):
        fail_if("saving")

    def on_train_epoch_end(self, trainer):
        os.write(2, b"epoch ended\n")
        fail_if("a callback")


fail_if("setup")
options = {"timeout": 2} if HOW == "hang" else {}
job = toy.Job(strategy=toy.STAGE_3, model=Model, n_epochs=1000 if WHERE == "never" else 1, options=options)
saver = CheckpointCallback("out", last=True, save_object="trainer", on_exceptions=KeyError)
dev = {"evaluate_dataloaders": DataLoader(toy.samples(8), 2), "metrics": {"acc": Accuracy()}}
trainer = job.new_trainer(Hooks(), saver, device=[0, 1], **dev)
trainer.run()
fail_if("afterwards")
if HOW == "exit":
    trainer.driver.barrier()

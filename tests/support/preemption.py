"""A run that is sent a signal, and resumes if it can."""

import os
import time

import psutil
from fastNLP import Callback

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.callbacks import PreemptionCallback
from tests.support import toy
from tests.support.toy import STAGE_3, Job

JOB = Job(strategy=STAGE_3, model_kwargs={"dropout": 0.2}, optimizer=toy.adamw, trainer={"accumulation_steps": 2})


class Signal(Callback):
    """Sends a real signal to one rank, and to its loader's workers, as a scheduler would."""

    def __init__(self, number, rank):
        self.number, self.rank = number, rank

    def on_train_batch_begin(self, trainer, batch, indices):
        if (trainer.global_forward_batches, trainer.driver.global_rank) == (2, self.rank):
            workers = psutil.Process().children() if trainer.dataloader.num_workers else []
            os.system(f"kill -{self.number} {os.getpid()} {' '.join(str(worker.pid) for worker in workers)}")
            time.sleep(0.2)


def run(job, folder, number=None, rank=None, extras=dict, **kwargs):
    trainer = job.new_trainer(PreemptionCallback(folder), Signal(number, rank), **extras(), **kwargs)
    trainer.run(resume_from=latest_checkpoint(folder))
    return toy.weights_of(trainer.model)

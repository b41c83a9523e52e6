"""The runs of rows that a model which cuts its own batches is given."""

import pytest
import torch

from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.training.rows import budget
from tests.support import toy


class CutsItself(toy.Toy):
    cuts_its_batches = states_loss_weight = True

    def __init__(self):
        super().__init__()
        self.runs = []

    def train_step(self, words, x, target):
        lengths = [4] * (len(words) if torch.distributed.get_rank() else 2)
        self.runs.append(budget.runs(self, lengths, lambda at: self(words[at : at + 1], x[at : at + 1])))
        return super().train_step(words, x, target) | {"loss_weight": len(words)}


def runs_of(job, free_bytes):
    Accelerator.free_bytes = lambda *_: free_bytes
    trainer = job.new_trainer()
    trainer.run()
    return trainer.model.runs


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [toy.STAGE_2, toy.STAGE_3])
@pytest.mark.parametrize(("size", "free_bytes"), [(8, 2**40), ("auto", 2**14)])
def test_ranks_that_keep_step_get_equally_many_runs(ranks, strategy, size, free_bytes):
    options = {"micro_batch_size": size}
    job = toy.Job(strategy=strategy, options=options, model=CutsItself, num_samples=128, batch_size=64, n_epochs=3)
    few, many = (runs[-1] for runs in ranks.run(2, runs_of, job, free_bytes))
    assert [row for run in many for row in run] == list(range(64)) and len(many) > 2
    assert size == "auto" or len(many) == 8
    assert few == ([range(2)] if strategy == toy.STAGE_2 else [range(1), range(1, 2), *[range(0)] * (len(many) - 2)])

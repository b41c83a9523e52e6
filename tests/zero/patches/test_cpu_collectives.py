"""Tensors large enough for the paths that send slices straight to their owners."""

import os
import time

import pytest
import torch
from torch import nn

from fastnlp_ds.zero.patches import cpu_collectives
from tests.support import toy
from tests.support.toy import STAGE_1, STAGE_2, STAGE_3, Job, Toy

pytestmark = pytest.mark.collectives("ours")


class Large(Toy):
    """`base` and `delta` get gradients in the same memory. The table spans several chunks, and no size divides."""

    def __init__(self, shared=True):
        super().__init__(rows=230_003)
        self.shared = shared
        self.base, self.delta = (nn.Parameter(torch.randn(13 * 20_173) / 4) for _ in range(2))

    def forward(self, words, x):
        features = self.features(words, x)
        wide = features @ (self.base.view(13, -1) + (self.delta if self.shared else self.delta * 1).view(13, -1))
        return self.head(features) + wide[:, :3] + wide[:, -3:] + wide[:, 9000:9003]


@pytest.mark.parametrize(
    ("strategy", "size"), [(STAGE_1, 2), (STAGE_2, 3), (STAGE_3, 3), ("deepspeed_stage_2_offload", 2)]
)
@pytest.mark.core("strategy", [STAGE_1, STAGE_3])
def test_large_and_shared_gradients_are_reduced_once(cpu_ranks, strategy, size):
    options = {"config": {"zero_optimization": {"reduce_bucket_size": 100_000}}}
    job = Job(strategy=strategy, model=Large, options=options, num_samples=12, n_epochs=1)
    # The reference adds up the ranks' batches in `.grad`, which PyTorch itself gets wrong in shared memory.
    reference = Job(model=Large, model_kwargs={"shared": False}, num_samples=12)
    toy.assert_like_plain(cpu_ranks.run(size, toy.train, job), reference)


def wait_for_a_slice():
    Job(n_epochs=1).new_trainer()
    Job(options={"timeout": 1}).new_trainer()
    if os.environ["RANK"] == "0":
        with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
            cpu_collectives._sum_at_owners([(0, torch.ones(3))], None)
    else:
        time.sleep(3)


@pytest.mark.slow
def test_waiting_for_a_slice_ends_at_the_latest_timeout(cpu_ranks):
    cpu_ranks.run(2, wait_for_a_slice)

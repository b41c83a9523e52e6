"""Comparing the ranks, and the mesh's groups."""

import os

import pytest
import torch.distributed as dist

from fastnlp_ds.distributed import consistency
from tests.support.pool import reusable
from tests.support.toy import Job


def compare():
    rank = Job().new_trainer().driver.global_rank
    dist.group.WORLD.run = None  # through which every collective of the simulated cards goes
    assert consistency.compare("here", {"a": (1, 2)}, rank, -rank) == ([], [2, 0])
    assert consistency.compare("here", None if rank == 1 else 7).differing == []
    assert consistency.compare("here", None).differing == []
    assert consistency.compare("here", rank // 2).differing == [0, 0, 1]
    with pytest.raises(RuntimeError, match="One rank is at a step while another is at a save"):
        consistency.compare("a save", "text", 1, 2, 3) if rank else consistency.compare("a step", 0)


def test_ranks_learn_together_of_other_values_and_other_places_without_their_cards(npu_ranks):
    npu_ranks.run(3, compare)


@reusable
def split():
    job = Job().new_trainer().driver.runtime.job
    row, column = job.mesh.split(2, job.group_timeout)
    assert job.mesh.split(2, job.group_timeout) == (row, column) and job.mesh.world.rank == int(os.environ["RANK"])
    return [dist.get_process_group_ranks(peers.group) for peers in (row, column)]


def test_a_split_gives_neighbours_a_row(ranks):
    assert ranks.run(4, split) == [[[0, 1], [0, 2]], [[0, 1], [1, 3]], [[2, 3], [0, 2]], [[2, 3], [1, 3]]]

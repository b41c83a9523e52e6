"""Leaf modules and recomputation at stage 3, in the shapes for which DeepSpeed's hooks act at the wrong moment."""

import functools

import pytest
from torch import nn

from fastnlp_ds.zero.patches.stage3 import reuse_scan
from tests.support import toy
from tests.support.toy import STAGE_3, Job, Toy

LEAF = {"config": {"zero_optimization": {"leaf_module": {"classes": ["Leaf"]}, "reduce_bucket_size": 30}}}


class Leaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))

    def forward(self, x, as_dict=False):
        output = self.branches[int(x[0, 0] > 0)](x).tanh()
        return {"output": output} if as_dict else output


class Apart(Toy):
    """It states its weight, so each rank keeps to its own batch and takes its own path."""

    def train_step(self, words, x, target):
        return super().train_step(words, x, target) | {"loss_weight": len(x)}


class WithLeaf(Apart):
    def __init__(self, call):
        super().__init__()
        self.call, self.leaf = call, Leaf()

    def forward(self, words, x):
        calls = {
            "no input needs a gradient": lambda: self.leaf(x),
            "by keyword": lambda: self.leaf(x=x * self.scale),
            "a dict": lambda: self.leaf(x * self.scale, as_dict=True)["output"],
            "twice": lambda: self.leaf(self.leaf(x)),
            "tied": lambda: self.leaf(self.other(x)),
        }
        return super().forward(words, calls[self.call]())


@pytest.mark.parametrize("call", ["no input needs a gradient", "by keyword", "a dict", "twice"])
@pytest.mark.core("call", ["no input needs a gradient", "twice"])
def test_a_leaf_trains_as_in_plain_pytorch(ranks, call):
    job = Job(strategy=STAGE_3, model=WithLeaf, model_kwargs={"call": call}, options=LEAF, n_epochs=1)
    toy.assert_like_plain(ranks.run(2, toy.train, job), job)


def tied():
    model = WithLeaf("tied")
    model.other = nn.Linear(5, 5)
    model.other.weight = model.leaf.branches[0].weight
    return model


def test_a_gradient_from_outside_the_leaf_is_an_error(ranks):
    for outcome in ranks.attempt(2, toy.train, Job(strategy=STAGE_3, model=tied, options=LEAF)):
        assert "leaf.branches.0.weight got a gradient from outside" in outcome.error


class Block(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.last = nn.Linear(5, 5)

    def forward(self, x):
        output = x + self.last(super().forward(x))
        self.unused = x.square().mean()  # so the recomputation runs on, past the module whose backward began it
        return output


class WithBlock(Toy):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, words, x):
        return super().forward(words, self.block(x * self.scale))


def test_a_recomputation_leaves_the_weights_that_backward_is_using(ranks):
    job = Job(strategy=STAGE_3, model=WithBlock, options={"activation_checkpointing": [Block]}, n_epochs=1)
    toy.assert_like_plain(ranks.run(2, toy.train, job), job)


class WithRNN(Apart):
    """Its sequences' lengths differ between the ranks, and its small weights stay gathered for the penalty."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(11, 5, batch_first=True, bidirectional=True)

    def forward(self, words, x):
        penalty = self.rnn.weight_hh_l0.square().sum()
        hidden = self.rnn(self.embedding(words[:, : 1 + int(words[0, 0]) % 4]))[1].sum(0)
        return super().forward(words, x + hidden * penalty)


def test_an_rnn_on_lengths_that_differ_between_ranks(ranks):
    zero = {"reduce_bucket_size": 100, "stage3_param_persistence_threshold": 1000}
    job = Job(strategy=STAGE_3, model=WithRNN, options={"config": {"zero_optimization": zero}}, n_epochs=1)
    toy.assert_like_plain(ranks.run(2, toy.train, job), job)


class Reusing(Toy):
    """It calls its layers again after different distances."""

    def __init__(self):
        super().__init__()
        self.leaf, self.layers = Leaf(), nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, words, x):
        for number in (0, 1, 0, 2, 3, 3, 1, 0):
            x = self.layers[number](x).tanh()
        return super().forward(words, self.leaf(self.leaf(x)))


def released_at_each_move(reach, indexed):
    if not indexed:
        reuse_scan.index_reuses = lambda coordinator: None
    zero = LEAF["config"]["zero_optimization"] | {"stage3_max_reuse_distance": reach}
    trainer = Job(strategy=STAGE_3, model=Reusing, options={"config": {"zero_optimization": zero}}).new_trainer()
    coordinator, seen = trainer.driver.runtime.sharding.hooks.get_param_coordinator(), []
    name = "_PartitionedParameterCoordinator__params_to_release"
    choose = getattr(coordinator, name)
    noting = functools.wraps(choose)(lambda *args: (seen.append(choose(*args)), seen[-1])[1])
    setattr(coordinator, name, noting)
    trainer.run()
    return seen


@pytest.mark.parametrize("reach", [0, 30, 31, 100, 10**9])
@pytest.mark.slow
@pytest.mark.repeats("31", "100")
def test_the_index_releases_what_deepspeeds_scan_releases(ranks, reach):
    indexed, scanned = (ranks.run(1, released_at_each_move, reach, indexed)[0] for indexed in (True, False))
    assert indexed == scanned and any(indexed)

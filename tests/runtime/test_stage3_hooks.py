"""Leaf modules and recomputation at stage 3, in the shapes for which DeepSpeed's hooks act at the wrong moment."""

import pytest
from torch import nn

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


class WithLeaf(Toy):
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

"""Ranks whose batches take different paths through the model."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import toy
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, Job, Toy, assert_like_plain


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = nn.ModuleList(nn.Linear(13, 3) for _ in range(3))

    def forward(self, features, choice):
        return self.options[choice](features)


class MultiTask(Toy):
    """The heads have one shape, so a mix-up between them raises nothing by itself."""

    def __init__(self, same_for=0):
        super().__init__()
        self.head, self.same_for = Heads(), same_for

    def train_step(self, words, x, target):
        self.same_for -= 1
        choice = 0 if self.same_for >= 0 else int(words.sum()) % 3
        loss = functional.cross_entropy(self.head(self.features(words, x), choice), target)
        return {"loss": loss, "loss_weight": len(x)}  # so that each rank chooses by its own batch


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, "deepspeed_stage_2_offload"])
@pytest.mark.core(("strategy", "accumulation"), [(STAGE_1, 2), (STAGE_2, 2)])
def test_ranks_may_use_different_heads(ranks, strategy, accumulation):
    config = {"zero_optimization": {"reduce_bucket_size": 60}}
    job = Job(
        strategy=strategy, model=MultiTask, options={"config": config}, trainer={"accumulation_steps": accumulation}
    )
    assert_like_plain(ranks.run(3, toy.train, job), job)


def train_into_divergence(job):
    trainer = job.new_trainer()
    trainer.driver.on_exception = lambda: None  # which would wait for the rank that kept to the usual path
    with pytest.raises(RuntimeError) as caught:
        trainer.run()
    return str(caught.value), trainer.driver.model.global_steps


@pytest.mark.parametrize("same_for", [0, 4])
@pytest.mark.core("same_for", [0])
def test_stage_3_refuses_different_heads_before_it_steps(ranks, same_for):
    job = Job(strategy=STAGE_3, model=MultiTask, model_kwargs={"same_for": same_for})
    outcomes = [outcome.value for outcome in ranks.attempt(2, train_into_divergence, job, timeout=30)]
    assert any("different paths" in message and "the forward of 'head.options." in message for message, _ in outcomes)
    assert all(same_for <= num_steps < 12 for _, num_steps in outcomes)


class Penalised(Toy):
    def train_step(self, words, x, target):
        loss = super().train_step(words, x, target)["loss"]
        return {"loss": loss + self.head.bias.sum() if torch.distributed.get_rank() else loss, "loss_weight": 1}


@pytest.mark.slow
def test_stage_3_refuses_a_weight_that_one_rank_reads_outside_its_module(ranks):
    zero = {"stage3_param_persistence_threshold": 0}
    job = Job(strategy=STAGE_3, model=Penalised, options={"config": {"zero_optimization": zero}})
    for message, _ in ranks.run(2, train_into_divergence, job, timeout=30):
        assert "different paths" in message


class Scheduled(MultiTask):
    """Its path changes now and then, on all ranks at once."""

    def train_step(self, words, x, target):
        self.same_for += 1
        return {"loss": functional.cross_entropy(self.head(self.features(words, x), self.same_for // 4 % 3), target)}


def test_stage_3_follows_a_path_that_all_ranks_change_together(ranks):
    job = Job(strategy=STAGE_3, model=Scheduled)
    results, calls = ranks.run(2, toy.train, job), iter(range(24))

    def loss(model, batch):
        model.same_for = next(calls) // 2
        return toy.toy_loss(model, batch)

    assert_like_plain(results, job, loss=loss)


def test_stage_3_follows_different_heads_inside_a_leaf_module(ranks):
    config = {"zero_optimization": {"leaf_module": {"classes": ["Heads"]}}}
    job = Job(strategy=STAGE_3, model=MultiTask, options={"config": config})
    assert_like_plain(ranks.run(2, toy.train, job), job)


class Recomputed(Toy):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.block = nn.Sequential(nn.Linear(13, 13), nn.Tanh())

    def forward(self, words, x):
        return self.head(checkpoint(self.block, self.features(words, x), use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core(("strategy", "reentrant"), [(STAGE_2, True), (STAGE_3, False), (STAGE_3, True)])
def test_activation_checkpointing_in_the_model(ranks, strategy, reentrant):
    job = Job(
        strategy=strategy, model=Recomputed, model_kwargs={"reentrant": reentrant}, trainer={"accumulation_steps": 2}
    )
    assert_like_plain(ranks.run(2, toy.train, job), job)


class UnusedAtTheEnd(Toy):
    def __init__(self):
        super().__init__()
        self.pooler = nn.Linear(4, 4)


def count_waiting_gradients():
    job, held = Job(model=UnusedAtTheEnd, options={"config": {"zero_optimization": {"reduce_bucket_size": 2}}}), []
    trainer = job.new_trainer()
    model = trainer.model
    model.embedding.weight.register_hook(lambda _: held.append(model.head.weight.grad is not None))
    trainer.run()
    return held


def test_an_unused_parameter_does_not_hold_the_other_gradients_in_memory(ranks):
    """The head lies in rank 1's partition, so rank 0 must have freed its gradient by the end of each pass."""
    assert ranks.run(2, count_waiting_gradients)[0] == [False] * 12

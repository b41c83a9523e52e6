"""The user's optimizer keeps the user's parameters, and is run on each one's part of the masters."""

import copy
import dataclasses
import sys

import deepspeed
import pytest
import torch
from fastNLP import Callback, Trainer
from torch.utils.data import DataLoader

from fastnlp_ds.zero.optimizer.state_view import own_state
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job


def train_and_look(job, adopt=False):
    model, recorder, stepped = job.new_model(), toy.Recorder(), []
    optimizer = job.optimizer(model)
    groups = [(group, list(group["params"])) for group in optimizer.param_groups]
    optimizer.register_step_pre_hook(
        lambda o, *_: stepped.extend(p.numel() for g in o.param_groups for p in g["params"])
    )
    if adopt:
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile
        zero = {"stage": STAGES.index(job.strategy), "reduce_bucket_size": 1000}
        config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        loader = DataLoader(toy.samples(job.num_samples), 2)
        trainer = Trainer(engine, loader, optimizer, driver="deepspeed", device=None, n_epochs=1, callbacks=[recorder])
    else:
        trainer = dataclasses.replace(job, optimizer=lambda _: optimizer).new_trainer(recorder, model=model)
    trainer.run()
    assert trainer.driver.optimizers == [optimizer] and set(optimizer.state) <= set(model.parameters())
    for (group, parameters), now in zip(groups, optimizer.param_groups, strict=True):
        assert group is now and set(parameters) == set(now["params"])
    state = own_state(optimizer)
    steps = {name: float(state[p]["step"]) for name, p in model.named_parameters() if state.get(p)}
    return toy.weights_of(model), recorder.batches, stepped, steps


@pytest.mark.parametrize(("strategy", "adopt"), [*((s, False) for s in STRATEGIES), *((s, True) for s in STAGES)])
@pytest.mark.core(("strategy", "adopt"), [(STAGE_2, False), (STAGE_3, True)])
def test_each_parameter_is_stepped_as_a_view_and_has_its_own_count(ranks, strategy, adopt):
    job = Job(strategy=strategy, optimizer=toy.grouped, num_samples=8, n_epochs=1)
    results = ranks.run(2, train_and_look, job, adopt)
    toy.assert_like_plain(results, job)
    sizes = {name: parameter.numel() for name, parameter in job.new_model().named_parameters()}
    assert sum(sum(result[2]) for result in results) == 2 * sum(sizes.values()) * (2 if strategy == STAGE_0 else 1)
    assert all(len(stepped) == 2 * len(steps) for *_, stepped, steps in results)
    assert results[0][3] | results[1][3] == dict.fromkeys(sizes, 2)


class Unusual(torch.optim.Optimizer):
    """It counts steps in its groups, assigns its state anew, and moves a tensor from one key to another."""

    mixes_parameters = False

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                state = self.state[p]
                last = state.setdefault("last", torch.zeros_like(p))
                state["last"], state["before"] = 0.5 * last + p.grad, last
                p.sub_((state["last"] - 0.3 * state["before"]) * group["lr"] / group["count"])


def unusual(model):
    return Unusual(model.parameters())


@pytest.mark.parametrize("zero", [{"stage": 1}, {"stage": 3, "sub_group_size": 40}], ids=str)
def test_an_optimizer_that_replaces_its_state_and_counts_in_its_groups(ranks, zero):
    job = Job(optimizer=unusual, options={"config": {"zero_optimization": zero}}, n_epochs=1)
    toy.assert_like_plain(ranks.run(2, toy.train, job), job)


class RoundTrip(Callback):
    """Saves, spoils and loads the optimizer after each step, through `save` and `load`."""

    def __init__(self, save, load):
        self.save, self.load = save, load

    def on_train_batch_end(self, trainer):
        saved, optimizer = self.save(trainer), trainer.optimizers
        optimizer.param_groups[0]["lr"] = 9.0
        for value in (value for state in optimizer.state.values() for value in state.values()):
            value.add_(1)
        self.load(trainer, saved)


@reusable
def train_with_round_trips(job, folder):
    if folder:
        trip = RoundTrip(
            lambda t: t.driver.model.save_checkpoint(folder), lambda t, _: t.driver.model.load_checkpoint(folder)
        )
    else:
        trip = RoundTrip(
            lambda t: copy.deepcopy(t.optimizers.state_dict()), lambda t, s: t.optimizers.load_state_dict(s)
        )
    trainer = job.new_trainer(trip)
    trainer.run()
    toy.assert_close(toy.weights_of(trainer.model), toy.train(job)[0], 0)


@pytest.mark.parametrize(
    ("strategy", "by_deepspeed"), [*((s, False) for s in STAGES), *((s, True) for s in STAGES[:3])]
)  # at stage 3 DeepSpeed's own load is refused, as an edit of the weights
@pytest.mark.core(("strategy", "by_deepspeed"), [(STAGE_0, False), (STAGE_1, True), (STAGE_3, False)])
def test_a_state_dict_and_deepspeeds_own_checkpoint_lose_no_digit(ranks, tmp_path, strategy, by_deepspeed):
    job = Job(strategy=strategy, optimizer=toy.grouped, options={"precision": "bf16"}, num_samples=12, n_epochs=1)
    ranks.run(2, train_with_round_trips, job, by_deepspeed and str(tmp_path))


def through_the_engine(trainer, batch):
    trainer.backward(trainer.train_step(batch))
    trainer.driver.model.step()


def test_stepping_the_engine_itself_still_clips(ranks):
    job = Job(options={"config": {"gradient_clipping": 0.3}}, trainer={"batch_step_fn": through_the_engine}, n_epochs=1)
    clip = torch.nn.utils.clip_grad_norm_
    toy.assert_like_plain(ranks.run(2, toy.train, job), job, before_step=lambda m, *_: clip(m.parameters(), 0.3))

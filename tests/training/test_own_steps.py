"""Scripts that call an optimizer's `step` themselves, or that train something outside the model."""

import copy
from functools import partial

import pytest
import torch
from fastNLP import Callback, TorchGradClipCallback
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tests.support import reference, spread, toy
from tests.support.optimizers import Polyak, Sam
from tests.support.pool import reusable
from tests.support.refusals import refused_in_the_run
from tests.support.toy import NVME, OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job

STAGES = [STAGE_0, STAGE_1, OFFLOAD_2, STAGE_3]


def closure_of(trainer, batch):
    def closure():
        trainer.model.zero_grad()
        loss = trainer.train_step(batch)["loss"]
        loss.backward()
        return loss

    return closure


def plainly(trainer, batch):
    trainer.optimizers.zero_grad()
    trainer.backward(trainer.train_step(batch))
    trainer.optimizers.step()
    if not hasattr(trainer, "schedule"):
        trainer.schedule = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers, 0.8)
    trainer.schedule.step()


def by_closure(trainer, batch):
    assert trainer.optimizers.step(closure_of(trainer, batch)).ndim == 0


def after_a_pass(trainer, batch):
    closure_of(trainer, batch)()
    trainer.optimizers.step(closure_of(trainer, batch))


def in_two_halves(trainer, batch):
    closure_of(trainer, batch)()
    trainer.optimizers.climb()
    closure_of(trainer, batch)()
    trainer.optimizers.descend()


def there_and_back(trainer, batch):
    closure_of(trainer, batch)()
    changes = {p: 0.1 * p.grad / p.grad.norm() for p in trainer.model.parameters()}
    for sign in (1, -1):
        for p, change in changes.items():
            p.data.add_(sign * change)
        if sign == 1:
            closure_of(trainer, batch)()
    trainer.optimizers.step()


def in_turns(trainer, batch):
    """The second optimizer's gradients pile up over two passes, and the first's last into the next batch."""
    first, second = trainer.optimizers
    trainer.backward(trainer.train_step(batch))
    first.step()
    first.zero_grad()
    trainer.backward(trainer.train_step(batch))
    second.step()
    second.zero_grad()


def one_after_the_other(trainer, batch):
    trainer.backward(trainer.train_step(batch))
    for optimizer in trainer.optimizers:
        optimizer.step()
    trainer.zero_grad()


def two_sgds(model):
    rest = [p for name, p in model.named_parameters() if "embedding" not in name]
    return [torch.optim.SGD(rest, 0.05, 0.5), torch.optim.SGD(model.embedding.parameters(), 0.5)]


def on_all(kind, model, **settings):
    return kind(model.parameters(), **settings)


SCRIPTS = {
    "step": (toy.sgd, plainly),
    "closure": (toy.sgd, by_closure),
    "SAM": (partial(on_all, Sam), after_a_pass),
    "SAM in halves": (partial(on_all, Sam), in_two_halves),
    "SAM by hand": (toy.sgd, there_and_back),
    "Polyak": (partial(on_all, Polyak), by_closure),
    "LBFGS": (partial(on_all, torch.optim.LBFGS, lr=0.1, max_iter=2), by_closure),
    "in turns": (two_sgds, in_turns),
    "both": (two_sgds, one_after_the_other),
}


def in_one_process(job, batches, callbacks=(), model=None, **arguments):
    model = model or spread.in_one_process(job)
    loader = DataLoader(toy.samples(job.num_samples), batch_sampler=reference.Recorded(batches, job.n_epochs))
    reference.run(model, job.optimizer(model), loader, list(callbacks), n_epochs=job.n_epochs, **arguments)
    return toy.weights_of(model)


def check(ranks, name, tolerance=1e-5, **options):
    optimizer, batch_step_fn = SCRIPTS[name]
    job = Job(optimizer=optimizer, num_samples=11, n_epochs=1, trainer={"batch_step_fn": batch_step_fn}, **options)
    results = ranks.run(2, spread.train, job)
    if not results[0][4]:
        expected = in_one_process(job, toy.joined(results), job.callbacks(None), batch_step_fn=batch_step_fn)
        assert (expected["head.bias"] - job.new_model().head.bias).abs().max() > 5 * tolerance
        toy.assert_close([result[0] for result in results], [expected] * 2, tolerance)
    return results


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.core(("name", "strategy"), [("SAM", STAGE_3), ("in turns", STAGE_1)])
def test_a_script_steps_its_optimizers_itself(ranks, name, strategy):
    assert not check(ranks, name, 1e-4 if name == "LBFGS" else 1e-5, strategy=strategy)[0][4]


def unheard(_):
    return [TorchGradClipCallback(0.01)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("in turns", {"model": spread.WithTable}),
        ("both", {"model": spread.WithTable, "strategy": STAGE_0}),
        ("SAM", {"model": spread.Unbalanced}),
        ("SAM", {"options": {"precision": "bf16"}, "tolerance": 1e-2}),
        ("step", {"callbacks": unheard}),
        ("in turns", {"strategy": NVME}),
    ],
    ids=["table", "table at stage 0", "experts", "bf16", "a clipping that no event calls", "nvme"],
)
def test_own_steps_with_spread_layers_and_other_settings(ranks, name, options):
    assert not check(ranks, name, **options)[0][4]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SAM", "SAM by hand", "Polyak"])
def test_an_own_step_is_skipped_on_an_overflow(ranks, name):
    options = {"precision": "fp16", "config": {"fp16": {"enabled": True, "initial_scale_power": 30, "hysteresis": 1}}}
    weights, *_, skipped = check(ranks, name, options=options)[0]
    toy.assert_close(weights, toy.weights_of(Job().new_model()), 1e-3)
    assert skipped == 3


class Outside(Callback):
    """Two temperatures that begin alike, one of them a plain tensor, and a layer. The loss uses them all."""

    def __init__(self):
        self.hot, self.cold = nn.Parameter(torch.ones(())), torch.ones(1, requires_grad=True)
        self.layer = nn.Linear(3, 3)
        self.offsets = torch.zeros(3, requires_grad=True)  # which is stepped by hand
        self.tensors = [self.offsets, self.hot, self.cold, *self.layer.parameters()]
        self.optimizer = torch.optim.SGD(self.tensors[1:], 0.3, 0.5)

    def on_after_trainer_initialized(self, trainer, driver):
        self.layer.to(next(trainer.model.parameters()).device)
        trainer.model.outside = [self]

    def on_after_optimizers_step(self, trainer, optimizers):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.offsets.data.sub_(self.offsets.grad)
        self.offsets.grad.zero_()


class Probe(Outside):
    """It has a backward pass of its own, from the detached scores."""

    def on_after_backward(self, trainer):
        scores, labels = trainer.model.seen
        loss = functional.cross_entropy(self.layer(scores) * self.hot + self.offsets.to(scores), labels)
        (loss + 0.1 * (scores * self.cold.to(scores)).square().sum() + 0.2 * self.layer.bias.sum()).backward()


class UsesProbe(toy.Toy):
    """One term of its loss does not reach the model, and does not split."""

    def train_step(self, words, x, target):
        (outside,), scores = self.outside, self(words, x)
        probed = outside.layer(scores.detach()) * outside.hot * outside.cold.to(scores) + outside.offsets.to(scores)
        own = functional.cross_entropy(probed, target, reduction="none").square().mean().sqrt()
        return {"loss": functional.cross_entropy(scores, target) + own}


class RootProbe(Outside):
    def on_after_backward(self, trainer):
        self.layer(trainer.model.seen[0]).square().mean().sqrt().backward()


class UsesOutside(toy.Toy):
    """Its loss is a mean over the samples that have a label."""

    def train_step(self, index, words, x, target):
        (outside,), scores = self.outside, self(words, x).float()
        labels = target.masked_fill(index % 5 == 1, -100)
        self.seen = scores.detach(), labels
        if not isinstance(outside, Probe):
            scores = outside.layer(scores / outside.hot) + scores * outside.cold.to(scores) ** 2
            scores = scores + outside.offsets.to(scores)
        return {"loss": functional.cross_entropy(scores, labels)}


@reusable
def train_with_outside(job, kind):
    torch.manual_seed(1)
    outside, recorder = kind(), toy.Recorder()
    trainer = job.new_trainer(recorder, outside)
    trainer.run()
    return spread.whole_weights(trainer), recorder.batches, [tensor.detach() for tensor in outside.tensors]


FP16 = {"precision": "fp16", "config": {"fp16": {"enabled": True, "initial_scale_power": 6}}}


@pytest.mark.parametrize(
    ("strategy", "model", "kind", "accumulation", "options"),
    [
        (STAGE_2, UsesOutside, Outside, 1, {}),
        (STAGE_0, UsesOutside, Outside, 3, {}),
        (STAGE_3, UsesOutside, Outside, 3, {}),
        (STAGE_1, UsesOutside, Outside, 1, FP16),
        (STAGE_3, UsesOutside, Probe, 1, {}),
        (STAGE_1, UsesProbe, Outside, 1, {}),
    ],
)
@pytest.mark.core("strategy", [STAGE_2])
def test_a_module_outside_the_model_gets_the_big_batchs_gradient(ranks, strategy, model, kind, accumulation, options):
    job = Job(strategy=strategy, model=model, loader=toy.in_order, num_samples=23, n_epochs=1, options=options)
    job.trainer = {"accumulation_steps": accumulation}
    results = ranks.run(2, train_with_outside, job, kind)
    torch.manual_seed(1)
    outside = kind()
    first = copy.deepcopy(outside.tensors)
    expected = in_one_process(job, toy.steps_of(toy.joined(results), accumulation), [outside])
    tolerance = 2e-3 if options else 1e-5
    assert all((now - before).abs().max() > 5 * tolerance for now, before in zip(outside.tensors, first, strict=True))
    for weights, _, tensors in results:
        toy.assert_close((weights, tensors), (expected, outside.tensors), tolerance)


@pytest.mark.slow
def test_an_own_loss_of_such_a_module_that_does_not_split_is_refused(ranks):
    ranks.run(2, refused_in_the_run, Job(model=UsesOutside), RootProbe(), "not made of plain sums and means")


class Late(Callback):
    """After five batches it begins to train a head with batch normalisation, which is in no model."""

    head = None

    def on_train_batch_begin(self, trainer, batch, indices):
        if trainer.global_forward_batches == 5:
            torch.manual_seed(2)
            self.head = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)).to(batch["x"].device)
            self.optimizer = torch.optim.SGD(self.head.parameters(), 0.3)
        trainer.model.outside = [self.head or nn.Identity()]

    def on_train_batch_end(self, trainer):
        if self.head:
            self.optimizer.step()
            self.optimizer.zero_grad()


class UsesLate(toy.Toy):
    def train_step(self, words, x, target):
        return {"loss": functional.cross_entropy(self.outside[0](self(words, x)), target)}


@reusable
def train_with_late(job):
    late, recorder = Late(), toy.Recorder()
    job.new_trainer(recorder, late).run()
    return dict(late.head.state_dict())


@pytest.mark.slow
def test_a_module_that_is_made_within_an_epoch_has_one_processs_weights_and_buffers(ranks):
    job, late = Job(model=UsesLate, loader=toy.in_order, num_samples=28, n_epochs=1), Late()
    in_one_process(job, toy.chunks(range(28), 4), [late])
    toy.assert_close(ranks.run(2, train_with_late, job), [dict(late.head.state_dict())] * 2, 1e-4)


def perturbs_its_rows(trainer, batch):
    """A parameter with its own optimizer, which is made within the batch, and so belongs to this rank's rows."""
    change = nn.Parameter(torch.zeros_like(batch["x"]))
    optimizer = torch.optim.SGD([change], 1.0, maximize=True)
    trainer.backward(trainer.train_step(batch | {"x": batch["x"] + change}))
    change.grad.sign_()
    optimizer.step()
    trainer.backward(trainer.train_step(batch | {"x": batch["x"] + 0.3 * change.detach()}))
    trainer.step()
    trainer.zero_grad()


@pytest.mark.slow
def test_a_perturbation_of_the_rows_keeps_its_own_gradient(ranks):
    job = Job(num_samples=12, n_epochs=1, trainer={"batch_step_fn": perturbs_its_rows})
    results = ranks.run(2, toy.train, job)
    toy.assert_close(results[1][0], in_one_process(job, toy.joined(results), batch_step_fn=perturbs_its_rows))

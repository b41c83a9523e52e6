"""Callbacks that read and edit weights and gradients, against the same script without DeepSpeed."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from deepspeed.runtime.zero import GatheredParameters
from fastNLP import Accuracy, Callback, Event
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support import callbacks, spread, toy
from tests.support.access import assert_like_script, check, train
from tests.support.callbacks import ALL, Average, Clamp, Clip, Fgm, Logging, Norms, Pgd
from tests.support.pool import reusable
from tests.support.toy import (
    NVME,
    OFFLOAD_2,
    OFFLOADS,
    STAGE_0,
    STAGE_1,
    STAGE_2,
    STAGE_3,
    STAGES,
    STRATEGIES,
    Job,
    Toy,
)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("kind", ALL)
def test_one_callback(ranks, kind, strategy):
    check(ranks, 2, Job(strategy=strategy, num_samples=12), kind)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.core(("strategy", "accumulation"), [(OFFLOAD_2, 2)])
@pytest.mark.repeats("1-deepspeed_stage_1", "2-deepspeed_stage_3_offload")
def test_all_callbacks_at_once(ranks, strategy, accumulation):
    job = Job(strategy=strategy, num_samples=12, trainer={"accumulation_steps": accumulation})
    job.options["set_grad_to_none"] = strategy in (STAGE_0, OFFLOAD_2)
    check(ranks, 3, job, *ALL)


@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-2), ("fp16-mixed", 1e-2), ("bf16", 6e-2)])
@pytest.mark.core(("strategy", "precision"), [(STAGE_2, "fp16")])
def test_in_16_bits(ranks, strategy, precision, tolerance):
    options = {"precision": precision, "config": {"fp16": {"initial_scale_power": 8}}}
    job = Job(strategy=strategy, options=options, num_samples=8, optimizer=spread.plain_sgd)
    check(ranks, 2, job, Fgm, Norms, Clamp, Average, callbacks.Copies, tolerance=tolerance)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("model", [spread.Unbalanced, spread.WithTable], ids=["experts", "table"])
@pytest.mark.core(("strategy", "model"), [(STAGE_2, spread.WithTable)])
def test_spread_layers_read_whole(ranks, model, strategy):
    job = Job(strategy=strategy, model=model, optimizer=spread.plain_sgd, num_samples=8)
    kinds = Fgm, Norms, Clip, Clamp, Everywhere
    results = ranks.run(2, train, job, kinds)
    assert_like_script(results, replace(job, model=partial(spread.in_one_process, job)), kinds)


class Everywhere(Logging):
    def on_before_optimizers_step(self, trainer, optimizers):
        for parameter in trainer.model.parameters():
            decay = 0.1 * parameter.data
            parameter.grad = decay if parameter.grad is None else parameter.grad.add_(decay)


class Taught(Toy):
    def __init__(self, rows=23):
        super().__init__(rows)
        self.teacher = Toy(rows).requires_grad_(False)

    def train_step(self, words, x, target):
        lesson = (self(words, x) - self.teacher(words, x)).square().mean()
        return {"loss": super().train_step(words, x, target)["loss"] + lesson}


class Follow(Logging):
    rate = 0.2

    def on_after_optimizers_step(self, trainer, optimizers):
        with torch.no_grad():
            for name, parameter in trainer.model.teacher.named_parameters():
                parameter.lerp_(trainer.model.get_parameter(name), self.rate)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3, NVME])
@pytest.mark.slow
def test_a_frozen_teacher_follows(ranks, strategy):
    check(ranks, 2, Job(strategy=strategy, model=Taught, n_epochs=1), Follow)


class Creep(Logging):
    """Each edit is far below what bf16 can hold."""

    def on_after_optimizers_step(self, trainer, optimizers):
        trainer.model.scale.data.mul_(1.0005)
        trainer.model.teacher.scale.data.mul_(1.0005)

    def on_train_end(self, trainer):
        self.log = [trainer.model.scale.item(), trainer.model.teacher.scale.item()]


def standing_still(model):
    return torch.optim.SGD(model.parameters(), lr=0)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.core("strategy", [STAGE_2, STAGE_3])
def test_small_edits_add_up_in_bf16(ranks, strategy):
    job = Job(strategy=strategy, model=Taught, options={"precision": "bf16"}, optimizer=standing_still)
    assert ranks.run(2, train, job, [Creep])[0][2] == [pytest.approx([1.0005**12] * 2, abs=1e-6)]


class PutBack(Logging):
    def on_after_backward(self, trainer):
        weight = trainer.model.hidden.weight
        with trainer.driver.weights([weight], write=True), torch.no_grad():
            kept = weight.clone()
            weight.add_(0.3)
        trainer.train_step(self.batch)
        with trainer.driver.weights(write=True), torch.no_grad():
            weight.copy_(kept)
        kept = weight.data.clone()
        weight.data.mul_(3)
        trainer.driver.backward(0 * self.again(trainer))
        weight.data = kept


def slowly(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-5)


@reusable
def train_with_and_without_edits(job, folder):
    for kinds in ([], [PutBack]):
        trainer = job.new_trainer(*(kind() for kind in kinds))
        for n_epochs in (3, 6):
            trainer.n_epochs, trainer.n_batches = n_epochs, -1
            trainer.run()
            weight = trainer.model.head.weight
            if kinds:
                with trainer.driver.weights(write=True):
                    kept = weight.detach().clone()
                    weight.data.add_(0.25)
                trainer.save_checkpoint(folder / "between")
                with trainer.driver.weights(write=True), torch.no_grad():
                    weight.copy_(kept)
        trainer.save_model(folder / str(len(kinds)))


@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.core("strategy", [STAGE_1])
@pytest.mark.repeats("deepspeed_stage_3_offload", "deepspeed_stage_2")
def test_a_weight_that_is_put_back_keeps_its_fp32_digits(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, options={"precision": "bf16"}, optimizer=slowly, num_samples=4, loader=toy.in_order)
    ranks.run(2, train_with_and_without_edits, job, tmp_path)
    without, edited = (dict(torch.load(tmp_path / name / "fastnlp_model.pkl.tar")) for name in "01")
    toy.assert_close(edited, without, 0)
    assert not torch.equal(without["hidden.weight"], job.new_model().hidden.weight)


class SwapForEvaluation(Average):
    def on_evaluate_begin(self, trainer):
        self.backup = {name: parameter.data for name, parameter in trainer.model.named_parameters()}
        for name, parameter in trainer.model.named_parameters():
            parameter.data = self.shadow[name].clone() * (-1 if name == "head.weight" else 1)

    def on_evaluate_end(self, trainer, results):
        self.log.append(results["acc#acc"])
        for name, parameter in trainer.model.named_parameters():
            parameter.data = self.backup[name]


@reusable
def train_and_evaluate(job):
    recorder, swap = toy.Recorder(), SwapForEvaluation()
    dev = {"evaluate_dataloaders": DataLoader(toy.samples(40, 1), 8), "metrics": {"acc": Accuracy()}}
    job.new_trainer(recorder, swap, **dev).run()
    return recorder.batches, swap.log


@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_3])
def test_an_average_is_swapped_in_for_evaluation(ranks, strategy):
    job, swap = Job(strategy=strategy), SwapForEvaluation()
    results = ranks.run(2, train_and_evaluate, job)
    batches, model = toy.joined([(None, batches) for batches, _ in results]), job.new_model()
    loader = DataLoader(toy.samples(24), batch_sampler=toy.reference.Recorded(batches, 2))
    dev = {
        "evaluate_dataloaders": DataLoader(toy.samples(40, 1), 8),
        "metrics": {"acc": Accuracy(aggregate_when_get_metric=False)},
    }
    toy.reference.run(model, toy.sgd(model), loader, [swap], n_epochs=2, **dev)
    assert results[0][1] == pytest.approx(swap.log, abs=1e-5)


def own_step(trainer, batch):
    """Gradients that are assigned before any backward pass, one graph run twice, and the model called directly."""
    model = trainer.model
    model.head.bias.grad = torch.full_like(model.head.bias, 0.1)
    loss = trainer.train_step(batch)["loss"]
    (of_input,) = torch.autograd.grad(loss, model.embedding.weight, retain_graph=True)
    assert of_input.shape == model.embedding.weight.shape == (23, 11)
    (0.25 * loss).backward(retain_graph=True)
    trainer.driver.backward(0.25 * loss)
    trainer.driver.backward(0.5 * toy.toy_loss(model, batch))
    model.hidden.weight.grad /= model.hidden.weight.grad.norm()
    trainer.step()
    model.scale.data -= 0.1 * model.scale.grad
    trainer.zero_grad()


@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.core("strategy", [STAGE_1, STAGE_2, STAGE_3])
def test_a_batch_step_fn(ranks, strategy):
    job = Job(strategy=strategy, trainer={"batch_step_fn": own_step}, n_epochs=1)
    results, model = ranks.run(2, toy.train, job), job.new_model()
    loader = DataLoader(toy.samples(24), batch_sampler=toy.reference.Recorded(toy.joined(results), 1))
    toy.reference.run(model, toy.sgd(model), loader, [], n_epochs=1, batch_step_fn=own_step)
    toy.assert_close(results[1][0], toy.weights_of(model))


def halve_head(trainer):
    trainer.model.head.weight.grad.mul_(0.5)


class AddsAnother(Logging):
    def on_train_epoch_end(self, trainer):
        trainer.add_callback_fn(Event.on_after_backward(), halve_head)


@reusable
def train_with_a_callback_on_rank_0(job):
    recorder, norms = toy.Recorder(), Norms()
    trainer = job.new_trainer(recorder, AddsAnother(), *[norms] if os.environ["RANK"] == "0" else [])
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches, [[], norms.log]


def test_callbacks_may_differ_between_ranks_and_be_added_in_a_run(ranks):
    job = Job(strategy=STAGE_3, num_samples=8)
    assert_like_script(ranks.run(2, train_with_a_callback_on_rank_0, job), job, [AddsAnother, Norms])


class ModifierRank(Logging):
    def on_train_batch_end(self, trainer):
        head, hidden, is_plain = trainer.model.head, trainer.model.hidden, not hasattr(trainer.driver, "weights")
        with GatheredParameters(list(head.parameters()), modifier_rank=0):
            if callbacks.is_first(trainer):
                head.weight.data.mul_(0.9)
        with torch.no_grad() if is_plain else trainer.driver.weights(write=True):
            if callbacks.is_first(trainer):
                hidden.weight.data.mul_(0.9)


def test_blocks_that_name_a_rank_keep_its_edits(ranks):
    check(ranks, 2, Job(strategy=STAGE_3, n_epochs=1), ModifierRank)


class Noise(Logging):
    def on_before_optimizers_step(self, trainer, optimizers):
        torch.manual_seed(trainer.global_forward_batches + 100 * trainer.driver.global_rank)
        trainer.model.head.bias.grad += torch.randn(3).to(trainer.model.head.bias.device)


def test_of_random_edits_rank_0s_hold(ranks):
    check(ranks, 2, Job(strategy=STAGE_0, n_epochs=1), Noise)


class Counted(Callback):
    def __init__(self):
        self.most = 0

    def on_after_backward(self, trainer):
        for parameter in trainer.model.parameters():
            parameter.grad.norm(), parameter.data.norm()
            self.most = max(self.most, len(trainer.driver.runtime.access.wholes._held))


def count_whole_tensors():
    from fastnlp_ds.training.full_tensors import whole_tensors

    whole_tensors._IDLE_BYTES, counted = 100, Counted()
    Job(strategy=STAGE_3, n_epochs=1, model=lambda: Deep(20)).new_trainer(counted).run()
    return counted.most


class Deep(Toy):
    def __init__(self, depth):
        super().__init__()
        self.head = nn.Sequential(*(nn.Linear(13, 13) for _ in range(depth)), self.head)


@pytest.mark.slow
def test_a_loop_that_only_reads_does_not_hold_the_whole_model(ranks):
    assert max(ranks.run(2, count_whole_tensors)) <= 6


def test_pgd_on_one_rank(ranks):
    check(ranks, 1, Job(strategy=STAGE_3, num_samples=8), Pgd, Clip, Norms)


class Swaps(Logging):
    def on_train_batch_end(self, trainer):
        weight = trainer.model.hidden.weight.data
        weight.data[[1, 2]] = weight.data[[2, 1]]


def test_values_that_change_places_are_an_edit(ranks):
    check(ranks, 2, Job(n_epochs=1), Swaps)


class EarlyAverage(Callback):
    """As in MixMatch, it takes the state dict before there is a Trainer, and decays the weights through it."""

    def __init__(self, model):
        self.weights = list(model.state_dict().values())
        self.shadows = [weight.clone() for weight in self.weights]

    def on_train_batch_end(self, trainer):
        for shadow, weight in zip(self.shadows, self.weights, strict=True):
            shadow.lerp_(weight, 0.3)
            weight.mul_(0.97)

    def apply(self):
        for shadow, weight in zip(self.shadows, self.weights, strict=True):
            weight.copy_(shadow)


@reusable
def average_twice(job):
    average = EarlyAverage(model := job.new_model())
    trainer = job.new_trainer(average, model=model)
    for n_epochs in (1, 2):
        trainer.n_epochs, trainer.n_batches = n_epochs, -1
        trainer.run()
        average.apply()
    trainer.driver.close()
    return toy.weights_of(model)


@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.core("strategy", [STAGE_2, STAGE_3])
def test_tensors_that_are_kept_from_before_the_trainer_until_after_the_run(cpu_ranks, strategy):
    job = Job(strategy=strategy, loader=toy.in_order, num_samples=8)
    average = EarlyAverage(model := job.new_model())
    optimizer = toy.sgd(model)
    for _ in range(2):
        toy.reference.run(model, optimizer, toy.in_order(toy.samples(8), 4), [average], n_epochs=1)
        average.apply()
    toy.assert_close(cpu_ranks.run(2, average_twice, job)[1], toy.weights_of(model))


class Updating(Taught):
    def train_step(self, words, x, target):
        with torch.no_grad():
            self.teacher.head.weight.lerp_(self.head.weight, 0.3)
        scores = checkpoint(self, words, x, use_reentrant=False)
        return {"loss": nn.functional.cross_entropy(scores + self.teacher(words, x), target)}


class KeepsAndClamps(Logging):
    def on_train_begin(self, trainer):
        self.state = trainer.model.state_dict()

    def on_after_backward(self, trainer):
        trainer.model.teacher.head.weight.data.clamp_(-0.2, 0.2)
        trainer.driver.backward(toy.toy_loss(trainer.model, self.batch))


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.core("strategy", [STAGE_2])
def test_a_kept_tensor_follows_train_step_and_a_direct_call_may_recompute(ranks, strategy):
    check(ranks, 2, Job(strategy=strategy, model=Updating, n_epochs=1), KeepsAndClamps)


def one_group_each(model):
    return torch.optim.SGD([{"params": [parameter]} for parameter in model.parameters()], lr=0.1)


def test_a_weight_that_fills_a_flat_buffer_alone_is_swapped_and_put_back(ranks):
    check(ranks, 2, Job(optimizer=one_group_each), Average)

"""`optimizer.state`, its state dict and the optimizer's further methods mean what they mean in one process."""

import copy
import io
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch
from fastNLP import Callback, rank_zero_call

from tests.support import access, spread, toy
from tests.support.optimizers import ApartLars, ApartPositional, Lars, Positional
from tests.support.refusals import refused_in_the_run
from tests.support.toy import NVME, OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job


def on_host(value):
    """A copy, by way of a file that loads without running code."""
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


class Logging(Callback):
    def __init__(self):
        self.log = []


class Reads(Logging):
    """On rank 0 alone. What it keeps follows the run."""

    kept = None

    @rank_zero_call
    def on_train_batch_end(self, trainer):
        optimizer, weight = trainer.optimizers, trainer.model.hidden.weight
        self.kept = self.kept or list(optimizer.state[weight].values())
        self.log.append(on_host([self.kept, len(optimizer.state), weight in optimizer.state]))
        if trainer.global_forward_batches == 2:
            saved = on_host(optimizer.state_dict())
            self.log += [saved["state"], [group.get("fused") is None for group in saved["param_groups"]]]


class Edits(Logging):
    """Each batch has an edit of another kind."""

    def on_train_batch_end(self, trainer):
        optimizer, model, batch = trainer.optimizers, trainer.model, trainer.global_forward_batches
        state = optimizer.state[model.hidden.weight]
        key = [key for key in state if key != "step"][-1]
        if batch == 1:
            state[key].data[1:4].mul_(3)
            optimizer.state[model.head.bias][key] = torch.full_like(model.head.bias, 0.2)
            self.saved = copy.deepcopy(optimizer.state_dict())
        elif batch == 2:
            del optimizer.state[model.head.weight]
            state.get("step", torch.zeros(())).add_(5)
        elif batch == 3:
            optimizer.state = defaultdict(dict)
        elif batch == 4:
            optimizer.load_state_dict(self.saved)
        elif batch == 5:
            optimizer.state.clear()
        self.log.append(len(optimizer.state))


def on_all(kind, model):
    return kind(model.parameters())


OPTIMIZERS = {"SGD": toy.sgd, "AdamW": toy.grouped, "apart": partial(on_all, ApartLars), "own": partial(on_all, Lars)}


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, OFFLOAD_2, STAGE_3, NVME])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.core(("name", "strategy"), [("SGD", STAGE_3)])
def test_a_callback_reads_and_edits_the_state(ranks, name, strategy):
    job = Job(strategy=strategy, optimizer=OPTIMIZERS[name], num_samples=28, n_epochs=1)
    access.check(ranks, 2, job, Edits)
    if name in ("SGD", "AdamW"):  # the others assign new tensors, which nothing that is kept could follow
        access.check(ranks, 2, replace(job, num_samples=12), Reads)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "strategy"), [("SGD", STAGE_0), ("AdamW", STAGE_2), ("apart", STAGE_1)])
def test_the_state_of_spread_experts(ranks, name, strategy):
    job = Job(strategy=strategy, model=spread.Unbalanced, optimizer=OPTIMIZERS[name], num_samples=28, n_epochs=1)
    access.check(ranks, 2, job, Edits, *[Reads] * (name == "SGD"), tolerance=1e-4)


def round_trip(job):
    """Outside callbacks: a read on rank 0 alone, a load into a new Trainer, and an edit just before the close."""
    first = job.new_trainer()
    first.run()
    alone = on_host(first.optimizers.state_dict()) if first.driver.global_rank == 0 else None
    first.driver.barrier()
    saved = on_host(first.optimizers.state_dict())
    second = replace(job, strategy=STAGE_1).new_trainer()
    second.optimizers.load_state_dict(saved)
    second.driver.barrier()
    toy.assert_close(on_host(second.optimizers.state_dict())["state"], saved["state"], 0)
    second.optimizers.state[second.model.head.bias]["exp_avg"].fill_(7)
    second.driver.close()
    assert type(second.optimizers.state) is defaultdict and "step" not in vars(second.optimizers)
    assert second.optimizers.state[second.model.head.bias]["exp_avg"].tolist() == [7] * 3
    return alone and alone["state"], saved["state"]


@pytest.mark.parametrize("model", [toy.Toy, pytest.param(spread.WithTable, marks=pytest.mark.slow)])
def test_a_state_dict_outside_callbacks(ranks, model):
    job = Job(strategy=STAGE_3, model=model, optimizer=toy.adamw, loader=toy.in_order, num_samples=4, n_epochs=1)
    (alone, _), (_, together) = ranks.run(2, round_trip, job)
    plain = spread.in_one_process(job)
    optimizer = toy.adamw(plain)
    toy.toy_loss(plain, toy.collate(toy.samples(4), range(4))).backward()
    optimizer.step()
    toy.assert_close([alone, together], [optimizer.state_dict()["state"]] * 2)


class LooksBack(Logging):
    def on_train_batch_end(self, trainer):
        trainer.optimizers.look_back()


def look_back_afterwards(job):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder, LooksBack())
    trainer.run()
    trainer.optimizers.look_back()
    return spread.whole_weights(trainer), recorder.batches


class AtTheEnd(LooksBack):
    def on_train_batch_end(self, trainer):
        for _ in range(1 + (trainer.global_forward_batches == trainer.n_batches)):
            trainer.optimizers.look_back()


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "strategy"), [(Positional, OFFLOAD_2), (ApartPositional, STAGE_3)])
def test_a_method_that_sets_weights_from_the_state(ranks, optimizer, strategy):
    job = Job(strategy=strategy, optimizer=optimizer, num_samples=8, n_epochs=1)
    toy.assert_like_script(ranks.run(2, look_back_afterwards, job), replace(job, callbacks=lambda _: [AtTheEnd()]))


class EditsAlone(Callback):
    @rank_zero_call
    def on_train_batch_end(self, trainer):
        trainer.optimizers.state[trainer.model.head.bias]["momentum_buffer"].zero_()


class AddsARow(Callback):
    def on_train_batch_end(self, trainer):
        trainer.optimizers.state[trainer.model.head.weight]["row"] = torch.ones(13)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("callback", "message"),
    [(EditsAlone(), "head.bias was edited or loaded"), (AddsARow(), r"shape \[3, 13\]")],
)
def test_an_edit_that_the_ranks_cannot_hold_is_refused(ranks, callback, message):
    ranks.run(2, refused_in_the_run, Job(), callback, message)

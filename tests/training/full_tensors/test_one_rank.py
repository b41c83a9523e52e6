"""Reads and edits that one rank makes alone, wherever the others are."""

import math
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from fastNLP import Accuracy, Callback, rank_zero_call
from fastNLP.core.utils.exceptions import EarlyStopException
from torch.distributed import barrier
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from fastnlp_ds.distributed import meetings
from tests.support import spread, toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, Job


class Does(Callback):
    def __init__(self, action):
        self.action, self.seen = action, []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        self.seen.append(self.action(trainer, trainer.driver.global_rank, self.batch))


def run(job, action):
    does = Does(action)
    dev = {"evaluate_dataloaders": DataLoader(toy.samples(4), 2), "metrics": {"acc": Accuracy()}}
    trainer = job.new_trainer(does, **dev)
    trainer.run(num_eval_sanity_batch=0)
    return spread.whole_weights(trainer), does.seen


@reusable
def run_on_kept_ranks(job, action):
    return run(job, action)


def read_around_waits(folder, trainer, rank, batch):
    parameters, sums = list(trainer.model.parameters()), []
    waits = (
        trainer.driver.barrier,
        barrier,
        lambda: dist.all_reduce(torch.ones(1, device=trainer.driver.model_device)),
        lambda: trainer.driver.all_gather(rank, None),
        lambda: trainer.save_model(folder),
        lambda: trainer.save_checkpoint(folder),
        trainer.evaluator.run,
        lambda: clip_grad_norm_(parameters, 1e9),
    )
    for number, wait in enumerate(waits):
        if rank != number % 3:  # two ranks read, each another tensor
            parameter = parameters[(number + rank) % len(parameters)]
            sums.append(((number + rank) % len(parameters), parameter.sum().item(), parameter.grad.sum().item()))
        wait()
    norm = rank_zero_call(lambda: clip_grad_norm_(parameters, float("inf")).item())()
    everyones = [(number, p.sum().item(), p.grad.sum().item()) for number, p in enumerate(parameters)]
    assert all(each == everyones[each[0]] for each in sums)
    return norm, torch.nn.utils.get_total_norm([p.grad for p in parameters]).item()


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.core("strategy", [STAGE_3])
def test_the_others_serve_a_read_wherever_they_wait(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, num_samples=6, n_epochs=1)
    ((alone, together),) = ranks.run(3, run_on_kept_ranks, job, partial(read_around_waits, tmp_path))[0][1]
    assert alone == pytest.approx(together)


def save_and_stop(folder, trainer, rank, batch):
    if rank == 0:
        time.sleep(0.2)
        torch.save(trainer.model.hidden.state_dict(), folder / "hidden")
    raise EarlyStopException("enough")


def test_ranks_that_have_raised_still_serve(ranks, tmp_path):
    job = Job(strategy=STAGE_3)
    ranks.run(2, run_on_kept_ranks, job, partial(save_and_stop, tmp_path))
    toy.assert_close(torch.load(tmp_path / "hidden", map_location="cpu"), job.new_model().hidden.state_dict(), 0)


def try_other_weights(trainer, rank, batch):
    if rank == 0:
        head = trainer.model.head
        kept = [parameter.data.clone() for parameter in head.parameters()]
        head.weight.data.zero_(), head.bias.data.zero_()
        with torch.no_grad():
            losses = [toy.toy_loss(trainer.model, batch).item()]
            losses += [trainer.train_step(batch)["loss"].item()] if "3" not in trainer.driver.strategy else []
        head.weight.data, head.bias.data = kept
        assert losses == pytest.approx([math.log(3)] * len(losses))


def nothing(*_):
    pass


@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_3])
def test_one_rank_may_edit_what_it_puts_back(ranks, strategy):
    job = Job(strategy=strategy, num_samples=8, loader=toy.in_order)
    edited, plain = (ranks.run(2, run_on_kept_ranks, job, action)[1][0] for action in (try_other_weights, nothing))
    toy.assert_close(edited, plain, 0)


def mistake(what, trainer, rank, batch):
    head = trainer.model.head
    if what == "one edits a weight" and rank == 1:
        head.weight.data[0, 0] += 1
    if what == "one edits a gradient" and rank == 0:
        head.bias.grad = None
    if what == "one edits through numpy" and rank == 0:
        head.weight.detach().numpy()[0, 0] = 7
    if what == "edits differ":
        head.weight.data.add_(batch["x"].mean())
    if what == "one clips" and rank == 0:
        clip_grad_norm_(trainer.model.parameters(), 1e-3)
    if what == "resizes":
        head.weight.data = torch.ones(4, 13)
    if what == "one raises":
        head.weight.grad.sum() if rank == 0 else 1 / 0
    if what == "one edits in a block":
        with trainer.driver.weights():
            head.bias.data.add_(rank)


@pytest.mark.parametrize(
    ("what", "strategy", "message"),
    [
        ("one edits a weight", STAGE_3, "Rank 1 edited head.weight, and not every rank did"),
        ("one edits a gradient", STAGE_0, "Rank 0 edited the gradient of head.bias"),
        ("one edits through numpy", STAGE_2, "Rank 0 edited head.weight"),
        ("edits differ", STAGE_1, "gave head.weight different values"),
        ("one clips", STAGE_2, "One rank is at the clipping of gradients"),
        ("resizes", STAGE_2, "Call trainer.driver.close() first"),
        ("one edits in a block", STAGE_3, "gave head.bias different values"),
    ],
)
@pytest.mark.core("what", ["one edits a weight", "one edits through numpy", "edits differ", "one clips"])
def test_a_mistake_is_an_error_on_every_rank(cpu_ranks, what, strategy, message):
    for outcome in cpu_ranks.attempt(2, run, Job(strategy=strategy), partial(mistake, what), timeout=60):
        assert message in outcome.error


@pytest.mark.slow
def test_a_rank_that_fails_alone_ends_the_reader_too(ranks):
    first, second = ranks.attempt(2, run, Job(strategy=STAGE_2), partial(mistake, "one raises"), timeout=60)
    assert first.code == second.code == 1 and "ZeroDivisionError" in second.error


def read_and_send(trainer, rank, batch):
    meetings._BLOCKED_SECONDS = 1
    box = torch.zeros(1)
    dist.irecv(box, 0).wait() if rank else dist.send(trainer.model.head.weight.grad.sum().view(1), 1)


@pytest.mark.slow
def test_a_read_that_no_rank_can_serve_is_an_error(cpu_ranks):
    first, _ = cpu_ranks.attempt(2, run, Job(strategy=STAGE_2), read_and_send, timeout=60)
    assert "among only some of them" in first.error

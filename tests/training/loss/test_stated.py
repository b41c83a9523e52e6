"""However a batch is cut into ranks and micro-batches, the step is that of one process on the whole batch."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from fastNLP import (
    BucketedBatchSampler,
    Callback,
    RandomBatchSampler,
    RandomSampler,
    TorchDataLoader,
    TorchGradClipCallback,
)
from fastNLP.core.dataloaders import OverfitDataLoader
from torch import nn
from torch.utils import data

from fastnlp_ds.data import BalancedBatchSampler
from tests.support import spread, toy
from tests.support.pool import reusable
from tests.support.resuming import run, whole_run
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
    Tagger,
    Toy,
    chunks,
)


def clip(optimizer):
    return [TorchGradClipCallback(0.6)]


def tagging(strategy, accumulation=3, **changes):
    usual = {"model": Tagger, "loader": toy.in_order, "num_samples": 36, "n_epochs": 1}
    return Job(strategy=strategy, trainer={"accumulation_steps": accumulation}, **usual | changes)


@pytest.mark.parametrize("callbacks", [toy.no_callbacks, clip])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core(("strategy", "callbacks"), [(STAGE_0, clip), (OFFLOAD_2, clip)])
def test_a_mean_over_tokens_with_an_empty_first_micro_batch(ranks, strategy, callbacks):
    job = tagging(strategy, callbacks=callbacks)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, chunks(range(36), 12))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_0, STAGE_3])
def test_a_step_whose_weights_are_all_zero_changes_nothing(ranks, strategy):
    job = tagging(strategy, 1, optimizer=toy.adamw, num_samples=12, n_epochs=2)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, chunks(range(4, 12), 4) * 2)
    assert "NaN" not in ranks.outputs[0].replace("Loss:nan", "")


class Lopsided(Tagger):
    """Samples 4 to 7 weigh a ten-thousandth of the later ones, whose weights fp16 cannot hold."""

    def train_step(self, index, words, x):
        weights = torch.where(index < 8, 10.0, 1e5) * (index > 3)
        losses = nn.functional.cross_entropy(self(words, x).float(), words[:, 0] % 3, reduction="none")
        return {"loss": (losses * weights).sum() / weights.sum(), "loss_weight": weights.sum()}


@reusable
def train_without_skips(job):
    toy.simulate_fp16()
    trainer = job.new_trainer()
    trainer.run()
    assert trainer.driver.model.skipped_steps == 0
    return (toy.weights_of(trainer.model),)


@pytest.mark.parametrize("precision", ["fp16", "fp16-mixed", "bf16"])
@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.core(("strategy", "precision"), [(STAGE_1, "fp16"), (STAGE_2, "fp16-mixed")])
@pytest.mark.keep("precision", ["fp16", "fp16-mixed"])
def test_very_unequal_weights_do_not_overflow(ranks, strategy, precision):
    options = {"precision": precision, "config": {"fp16": {"initial_scale_power": 12}}}
    job = tagging(strategy, model=Lopsided, options=options)
    tolerance = 2e-2 if precision == "bf16" else 3e-3
    toy.assert_like_big_batches(ranks.run(2, train_without_skips, job), job, chunks(range(36), 12), tolerance)


class SpreadTagger(spread.WithExperts):
    def __init__(self):
        super().__init__()
        self.embedding = spread.ShardedEmbedding(23, 11, hot_ids=[1, 2])

    def train_step(self, index, words, x):
        return toy.tagging_loss(self(words, x), index, words)


def uneven_start(samples):
    """In the first micro-batch only rank 1 has labels."""
    return data.DataLoader([samples[at] for at in (0, 4, 1, 6, 2, 3, 5, *range(7, len(samples)))], 2)


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_1])
def test_a_weightless_rank_sends_no_nan_to_the_others_experts_and_rows(ranks, strategy):
    job = tagging(strategy, model=SpreadTagger, optimizer=spread.plain_sgd, loader=uneven_start)
    model = spread.in_one_process(job)
    optimizer = job.optimizer(model)
    for indices in chunks(range(36), 12):
        batch = toy.collate(toy.samples(36), indices)
        model.train_step(batch["index"], batch["words"], batch["x"])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    toy.assert_close(ranks.run(2, train_whole, job)[0], toy.weights_of(model))


@reusable
def train_whole(job):
    trainer = job.new_trainer()
    trainer.run()
    return spread.whole_weights(trainer)


class SecondPass(Callback):
    """Runs each batch again, as adversarial training does, and reads the gradient after every micro-batch."""

    def __init__(self):
        self.seen = []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        outputs = trainer.train_step(self.batch | {"index": torch.full_like(self.batch["index"], 7)})
        trainer.driver.backward(0 * outputs["loss"])
        trainer.driver.backward(trainer.train_step(self.batch)["loss"] / trainer.accumulation_steps)
        with trainer.driver.gradients([trainer.model.head.weight]) as gradients:
            self.seen.append(gradients["head.weight"].clone())


@reusable
def gradients_seen(job):
    callback = SecondPass()
    job.new_trainer(callback).run()
    return callback.seen


@pytest.mark.parametrize("strategy", [*STAGES, *OFFLOADS])
@pytest.mark.core("strategy", [STAGE_1, STAGE_2])
def test_the_gradient_within_a_step_and_a_further_backward_pass(ranks, strategy):
    job = tagging(strategy, num_samples=12, loader=uneven_start)
    samples, model = list(uneven_start(toy.samples(12)).dataset), job.new_model()
    for count, seen in enumerate(ranks.run(2, gradients_seen, job)[1], start=1):
        batch = toy.collate(samples, range(4 * count))
        loss = model.train_step(batch["index"], batch["words"], batch["x"])["loss"]
        toy.assert_close(seen, 2 * count / 3 * torch.autograd.grad(loss, model.head.weight)[0])


class Bad(Toy):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def train_step(self, index, words, x, target):
        return super().train_step(words, x, target) | {"loss_weight": self.weight if index[0] == 1 else 1}


@reusable
def refused(job, message):
    trainer = job.new_trainer()
    with pytest.raises(ValueError, match=message):
        trainer.run()
    toy.assert_close(toy.weights_of(trainer.model), toy.weights_of(job.new_model()), 0)


@pytest.mark.parametrize(("strategy", "weight"), [(STAGE_0, -1), (STAGE_2, float("nan")), (STAGE_1, float("inf"))])
def test_a_bad_weight_on_one_rank_is_an_error_on_all(ranks, strategy, weight):
    ranks.run(2, refused, tagging(strategy, 1, model=Bad, model_kwargs={"weight": weight}), "negative, NaN or inf")


def distributed(samples):
    return data.DataLoader(samples, 4, sampler=data.DistributedSampler(samples, shuffle=False))


def by(kind, *arguments):
    return partial(with_batch_sampler, kind, arguments)


def with_batch_sampler(kind, arguments, samples):
    lengths = [[-at for at in range(len(samples))] for _ in arguments]
    return data.DataLoader(samples, batch_sampler=kind(samples, *lengths, batch_size=4, shuffle=False))


def of_fastnlp(samples):
    return TorchDataLoader(samples, 4, sampler=RandomSampler(samples, False), collate_fn=data.default_collate)


def listed(samples):
    return data.DataLoader(samples, batch_sampler=chunks(range(len(samples)), 4))


def overfitting(samples):
    return OverfitDataLoader(data.DataLoader(samples, 4), -1)


LOADERS = {
    "plain": partial(toy.in_order, batch_size=4),
    "workers": partial(toy.in_order, batch_size=4, num_workers=2, multiprocessing_context="fork"),
    "fastNLP": of_fastnlp,
    "distributed": distributed,
    "random batches": by(RandomBatchSampler),
    "bucketed": by(BucketedBatchSampler, "length"),
    "balanced": by(BalancedBatchSampler, "length"),
    "listed": listed,
    "overfitting": overfitting,
}


@pytest.mark.parametrize("count", [65, 67])
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.core(("kind", "count"), [("plain", 65), ("distributed", 67)])
def test_no_sample_counts_twice(ranks, kind, count):
    strategy = STAGES[list(LOADERS).index(kind) % 4]
    job = Job(strategy=strategy, loader=partial(_once_ranks_exist, LOADERS[kind]), num_samples=count)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, chunks(range(count), 8) * 2)


def _once_ranks_exist(loader, samples):
    if loader is distributed:
        Job().new_trainer()
    return loader(samples)


def test_drop_last_drops_what_one_process_would(ranks):
    job = Job(loader=partial(toy.in_order, batch_size=4, drop_last=True), num_samples=15)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, [list(range(8))] * 2)


@pytest.mark.parametrize("count", [5, 7])
def test_overfit_batches_count_each_sample_once(ranks, count):
    job = Job(loader=toy.in_order, num_samples=count, trainer={"overfit_batches": 2})
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, chunks(range(count), 4) * 2)


class Budget:
    """Batches of up to 9 tokens. Their number differs from epoch to epoch."""

    def __init__(self, count, **stated):
        self.count, self.epoch = count, 0
        vars(self).update(stated)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        batch = []
        for index in torch.randperm(self.count, generator=torch.Generator().manual_seed(self.epoch)).tolist():
            if sum(1 + at % 4 + self.epoch for at in (*batch, index)) > 9:
                yield batch
                batch = []
            batch.append(index)
        yield batch


def by_budget(samples, **stated):
    return data.DataLoader(samples, batch_sampler=Budget(len(samples), **stated))


@pytest.mark.parametrize(("strategy", "stated"), [(STAGE_1, {"batch_size": -1}), (STAGE_3, {}), (NVME, {})])
@pytest.mark.core("strategy", [STAGE_1])
def test_batches_by_token_budget_train_and_resume(ranks, tmp_path, strategy, stated):
    job = Job(strategy=strategy, loader=partial(by_budget, **stated), n_epochs=2, trainer={"accumulation_steps": 2})
    rounds = []
    for epoch in range(2):
        sampler = Budget(24)
        sampler.set_epoch(epoch)
        rounds += [[at for batch in pair for at in batch] for pair in chunks(sampler, 2)]
    results = ranks.run(2, whole_run, job)
    toy.assert_like_big_batches(results, job, toy.steps_of(rounds, 2))
    ranks.run(2, run, job, tmp_path, stop=len(rounds) - 2)
    toy.assert_close(ranks.run(2, run, replace(job, seed=5), tmp_path)[0][0], results[0][0])


class BySample(Toy):
    """Each sample has a parameter that no other reaches."""

    def __init__(self):
        super().__init__()
        self.offsets = nn.ParameterList(torch.ones(5) for _ in range(3))

    def train_step(self, index, words, x, target):
        return super().train_step(words, x + torch.stack([self.offsets[at] for at in index.tolist()]), target)


def test_what_only_a_repeat_reaches_gets_no_step(ranks):
    loader, options = partial(toy.in_order, batch_size=1), {"set_grad_to_none": True}
    job = Job(strategy=STAGE_1, model=BySample, loader=loader, num_samples=3, options=options)
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), job, [[0, 1], [2]] * 2)


class Offset(Tagger):
    """With `shared`, autograd gives `base` and `delta` gradients in the same memory."""

    def __init__(self, shared):
        super().__init__()
        self.shared, self.base, self.delta = shared, nn.Parameter(torch.zeros(15)), nn.Parameter(torch.zeros(15))

    def forward(self, words, x):
        delta = self.delta if self.shared else self.delta * 1
        return super().forward(words, x) + x @ (self.base.view(5, 3) + delta.view(5, 3))


def test_gradients_in_the_same_memory_are_weighed_once(ranks):
    job, apart = (tagging(STAGE_0, 1, model=partial(Offset, shared), num_samples=16) for shared in (True, False))
    toy.assert_like_big_batches(ranks.run(2, toy.train, job), apart, chunks(range(4, 16), 4))

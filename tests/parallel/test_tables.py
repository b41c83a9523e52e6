"""ShardedEmbedding through the Trainer."""

import dataclasses
import functools

import pytest
import torch
from fastNLP import Callback, LRSchedCallback
from torch import nn

import fastnlp_ds
from fastnlp_ds.nn import ShardedEmbedding
from tests.support import spread, toy
from tests.support.callbacks import clip_twice, plain_clip_twice
from tests.support.evaluation import DOES_NOT_FIT
from tests.support.resuming import with_layout
from tests.support.spread import (
    SMALL_BUCKETS,
    WithTable,
    assert_files_hold,
    assert_like_plain,
    decay,
    plain_sgd,
    resume,
    train,
    two_trainers,
)
from tests.support.toy import OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Job

pytestmark = pytest.mark.filterwarnings("ignore:No (positive|negative) samples")
EXCHANGES = [{}, {"hot_ids": [0, 3, 4, 9, 22]}, {"capacity": 3, "hot_ids": [7]}]


@pytest.mark.parametrize(("strategy", "config"), [*((s, None) for s in STRATEGIES), (STAGE_3, DOES_NOT_FIT)], ids=str)
@pytest.mark.core(("strategy", "config"), [(STAGE_1, None), (STAGE_3, DOES_NOT_FIT)])
@pytest.mark.repeats("deepspeed_stage_3_offload-None")
def test_plain_sgd_with_clipping_accumulation_and_uneven_evaluation(ranks, strategy, config):
    number = STRATEGIES.index(strategy)
    job = Job(
        strategy=strategy,
        model=WithTable,
        model_kwargs=EXCHANGES[number % 3] | {"rows": 23},
        options={"config": config} if config else SMALL_BUCKETS,
        optimizer=plain_sgd,
        callbacks=clip_twice if number % 2 else spread.clip,
        n_epochs=1,
        trainer={"accumulation_steps": 2},
    )
    results = ranks.run(3 if strategy == STAGE_2 else 2, train, job, evaluate=True)
    assert_like_plain(results, job, before_step=plain_clip_twice if number % 2 else spread.plain_clip)


class OnlyTables(nn.Module):
    """As in word2vec."""

    def __init__(self):
        super().__init__()
        self.words, self.classes = ShardedEmbedding(23, 4, hot_ids=[5]), ShardedEmbedding(3, 4)
        self.frozen = ShardedEmbedding(23, 4).requires_grad_(False)

    def train_step(self, words, x, target):
        scores = (self.words(words) + self.frozen(words)).mean(1) * self.classes(target)
        return {"loss": (scores - x[:, :4]).square().mean()}


class LazyAdamW(torch.optim.SparseAdam):
    def step(self):
        for group in self.param_groups:
            for table in (p for p in group["params"] if p.grad is not None):
                table.data[table.grad.coalesce().indices()[0]] *= 1 - group["lr"] * 0.1
        super().step()


def two_groups(kind, model, **settings):
    groups = [{"params": [model.words.weight, model.frozen.weight]}, {"params": [model.classes.weight], "lr": 0.03}]
    return kind(groups, lr=0.1, **settings)


def scheduled(optimizer):
    return [LRSchedCallback(decay(optimizer), "batch")]


ADAM = {"eps": 1e-12, "betas": (0.8, 0.9)}  # SparseAdam adds eps in another place
ADAGRAD = {"lr_decay": 0.1, "initial_accumulator_value": 0.2}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("strategy", "kind", "settings", "sparse_kind"),
    [
        (STAGE_1, torch.optim.Adagrad, ADAGRAD, torch.optim.Adagrad),
        (STAGE_2, torch.optim.Adam, ADAM, torch.optim.SparseAdam),
        (STAGE_3, torch.optim.AdamW, ADAM, LazyAdamW),
    ],
)
@pytest.mark.core("strategy", [STAGE_3])
def test_lazy_optimizers_match_torchs_sparse_ones(ranks, strategy, kind, settings, sparse_kind):
    own = settings | ({"weight_decay": 0.1} if kind is torch.optim.AdamW else {})
    job = Job(
        strategy=strategy, model=OnlyTables, optimizer=functools.partial(two_groups, kind, **own), callbacks=scheduled
    )
    results = ranks.run(2, train, job)
    job = dataclasses.replace(job, optimizer=functools.partial(two_groups, sparse_kind, **settings))
    model, batches = spread.in_one_process(job, sparse=True), [result[1] for result in results]
    toy.assert_close(results[1][0], toy.plain(job, batches, model=model, after_step=lambda o: decay(o).step))


class OverflowInTheTable(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        def spoil(layer, ids, rows):
            rows.register_hook(lambda gradient: gradient * (torch.inf if due else 1))
            hook.remove()

        due = trainer.global_forward_batches == 2 and trainer.driver.global_rank == 1
        hook = trainer.model.embedding.register_forward_hook(spoil)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, OFFLOAD_2, STAGE_3, "deepspeed_stage_3_offload"])
@pytest.mark.core("strategy", [STAGE_0, OFFLOAD_2])
def test_an_fp16_overflow_in_the_table_alone_skips_the_whole_step(ranks, strategy):
    options = {"precision": "fp16", "config": {"fp16": {"initial_scale_power": 8, "hysteresis": 1}}}
    job = Job(
        strategy=strategy, model=WithTable, optimizer=plain_sgd, callbacks=clip_twice, options=options, n_epochs=1
    )
    results = ranks.run(2, train, job, OverflowInTheTable())
    assert [result[4] for result in results] == [1, 1]
    kept = [(weights, batches[:2] + batches[3:], None) for weights, batches, *_ in results]
    assert_like_plain(kept, job, 1.5e-3, before_step=plain_clip_twice)


class Halve(Callback):
    def on_before_optimizers_step(self, trainer, optimizers):
        with trainer.driver.gradients([trainer.model.embedding.weight]) as gradients:
            halve_the_first_used_row(gradients["embedding.weight"])


def halve_the_first_used_row(gradient):
    gradient[gradient.any(1).nonzero()[0]] /= 2


def test_bf16_keeps_fp32_rows_and_a_callback_can_edit_their_gradient(ranks):
    job = Job(model=WithTable, optimizer=plain_sgd, options={"precision": "bf16"}, n_epochs=1)
    results = ranks.run(2, train, job, Halve())
    table = results[0][0]["embedding.weight"]
    assert (table != table.bfloat16()).float().mean() > 0.9
    assert_like_plain(results, job, 1e-2, before_step=lambda m, *_: halve_the_first_used_row(m.embedding.weight.grad))


@pytest.mark.slow
def test_resume_at_other_world_sizes_and_export(ranks, tmp_path):
    options = {"model": WithTable, "optimizer": toy.grouped, "callbacks": spread.warm_up_and_clip, "num_samples": 48}
    job = Job(model_kwargs=EXCHANGES[1], **options)
    expected = ranks.run(1, resume, with_layout(job, STAGE_0, 1, 2), None)[0]
    ranks.run(3, resume, with_layout(job, STAGE_2, 3, 2), tmp_path, stop=3)
    ranks.run(1, resume, with_layout(job, STAGE_1, 1, 1), tmp_path, stop=5)
    other_start = dataclasses.replace(with_layout(job, STAGE_3, 2, 1), seed=9)
    toy.assert_close(ranks.run(2, resume, other_start, tmp_path)[1], expected)
    assert_files_hold(tmp_path, expected)
    spread.in_one_process(job).load_state_dict(expected)


def test_a_copy_and_a_second_trainer_get_every_row_and_its_state(ranks):
    job = Job(model=WithTable, optimizer=adagrad, n_epochs=1, num_samples=12)
    assert_like_plain(ranks.run(2, two_trainers, job), job)


def adagrad(model):
    """With no decay, its lazy and dense forms are the same."""
    return torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=0.1)


def built_under_sharded_init(job, folder):
    recorder = toy.Recorder()
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": STAGE_3}):
        model = job.new_model()
    trainer = job.new_trainer(recorder, model=model)
    trainer.save_model(folder)
    with trainer.driver.weights(write=True):
        model.embedding.weight.data.fill_(1)
        assert model.embedding(torch.arange(trainer.driver.global_rank)).eq(1).all()
    assert model.embedding.full_weight().eq(1).all()
    trainer.load_model(folder)
    trainer.run()
    return spread.whole_weights(trainer), recorder.batches, None


def test_sharded_init_edits_and_load_model(ranks, tmp_path):
    job = Job(strategy=STAGE_3, model=WithTable, optimizer=plain_sgd, n_epochs=1)
    assert_like_plain(ranks.run(2, built_under_sharded_init, job, tmp_path), job)


def refusals():
    def changed(change):
        model = WithTable()
        change(model)
        return model

    for options, message in [
        ({"optimizer": lambda model: torch.optim.RMSprop(model.parameters())}, "RMSprop has no such form"),
        ({"model": lambda: changed(lambda m: setattr(m.head, "weight", m.embedding.weight))}, "tied to another"),
        ({"model": lambda: changed(lambda m: nn.init.zeros_(m.embedding.weight))}, "pass std="),
    ]:
        with pytest.raises(ValueError, match=message):
            Job(**{"model": WithTable} | options).new_trainer()
    trainer = Job(model=WithTable).new_trainer()
    nn.init.zeros_(trainer.model.embedding.weight)
    with pytest.raises(RuntimeError, match="write=True"):
        trainer.run()


def test_other_optimizers_tied_weights_and_lost_edits_are_refused(ranks):
    ranks.run(2, refusals)


@pytest.mark.slow
def test_on_the_simulated_npu(npu_ranks):
    job = Job(model=WithTable, model_kwargs=EXCHANGES[2], optimizer=adagrad, callbacks=spread.clip, num_samples=8)
    assert_like_plain(npu_ranks.run(2, train, job, evaluate=True, device=[3, 1]), job, before_step=spread.plain_clip)


def whole_tables_from_the_host(job):
    trainer = job.new_trainer()
    trainer.run()
    on_card = trainer.model.embedding.full_weight()
    trainer.driver.close()
    torch.testing.assert_close(trainer.model.cpu().embedding.full_weight(), on_card, atol=0, rtol=0)
    return job.new_model().embedding.full_weight()


def test_a_table_on_the_host_is_gathered_between_cards(npu_ranks):
    job = Job(model=WithTable, optimizer=plain_sgd, n_epochs=1, num_samples=8)
    for whole in npu_ranks.run(2, whole_tables_from_the_host, job):
        assert torch.equal(whole, job.new_model().embedding.full_weight())

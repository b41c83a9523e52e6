"""Freezing, unfreezing and adding parameters during a run."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from fastNLP import Callback, TorchGradClipCallback
from torch.utils._pytree import tree_leaves

from fastnlp_ds import latest_checkpoint
from tests.support import callbacks, spread, toy
from tests.support.models import frozen_backbone, thaw_all
from tests.support.optimizers import without_the_head
from tests.support.pool import reusable
from tests.support.refusals import refused_in_the_run
from tests.support.resuming import Stopped, resumed, run_and_record
from tests.support.toy import NVME, OFFLOAD_3, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Job, assert_like_script


def without_the_embedding(model):
    return torch.optim.AdamW([p for name, p in model.named_parameters() if "embedding" not in name], 0.02, eps=1e-4)


class Thaw(Callback):
    """The hidden layer thaws inside an accumulation, the embedding joins in epoch 1, and then the head freezes."""

    def on_train_epoch_begin(self, trainer):
        if trainer.cur_epoch_idx == 1:
            trainer.model.embedding.requires_grad_()
            trainer.optimizers.add_param_group({"params": trainer.model.embedding.parameters(), "lr": 0.05})

    def on_train_batch_end(self, trainer):
        if trainer.global_forward_batches == 1:
            trainer.model.hidden.requires_grad_()
        if trainer.global_forward_batches == 6:
            trainer.model.head.requires_grad_(False)


def thaw(optimizer):
    return [Thaw(), TorchGradClipCallback(0.8)]


def job_for(strategy, **changes):
    settings = {"model": frozen_backbone, "optimizer": without_the_embedding, "callbacks": thaw, "n_epochs": 3}
    return Job(strategy=strategy, num_samples=12, trainer={"accumulation_steps": 2}, **settings | changes)


@reusable
def train_and_watch(job):
    recorder = toy.Recorder()
    trainer = job.new_trainer(recorder)
    model = trainer.model
    enrolled = len(trainer.driver.runtime.sharding.pieces)
    trainer.run()
    assert enrolled == 2 and model.norm.weight not in trainer.optimizers.state
    assert trainer.driver.model is trainer.driver.runtime.engine and trainer.driver.model.global_steps == 4
    return toy.weights_of(model), recorder.batches


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core(("strategy", "to_none"), [(STAGE_2, False), (STAGE_3, True)])
@pytest.mark.repeats("deepspeed_stage_3_offload-True", "deepspeed_stage_1-True")
def test_a_backbone_thaws_layer_by_layer(ranks, strategy, to_none):
    job = job_for(strategy, options={"set_grad_to_none": to_none})
    assert_like_script(ranks.run(2, train_and_watch, job), job)
    assert ranks.outputs[0].count("pass torch_kwargs={'set_grad_to_none': True}") == (not to_none)


class ClipsBeforeBackward(Callback):
    def on_train_begin(self, trainer):
        for parameter in trainer.model.head.parameters():  # only the script's own passes may reach it
            parameter.register_hook(lambda gradient: gradient + 0.1)

    def on_before_backward(self, trainer, outputs):
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.05)


class ThawsBeforeTheStep(callbacks.Logging):
    """Its pass takes the layer on, and no backward pass follows."""

    def on_before_optimizers_step(self, trainer, optimizers):
        trainer.model.norm.requires_grad_()
        trainer.train_step(self.batch)


def thaw_beside(kind, optimizer):
    return [Thaw(), kind()]


def train_and_log(job):
    recorder, own = toy.Recorder(), callbacks.Norms()
    trainer = job.new_trainer(recorder, own)
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches, own.log


@pytest.mark.parametrize("kind", [ClipsBeforeBackward, ThawsBeforeTheStep])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core(("strategy", "kind"), [(STAGE_0, ThawsBeforeTheStep), (STAGE_3, ClipsBeforeBackward)])
def test_what_has_accumulated_before_a_thaw_can_be_read_edited_and_stepped(ranks, strategy, kind):
    """Rank 0 alone reads, so that rank 1 has already thawed the layer when it serves the last batch's reads."""
    job = job_for(strategy, optimizer=spread.plain_sgd, callbacks=partial(thaw_beside, kind), n_epochs=1)
    results, plain = ranks.run(2, train_and_log, job), callbacks.Norms()
    watched = replace(job, callbacks=lambda optimizer: [*job.callbacks(optimizer), plain])
    assert_like_script([result[:2] for result in results], watched)
    assert results[0][2] == pytest.approx(plain.log, abs=1e-5)


@pytest.mark.parametrize(("first", "second"), [(STAGE_1, STAGE_3), (STAGE_3, STAGE_0)])
def test_a_resume_thaws_and_adds_what_the_run_had(ranks, tmp_path, first, second):
    weights, batches = resumed(ranks, tmp_path, job := job_for(first), second)
    toy.assert_close(weights, toy.same_script(job, batches))


def thaw_without_clipping(optimizer):
    return [Thaw()]


@pytest.mark.parametrize(("stop", "again"), [(1, False), (2, False), (2, True)])
@pytest.mark.core(("stop", "again"), [(2, False)])
def test_a_resume_thaws_what_the_end_of_a_replayed_batch_had(ranks, tmp_path, stop, again):
    """With `again`, there is a second save inside the replay, before its thaw."""
    job = job_for(STAGE_2, optimizer=spread.plain_sgd, callbacks=thaw_without_clipping, n_epochs=1)
    job = replace(job, trainer={"accumulation_steps": 3})
    ranks.run(2, run_and_record, job, tmp_path, stop)
    if again:
        ranks.run(2, saves_again, job, tmp_path)
    assert_like_script(ranks.run(2, run_and_record, job, tmp_path), job)


def saves_again(job, folder):
    class Saves(Callback):
        def on_after_backward(self, trainer):
            trainer.save_checkpoint(folder / "again")
            raise Stopped

    with pytest.raises(Stopped):
        job.new_trainer(Saves()).run(resume_from=latest_checkpoint(folder))
    assert "again" in str(latest_checkpoint(folder))


def order_of_reduction(job):
    trainer = job.new_trainer()
    trainer.run()
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [names[parameter] for parameter in trainer.driver.runtime.zero.reducer._order._order]


def test_a_read_after_a_thaw_leaves_stage_2_its_order_of_reduction(ranks):
    """In another order, gradients would wait in memory for the rest of the run."""
    job = job_for(STAGE_2, optimizer=spread.plain_sgd, callbacks=thaw_all)
    with_reads = replace(job, callbacks=thaw_all_and_read)
    assert ranks.run(2, order_of_reduction, with_reads) == ranks.run(2, order_of_reduction, job)


@pytest.mark.parametrize(("strategy", "precision", "tolerance"), [(STAGE_2, "fp16", 4e-3), (STAGE_3, "bf16", 2e-2)])
@pytest.mark.core("strategy", [STAGE_3])
def test_in_16_bits(ranks, strategy, precision, tolerance):
    job = job_for(strategy, options={"precision": precision, "config": {"fp16": {"initial_scale_power": 8}}})
    assert_like_script(ranks.run(2, toy.train, job), job, tolerance)


def messages_while_thawing():
    def deep():
        model = frozen_backbone()
        model.layers = torch.nn.ModuleList(torch.nn.Linear(300, 300).requires_grad_(False) for _ in range(16))
        return model

    trainer = Job(strategy=STAGE_3, model=deep, n_epochs=1, num_samples=4).new_trainer()
    trainer.model.layers.requires_grad_()
    model, world, sizes = trainer.model, torch.distributed.group.WORLD, []
    send = world.run

    def watch(*args, **kwargs):
        largest = max((leaf.numel() for leaf in tree_leaves(args) if torch.is_tensor(leaf)), default=0)
        sizes.append(largest + toy.num_held(model.parameters()))
        return send(*args, **kwargs)

    world.run = watch
    trainer.driver.runtime.freezing.follow()
    assert len(trainer.driver.runtime.sharding.pieces) == 34
    return max(sizes), toy.num_held(model.parameters())


def test_at_stage_3_thawing_gathers_one_weight_at_a_time(npu_ranks):
    for most_at_once, left_whole in npu_ranks.run(2, messages_while_thawing):
        assert most_at_once <= 300 * 300 and left_whole == 0


@pytest.mark.parametrize("kind", [spread.WithExperts, spread.WithTable])
def test_experts_and_tables_thaw(ranks, kind):
    job = Job(model=frozen_backbone, model_kwargs={"kind": kind}, optimizer=spread.plain_sgd, callbacks=thaw_all)
    model = spread.in_one_process(job)
    results = ranks.run(2, spread.train, job)
    expected = toy.plain(job, [result[1] for result in results], model=model, after_step=lambda _: model.requires_grad_)
    toy.assert_close(results[1][0], expected)


def thaw_all_and_read(optimizer):
    return [*thaw_all(optimizer), callbacks.Norms()]


@pytest.mark.parametrize("kind", [spread.WithExperts, spread.WithTable])
@pytest.mark.core("kind", [spread.WithExperts])
def test_reading_gradients_while_experts_and_tables_thaw_changes_nothing(ranks, kind):
    settings = {"model_kwargs": {"kind": kind}, "optimizer": spread.plain_sgd, "trainer": {"accumulation_steps": 2}}
    job = Job(model=frozen_backbone, callbacks=thaw_all_and_read, **settings)
    model = spread.in_one_process(job)
    results = ranks.run(2, spread.train, job)
    expected = ranks.run(2, spread.train, replace(job, callbacks=thaw_all))
    toy.assert_close(results[1][0], expected[1][0])
    assert not torch.equal(results[1][0]["hidden.weight"], model.hidden.weight)


class AddsTheHead(Callback):
    def on_train_batch_end(self, trainer):
        trainer.optimizers.add_param_group({"params": trainer.model.head.parameters()})


class ThawsInForward(Callback):
    def on_train_begin(self, trainer):
        trainer.model.hidden.register_forward_pre_hook(lambda module, _: module.requires_grad_() and None)


def test_what_cannot_be_followed_is_refused(ranks):
    ranks.run(2, refused_in_the_run, Job(optimizer=without_the_head), AddsTheHead(), "gradients that have piled up")
    ranks.run(2, refused_in_the_run, Job(model=frozen_backbone), ThawsInForward(), "Unfreeze it before the batch")


class ThawsLate(Callback):
    """The hidden layer is in the optimizer from the start, and the embedding joins it. The norm stays frozen."""

    def on_train_batch_begin(self, trainer, batch, indices):
        if trainer.global_forward_batches == 1:
            trainer.model.hidden.requires_grad_()
        if trainer.global_forward_batches == 2:
            trainer.model.embedding.requires_grad_()
            trainer.optimizers.add_param_group({"params": trainer.model.embedding.parameters()})

    def on_train_end(self, trainer):
        self.seen = {name: p.detach().cpu().clone() for name, p in trainer.model.named_parameters()}


def standing_still(model):
    return torch.optim.SGD([p for name, p in model.named_parameters() if "embedding" not in name], 0.0)


def with_a_random_norm(**kwargs):
    model = frozen_backbone(**kwargs)
    model.norm.weight.data.normal_()
    return model


@reusable
def weights_at_each_exit(job, folder, resumes):
    trainer = job.new_trainer(callback := ThawsLate())
    if resumes:
        trainer.load_checkpoint(folder / "checkpoint")
    else:
        trainer.save_checkpoint(folder / "checkpoint")
    model, layout = trainer.model, trainer.driver.runtime.layout
    kept = layout(model.hidden.weight).extra_digits.values
    assert (kept.device.type, len(kept)) == ("cpu", 13 * 16 // 2) and layout(model.norm.bias).extra_digits is None
    trainer.run()
    trainer.save_model(folder / "model")
    trainer.driver.close()
    saved = {name: value.float() for name, value in torch.load(folder / "model/fastnlp_model.pkl.tar").items()}
    return callback.seen, saved, toy.weights_of(model)


@pytest.mark.parametrize(
    ("first", "second"), [(STAGE_2, STAGE_3), (STAGE_3, STAGE_0), (STAGE_0, OFFLOAD_3), (NVME, NVME)]
)
@pytest.mark.core("first", [STAGE_2])
def test_frozen_weights_keep_their_digits_in_16_bits(ranks, tmp_path, first, second):
    """No step changes a weight. The second run builds other weights, and resumes from before the thaws."""
    settings = {"model": with_a_random_norm, "optimizer": standing_still, "options": {"precision": "bf16"}}
    job = Job(strategy=first, n_epochs=1, num_samples=12, **settings)
    results = ranks.run(2, weights_at_each_exit, job, tmp_path, False)
    results += ranks.run(2, weights_at_each_exit, replace(job, strategy=second, seed=1), tmp_path, True)
    toy.assert_close(results, [(toy.weights_of(job.new_model()),) * 3] * 4, 0)

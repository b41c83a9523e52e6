"""Toy models with experts or a sharded table, trained on ranks and in one process."""

import copy
import dataclasses

import pytest
import safetensors.torch
import torch
from fastNLP import CheckpointCallback, TorchGradClipCallback, TorchWarmupCallback
from torch import nn

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.commands.cli import main
from fastnlp_ds.nn import MoE, ShardedEmbedding
from tests.support import evaluation, toy
from tests.support.pool import reusable
from tests.support.resuming import StopAfter, Stopped
from tests.support.toy import STAGE_1

SMALL_BUCKETS = {"config": {"zero_optimization": {"reduce_bucket_size": 100}}}


class WithExperts(evaluation.Scored):
    """The first layer's input needs no gradient, and no token chooses its last expert."""

    balance = 0.1

    def __init__(self, rows=23, **options):
        super().__init__(rows)
        self.first = MoE(6, 3, num_experts=8, **options)
        self.second = MoE(13, num_experts=4, top_k=1, num_shared_experts=1, expert=lambda: nn.Linear(13, 13), **options)
        with torch.no_grad():
            self.first.router.weight[-1, -1] = -50

    def features(self, words, x):
        x, first_loss, counts = self.first(torch.cat([x, torch.ones_like(x[:, :1])], 1))
        assert counts[-1] == 0
        hidden = super().features(words, x[:, :5] * 10)
        mixed, second_loss, _ = self.second(hidden)
        self.losses = [first_loss + second_loss]
        return hidden + mixed

    def train_step(self, words, x, target):
        return {"loss": super().train_step(words, x, target)["loss"] + self.balance * self.losses.pop()}


class Unbalanced(WithExperts):
    """Without the balance loss, which mixes the samples of a batch."""

    balance = 0


class WithTable(evaluation.Scored):
    def __init__(self, rows=23, **options):
        super().__init__()
        self.embedding = ShardedEmbedding(rows, 11, 3, **options)

    def forward(self, words, x):
        return super().forward(words, x + self.embedding(words[:, 0])[:, :5])


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def clip(optimizer):
    return [TorchGradClipCallback(0.5)]


def plain_clip(model, *_):
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite()


def warm_up_and_clip(optimizer):
    return [TorchWarmupCallback(0.3), *clip(optimizer)]


def in_one_process(job, sparse=False):
    """The job's model with nn.Embedding in place of each sharded table."""
    model = job.new_model()
    for name, layer in list(model.named_children()):
        if isinstance(layer, ShardedEmbedding):
            options = {"freeze": not layer.weight.requires_grad, "padding_idx": layer.padding_idx, "sparse": sparse}
            setattr(model, name, nn.Embedding.from_pretrained(layer.full_weight(), **options))
    return model


def whole_weights(trainer):
    with trainer.driver.weights():
        return {name: p.detach().float().cpu().clone() for name, p in trainer.model.named_parameters()}


@reusable
def train(job, *callbacks, evaluate=False, **kwargs):
    recorder = toy.Recorder()
    kwargs |= {"evaluate_dataloaders": evaluation.loaders(), "metrics": evaluation.metrics()} if evaluate else {}
    trainer = job.new_trainer(recorder, *callbacks, **kwargs)
    trainer.run(num_eval_sanity_batch=1)
    held = toy.num_held(trainer.model.parameters())
    results = trainer.evaluator.run() if evaluate else None
    return whole_weights(trainer), recorder.batches, results, held, trainer.driver.model.skipped_steps


def assert_like_plain(results, job, tolerance=1e-5, **kwargs):
    model = in_one_process(job)
    first = copy.deepcopy(model.state_dict())
    expected = toy.plain(job, [result[1] for result in results], model=model, **kwargs)
    assert max((expected[name] - first[name]).abs().max() for name in expected) > 5 * tolerance
    for result in results:
        toy.assert_close(result[0], expected, tolerance)
    if results[0][2]:
        model.load_state_dict(results[0][0])
        evaluation.assert_same_results([result[2] for result in results], model)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def resume(job, folder, stop=None):
    saver = [CheckpointCallback(folder, save_object="trainer", every_n_batches=stop)] if stop else []
    trainer = job.new_trainer(*saver, StopAfter(stop))
    try:
        trainer.run(resume_from=folder and latest_checkpoint(folder))
    except Stopped:
        return None
    if folder:
        trainer.save_checkpoint(folder / "end")
        trainer.save_model(folder / "model")
    return whole_weights(trainer)


def assert_files_hold(folder, expected):
    assert main(["export", str(folder / "end"), str(folder / "export")]) == 0
    toy.assert_close(safetensors.torch.load_file(folder / "export/model.safetensors"), expected)
    toy.assert_close(dict(torch.load(folder / "model/fastnlp_model.pkl.tar")), expected)


def two_trainers(job):
    recorder = toy.Recorder()
    first = job.new_trainer(recorder)
    first.run()
    model, optimizer = first.model, first.optimizers
    batch = {key: value.to(first.driver.model_device) for key, value in toy.collate(toy.samples(2), [0, 1]).items()}
    getattr(model, "losses", []).clear()
    with first.driver.weights():
        alone = copy.deepcopy(model)
    if first.driver.global_rank == 0:
        alone(batch["words"], batch["x"])
    with pytest.raises(RuntimeError, match="would hold only this rank's part"):
        copy.deepcopy(model)
    second = dataclasses.replace(job, strategy=STAGE_1, optimizer=lambda _: optimizer).new_trainer(
        recorder, model=model
    )
    second.run()
    return whole_weights(second), recorder.batches, None

"""The loss stays exact with what stands around `train_step`: loaders, callbacks, precision, options and a resume."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from fastNLP import Callback, CheckpointCallback, DataSet, TorchDataLoader
from torch import nn
from torch.nn import functional
from torch.utils import data

from fastnlp_ds import latest_checkpoint
from fastnlp_ds.data import RebalancingSampler
from tests.support import sentences
from tests.support.pool import reusable
from tests.support.resuming import StopAfter, Stopped
from tests.support.sentences import (
    Model,
    Script,
    assert_like_alone,
    clamped,
    dice,
    in_batch,
    on_ranks,
    padded,
    samples,
    several,
    summed,
    switched_on,
    tokens,
)
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, assert_close, chunks

BOTH_WAYS = [(several, "WEIGHTS"), (in_batch, "ROWS")]


def script_of(loss, **settings):
    return Script(model=partial(Model, loss), **settings)


# Loaders


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)

    def __len__(self):
        return len(self.samples)


def streamed(samples, batch_size):
    return data.DataLoader(Stream(samples), batch_size, collate_fn=padded)


def with_workers(samples, batch_size):
    return data.DataLoader(samples, batch_size, collate_fn=padded, num_workers=1, multiprocessing_context="fork")


def of_fastnlp(samples, batch_size):
    loader = TorchDataLoader(
        DataSet({key: [torch.as_tensor(each[key]).tolist() for each in samples] for key in samples[0]}), batch_size
    )
    loader.set_pad("tags", -100)
    return loader


def rebalanced(samples, batch_size):
    sampler = RebalancingSampler(samples, [len(sample["words"]) for sample in samples], shuffle=False)
    return data.DataLoader(samples, batch_size, sampler=sampler, collate_fn=padded)


def ready(samples, batch_size):
    whole = padded(samples)
    return data.DataLoader(
        [{key: field[rows] for key, field in whole.items()} for rows in chunks(range(len(samples)), batch_size)], None
    )


@pytest.mark.parametrize("loader", [streamed, with_workers, of_fastnlp, rebalanced, ready])
@pytest.mark.parametrize(("loss", "way"), [*BOTH_WAYS, (switched_on, "ROWS")])
@pytest.mark.core(("loader", "loss"), [(streamed, switched_on), (of_fastnlp, in_batch)])
@pytest.mark.keep("loss", [several, in_batch])
def test_any_loader(ranks, loss, way, loader):
    assert_like_alone(ranks, 2, script_of(loss, loader=loader), way)


def padded_apart(samples, batch_size):
    return data.DataLoader([padded(each) for each in chunks(samples, batch_size)], None)


@reusable
def refusal(script):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        script.new_trainer().run()
    return str(caught.value)


def test_ready_batches_that_cannot_be_joined_are_weighed_or_refused(ranks):
    assert_like_alone(ranks, 2, script_of(tokens, loader=padded_apart), "WEIGHTS")
    for message in ranks.run(2, refusal, script_of(in_batch, loader=padded_apart)):
        assert "does not split" in message and "padded apart" in message and "loss_weight" in message


class TwoTasks(Model):
    def train_step(self, words, tags, label, index):
        hidden = self.encoder(words)
        if index[0] // 3 % 2:
            return {"loss": self.loss(self.tagger(hidden[:, 0]))}
        return {"loss": self.loss(self.classifier(hidden[:, 0]))}


def spread_out(scores):
    return (scores - scores.mean(0)).square().mean()


def small(scores):
    return scores.square().mean()


def a_task_for_each_batch(samples, batch_size):
    samples = [sample | {"task": sample["index"] // 3 % 2} for sample in samples]
    return data.DataLoader(samples, batch_sampler=chunks(range(len(samples)), 3), collate_fn=padded)


@pytest.mark.parametrize("loss", [small, spread_out])
def test_batches_of_different_tasks_count_as_under_accumulation(ranks, loss):
    script = Script(model=partial(TwoTasks, loss), loader=a_task_for_each_batch, num_samples=24)
    expected = sentences.alone(replace(script, loader=sentences.in_order, trainer={"accumulation_steps": 2}), 1)
    assert_close(ranks.run(2, on_ranks, script)[1].state, expected.state)


# Accumulation


@pytest.mark.parametrize(("num_ranks", "strategy"), [(1, STAGE_0), (2, STAGE_1), (2, STAGE_2), (2, STAGE_3)])
@pytest.mark.parametrize("loss", [tokens, clamped])
@pytest.mark.core(("loss", "strategy"), [(tokens, STAGE_0), (clamped, STAGE_1)])
def test_one_mean_is_the_mean_over_the_whole_step(ranks, loss, num_ranks, strategy):
    script = script_of(loss, strategy=strategy, batch_size=2, num_samples=24)
    expected = sentences.alone(script, 3 * num_ranks)
    assert_close(
        ranks.run(num_ranks, on_ranks, replace(script, trainer={"accumulation_steps": 3}))[0].state, expected.state
    )


@pytest.mark.parametrize("loader", [sentences.in_order, rebalanced])
@pytest.mark.parametrize("loss", [summed, several, in_batch, switched_on])
@pytest.mark.core(("loss", "loader"), [(summed, sentences.in_order), (in_batch, rebalanced)])
def test_other_losses_accumulate_as_in_fastnlp(ranks, loss, loader):
    num_samples = 22 if loss is summed else 24
    script = script_of(
        loss, strategy=STAGE_1, loader=loader, num_samples=num_samples, trainer={"accumulation_steps": 4}
    )
    assert_like_alone(ranks, 2, script, losses=loader is not rebalanced)


# Callbacks, mappings and steps of the user's


class Adversary(Callback):
    """FGM: a second pass, with the embeddings moved along their gradient."""

    def __init__(self, directly=False):
        self.directly, self.seen = directly, []

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch = batch

    def on_after_backward(self, trainer):
        weight = trainer.model.encoder.embedding.weight
        before = weight.data.clone()
        weight.data.add_(0.3 * weight.grad / (weight.grad.norm() + 1e-8))
        if self.directly:
            trainer.model.train_step(*(self.batch[key] for key in ("words", "tags", "label")))["loss"].backward()
        else:
            trainer.driver.backward(trainer.train_step(self.batch)["loss"])
        weight.data.copy_(before)


def adversary(directly):
    return [Adversary(directly)]


@pytest.mark.parametrize("directly", [False, True])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("loss", [tokens, several, in_batch, switched_on])
@pytest.mark.core(("loss", "strategy", "directly"), [(several, STAGE_1, False), (switched_on, STAGE_2, False)])
def test_a_second_pass_in_a_callback(ranks, loss, strategy, directly):
    assert_like_alone(
        ranks, 2, script_of(loss, strategy=strategy, callbacks=partial(adversary, directly), num_samples=24)
    )


def with_pass(model, p):
    return {"loss": samples(model, p), "scores": p.scores, "tags": p.tags, "classes": p.classes}


def without_loss(model, p):
    return {"scores": p.scores, "tags": p.tags, "classes": p.classes}


def over_tags(outputs):
    has_tag = outputs["tags"] >= 0
    return (outputs["scores"].square().sum(2) * has_tag).sum() / has_tag.sum().clamp(min=1)


def over_pairs(outputs):
    return (outputs["classes"] @ outputs["classes"].T).logsumexp(1).mean()


def mapping(term, outputs):
    return {"loss": term(outputs)}


def batch_step(term, trainer, batch):
    trainer.backward({"loss": term(trainer.train_step(batch))})
    trainer.step()
    trainer.zero_grad()


class Adding(Callback):
    def __init__(self, term):
        self.term, self.count = term, 0

    def on_before_backward(self, trainer, outputs):
        self.count += 1
        outputs["loss"] = outputs["loss"] + self.count / 10 * self.term(outputs)


def adding(term):
    return [Adding(term)]


@pytest.mark.parametrize("where", ["output_mapping", "batch_step_fn", "on_before_backward"])
@pytest.mark.parametrize(("term", "way"), [(over_tags, "WEIGHTS"), (over_pairs, "ROWS")])
@pytest.mark.keep("term", [over_tags, over_pairs])
@pytest.mark.core(("where", "term"), [("output_mapping", over_tags), ("batch_step_fn", over_pairs)])
def test_a_loss_that_is_computed_after_train_step(ranks, where, term, way):
    if where == "on_before_backward":
        script = script_of(with_pass, callbacks=partial(adding, term))
    else:
        script = script_of(
            without_loss, trainer={where: partial(mapping if where == "output_mapping" else batch_step, term)}
        )
    assert_like_alone(ranks, 2, script, way)


class Editing(Callback):
    def __init__(self, mixes):
        self.mixes = mixes

    def on_train_batch_begin(self, trainer, batch, indices):
        batch["tags"] = batch["tags"].masked_fill(batch["words"] > 15, -100)
        batch["label"] = batch["label"][torch.arange(len(batch["label"])) - int(self.mixes)]


def editing(mixes):
    return [Editing(mixes)]


@pytest.mark.parametrize(("mixes", "way"), [(False, "WEIGHTS"), (True, "ROWS")])
def test_a_callback_that_edits_the_batch(ranks, mixes, way):
    assert_like_alone(ranks, 2, script_of(several, callbacks=partial(editing, mixes)), way)


class Listening(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        print("begins")

    def on_before_backward(self, trainer, outputs):
        print("has a loss")


def listening():
    return [Listening()]


@pytest.mark.parametrize("loss", [several, switched_on])
def test_no_callback_sees_a_trial(ranks, loss):
    ranks.run(2, on_ranks, script_of(loss, callbacks=listening))
    assert [ranks.outputs[0].count(line) for line in ("begins\n", "has a loss\n")] == [10, 10]


def goes_backward(model, p):
    tokens(model, p).backward(retain_graph=True)
    return samples(model, p)


def test_a_step_that_calls_backward_is_refused(ranks):
    for message in ranks.run(2, refusal, script_of(goes_backward)):
        assert "calls backward() itself" in message and "Add that loss to the one that it returns" in message


def stated_in_batch(model, p):
    return {"loss": in_batch(model, p), "loss_weight": len(p.words)}


def test_a_stated_weight_keeps_each_ranks_negatives_apart(ranks):
    script = script_of(stated_in_batch, loader=padded_apart, num_samples=24)
    expected = sentences.alone(replace(script, trainer={"accumulation_steps": 2}), 1)
    assert_close(ranks.run(2, on_ranks, script)[1].state, expected.state)


def gathered_by_hand(model, p):
    from torch.distributed.nn import all_gather

    if torch.distributed.is_initialized():
        p = replace(p, hidden=torch.cat(all_gather(p.hidden[:, :2].contiguous())), words=p.words.repeat(2, 1))
    return in_batch(model, p)


def test_a_step_that_calls_torch_distributed_is_taken_at_its_word(ranks):
    assert_like_alone(ranks, 2, script_of(gathered_by_hand, num_samples=24), "STATED")


# Precision and options


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16", "fp16-mixed"])
@pytest.mark.parametrize(("loss", "way"), [*BOTH_WAYS, (clamped, "WEIGHTS"), (dice, "ROWS")])
@pytest.mark.core(("precision", "loss"), [("bf16", several), ("fp16-mixed", in_batch)])
def test_16_bits(ranks, loss, way, precision):
    options = {"precision": precision, "config": {"fp16": {"initial_scale_power": 8}}}
    script = script_of(loss, options=options, few_rows=True, learning_rate=0.3 if loss is dice else 0.1)
    assert_like_alone(ranks, 2, script, way, tolerance=1e-2 if "bf16" in precision else 2e-3)


def fitted(model, p):
    """Its gradient is a small difference of large numbers."""
    is_real = p.words > 0
    return ((p.scores[..., 0] - p.scores[..., 0].detach().round(decimals=1))[is_real]).square().mean()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_trial_does_not_mistake_rounding_near_a_minimum(ranks, precision):
    script = script_of(fitted, options={"precision": precision}, few_rows=True)
    assert ranks.run(2, on_ranks, script)[0].way.startswith("WEIGHTS")


@pytest.mark.parametrize("option", ["activation_checkpointing", "compile"])
@pytest.mark.parametrize("strategy", [STAGE_1, STAGE_3])
@pytest.mark.parametrize(("loss", "way"), BOTH_WAYS)
@pytest.mark.core(("option", "strategy", "loss"), [("activation_checkpointing", STAGE_3, in_batch)])
def test_recomputed_and_compiled_blocks(cpu_ranks, loss, way, strategy, option):
    assert_like_alone(cpu_ranks, 2, script_of(loss, strategy=strategy, options={option: True}, n_epochs=1), way)


class Fused(torch.autograd.Function):
    """A cross-entropy whose graph shows no count."""

    @staticmethod
    def forward(ctx, scores, labels):
        with torch.enable_grad():
            scores = scores.detach().requires_grad_()
            loss = functional.cross_entropy(scores.transpose(1, 2), labels)
            ctx.gradient = torch.ops.aten._log_softmax_backward_data(
                -functional.one_hot(labels.clamp(min=0), 5)
                * (labels >= 0)[..., None]
                / (labels >= 0).sum().clamp(min=1),
                scores.log_softmax(2),
                2,
                scores.dtype,
            )
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gradient, None


def cross_entropy(scores, labels):
    return functional.cross_entropy(scores.transpose(1, 2), labels)


class Opaque(Model):
    def train_step(self, words, labels):
        loss = Fused.apply if self.loss == "fused" else torch.compile(cross_entropy, backend="aot_eager", dynamic=True)
        return {"loss": loss(self.tagger(self.encoder(words)), labels)}


@pytest.mark.parametrize("kind", ["fused", "compiled"])
@pytest.mark.core("kind", ["fused"])
def test_a_loss_that_is_one_opaque_node(cpu_ranks, kind):
    script = Script(model=partial(Opaque, kind), trainer={"input_mapping": {"tags": "labels"}}, num_samples=24)
    assert_like_alone(cpu_ranks, 2, script, "WEIGHTS")


class OnLlama(nn.Module):
    def __init__(self, loss):
        super().__init__()
        sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        self.llama = transformers.LlamaModel(
            transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3)
        )
        self.tagger, self.classifier, self.loss = nn.Linear(8, 5), nn.Linear(8, 3), loss

    def train_step(self, words, tags, label):
        hidden = self.llama(words).last_hidden_state
        return {
            "loss": self.loss(
                self, sentences.Pass(words, tags, label, hidden, self.tagger(hidden), self.classifier(hidden[:, 1]))
            )
        }


@pytest.mark.slow
@pytest.mark.parametrize(("option", "strategy"), [("tensor_parallel", STAGE_1), ("sequence_parallel", STAGE_3)])
@pytest.mark.parametrize(("loss", "way"), BOTH_WAYS)
@pytest.mark.keep("loss", [several, in_batch])
def test_ranks_that_split_a_batch(cpu_ranks, loss, way, option, strategy):
    script = Script(model=partial(OnLlama, loss), strategy=strategy, options={option: 2}, n_epochs=1)
    assert_like_alone(cpu_ranks, 4, script, way, num_replicas=2)


@reusable
def resumed(script, folder, stop):
    saver = [CheckpointCallback(folder, save_object="trainer", every_n_batches=stop)] if stop else []
    trainer = script.new_trainer(*saver, StopAfter(stop))
    try:
        trainer.run(resume_from=folder and latest_checkpoint(folder))
    except Stopped:
        return None
    return sentences.state_of(trainer.model)


@pytest.mark.parametrize("loss", [several, in_batch])
def test_a_resume_with_dropout_changes_no_digit(ranks, tmp_path, loss):
    script = Script(model=partial(Model, loss, dropout=0.3))
    ranks.run(2, resumed, script, tmp_path, 3)
    assert_close(ranks.run(2, resumed, script, tmp_path, None), ranks.run(2, resumed, script, None, None), 0)

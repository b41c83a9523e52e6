"""The loss stays exact with callbacks, mappings and steps of the user's."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from fastNLP import Callback, Filter, FitlogCallback, Trainer
from fastNLP.core.callbacks import fitlog_callback

from tests.support import sentences
from tests.support.pool import reusable
from tests.support.sentences import (
    adversary,
    assert_like_alone,
    by_hand,
    clamped,
    in_batch,
    on_ranks,
    padded_apart,
    refusal,
    samples,
    script_of,
    several,
    summed,
    switched_on,
    tokens,
)
from tests.support.toy import STAGE_1, STAGE_2, STAGE_3, STAGES, assert_close


@pytest.mark.parametrize("directly", [False, True])
@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("loss", [tokens, several, in_batch, switched_on])
@pytest.mark.core(("loss", "strategy", "directly"), [(several, STAGE_1, False), (switched_on, STAGE_2, False)])
def test_a_second_pass_in_a_callback(ranks, loss, strategy, directly):
    assert_like_alone(
        ranks, 2, script_of(loss, strategy=strategy, callbacks=partial(adversary, directly), num_samples=24)
    )


def with_pass(model, p):
    loss = samples(model, p)
    return {"loss": loss, "part": loss, "scores": p.scores, "tags": p.tags, "classes": p.classes}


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


class Logging(Callback):
    def __init__(self):
        self.losses = []

    def on_before_backward(self, trainer, outputs):
        self.losses.append(outputs["loss"].detach())


@reusable
def logged_by_a_callback(script):
    script.new_trainer(logging := Logging()).run()
    return [float(loss) for loss in logging.losses]


def logged_by_fitlog(script):
    """fitlog itself is a mock."""
    fitlog_callback.fitlog, fitlog_callback._module_available = mock.Mock(), lambda _: True
    script.new_trainer(FitlogCallback(log_loss_every=1)).run()
    return [call.args[0] for call in fitlog_callback.fitlog.add_loss.call_args_list]


@pytest.mark.parametrize(
    ("logged", "loss", "strategy"), [(logged_by_a_callback, several, STAGE_3), (logged_by_fitlog, clamped, STAGE_1)]
)
def test_callbacks_read_the_big_batchs_loss(ranks, logged, loss, strategy):
    script = script_of(loss, strategy=strategy, num_samples=29)
    for losses in ranks.run(3, logged, script):
        assert losses == pytest.approx(sentences.alone(script, 3).losses, abs=1e-5)


class Rescaling(Callback):
    def __init__(self, edit):
        self.edit = edit

    def on_before_backward(self, trainer, outputs):
        outputs["loss"] = self.edit(outputs["loss"], outputs)


def by_its_value(loss, outputs):
    return loss * (0.5 if loss.item() > 1.05 else 2)


def beside_a_term(loss, outputs):
    return loss + 0.02 * outputs["classes"].square().sum() / loss.item()


def floored(loss, outputs):
    return (loss - 1).abs() + 1


def by_another_output(loss, outputs):
    return loss * (0.5 if outputs["part"].item() > 1.05 else 2)


def by_its_rows(loss, outputs):
    return loss * len(outputs["tags"]) / 6


def rescaling(edit):
    return [Rescaling(edit)]


@pytest.mark.parametrize(
    ("edit", "way"),
    [
        (by_its_value, "WEIGHTS"),
        (beside_a_term, "WEIGHTS"),
        (floored, "ROWS"),
        (by_another_output, "ROWS"),
        (by_its_rows, "WEIGHTS"),
    ],
)
@pytest.mark.core("edit", [beside_a_term, by_its_rows])
def test_a_callback_that_computes_with_the_loss(ranks, edit, way):
    assert_like_alone(ranks, 2, script_of(with_pass, callbacks=partial(rescaling, edit)), way)


def with_terms(model, p):
    first, second = samples(model, p), by_hand(model, p) - 0.5
    return {"loss": first + second, "terms": (first, second)}


def the_larger(loss, outputs):
    return max(outputs["terms"])


def choosing_step(trainer, batch):
    trainer.backward({"loss": max(trainer.train_step(batch)["terms"])})
    trainer.step()
    trainer.zero_grad()


@pytest.mark.parametrize(
    "settings",
    [{"callbacks": partial(rescaling, the_larger)}, {"trainer": {"batch_step_fn": choosing_step}}],
    ids=["callback", "batch_step_fn"],
)
@pytest.mark.slow
def test_a_choice_between_terms_after_train_step(ranks, settings):
    assert_like_alone(ranks, 2, script_of(with_terms, **settings), "ROWS")


def zero_without_tags(model, p):
    return tokens(model, p) if p.has_tag.any() else torch.zeros((), device=p.tags.device, requires_grad=True)


class Normalising(Callback):
    mean = 1.0

    def on_before_backward(self, trainer, outputs):
        self.mean = (self.mean + outputs["loss"].item()) / 2
        outputs["loss"] = outputs["loss"] / self.mean


def normalising():
    return [Normalising()]


@pytest.mark.slow
def test_a_rank_without_labels_reads_the_big_batchs_loss_too(ranks):
    assert_like_alone(ranks, 2, script_of(zero_without_tags, callbacks=normalising, num_samples=24), "WEIGHTS")


class EveryThird(Callback):
    @Filter(every=3)
    def on_before_backward(self, trainer, outputs):
        outputs["loss"] = outputs["loss"] + over_tags(outputs)


def every_third():
    EveryThird.on_before_backward.__fastNLP_filter__.num_called = 0
    return [EveryThird()]


def test_a_filter_counts_no_trial(ranks):
    assert_like_alone(ranks, 2, script_of(with_pass, callbacks=every_third), "WEIGHTS")


class InEvent(Trainer):
    def on_before_backward(self, outputs):
        outputs["loss"] = by_its_value(by_its_rows(outputs["loss"], outputs), outputs)
        super().on_before_backward(outputs)


class InBackward(Trainer):
    def backward(self, outputs):
        super().backward({"loss": by_another_output(outputs["loss"], outputs)})


def dividing_step(trainer, batch):
    trainer.backward({"loss": trainer.train_step(batch)["loss"] * 10 / len(batch["tags"])})
    trainer.step()
    trainer.zero_grad()


@pytest.mark.parametrize(
    "settings",
    [{"trainer_class": InEvent}, {"trainer_class": InBackward}, {"trainer": {"batch_step_fn": dividing_step}}],
    ids=["event", "backward", "batch_step_fn"],
)
@pytest.mark.slow
def test_a_subclass_or_a_step_that_scales_the_loss(ranks, settings):
    loss = summed if "trainer" in settings else with_pass
    assert_like_alone(ranks, 2, script_of(loss, strategy=STAGE_3, **settings))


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

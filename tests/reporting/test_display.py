"""What a run prints: the summary, the means of all ranks, and the ending."""

import os
import re

import pytest
import torch
from fastNLP import Accuracy, CheckpointCallback, HasMonitorCallback, Metric, RawTextCallback, TqdmCallback

from fastnlp_ds.callbacks import ThroughputCallback
from fastnlp_ds.reporting import display
from tests.support import splits, spread, toy
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, STAGES, Job


def numbers(key, output):
    return [float(text) for text in re.findall(rf"\b{key}:([\d.]+)(?:,|$)", output, re.MULTILINE)]


def printed(job, every=1):
    job.new_trainer(RawTextCallback(print_every=every), progress_bar=None).run()


class ByIndex(toy.Toy):
    """A batch's loss is the mean of its samples' indices."""

    def train_step(self, index, words, x, target):
        loss = super().train_step(words, x, target)["loss"] * 0 + index.float().mean()
        return {"loss": loss, "square": index.float().square().mean(), "two": 2, "scale": self.scale, "row": x[0]}


def still(model):
    return torch.optim.SGD(model.parameters(), lr=0.0)


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_3])
def test_scalars_are_means_over_the_samples_of_all_ranks_without_repeats(ranks, strategy):
    job = Job(strategy=strategy, model=ByIndex, optimizer=still, loader=toy.in_order, num_samples=17, n_epochs=1)
    ranks.run(2, printed, job, 2)
    spans = [range(8), range(8, 16), range(17)]  # two lines, and the epoch's
    assert numbers("loss", ranks.outputs[0]) == pytest.approx([sum(span) / len(span) for span in spans])
    assert numbers("square", ranks.outputs[0]) == pytest.approx([sum(i * i for i in s) / len(s) for s in spans])
    assert numbers("two", ranks.outputs[0]) == [2] * 3 and numbers("scale", ranks.outputs[0]) == [1] * 3
    assert "row:" not in ranks.outputs[0] and "loss:" not in ranks.outputs[1]


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.core("size", [2])
def test_a_mean_over_tokens_is_that_of_one_big_batch(ranks, size):
    job = Job(model=toy.Tagger, optimizer=still, loader=toy.in_order, n_epochs=1)
    job.trainer = {"accumulation_steps": 6 // size}
    ranks.run(size, printed, job, 6 // size)
    batches = [toy.collate(toy.samples(24), span) for span in (range(12), range(12, 24), range(24))]
    expected = [job.new_model().train_step(b["index"], b["words"], b["x"])["loss"].item() for b in batches]
    assert numbers("loss", ranks.outputs[0]) == pytest.approx(expected, abs=1e-5)


class ByRank(toy.Toy):
    def train_step(self, words, x, target):
        rank = int(os.environ["RANK"])
        return {"loss": super().train_step(words, x, target)["loss"] * 0 + 1 + 2 * rank, f"of_{rank}": rank + 5}


class Noting(TqdmCallback):
    seen = ()

    def on_train_batch_end(self, trainer):
        self.seen += (self.loss / self.print_every,) * (trainer.global_forward_batches % self.print_every == 0)
        super().on_train_batch_end(trainer)


def with_callbacks_by_rank(job):
    callback = Noting(print_every=3) if os.environ["RANK"] == "1" else RawTextCallback(print_every=2)
    job.new_trainer(callback, progress_bar=None).run()
    return getattr(callback, "seen", None)


def test_ranks_may_differ_in_their_keys_and_their_progress_callbacks(ranks):
    assert ranks.run(2, with_callbacks_by_rank, Job(model=ByRank, n_epochs=1)) == [None, (2, 2)]
    assert ranks.outputs[0].count("loss:2.0, of_0:5.0, of_1:6.0") == 4


def first_loss(script, options):
    losses = []
    watch = ThroughputCallback(1, log=lambda numbers, step: losses.append(numbers["loss"]))
    script.trainer_for(options, callbacks=[watch]).run()
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("split", splits.SPLITS)
def test_a_split_changes_neither_the_loss_nor_the_count_of_parameters(ranks, split):
    counts, losses = [], []
    for options in ({}, splits.SPLITS[split]):
        losses.append(ranks.run(2, first_loss, splits.Script(), options)[0])
        counts.append(re.search("Parameters: .*", ranks.outputs[0])[0])
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], abs=1e-4) and counts[0] == counts[1]


def built(job):
    model = job.new_model()
    model.head.requires_grad_(False)
    job.new_trainer(model=model)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.parametrize("model", [toy.Toy, spread.WithExperts, spread.WithTable])
@pytest.mark.core(("model", "strategy"), [(spread.WithExperts, STAGE_2), (spread.WithTable, STAGE_3)])
def test_the_summary_counts_the_parameters_of_all_ranks(ranks, model, strategy):
    job = Job(strategy=strategy, model=model)
    ranks.run(2, built, job)
    total = sum(parameter.numel() for parameter in spread.in_one_process(job).parameters())
    assert f"Parameters:   {total - 14 * 3:,} trainable of {total:,}\n" in ranks.outputs[0]


class Scripted(Accuracy):
    def __init__(self):
        super().__init__()
        self.results = iter([0.25, 0.75, 0.5])

    def get_metric(self):
        return {"acc": next(self.results)}


def evaluated(job, folder, monitor):
    options = {"evaluate_dataloaders": toy.in_order(toy.samples(4)), "metrics": {"dev": Scripted()}, "monitor": monitor}
    saver = CheckpointCallback(folder, every_n_epochs=1, save_object="trainer")
    job.new_trainer(saver, progress_bar="auto", **options).run(num_eval_sanity_batch=0)


@pytest.mark.parametrize(
    ("monitor", "result"),
    [("acc#dev", "Best result:  acc#dev = 0.75, after batch 12"), (None, 'Last result:  {"acc#dev": 0.5}')],
)
def test_a_log_has_two_lines_an_epoch_and_an_ending(ranks, tmp_path, monitor, result):
    ranks.run(2, evaluated, Job(n_epochs=3), tmp_path, monitor)
    lines = ranks.outputs[0].replace("Rank: 0 - ", "").split("it is one mean\n")[1].splitlines()
    assert [line.split()[0] for line in lines[:6]] == ["Epoch", "Eval."] * 3 and "**" not in ranks.outputs[0]
    assert ["best so far" in line for line in lines[1:6:2]] == [bool(monitor), bool(monitor), False]
    assert re.fullmatch(r"Finished: +18 step\(s\) in [\d.]+ s", lines[-4]) and lines[-3].startswith("Peak memory:")
    assert lines[-2:] == [result, f"Checkpoint:   {next(tmp_path.glob('*/trainer-epoch_3'))}"]


def without_a_terminal(job):
    display._SECONDS_PER_LINE = 0
    job.new_trainer(progress_bar="auto").run()


def test_a_long_epoch_prints_a_line_now_and_then(ranks):
    job = Job(model=ByIndex, optimizer=still, loader=toy.in_order, num_samples=220, n_epochs=1)
    ranks.run(2, without_a_terminal, job)
    assert "Epoch 1/1, batch 50: loss:99.5, " in ranks.outputs[0] and numbers("loss", ranks.outputs[0]) == [99.5, 109.5]


def with_tuples(trainer, batch):
    loss = trainer.train_step(batch)["loss"]
    trainer.on_before_backward((loss, batch))
    trainer.driver.backward(loss / 2)


def unannounced(trainer, batch):
    trainer.driver.backward(trainer.train_step(batch)["loss"] / 2)


def with_odd_outputs(trainer, batch):
    loss = trainer.train_step(batch)["loss"]
    trainer.on_before_backward({"loss": loss.item(), "rows": torch.nested.nested_tensor([batch["x"], batch["x"][:1]])})
    trainer.driver.backward(loss / 2)


def with_an_extra_pass(trainer, batch):
    trainer.backward(trainer.train_step(batch))
    unannounced(trainer, batch)


def by_steps_of_our_own(passes):
    def step(trainer, batch):
        passes(trainer, batch)
        trainer.step()
        trainer.zero_grad()

    Job(model=ByRank, n_epochs=1).new_trainer(batch_step_fn=step, accumulation_steps=2, progress_bar="auto").run()


@pytest.mark.parametrize("passes", [with_tuples, unannounced, with_odd_outputs, with_an_extra_pass])
@pytest.mark.core("passes", [unannounced])
def test_a_batch_step_fn_shows_its_loss(ranks, passes):
    ranks.run(2, by_steps_of_our_own, passes)
    assert numbers("loss", ranks.outputs[0]) == [2]


class Quickening(RawTextCallback):
    def on_train_epoch_begin(self, trainer):
        self.print_every = 3


class WithItsOwnSum(RawTextCallback):
    def on_before_backward(self, trainer, outputs):
        self.loss += 7


def with_a_subclass(kind, every):
    Job(model=ByRank, n_epochs=1).new_trainer(kind(print_every=every), progress_bar=None).run()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "every", "loss"), [(Quickening, 100, 2), (WithItsOwnSum, 3, 7)])
def test_a_subclass_may_set_its_pace_or_its_sum(ranks, kind, every, loss):
    ranks.run(2, with_a_subclass, kind, every)
    assert numbers("loss", ranks.outputs[0]) == [loss] * 2


class OnRankZero(Metric):
    def update(self, pred):
        pass

    def get_metric(self):
        return {"bleu": 0.5} if os.environ["RANK"] == "0" else {}


class Annotated(HasMonitorCallback):
    meta = ("a note",)

    def __init__(self, watch):
        super().__init__("bleu#dev", True)
        self.watch, self.norms = watch, []

    def on_evaluate_end(self, trainer, results):
        self.is_better_results(results)
        self.norms.append(self.watch.latest["gradient_norm"])


def with_results_on_rank_zero():
    callback = Annotated(watch := ThroughputCallback(4))
    options = {"evaluate_dataloaders": toy.in_order(toy.samples(4)), "metrics": {"dev": OnRankZero()}}
    Job().new_trainer(watch, callback, progress_bar=None, **options).run(num_eval_sanity_batch=0)
    return callback.norms


@pytest.mark.slow
def test_one_rank_alone_may_have_results(ranks):
    assert min(ranks.run(2, with_results_on_rank_zero)[0]) > 0
    assert "Best result:  bleu#dev = 0.5\n" in ranks.outputs[0]

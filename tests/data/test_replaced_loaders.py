"""A callback that sets `trainer.dataloader` gives the run that it gives under fastNLP alone, and resumes."""

import pytest
import torch
from fastNLP import Callback, CheckpointCallback, Event, Trainer
from torch.utils.data import DataLoader, default_collate

from fastnlp_ds import latest_checkpoint
from tests.support import toy
from tests.support.pool import reusable
from tests.support.resuming import StopAfter, Stopped
from tests.support.toy import Job

SAMPLES = toy.samples(60)


def replace(trainer, count, **kwargs):
    first = 3 * trainer.cur_epoch_idx + 1
    trainer.dataloader = DataLoader(SAMPLES[first : first + count], trainer.train_dataloader.batch_size, **kwargs)


class AtTrainBegin(Callback):
    def on_train_begin(self, trainer):
        trainer.dataloader = DataLoader(SAMPLES[20:29], trainer.train_dataloader.batch_size)


class Growing(Callback):
    """fastNLP cuts its later epochs short, and ends the run early."""

    def on_train_epoch_begin(self, trainer):
        replace(trainer, 13 + 9 * trainer.cur_epoch_idx)


class Replanning(Callback):
    def on_train_epoch_end(self, trainer):
        if trainer.cur_epoch_idx == 1:
            replace(trainer, 23)
            trainer.num_batches_per_epoch = len(trainer.dataloader)
            trainer.n_batches += 9


class InsideAnEpoch(Callback):
    def on_train_batch_end(self, trainer):
        if trainer.global_forward_batches == 4:
            replace(trainer, 7)


class Shuffling(Callback):
    def on_train_epoch_end(self, trainer):
        replace(trainer, 12, sampler=torch.randperm(12).tolist())


class Drawing(Callback):
    def on_train_epoch_begin(self, trainer):
        trainer.dataloader = DataLoader([SAMPLES[index] for index in torch.randperm(60)[:12]], 2, shuffle=True)


class Restoring(Callback):
    level = 0

    def on_train_epoch_end(self, trainer):
        self.on_load_checkpoint(trainer, self.level + 1)

    def on_save_checkpoint(self, trainer):
        return self.level

    def on_load_checkpoint(self, trainer, states):
        self.level = states
        trainer.dataloader = DataLoader(SAMPLES[states : 12 + states], trainer.train_dataloader.batch_size)


class Forgetful(Callback):
    level = 0

    def on_train_epoch_end(self, trainer):
        self.level += 1
        replace(trainer, 12 - self.level)


class ByDecorator(Callback):
    def __init__(self):
        Trainer.on(Event.on_train_epoch_end(once=1))(lambda trainer: replace(trainer, 10))


def train(kind, size, folder=None, stop=None, saver=None):
    model = Job().new_model()
    saving = [CheckpointCallback(folder, save_object="trainer", **saver), StopAfter(stop)] if stop else []
    trainer = Trainer(
        model,
        DataLoader(SAMPLES[:12], 4 // (size or 1)),
        toy.sgd(model),
        n_epochs=4,
        callbacks=[kind(), *saving],
        progress_bar=None,
        deepspeed_kwargs={"strategy": toy.STAGE_2} if size else None,
    )
    trainer.run(resume_from=latest_checkpoint(folder) if folder and not stop else None)
    return toy.weights_of(model), trainer.global_forward_batches, trainer.cur_epoch_idx


@reusable
def whole_and_resumed(kind, folder, stops):
    results = [train(kind, 2)]
    for stop, saver in stops:
        with pytest.raises(Stopped):
            train(kind, 2, folder / str(stop), stop, saver)
        results.append(train(kind, 2, folder / str(stop)))
    return results


KINDS = [AtTrainBegin, Growing, Replanning, InsideAnEpoch, Shuffling, Drawing, Restoring, ByDecorator]
STOPS = [(stop, {"every_n_batches": stop}) for stop in (5, 2, 3, 4, 7)] + [(6, {"every_n_epochs": 1})]
CASES = [pytest.param(kind, STOPS, marks=pytest.mark.soak) for kind in KINDS]


@pytest.mark.parametrize(
    ("kind", "stops"),
    [
        (Growing, STOPS[:1]),
        *(pytest.param(k, STOPS[:1], marks=pytest.mark.slow) for k in (Replanning, Drawing)),
        *CASES,
    ],
)
def test_the_same_run(ranks, tmp_path, kind, stops):
    for whole, *resumed in ranks.run(2, whole_and_resumed, kind, tmp_path, stops):
        if kind not in (Shuffling, Drawing):
            toy.assert_close(whole, train(kind, None))
        toy.assert_close(resumed, [whole] * len(stops), 0)


@reusable
def resume_without_the_state(folder):
    with pytest.raises(ValueError, match="to 10 samples, and this one has set it to 11"):
        whole_and_resumed(Forgetful, folder, [STOPS[4]])


@pytest.mark.slow
def test_a_loader_that_cannot_be_had_again_is_refused(ranks, tmp_path):
    ranks.run(2, resume_without_the_state, tmp_path)


class Shrinking:
    count = 20

    def __iter__(self):
        return iter(range(self.count))

    def __len__(self):
        return self.count


class EditsSampler(Callback):
    def on_train_epoch_end(self, trainer):
        trainer.dataloader.sampler.count -= 6
        trainer.train_dataloader.collate_fn = lambda samples: (batch := default_collate(samples)) | {"x": -batch["x"]}


@reusable
def train_with_edits(size):
    model = Job().new_model()
    loader = DataLoader(SAMPLES, 4 // (size or 1), sampler=Shrinking())
    options = {"progress_bar": None, "deepspeed_kwargs": {"strategy": toy.STAGE_2} if size else None}
    Trainer(model, loader, toy.sgd(model), n_epochs=3, callbacks=[EditsSampler()], **options).run()
    return toy.weights_of(model)


@pytest.mark.slow
def test_a_callback_edits_its_sampler_and_its_collate_function(ranks):
    toy.assert_close(ranks.run(2, train_with_edits, 2)[1], train_with_edits(None))

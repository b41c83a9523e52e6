"""A model and its optimizer that train on in plain PyTorch after their Trainer is closed."""

import gc
import io
import weakref
from functools import partial

import pytest
import torch

from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import Job

DATA = toy.samples(24)


def train_plainly(model, optimizer, batches, accumulation=1, done=0):
    for number, indices in enumerate(batches, done + 1):
        batch = {key: value.to(model.scale.device) for key, value in toy.collate(DATA, indices).items()}
        (toy.toy_loss(model, batch) / accumulation).backward()
        if number % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()


@reusable
def close_and_go_on(job):
    trainer = job.new_trainer()
    trainer.run()
    model, optimizer, engine = trainer.model, trainer.optimizers, weakref.ref(trainer.driver.model)
    trainer.driver.close()
    trainer.driver.close()
    gc.collect()
    assert engine() is None and trainer.driver.model is model
    with pytest.raises(RuntimeError, match="was closed"):
        trainer.save_model("nowhere")
    assert not [name for each in (*model.modules(), *model.parameters()) for name in vars(each) if "ds_" in name]
    assert model.scale.device == trainer.driver.model_device
    torch.save((model, optimizer), io.BytesIO())
    train_plainly(model, optimizer, toy.chunks(range(16), 4), 4, done=6)
    return toy.weights_of(model)


def check_closing(ranks, size, strategy, model):
    """The Trainer stops halfway through an accumulation."""
    settings = {"optimizer": toy.adamw, "trainer": {"accumulation_steps": 4}, "n_epochs": 1}
    job = Job(strategy=strategy, model=model, **settings)
    job.loader = partial(toy.in_order, batch_size=4 // size)
    plain = job.new_model()
    optimizer = toy.adamw(plain)
    train_plainly(plain, optimizer, toy.chunks(range(24), 4) + toy.chunks(range(16), 4), 4)
    for weights in ranks.run(size, close_and_go_on, job):
        toy.assert_close(weights, toy.weights_of(plain))

"""One fine-tuning script, for ranks that split or compile its model and for the reference."""

import os
from dataclasses import dataclass

import torch
from fastNLP import Callback, TorchGradClipCallback, Trainer
from torch.utils.data import DataLoader

from fastnlp_ds import lm
from tests.support import lm as tiny
from tests.support import reference, toy
from tests.support.pool import reusable

SEQUENCE, TENSOR = {"sequence_parallel": 2}, {"tensor_parallel": 2}
SPLITS = {"sequence": SEQUENCE, "tensor": TENSOR}
STEP = 4  # rows


def spread(strategy, size=2, **options):
    return {"strategy": strategy, "expert_parallel": size} | options


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, eps=1e-3)


def clipping():
    return [TorchGradClipCallback(clip_value=1.0, clip_type="norm")]


@dataclass
class Script:
    """Steps of four rows in two micro-batches, clipped. The last batch is short, and one row has no label."""

    build: object = tiny.tied
    collate: object = lm.pack
    wrapper: object = lm.CausalLM
    optimizer: object = tiny.sgd
    callbacks: object = clipping
    num_rows: int = 11
    accumulation: int = 2
    plain: object = tiny.Plain

    @property
    def rows(self):
        return tiny.rows(self.num_rows, pairs=self.wrapper is lm.DPO)

    def trainer_for(self, options, model=None, **arguments):
        if options.get("precision", "").startswith("fp16"):
            toy.simulate_fp16()
        size = options.get("sequence_parallel", 1) * options.get("tensor_parallel", 1)
        rows_of_all = STEP * size // int(os.environ["WORLD_SIZE"])
        accumulation = min(self.accumulation, rows_of_all)
        model = self.wrapper(tiny.seeded(self.build)) if model is None else model
        loader = DataLoader(self.rows, rows_of_all // accumulation, collate_fn=self.collate)
        usual = {"driver": "torch", "n_epochs": 1, "progress_bar": None, "callbacks": self.callbacks()}
        arguments = usual | {"accumulation_steps": accumulation} | arguments
        return Trainer(model, loader, self.optimizer(model), deepspeed_kwargs=options, **arguments)

    def reference(self, n_epochs=1):
        """The model after the same steps on its own padded forward."""
        model = tiny.seeded(self.build)
        plain = tiny.PlainDPO(model, tiny.seeded(self.build)) if self.wrapper is lm.DPO else self.plain(model)
        loader = DataLoader(self.rows, STEP, collate_fn=tiny.padded)
        reference.run(plain, self.optimizer(plain), loader, self.callbacks(), n_epochs=n_epochs)
        return model

    def assert_ends_at(self, results, tolerance=1e-5, n_epochs=1):
        first, expected = toy.weights_of(tiny.seeded(self.build)), toy.weights_of(self.reference(n_epochs))
        assert max((expected[name] - first[name]).abs().max() for name in first) > 20 * tolerance
        for weights in results:
            toy.assert_close(weights, expected, tolerance)


def whole_weights(trainer):
    with trainer.driver.weights():
        return {name: p.detach().float().cpu().clone() for name, p in trainer.model.model.named_parameters()}


def train(script, options):
    trainer = script.trainer_for(options)
    trainer.run()
    return whole_weights(trainer)


class Saving(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer):
        if trainer.global_forward_batches == trainer.accumulation_steps:
            trainer.save_checkpoint(self.folder)


@reusable
def save(script, options, folder):
    script.trainer_for(options, callbacks=[*script.callbacks(), Saving(folder)]).run()


@reusable
def resume(script, options, folder):
    trainer = script.trainer_for(options, script.wrapper(tiny.seeded(script.build, 5)))
    trainer.run(resume_from=folder)
    return whole_weights(trainer)


def assert_near_in_16_bits(script, weights):
    before, after = (toy.weights_of(model) for model in (tiny.seeded(script.build), script.reference()))
    before, after, found = (torch.cat([w.flatten() for w in each.values()]) for each in (before, after, weights))
    assert (found - after).norm() < 0.1 * (after - before).norm() + 2 * (after.bfloat16().float() - after).norm()

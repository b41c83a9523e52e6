"""Toy models that are less plain than `Toy`, with the callbacks and data that go with them."""

import torch
from fastNLP import Callback
from torch import nn
from torch.nn import functional

from tests.support import toy
from tests.support.toy import Toy


class PartlyFrozen(Toy):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = nn.Embedding(self.embedding.num_embeddings, 5).requires_grad_(False)

    def forward(self, words, x):
        return super().forward(words, x + self.table(words).mean(1))


class Tangled(Toy):
    """A tied weight, a frozen layer, an unused one, a weight read outside its module, and a random buffer."""

    def __init__(self, rows=23):
        super().__init__(rows)
        self.first, self.second = nn.Linear(13, 13), nn.Linear(13, 13)
        self.second.weight = self.first.weight
        self.attention = nn.MultiheadAttention(13, 1)
        self.hidden.requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.register_buffer("offset", torch.randn(13))

    def forward(self, words, x):
        features = self.second(torch.tanh(self.first(self.features(words, x)))) + self.offset
        return self.head(features + self.attention(features[None], features[None], features[None])[0][0])


class TwoTasks(Toy):
    """Its heads take turns, each for `turn` batches, and one layer is never used."""

    def __init__(self, turn, by_tokens=False):
        super().__init__()
        self.by_tokens = by_tokens
        self.other_head, self.unused, self.turn, self.batch = nn.Linear(13, 3), nn.Linear(2, 2), turn, 0

    def train_step(self, index, words, x, target):
        scores = (self.other_head if self.batch // self.turn % 2 else self.head)(self.features(words, x))
        if self.by_tokens:
            return toy.tagging_loss(scores, 6 + 5 * index + index % 4, words)  # each sample has a label
        return {"loss": functional.cross_entropy(scores, target)}


class Change(Callback):
    def __init__(self, changes, by_steps=False):
        self.changes, self.by_steps = changes, by_steps

    def on_train_batch_begin(self, trainer, batch, indices):
        trainer.model.batch = trainer.global_forward_batches // (trainer.accumulation_steps if self.by_steps else 1)
        for _, part, trains in (change for change in self.changes if change[0] == trainer.model.batch):
            module, optimizers = getattr(trainer.model, part), trainer.driver.optimizers
            module.requires_grad_(trains)
            if not any(p is module.weight for each in optimizers for g in each.param_groups for p in g["params"]):
                optimizers[-1].add_param_group({"params": module.parameters(), "lr": 0.02})


def frozen_backbone(kind=Toy, **kwargs):
    model = kind(**kwargs).requires_grad_(False)
    model.head.requires_grad_()
    return model


class ThawAll(Callback):
    def on_train_batch_end(self, trainer):
        trainer.model.requires_grad_()


def thaw_all(optimizer):
    return [ThawAll()]

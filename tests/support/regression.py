"""A model whose fp32 inputs and buffers meet its 16-bit weights."""

import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support import toy
from tests.support.pool import reusable


class Regressor(nn.Module):
    """Float inputs and buffers meet its weights in every way. None of the buffers' names says what it is for."""

    def __init__(self):
        super().__init__()
        self.norm, self.lstm, self.out = nn.BatchNorm1d(5), nn.LSTM(5, 5), nn.Linear(5, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)) for _ in range(2))
        self.mix = nn.Parameter(torch.eye(5))
        self.register_buffer("frequent", torch.eye(5))
        self.register_buffer("angles", torch.full((5,), 1.001))
        self.register_buffer("average", torch.zeros(5))

    def forward(self, x):
        self.phases = (self.angles[None, :, None] @ x.new_full((1, 1, 1), 1000.0)).detach()
        hidden = self.norm(x @ self.mix + 300)
        hidden[:, :1] = x[:, :1]
        for block in self.blocks:
            hidden = block(hidden + self.angles)
        self.average.lerp_(hidden.detach().mean(0), 0.001)
        start = torch.zeros(1, len(x), 5, dtype=x.dtype, device=x.device)
        hidden = torch.eye(len(x), dtype=x.dtype, device=x.device) @ self.blocks[0](hidden)
        name = next(iter(inspect.signature(self.lstm.forward).parameters))  # torch_npu gives the input another
        hidden = self.lstm(**{name: (hidden @ self.frequent * x)[None]}, hx=(start, start))[0][0]
        return self.out(hidden)[:, 0]

    def train_step(self, x, price):
        scores = self(x)
        self.errors = functional.l1_loss(0 * scores, price).item(), torch.dot(price, 0 * scores + 1).item() / len(x)
        assert (price - 0 * scores).mean() == 1234.5
        chance = functional.binary_cross_entropy(scores.sigmoid(), price / 2000)
        return {"loss": functional.mse_loss(scores, price - 1234) + chance}

    def evaluate_step(self, x, price):
        return {"pred": self(x), "price": price}


def priced(samples):
    return toy.in_order([sample | {"price": torch.tensor(1234.5)} for sample in samples], 4)


@reusable
def train_regressor(job):
    trainer = job.new_trainer()
    trainer.run()
    model = trainer.model
    assert model.errors == (1234.5, 1234.5) and model.out.weight.element_size() == 2
    assert model.phases.flatten().tolist() == pytest.approx([1001] * 5)
    assert model.norm.running_mean.dtype == torch.float32 and model.average.abs().min() > 0
    assert (model.norm.running_mean - 300 * (1 - 0.9**6)).abs().max() < 0.5
    assert type(pickle.loads(pickle.dumps(model.angles.cpu()))) is torch.Tensor
    for row in trainer.driver.predict(priced(toy.samples(3))):
        assert row["price"] == 1234.5 and type(row["price"]) is type(row["pred"]) is torch.Tensor

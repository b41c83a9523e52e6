"""A few steps through the Trainer, beside the same steps in plain PyTorch on the host."""

import copy
import io
from typing import Any

import torch
from fastNLP import TorchGradClipCallback, Trainer
from torch import nn
from torch.utils.data import DataLoader

from fastnlp_ds.distributed import collectives

TIMEOUT = 120.0
TOLERANCE = 1e-5
_GLOBAL_BATCH = 8


class _Model(nn.Module):
    """A small classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 3))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(x), target)}


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)  # Adam would hide a gradient that is scaled


def distance_from_pytorch(strategy: str, kind: str, devices: list[int]) -> float:
    """The largest difference in any weight, on any rank."""
    torch.manual_seed(0)
    model = _Model()
    plain = copy.deepcopy(model)
    optimizer = _optimizer(model)
    samples: Any = [{"x": x, "target": x[:3].argmax()} for x in torch.randn(6 * _GLOBAL_BATCH, 7)]
    trainer = Trainer(
        model,
        DataLoader(samples, _GLOBAL_BATCH // 2 // len(devices)),
        optimizer,
        driver="torch",
        device=devices,
        deepspeed_kwargs={"strategy": strategy, "accelerator": kind, "timeout": TIMEOUT},
        accumulation_steps=2,
        n_epochs=1,
        callbacks=[TorchGradClipCallback(0.8)],
        progress_bar=None,
    )
    trainer.run()
    saved = io.BytesIO()
    trainer.driver.save_model(saved)

    optimizer = _optimizer(plain)
    for batch in DataLoader(samples, _GLOBAL_BATCH):
        optimizer.zero_grad()
        plain(**batch)["loss"].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.8)
        optimizer.step()
    weights = torch.load(io.BytesIO(saved.getvalue()))
    errors = torch.stack([(weights[name] - expected).abs().max() for name, expected in plain.state_dict().items()])
    return float(torch.stack(collectives.gather(errors)).max())

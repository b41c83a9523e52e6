"""Random draws for a trial: no dropout, and otherwise numbers that a row gets alike in any batch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

DROPOUTS = {"dropout", "dropout_", "alpha_dropout", "feature_alpha_dropout", "dropout1d", "dropout2d", "dropout3d"}
ELEMENTWISE = {"rand", "randn", "randint", "bernoulli", "rand_like", "randn_like", "randint_like"}
ELEMENTWISE |= {"uniform_", "normal_", "bernoulli_"}
_IRRATIONAL = (0.0618033989, 0.4142135624, 0.7320508076, 0.2360679775)


def switch_off_dropout(modules: Iterable[nn.Module]) -> None:
    """Set the modules' rates of dropout to 0. They stay in training mode, on which a loss may depend."""
    for module in modules:
        own = vars(module)
        is_dropout = isinstance(module, nn.modules.dropout._DropoutNd)
        for name, value in own.items():
            if type(value) is float and ("dropout" in name or (is_dropout and name == "p")):
                own[name] = 0.0


def fixed(
    name: str, drawn: torch.Tensor, args: Any, kwargs: dict[str, Any], share: float | None = None
) -> torch.Tensor:
    """Overwrite what one of the ELEMENTWISE functions has drawn, perhaps with that `share` of its range."""
    uniform = (_uniform(drawn.shape) if share is None else torch.tensor(share, device="cpu")).to(drawn.device)
    numbers = [arg for arg in args if isinstance(arg, int | float)]
    if name.startswith("bernoulli"):
        given = [*args[1:], kwargs.get("p", 0.5 if name == "bernoulli_" else args[0])]
        values = uniform < given[0]
    elif name.startswith("randint"):
        bounds = [
            *([kwargs["low"]] if "low" in kwargs else []),
            *numbers,
            *([kwargs["high"]] if "high" in kwargs else []),
        ]
        low, high = [0, *bounds][-2:]
        values = (low + uniform * (high - low)).floor()
    elif name == "uniform_":
        low, high = numbers + [kwargs.get("from", 0.0), kwargs.get("to", 1.0)][len(numbers) :]
        values = low + uniform * (high - low)
    elif name == "normal_":
        mean, deviation = numbers + [kwargs.get("mean", 0.0), kwargs.get("std", 1.0)][len(numbers) :]
        values = mean + deviation * (uniform - 0.5) * 12**0.5
    else:
        values = (uniform - 0.5) * 12**0.5 if name.startswith("randn") else uniform
    drawn.detach().copy_(values)
    return drawn


def _uniform(shape: torch.Size) -> torch.Tensor:
    """Numbers between 0 and 1, which depend on every index but the first. They start low, so that a mask has some."""
    total = torch.full((), 0.01, dtype=torch.float64, device="cpu")
    for dim, size in enumerate(shape[1:]):
        squares = torch.arange(size, dtype=torch.float64, device="cpu").square()
        total = total[..., None] + _IRRATIONAL[dim % len(_IRRATIONAL)] * squares
    return total.frac().float()

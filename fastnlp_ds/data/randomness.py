"""The state of every global random generator: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .. import accelerator

RandomState = dict[str, Any]


def capture(device: torch.device | None) -> RandomState:
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": accelerator.generator_states(device)}


def restore(state: RandomState, device: torch.device | None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    accelerator.set_generator_states(state["torch"], device)


@contextmanager
def preserved(device: torch.device | None) -> Iterator[None]:
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with preserved(None):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed % 2**63)
        yield

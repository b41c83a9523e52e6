"""The state of every global random generator: Python's, NumPy's and torch's."""

import random
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from fastnlp_ds.devices import accelerator
from fastnlp_ds.devices.accelerator import CPU

RandomState = dict[str, Any]


def capture(device: torch.device | None) -> RandomState:
    """The state of the global generators, and of the device's."""
    return {"python": random.getstate(), "numpy": np.random.get_state(), "torch": generator_states(device)}


def restore(state: RandomState, device: torch.device | None) -> None:
    """Put the generators into a captured state."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    _set_generator_states(state["torch"], device)


@contextmanager
def preserved(device: torch.device | None) -> Iterator[None]:
    """Undo a block's draws when it ends."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


@contextmanager
def apart(device: torch.device, rank: int) -> Iterator[None]:
    """Give ranks that share torch's generators draws of their own in a block. Afterwards they share them again."""
    shared = generator_states(device)
    torch.manual_seed(xxhash.xxh3_64_intdigest(shared[accelerator.CPU].numpy().data, seed=rank) >> 1)
    seeded = generator_states(device)
    try:
        yield
    finally:
        has_drawn = not all(map(torch.equal, seeded.values(), generator_states(device).values()))
        _set_generator_states(shared, device)
        if has_drawn:  # so that the next block gets another seed
            torch.rand((), device=accelerator.CPU)


def next_seed() -> int:
    """A seed that is drawn from torch's generator for the host."""
    with torch._C.DisableTorchFunction():
        return int(torch.randint(2**62, (), device=CPU))


@contextmanager
def reseeded(device: torch.device, numbers: tuple[int, ...], *, but: Container[str]) -> Iterator[None]:
    """Seed the generators from several numbers for a block, and then put them back. `but` names any to leave alone."""
    python, numpy, pytorch = mixed(numbers)
    with ExitStack() as stack:
        if "python" not in but:
            stack.callback(random.setstate, random.getstate())
            random.seed(python)
        if "numpy" not in but:
            stack.callback(np.random.set_state, np.random.get_state())
            np.random.seed(numpy)
        if CPU not in but:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(pytorch)
        if device.type != CPU:
            cards = getattr(torch, device.type)
            stack.callback(cards.set_rng_state, cards.get_rng_state(device), device)
            cards.manual_seed(pytorch << 32 | numpy >> 1)
        yield


def seed_from(*numbers: int) -> None:
    """Seed the host's generators from several numbers."""
    _seed_each(*mixed(numbers))


def mixed(numbers: tuple[int, ...]) -> list[int]:
    """A seed for each of the host's three generators."""
    return list(map(int, np.random.SeedSequence([number % 2**64 for number in numbers]).generate_state(3)))


def _seed_each(python: int, numpy: int, pytorch: int) -> None:
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(pytorch)


class Generators:
    """A state of the host's generators that is kept apart. `seeds` are those of Python's, NumPy's and torch's."""

    def __init__(self, seeds: Sequence[int]) -> None:
        with preserved(None):
            _seed_each(*seeds)
            self.state = capture(None)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have a block draw from this state."""
        with preserved(None):
            restore(self.state, None)
            yield
            self.state = capture(None)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block on seeded generators, and undo its draws."""
    with preserved(None):
        _seed_each(seed, seed % 2**32, seed % 2**63)
        yield


def generator_states(device: torch.device | None) -> dict[str, torch.Tensor]:
    """The state of torch's generator for the host and for `device`, by kind."""
    states = {CPU: torch.get_rng_state()}
    if device is not None and device.type != CPU:
        states[device.type] = getattr(torch, device.type).get_rng_state(device)
    return states


def _set_generator_states(states: dict[str, torch.Tensor], device: torch.device | None) -> None:
    """Restore what `generator_states` returned."""
    torch.set_rng_state(states[CPU])
    if device is not None and device.type != CPU and device.type in states:
        getattr(torch, device.type).set_rng_state(states[device.type], device)

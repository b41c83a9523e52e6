"""Giving the ranks that rank 0 starts its draws from torch's generator, up to their first Trainer.

They run the script again. An unseeded `random_split`, and all that the script derives from it, then comes out alike.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastnlp_ds import overrides

_VARIABLE = "FASTNLP_DS_FIRST_DRAWS"


class FirstDraws:
    """Is made as the script's imports run. It notes the generator's state, or takes over rank 0's."""

    def __init__(self) -> None:
        self._own = torch.Generator().set_state(torch.get_rng_state())
        if inherited := os.environ.pop(_VARIABLE, ""):
            torch.set_rng_state(torch.tensor(list(bytes.fromhex(inherited)), dtype=torch.uint8))
        self._inherited_seed = None if torch.initial_seed() == self._own.initial_seed() else torch.initial_seed()

    @contextmanager
    def handed_on(self, *, is_wanted: bool) -> Iterator[None]:
        """A block in which ranks may be started. Afterwards each has draws of its own, unless the script seeded."""
        state = bytes(self._own.get_state().tolist()).hex()
        with overrides.variable(_VARIABLE, state if is_wanted else ""):
            yield
        if torch.initial_seed() == self._inherited_seed:
            torch.set_rng_state(self._own.get_state())
        self._inherited_seed = None


OWN = FirstDraws()

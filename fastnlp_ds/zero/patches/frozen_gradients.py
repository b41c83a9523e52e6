"""DeepSpeed reduces by `requires_grad`, as that is at the time.

It drops what a parameter got before it was frozen, and sends one that only some ranks have unfrozen so far.
"""

from typing import Any

from torch import nn

from fastnlp_ds.zero import attributes


def reduce_those_trained(owner: Any, name: str, is_trained: dict[nn.Parameter, bool]) -> None:
    """Have a method go by `is_trained` instead."""
    original = getattr(owner, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        with attributes.requiring_grad(is_trained):
            return original(*args, **kwargs)

    setattr(owner, name, run)

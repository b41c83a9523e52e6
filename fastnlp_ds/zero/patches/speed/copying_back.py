"""Stage 0 copies each gradient out of a reduced bucket by itself."""

from typing import Any

import torch


def copy_back_at_once(engine: Any) -> None:
    """Copy all in one operator."""

    def reduce(gradients: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        reduced = engine.allreduce_bucket(gradients, *args, **kwargs)
        torch._foreach_copy_(gradients, engine.unflatten(reduced, gradients))

    engine.allreduce_and_copy = reduce

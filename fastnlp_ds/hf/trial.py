"""Trying a shortcut on a few tokens, against the model's own forward."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fastnlp_ds.devices import randomness
from fastnlp_ds.devices.accelerator import Accelerator

LAZY_HOOKS = "_output_capturing_hooks_installed"
"""The attribute that a model sets as its first pass adds some hooks. Were it undone, they would be added twice."""


def few_tokens(model: Any, count: int, device: torch.device) -> torch.Tensor:
    """One row of token ids, which spares the first few, as those are often special."""
    return (5 + 3 * torch.arange(count, device=device)[None]) % int(model.config.get_text_config().vocab_size)


@contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    """A block without gradients, whose random draws are undone."""
    try:
        with torch.no_grad(), randomness.preserved(device):
            yield
    finally:
        torch.clear_autocast_cache()  # torch 2.9 would keep the weights that it has cast for the real pass


def attempt(run: Callable[[], torch.Tensor]) -> torch.Tensor | str:
    """The result, or the text of an error that only shows that the model cannot be run so."""
    try:
        return run()
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def rounds_coarsely(dtypes: Iterable[torch.dtype | None], device: torch.device) -> bool:
    """Whether a pass in these types has fewer digits than fp32, so that a trial must allow more."""
    return not {torch.float16, torch.bfloat16}.isdisjoint(dtypes) or Accelerator(device.type).rounds_fp32_products()

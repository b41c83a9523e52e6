"""Refusing edits that code around an optimizer's step would make to one rank's part alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from fastnlp_ds.authorship import OURS


def _marks(tensors: Iterable[torch.Tensor | None]) -> str:
    """Something that an edit changes. One through `.data` leaves the version as it is."""
    return repr([t if t is None else (t._version, t.detach().norm().item()) for t in tensors])


def _is_hooked(optimizer: Optimizer) -> bool:
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return False
    step: Any = optimizer.step
    while getattr(step, "__func__", step) is not type(optimizer).step:
        package = getattr(step, "__globals__", {}).get("__name__", "").partition(".")[0]
        if package not in ("torch", OURS):  # a scheduler wraps it too
            return True
        step = step.__wrapped__
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


@contextmanager
def hooks_only_read(optimizer: Optimizer) -> Iterator[None]:
    """Surround a step on part of the parameters. Raise if a hook, or a function put in place of `step`, edits them."""
    if not _is_hooked(optimizer):
        yield
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    seen: list[str] = []

    def look(*_: Any) -> None:
        seen.append(_marks([*parameters, *(parameter.grad for parameter in parameters)]))

    look()
    with optimizer.register_step_pre_hook(look), optimizer.register_step_post_hook(look) as after:
        optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)  # type: ignore[attr-defined]
        yield
    look()
    if seen[0] != seen[1] or seen[-2] != seen[-1]:
        raise RuntimeError(
            f"A hook or wrapper around {type(optimizer).__name__}.step edits gradients or weights, and sees only this "
            f"rank's part of them. Edit in a callback, under trainer.driver.gradients() or weights(write=True), or "
            f"set `optimizer.mixes_parameters = True` before you build the Trainer."
        )

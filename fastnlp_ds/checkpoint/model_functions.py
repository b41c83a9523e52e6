"""The user's `model_save_fn` and `model_load_fn`, called with the whole model."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ..distributed import collectives, consistency
from ..training.access.user_code import EVERYTHING
from ..training.runtime import Runtime
from ..training.weight_blocks import whole_model
from . import claims, folders
from .pretrained import plan_write
from .staging import Stage, staged


def call_save_function(runtime: Runtime, function: Callable[[Any], Any], folder: str | os.PathLike[str]) -> None:
    """Call the user's `model_save_fn` on rank 0, with the whole model. Its files appear once it returns. Collective."""
    with ExitStack() as stack:

        def call() -> Stage | None:
            if runtime.mesh.rank:
                return None
            stage = stack.enter_context(staged(Path(folder), _bytes_of_a_save(runtime)))
            claims.OWN.claim(Path(folder))
            with collectives.as_if_alone("model_save_fn"):
                function(str(stage.path) if isinstance(folder, str) else stage.path)
            return stage

        stack.enter_context(runtime.access.paused("the saving of a model", EVERYTHING))
        with whole_model(runtime):
            before = set(runtime.zero.state.edited())
            stage = collectives.together(call)
            _follow_rank_zero(runtime, before)
        _publish(runtime, Path(folder), stage)


def _bytes_of_a_save(runtime: Runtime) -> int:
    """As much as a function might replace: the weights in fp32, an optimizer's state, and small files."""
    return 16 * sum(parameter.numel() for parameter in runtime.model.parameters()) + 2**28


def _publish(runtime: Runtime, folder: Path, stage: Stage | None) -> None:
    """Move rank 0's files into the folder. If they hold a model in a known form, an older one gives way to it."""
    names = collectives.share(stage.written() if stage else [])
    is_model = any(name in names for form in folders.MODELS for name in form.entries)
    write = plan_write(runtime, folder, names) if is_model and not runtime.fault else None
    collectives.together(lambda: stage.publish() if stage else None)
    collectives.together(lambda: write.finish() if write else None)


def _follow_rank_zero(runtime: Runtime, edited_before: set[torch.nn.Parameter]) -> None:
    """The function may have changed the model, as merging an adapter does."""
    names = [name for name, _ in runtime.model.named_parameters()]
    has_edited = not edited_before.issuperset(runtime.zero.state.edited())
    differing, (any_edited,) = consistency.compare("the saving of a model", names, has_edited)
    if any_edited:
        runtime.zero.state.take_rank_zeros(p for p in runtime.zero.layout.parameters if p not in runtime.layers.tables)
    if differing:
        runtime.fault = "model_save_fn has changed the model's layers on rank 0 alone. Have it change a deep copy."


def call_load_function(runtime: Runtime, function: Callable[[Any], Any], folder: Any) -> None:
    """Call the user's `model_load_fn` with the whole model, and keep what it loads. Collective."""
    with runtime.access.paused("the loading of a model", EVERYTHING), whole_model(runtime, write=True):
        function(folder)

"""The user's `model_save_fn` and `model_load_fn`, called with the whole model."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ..distributed import collectives, consistency
from ..training.access.user_code import EVERYTHING
from ..training.runtime import Runtime
from ..training.weight_blocks import whole_model


def call_save_function(runtime: Runtime, function: Callable[[Any], Any], folder: str | os.PathLike[str]) -> None:
    """Call the user's `model_save_fn` on rank 0, with the whole model. Collective."""

    def call() -> None:
        if runtime.mesh.rank == 0:
            os.makedirs(folder, exist_ok=True)
            with collectives.as_if_alone():
                function(folder)

    with runtime.access.paused("the saving of a model", EVERYTHING), whole_model(runtime):
        before = set(runtime.zero.state.edited())
        collectives.together(call)
        _follow_rank_zero(runtime, before)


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

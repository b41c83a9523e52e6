"""The user's `model_save_fn` and `model_load_fn`, called with the whole model."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from fastnlp_ds.checkpoint import claims
from fastnlp_ds.checkpoint.models import folders, rollback, whole_writes
from fastnlp_ds.checkpoint.models.pretrained import plan_write
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.full_tensors.user_code import EVERYTHING
from fastnlp_ds.training.full_tensors.weight_blocks import whole_model
from fastnlp_ds.training.runtime import Runtime


def call_save_function(runtime: Runtime, function: Callable[[Any], Any], folder: str | os.PathLike[str]) -> None:
    """Call the user's `model_save_fn` on rank 0, with the whole model. A failure is undone. Collective."""
    path = Path(folder).absolute()
    with ExitStack() as stack:

        def call() -> list[str]:
            if runtime.mesh.rank:
                return []
            claims.claim_new(path)
            backup = stack.enter_context(rollback.on_failure(path, _bytes_of_a_save(runtime)))
            with collectives.as_if_alone("model_save_fn"), whole_writes.within(path):
                function(folder)
            return [file.name for file in backup.written() if file.parent == path.resolve()]

        with runtime.access.paused("the saving of a model", EVERYTHING):
            with whole_model(runtime):
                before = set(runtime.state.edited())
                names = collectives.share(collectives.together(call))
                _follow_rank_zero(runtime, before)
            is_model = any(name in names for form in folders.MODELS for name in form.entries)
            write = plan_write(runtime, path, names) if is_model and not runtime.fault else None
            stack.close()
            collectives.together(lambda: write.finish() if write else None)  # an older model gives way


def _bytes_of_a_save(runtime: Runtime) -> int:
    """As much as a function might replace: the weights in fp32, an optimizer's state, and small files."""
    return 16 * sum(parameter.numel() for parameter in runtime.model.parameters()) + 2**28


def _follow_rank_zero(runtime: Runtime, edited_before: set[torch.nn.Parameter]) -> None:
    """The function may have changed the model, as merging an adapter does."""
    names = [name for name, _ in runtime.model.named_parameters()]
    has_edited = not edited_before.issuperset(runtime.state.edited())
    differing, (any_edited,) = consistency.compare("the saving of a model", names, has_edited)
    if any_edited:
        runtime.state.take_rank_zeros(runtime.sharding.parameters)
    if differing:
        runtime.note_fault("model_save_fn has changed the model's layers on rank 0 alone. Have it change a deep copy.")


def call_load_function(runtime: Runtime, function: Callable[[Any], Any], folder: Any) -> None:
    """Call the user's `model_load_fn` with the whole model, and keep what it loads. Collective."""
    with runtime.access.paused("the loading of a model", EVERYTHING), whole_model(runtime, write=True):
        function(folder)

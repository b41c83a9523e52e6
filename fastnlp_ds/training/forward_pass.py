"""One forward pass through the engine, for training, evaluation or prediction."""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.full_tensors.sources import Kind
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime


def forward_pass(runtime: "Runtime", call: Call, batch: Any, own: Call | None = None) -> Any:
    """Run `call(batch)` in the engine, in the run's precision, and in step with the other ranks.

    :param own: the script's own function within `call`, for a trial.
    """
    runtime.check_health()
    access = runtime.access
    is_local = runtime.runs_alone
    with (
        access.paused(None if is_local and access.in_user_code else "a forward pass", [Kind.WEIGHT]),
        nullcontext() if is_local else runtime.supervisor.exchanging("a forward pass"),
    ):
        if runtime.step and torch.is_grad_enabled() and not collectives.alone():
            runtime.freezing.follow()  # which moves into a new engine if there is more to train
        run = functools.partial(runtime.zero.forward, runtime.prepared(call))
        outputs = runtime.cutter.forward(run, own or call, batch, with_all_ranks=True)
        runtime.layers.end_pass()
    return outputs

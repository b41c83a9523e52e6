"""Stage 3 waits for the card as it fetches weights: for each one that is offloaded, and on one rank for each module."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed import get_accelerator
from deepspeed.runtime.zero.partition_parameters import NoGatherCoalescedHandle, NoGatherHandle

from fastnlp_ds import overrides

_GATHER = "_PartitionedParameterCoordinator__all_gather_params_"


def fetch_without_waiting(zero: Any) -> None:
    """Leave the order to the streams. The host fills NVMe's buffers again, so with those it still waits."""
    if get_accelerator().is_synchronized_device() or zero.params_in_nvme_and_cpu:
        return
    for kind in (NoGatherHandle, NoGatherCoalescedHandle):
        if not hasattr(kind.wait, "waits_for_nvme_alone"):
            kind.wait = _without_waiting(kind.wait)
    if not zero.offload_param:
        return
    coordinator = zero.parameter_offload.get_param_coordinator()
    gather = getattr(coordinator, _GATHER)
    post_step = zero._post_step

    def fetch(parameters: Any, *args: Any, **kwargs: Any) -> None:
        with _copying_later(parameters):
            gather(parameters, *args, **kwargs)

    def fetch_persistent(*args: Any) -> None:
        with _copying_later(zero.persistent_parameters):
            post_step(*args)

    setattr(coordinator, _GATHER, fetch)
    zero._post_step = fetch_persistent


def _copying_later(parameters: Iterable[Any]) -> ExitStack:
    """A block in which their shards go to the card without blocking."""
    stack = ExitStack()
    for shard in (parameter.ds_tensor for parameter in parameters):
        later = functools.partial(torch.Tensor.to, shard, non_blocking=True)
        stack.enter_context(overrides.own_attribute(shard, "to", later))
    return stack


def _without_waiting(wait: Callable[..., None]) -> Callable[..., None]:
    """One rank's `wait` for a copy that is on the current stream, if there is any."""

    def run(handle: Any, **kwargs: Any) -> None:
        parameters = vars(handle).get("_NoGatherCoalescedHandle__params") or [handle._NoGatherHandle__param]
        is_ordered = all(parameter.nvme_swapper is None for parameter in parameters)
        with overrides.own_attribute(get_accelerator(), "resolves_data_dependency", lambda: is_ordered):
            wait(handle, **kwargs)

    vars(run)["waits_for_nvme_alone"] = True
    return run

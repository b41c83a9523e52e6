"""An Evaluator without `deepspeed_kwargs`, in a script whose ranks are running. fastNLP would start its DDP driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from fastNLP import TorchSingleDriver
from torch import nn

from fastnlp_ds.data.sharding import loaders
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job, in_user_code
from fastnlp_ds.distributed.one_rank import world_of_one
from fastnlp_ds.evaluation.metrics.collector import unaggregated
from fastnlp_ds.integration.driver import DeepSpeedDriver
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.forward import user_model


def driver_for(model: nn.Module, device: Any, arguments: dict[str, Any]) -> Any:
    """Our driver, on the job's devices, for a model that is in an engine, and otherwise a `OneProcessDriver`."""
    if needs_engine(model) and not (collectives.alone() and all(map(_is_left_whole, Runtime.holding(model)))):
        return DeepSpeedDriver(model, None, evaluating=True, **arguments)
    return OneProcessDriver(model, device, **arguments)


def _is_left_whole(runtime: Runtime) -> bool:
    return runtime.zero.is_retired and runtime.runs_alone and runtime.precision.dtype == torch.float32


def needs_engine(model: nn.Module) -> bool:
    """Whether the model is in an engine. A part of such a model needs none as long as it can run by itself."""
    holders = Runtime.holding(model)
    if any(holder.model is user_model(model) for holder in holders):
        return True
    return not (in_user_code() or all(holder.runs_alone for holder in holders))


class OneProcessDriver(TorchSingleDriver):  # type: ignore[misc]
    """Evaluates an ordinary model on all the data, on each rank that asks. Any card stands for this rank's own."""

    def __init__(self, model: nn.Module, device: Any, **kwargs: Any) -> None:
        assert Job.latest is not None
        if device is not None:
            device = torch.device(CPU) if str(device) == CPU else Job.latest.device
        super().__init__(model, device, **kwargs)

    def set_dist_repro_dataloader(self, dataloader: Any, dist: Any = None, reproducible: bool = False) -> Any:
        if any(loaders.is_share(dataloader, use) for use in (loaders.TRAINING, loaders.EVALUATION)):  # a Trainer's
            return loaders.for_one_process(dataloader)
        return super().set_dist_repro_dataloader(dataloader, dist, reproducible)

    @contextmanager
    def evaluates_alone(self, metrics: list[Any]) -> Iterator[None]:
        """A block in which these metrics, and the model, see no other rank."""
        with world_of_one("An Evaluator without deepspeed_kwargs"), unaggregated(metrics):
            yield

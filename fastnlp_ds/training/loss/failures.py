"""A step that fails on one rank's batch, though it would not on the big batch, as when that rank has no labels."""

import traceback
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds.distributed import consistency
from fastnlp_ds.training.loss.passes import Passes
from fastnlp_ds.zero.forward import Call

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_OF_THE_JOB = (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError, consistency.DifferentPlaces)


class Failures:
    """Holds back an error of `train_step` until the pass has ended, so that the ranks can try the big batch."""

    def __init__(self, runtime: "Runtime", passes: Passes) -> None:
        self._runtime = runtime
        self._passes = passes
        self.error: Exception | None = None
        self.usual_layer_calls = 0  # before a micro-batch's first backward pass

    def holding_back(self, call: Call, batch: Any) -> Any:
        """Run `train_step`. After an error that the other ranks can be told of, it has no outputs."""
        try:
            return call(batch)
        except Exception as error:
            if isinstance(error, _OF_THE_JOB) or not self._others_will_come(error):
                raise
            self.error = error
            return {}

    def _others_will_come(self, error: Exception) -> bool:
        """Whether they can end their passes without this rank. If layers exchange data, it must have run them all."""
        runtime = self._runtime
        record = self._passes.record
        if record is None:
            return False
        if not (runtime.zero.lockstep or runtime.layers or runtime.group.size > 1 or self._passes.is_pooling):
            return True
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_within_module = nn.Module._call_impl.__code__ in codes
        return 0 < record.num_layer_calls == self.usual_layer_calls and not is_within_module

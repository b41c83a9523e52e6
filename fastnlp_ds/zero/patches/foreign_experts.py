"""The engine honours groups of experts only if it finds a MoE layer of its own class."""

from contextlib import AbstractContextManager

from deepspeed.runtime import engine as deepspeed_engine
from fastNLP.core.drivers.torch_driver.utils import _DeepSpeedWrappingModel

from fastnlp_ds import overrides
from fastnlp_ds.nn.moe import MoE


class HoldingSlices(_DeepSpeedWrappingModel):  # type: ignore[misc]
    """The engine's module under tensor parallelism, where its slices pass for the weights of one expert."""

    num_experts = 1


def recognising_our_experts() -> AbstractContextManager[None]:
    """A block in which a new engine takes our layers for its own."""
    return overrides.attribute(deepspeed_engine, "MoE", (deepspeed_engine.MoE, MoE, HoldingSlices))

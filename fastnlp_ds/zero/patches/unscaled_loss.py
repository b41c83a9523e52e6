"""At stage 0, DeepSpeed divides fp16 gradients by the loss scale, and never multiplies the loss by it."""

from typing import Any

from deepspeed.runtime.base_optimizer import ZeROOptimizer


def engine_scales_loss(engine: Any) -> bool:
    """Whether the engine's `backward` multiplies the loss itself."""
    return isinstance(engine.optimizer, ZeROOptimizer) and bool(engine.fp16_enabled())

"""The lines that a new Trainer prints."""

from .. import messages
from ..config import memory
from ..config.resolve import precision_of
from . import auto_strategy
from .runtime import Runtime


def show(runtime: Runtime, strategy: str, batch_size: int | None) -> None:
    """Print the strategy, the global batch and the memory estimate."""
    config, job = runtime.config, runtime.job
    size = memory.measure(runtime.model, [{"params": group} for group in runtime.trained_groups()])
    need = memory.describe(auto_strategy.estimate(size, runtime.optimizer, config, job))
    ranks, steps = job.mesh.size, config["gradient_accumulation_steps"]
    batch = f"{batch_size * ranks * steps} = {batch_size}" if batch_size else "the dataloader's batch"
    messages.info(
        f"Strategy:     {strategy}, {ranks} rank(s) on {job.device.type}, {precision_of(config)}\n"
        f"Global batch: {batch} x {ranks} rank(s) x {steps} accumulation step(s)\n"
        f"Memory:       about {need} per rank, before activations"
    )

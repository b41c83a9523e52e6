"""The lines that a new Trainer prints."""

from .. import messages
from ..config import memory
from ..config.resolve import precision_of
from . import auto_strategy
from .runtime import Runtime


def show(runtime: Runtime, strategy: str, batch_size: int | None) -> None:
    """Print the strategy, the global batch and the memory estimate."""
    config, job, split = runtime.config, runtime.job, runtime.split
    size = memory.measure(
        runtime.model, [{"params": group} for group in runtime.trained_groups()], split.size if split.plan else 1
    )
    need = memory.describe(auto_strategy.estimate(size, runtime.optimizer, config, job))
    ranks, replicas, steps = job.mesh.size, runtime.group.replicas.size, config["gradient_accumulation_steps"]
    batch = f"{batch_size * replicas * steps} = {batch_size}" if batch_size else "the dataloader's batch"
    how = f", {split.name}" if split.size > 1 else ""
    who = f"{replicas} replica(s) of {split.size} ranks" if split.size > 1 else f"{ranks} rank(s)"
    messages.info(
        f"Strategy:     {strategy}, {ranks} rank(s) on {job.device.type}, {precision_of(config)}{how}\n"
        f"Global batch: {batch} x {who} x {steps} accumulation step(s)\n"
        f"Memory:       about {need} per rank, before activations"
    )

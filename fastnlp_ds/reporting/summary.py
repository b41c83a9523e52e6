"""The lines that a new Trainer prints."""

from collections.abc import Iterable

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.config import memory
from fastnlp_ds.config.resolve import Run, precision_of
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.training.setup import auto_strategy
from fastnlp_ds.zero.layout import layout_of


def show(runtime: Runtime, strategy: str, run: Run) -> None:
    """Print the strategy, the parameters, the global batch and the memory estimate."""
    config = runtime.config
    job = runtime.job
    split = runtime.split
    spread = runtime.layers.expert_parallel
    groups = [{"params": group} for group in runtime.trained_groups()]
    size = memory.measure(runtime.model, groups, split.size if split.plan else 1, spread)
    need = memory.describe(auto_strategy.estimate(size, runtime.optimizer, config, job))
    ranks = job.mesh.size
    replicas = runtime.group.replicas.size
    steps = config["gradient_accumulation_steps"]
    batch = "the dataloader's batch"
    if run.batch_size:
        whole = run.global_batch_size or run.batch_size * replicas
        batch = f"{whole * steps} = {'up to ' if whole % replicas else ''}{run.batch_size}"
    how = f", {split.name}" if split.size > 1 else f", expert_parallel={spread}" if spread else ""
    who = f"{replicas} replica(s) of {split.size} ranks" if split.size > 1 else f"{ranks} rank(s)"
    total = _count(runtime.model.parameters()) + size.table_numel
    stepped = {parameter for group in runtime.trained_groups() for parameter in group if parameter.requires_grad}
    trained = _count(stepped) + size.trained_table_numel
    messages.table(
        {
            "Strategy:": f"{strategy}, {ranks} rank(s) on {job.device.type}, {precision_of(config)}{how}",
            "Parameters:": f"{trained:,} trainable of {total:,}",
            "Global batch:": f"{batch} x {who} x {steps} accumulation step(s)",
            "Memory:": f"about {need} per rank, before activations",
        }
    )


def _count(parameters: Iterable[nn.Parameter]) -> int:
    """Their elements on all ranks, without the sharded tables."""
    return sum(layout.shape.numel() for layout in map(layout_of, parameters) if layout.is_in_engine)

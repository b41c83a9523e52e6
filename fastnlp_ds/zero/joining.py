"""Starting or joining the ranks, and setting DeepSpeed up on them."""

import functools

import deepspeed
from deepspeed.runtime.zero import (
    Init,
    stage3,
    stage_1_and_2,
)

from fastnlp_ds.distributed.job import Job
from fastnlp_ds.distributed.launch import launch
from fastnlp_ds.distributed.launch.placement import Placement
from fastnlp_ds.zero.parameters import on_plain_tensors
from fastnlp_ds.zero.patches import cpu_collectives, shared_memory, world_group
from fastnlp_ds.zero.patches.stage3 import (
    dataclass_outputs,
    global_linear,
    local_rank,
    lost_edits,
    new_parameters,
    unchecked_paths,
)
from fastnlp_ds.zero.stage3.gathering import leave_gathering_to_callbacks


def join(placement: Placement, timeout: float, output: str) -> Job:
    """The running job, which is started if there is none."""
    is_new = Job.current() is None
    job = launch.join(placement, timeout, output)
    if is_new:
        shared_memory.skip_shared_memory_operator()
        world_group.reuse_world_group(job.mesh.world.group)
        local_rank.correct_in_training(job)
        _patch_process()
        deepspeed.init_distributed(placement.accelerator.backend, dist_init_required=False)
        if placement.accelerator.on_cpu:
            cpu_collectives.tune_process()
    return job


@functools.cache
def _patch_process() -> None:
    dataclass_outputs.see_into_dataclasses()
    global_linear.limit_own_linear()
    lost_edits.keep_edits()
    new_parameters.pass_over_new_parameters()
    unchecked_paths.announce_named_weights()
    leave_gathering_to_callbacks()
    for owner, name in (
        (Init, "_partition"),
        (Init, "_all_gather"),
        (stage_1_and_2, "count_used_parameters_in_backward"),
        (stage3, "count_used_parameters_in_backward"),
    ):
        setattr(owner, name, on_plain_tensors(getattr(owner, name)))

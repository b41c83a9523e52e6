"""Stage 3 takes LOCAL_RANK for the index of its device, which is wrong for `device=[2, 5]`."""

from typing import Any

from deepspeed.runtime.zero import utils as zero_utils

from fastnlp_ds import overrides
from fastnlp_ds.distributed.job import Job


def device_as_local_rank(job: Job) -> Any:
    """Put the device's index into LOCAL_RANK for a block."""
    return overrides.variable("LOCAL_RANK", str(job.local_rank if job.device.index is None else job.device.index))


def correct_in_training(job: Job) -> None:
    """Do so in the functions that read it during training."""
    for name in ("assert_lst_len_same_as_other_ranks", "get_lst_from_rank0"):
        setattr(zero_utils, name, device_as_local_rank(job)(getattr(zero_utils, name)))

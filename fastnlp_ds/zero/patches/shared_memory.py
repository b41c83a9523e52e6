"""On the CPU, DeepSpeed compiles a shared-memory operator as it joins the ranks."""

import sys


def skip_shared_memory_operator() -> None:
    """Leave it out, since it needs a compiler and gains nothing."""
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None

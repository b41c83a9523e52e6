"""At stages 2 and 3, the host waits for the whole card where one stream only has to follow another.

That is at the end of each backward pass, and as stage 3 gathers its small weights after a step. Only such waits keep
stage 3's next gathering behind the step.
"""

from collections.abc import Callable
from typing import Any

from deepspeed import get_accelerator

from fastnlp_ds import overrides


def order_streams_at_stage_2(zero: Any) -> None:
    """Have the streams wait for each other. Offloaded gradients have events of their own for the host."""
    if zero.overlap_comm and not get_accelerator().is_synchronized_device():
        _join_instead(zero, "independent_gradient_partition_epilogue", get_accelerator(), zero.reduction_stream)


def order_streams_at_stage_3(zero: Any) -> None:
    """The same. The host still waits for offloaded gradients, since it reads them."""
    if get_accelerator().is_synchronized_device():
        return
    reducing = zero.reduce_and_partition_stream
    if not zero.offload_optimizer:
        _join_instead(zero, "independent_gradient_partition_epilogue", reducing, reducing)
    if not zero.params_in_nvme_and_cpu:  # whose buffers the host fills again
        _join_instead(zero, "_post_step", get_accelerator(), _gathering_stream(zero.parameter_offload))


def gather_after_writes(hooks: Any) -> None:
    """Keep stage 3's next gatherings behind all that the card has been given so far, such as a step."""
    if stream := _gathering_stream(hooks):
        stream.wait_stream(get_accelerator().current_stream())


def await_gathering(hooks: Any) -> None:
    """Keep what follows behind stage 3's fetches. On one rank, waiting for a prefetched weight's handle does not."""
    if stream := _gathering_stream(hooks):
        get_accelerator().current_stream().wait_stream(stream)


def _gathering_stream(hooks: Any) -> Any:
    return hooks._DeepSpeedZeRoOffload__allgather_stream


def _join_instead(zero: Any, name: str, waiter: Any, other: Any) -> None:
    """Within a method of `zero`, have `waiter.synchronize` join the current stream and the `other` one."""
    original: Callable[..., Any] = getattr(zero, name)

    def run(*args: Any, **kwargs: Any) -> Any:
        current = get_accelerator().current_stream()

        def join() -> None:
            current.wait_stream(other)
            other.wait_stream(current)

        with overrides.own_attribute(waiter, "synchronize", join):
            result = original(*args, **kwargs)
        other.wait_stream(current)  # also where it has had nothing to wait for
        return result

    setattr(zero, name, run)

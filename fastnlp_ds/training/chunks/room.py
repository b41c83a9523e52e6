"""The memory that is left for a pass's activations."""

from typing import TYPE_CHECKING

from fastnlp_ds.config.presets import strategy_of
from fastnlp_ds.zero.attributes import shape_of
from fastnlp_ds.zero.optimizer.state_view import own_state

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

USABLE_SHARE = 0.85  # the rest is for the allocator's gaps, and for the kernels' own buffers


def for_evaluation(runtime: "Runtime") -> int:
    """The bytes that this rank can take now."""
    return rounded_down(USABLE_SHARE * _free_bytes(runtime))


def for_training(runtime: "Runtime") -> int:
    """The same, less what is still to come: the optimizer's state, the gradients, and stage 3's gathered weights."""
    strategy = strategy_of(runtime.config)
    stage = runtime.zero.stage
    settings = runtime.config["zero_optimization"]
    parameters = list(runtime.model.parameters())
    width = runtime.precision.dtype.itemsize
    numel = sum(shape_of(parameter).numel() for parameter in parameters)
    trained = [shape_of(parameter).numel() for parameter in parameters if parameter.requires_grad]
    is_offloaded = strategy.offload_optimizer and not runtime.accelerator.on_cpu
    share = 0 if is_offloaded else sum(trained) / (1 if runtime.sharding.replicated else runtime.mesh.size)

    to_come = 2.0 * width * max(trained, default=0)  # a gradient, as it is added to an earlier chunk's
    if runtime.optimizer and not any(map(own_state, runtime.optimizer)):
        to_come += 4 * runtime.optimizer.size().num_states * share
    if stage.reducer.during_backward:
        to_come += 2 * width * min(settings.get("reduce_bucket_size", numel), sum(trained))
    if not stage.sharding.shards_weights:  # a parameter's gradient is only complete with the last chunk
        to_come += width * (sum(trained) + share * stage.reducer.during_backward)
    else:
        to_come += width * min(numel, settings.get("stage3_max_live_parameters", numel))
    return rounded_down(USABLE_SHARE * (_free_bytes(runtime) - to_come))


def _free_bytes(runtime: "Runtime") -> int:
    return runtime.accelerator.free_bytes(len(runtime.job.placement.devices))


def rounded_down(number: float, bits: int = 4) -> int:
    """A number cut to its first bits, so that runs whose free memory differs a little cut their batches alike."""
    whole = max(int(number), 1)
    dropped = max(whole.bit_length() - bits, 0)
    return whole >> dropped << dropped

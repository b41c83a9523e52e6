"""Adding the cause and the fix to errors of torch and DeepSpeed that come from the strategy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fastnlp_ds import messages
from fastnlp_ds.config.presets import Config, strategy_of
from fastnlp_ds.config.resolve import precision_of
from fastnlp_ds.zero.stages import stage_of

_EMPTY_WEIGHT = re.compile(r"got \[0\]|tensor [ab] \(0\)|must be 2-D|vec \(0\)|torch\.Size\(\[0\]\)")
_MIXED_TYPES = re.compile(r"(?=.*\bfloat\b)(?=.*(bfloat16|half))", re.IGNORECASE | re.DOTALL)
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory", re.IGNORECASE)


@contextmanager
def explained(config: Config) -> Iterator[None]:
    """Explain any RuntimeError that leaves a block."""
    try:
        yield
    except RuntimeError as error:
        explain(error, config)
        raise


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that a card's memory has run out, or the host's."""
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def explain(error: BaseException, config: Config) -> None:
    """Add a note to the error, once, if its cause is known."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    note = None
    if is_out_of_memory(error):
        note = _what_to_try(config)
    elif stage_of(config).sharding.shards_weights and _EMPTY_WEIGHT.search(text):
        note = (
            "At ZeRO stage 3 a module's weights are gathered for backward when that reaches the module's output. Have "
            "it return whatever the loss uses, or use strategy 'deepspeed_stage_2'."
        )
    elif precision_of(config) in ("bf16", "fp16") and _MIXED_TYPES.search(text):
        note = (
            f"With 16-bit weights, float inputs and buffers stay in fp32, and this operation met both types. Cast the "
            f"fp32 one with .to(weight.dtype), or use precision '{precision_of(config)}-mixed'."
        )
    elif "aot_autograd does not currently support double backward" in text:
        note = "A compiled block has no second derivative, which create_graph=True asks for. Leave compile out."
    elif "Direct calls to tensor.backward()" in text or "backward() was called directly" in text:
        note = "Call trainer.backward(outputs) in place of loss.backward()."
    if note:
        messages.add_note(error, note)


def _what_to_try(config: Config) -> str:
    strategy = strategy_of(config)
    steps = ["a small 'micro_batch_size'", "'activation_checkpointing': True"]
    if precision_of(config) not in ("bf16", "fp16"):
        steps.append("'precision': 'bf16'")
    if strategy.offload_param != "nvme":
        leaner = "deepspeed_stage_3_offload_nvme" if strategy.offload_param else stage_of(config).leaner
        steps.append(f"'strategy': {leaner!r}")
    return (
        f"Memory ran out at ZeRO stage {strategy.stage}. Try, in this order: {'; '.join(steps)}; more devices. "
        f"A single row is never cut, nor is the code outside the model's backbones. Those need shorter rows, or fewer."
    )

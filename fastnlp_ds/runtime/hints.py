"""Errors out of torch and DeepSpeed whose cause is the strategy, which their own messages do not say."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from .. import messages
from ..config.presets import Config, strategy_of
from ..config.resolve import precision_of

_EMPTY_WEIGHT = re.compile(r"got \[0\]|tensor [ab] \(0\)|must be 2-D|vec \(0\)|torch\.Size\(\[0\]\)")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory", re.IGNORECASE)


@contextmanager
def explained(config: Config) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        explain(error, config)
        raise


def explain(error: BaseException, config: Config) -> None:
    """Adds a note to the error, once."""
    text, note = str(error) if isinstance(error, RuntimeError) else "", None
    if _NO_MEMORY.search(text):
        note = _what_to_try(config)
    elif strategy_of(config).stage == 3 and _EMPTY_WEIGHT.search(text):
        note = (
            "At ZeRO stage 3 a weight is empty outside its own module's forward and backward. A penalty on the weights "
            "or autograd.grad needs strategy 'deepspeed_stage_2'. Elsewhere, use `with trainer.driver.weights():`."
        )
    elif "Direct calls to tensor.backward()" in text or "backward() was called directly" in text:
        note = "Call trainer.backward(outputs) in place of loss.backward()."
    if note:
        messages.add_note(error, note)


def _what_to_try(config: Config) -> str:
    strategy = strategy_of(config)
    steps = ["a smaller batch with more accumulation_steps", "'activation_checkpointing': True"]
    if precision_of(config) == "fp32":
        steps.append("'precision': 'bf16'")
    if strategy.offload_param != "nvme":
        smaller = "2" if strategy.stage < 2 else "3" if strategy.stage == 2 else "3_offload"
        steps.append(f"'strategy': 'deepspeed_stage_{'3_offload_nvme' if strategy.offload_param else smaller}'")
    return f"Memory ran out at ZeRO stage {strategy.stage}. Try, in this order: {'; '.join(steps)}; more devices."

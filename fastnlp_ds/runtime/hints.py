"""Errors out of torch and DeepSpeed whose cause is the strategy, which their own messages do not say."""

import re

_EMPTY_WEIGHT = re.compile(r"got \[0\]|tensor [ab] \(0\)|must be 2-D|vec \(0\)|torch\.Size\(\[0\]\)")


def explain(error: BaseException, stage: int) -> None:
    """Adds a note to the error, once."""
    text, note = str(error), None
    if stage == 3 and isinstance(error, RuntimeError) and _EMPTY_WEIGHT.search(text):
        note = (
            "At ZeRO stage 3 a weight is empty outside its own module's forward and backward. A penalty on the weights "
            "or autograd.grad needs strategy 'deepspeed_stage_2'. Elsewhere, use `with trainer.driver.weights():`."
        )
    elif "Direct calls to tensor.backward()" in text or "backward() was called directly" in text:
        note = "Call trainer.backward(outputs) in place of loss.backward()."
    if note and note not in getattr(error, "__notes__", []):
        error.add_note(note)

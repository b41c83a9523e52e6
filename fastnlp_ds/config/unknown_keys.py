"""Keys of a config that nothing reads. DeepSpeed ignores them, so real files have many."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

_CHANGE_THE_RESULT = re.compile(
    r"(train_\w+|gradient_(accumulation_steps|clipping|allreduce_op))$"
    r"|(sequence_parallel_size|tensor_parallel|expert_parallel)$"
    r"|(optimizer|scheduler|fp16|bf16|bfloat16|torch_autocast|data_types)\b"
)
_OTHER_TOOLS_WORDS = re.compile(
    r"clip|(grad\w*|max)_norm|accum|grad_acc|^lr$|learning_rate|weight_decay|warm_?up|^(mixed_)?precision$|float_?16"
)
_NOT_FOR_TRAINING = re.compile(r"[_#/$]|(per_device_)?(eval|valid|test|inference|predict)|comment|description|notes?$")
_HARMLESS = {
    "gradient_checkpointing": "To recompute activations, pass deepspeed_kwargs={'activation_checkpointing': True}.",
    "dynamic_loss_scale": "The scale is dynamic when 'loss_scale' is 0.",
}


def judge(prefix: str, key: str, value: Any, section: Mapping[str, Any], root: Mapping[str, Any]) -> tuple[bool, str]:
    """Whether what a key probably means would change the result, and a sentence that says what that is."""
    if key in _HARMLESS or _NOT_FOR_TRAINING.match(key):
        return False, _HARMLESS.get(key, "")
    homes = [name for name, inner in root.items() if isinstance(inner, dict) and key in inner]
    if prefix == "bf16." and homes == ["fp16"]:
        return False, "Only fp16 has that."
    if key in root:
        meant = key
        hint = "It belongs at the top level."
    elif len(homes) == 1:
        meant = f"{homes[0]}.{key}"
        hint = f"It belongs under {homes[0]!r}."
    elif nearest := difflib.get_close_matches(key.lower(), section, 1, 0.7):
        meant = prefix + nearest[0]
        hint = f"Did you mean {nearest[0]!r}?"
    else:
        meant = ""
        hint = ""
    if _CHANGE_THE_RESULT.match(meant):
        return True, hint
    if isinstance(value, Mapping) and any(inner in root and _CHANGE_THE_RESULT.match(inner) for inner in value):
        return True, "The keys inside it belong at the top level."
    if not meant and (_OTHER_TOOLS_WORDS.search(key.lower()) or prefix in ("optimizer.", "scheduler.")):
        return True, (
            "State that in the Trainer's arguments, or in the config's 'bf16', 'fp16', 'gradient_clipping', "
            "'optimizer.params' or 'scheduler.params'."
        )
    return False, hint

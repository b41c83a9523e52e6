"""Keys of a config that nothing reads. DeepSpeed ignores them, so real files have many."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

_CHANGE_THE_RESULT = re.compile(
    r"(train_\w+|gradient_(accumulation_steps|clipping|allreduce_op)|sequence_parallel_size|tensor_parallel)$"
    r"|(optimizer|scheduler|fp16|bf16|bfloat16|torch_autocast|data_types)\b"
)
_OTHER_TOOLS_WORDS = re.compile(r"clip|grad\w*_norm|accumulat|^lr$|learning_rate|weight_decay|warm_?up|^precision$")


def judge(prefix: str, key: str, section: Mapping[str, Any], root: Mapping[str, Any]) -> tuple[bool, str]:
    """Whether what a key probably means would change the result, and a sentence that says what that is."""
    homes = [name for name, inner in root.items() if isinstance(inner, dict) and key in inner]
    if prefix == "bf16." and homes == ["fp16"]:
        return False, "Only fp16 has that."
    if key in root:
        meant, hint = key, "It belongs at the top level."
    elif len(homes) == 1:
        meant, hint = f"{homes[0]}.{key}", f"It belongs under {homes[0]!r}."
    elif nearest := difflib.get_close_matches(key.lower(), section, 1, 0.7):
        meant, hint = prefix + nearest[0], f"Did you mean {nearest[0]!r}?"
    else:
        meant, hint = "", ""
    if _CHANGE_THE_RESULT.match(meant):
        return True, hint
    if not meant and (_OTHER_TOOLS_WORDS.search(key.lower()) or prefix in ("optimizer.", "scheduler.")):
        return True, "Give it to the Trainer, or as 'gradient_clipping', 'optimizer.params' or 'scheduler.params'."
    return False, hint

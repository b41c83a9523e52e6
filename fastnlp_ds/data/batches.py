"""Batches that are mappings and no dicts, such as Transformers' BatchEncoding, which fastNLP does not look into."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def is_other_mapping(batch: Any) -> bool:
    """Whether this is such a batch."""
    return isinstance(batch, Mapping) and not isinstance(batch, dict)


def is_wanted_whole(batch: Mapping[str, Any], function: Callable[..., Any]) -> bool:
    """Whether the function takes the batch as one argument, which is how fastNLP would pass it, and not its fields."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    if required or any(p.kind is p.VAR_KEYWORD for p in parameters):
        return len(required) == 1 and required[0] not in batch
    return not any(p.name in batch for p in named)

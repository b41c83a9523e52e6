"""Keeping a model's cache of keys and values out of a block that is run twice, compiled or split."""

from typing import Any

import torch

from fastnlp_ds.authorship import package_of

_SKIPPED_BY = "fastnlp_ds_skipped_by"


def is_cache(value: Any) -> bool:
    """Whether this is a Transformers model's cache of keys and values."""
    return package_of(type(value)) == "transformers" and hasattr(value, "get_seq_length")


def without_caches(block: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """A block's arguments without the cache that a Transformers model makes even in training, unless it is in use."""
    caches = [value for value in (*args, *kwargs.values()) if is_cache(value)]
    if any(cache.get_seq_length() for cache in caches):
        return None
    for cache in caches:
        vars(cache).setdefault(_SKIPPED_BY, set()).add(id(block))
    return tuple(None if is_cache(v) else v for v in args), {k: None if is_cache(v) else v for k, v in kwargs.items()}


def check_caches(block: object, args: Any, kwargs: dict[str, Any], fix: str) -> None:
    """Raise if a later pass brings a block the cache that it has left empty. Backward may run it again."""
    skipped = (vars(value).get(_SKIPPED_BY, ()) for value in (*args, *kwargs.values()) if is_cache(value))
    if any(id(block) in each for each in skipped) and torch._C._current_graph_task_id() < 0:
        raise RuntimeError(f"This cache is empty, since the pass that returned it kept no keys and values. {fix}")

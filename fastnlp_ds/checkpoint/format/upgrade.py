"""Giving what an earlier release saved the entries that a save has now, so that no reader asks which release it was.

A new entry gets its default here. docs/checkpoint-format.md lists them.
"""

import copy
from typing import Any

_DEFAULTS: dict[str, Any] = {
    "manifest": {"number": None, "users_files": {}, "adapters": {}, "base": None, "left_out": None},
    "manifest/transformers": {"tied": None, "alone": False, "generation_config": None, "class": None, "rules": None},
    "optimizer": {"with_gradient": [], "numbers": [], "shared": [], "attributes": [], "freezing": None, "lacking": []},
    "optimizer/freezing": {"changes": []},
    "trainer/progress": {
        "epochs_begun": 0,
        "global_batch": None,
        "rows": None,
        "seed": None,
        "stated_settings": None,
        "streams": None,
        "unfinished_event": None,
    },
    "trainer/progress/data": {"draws": None, "repeats_weigh_nothing": False},
}


def upgrade(part: str, saved: Any) -> Any:
    """A checkpoint's "manifest", or the "optimizer" or "trainer" part of its state, with every entry."""
    if not isinstance(saved, dict):
        return saved
    sections = {key: upgrade(f"{part}/{key}", value) for key, value in saved.items() if f"{part}/{key}" in _DEFAULTS}
    return copy.deepcopy(_DEFAULTS.get(part, {})) | saved | sections

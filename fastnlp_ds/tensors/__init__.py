"""Helpers for tensors."""

from fastnlp_ds.tensors.containers import map_tensors, moved, tensors_in
from fastnlp_ds.tensors.edits import checksum, identity_of, is_aliased, is_raw, on_raw, raw
from fastnlp_ds.tensors.graphs import SavedTensor, nodes_behind, saving_hooks, uncompiled, without_mode

__all__ = [
    "SavedTensor",
    "checksum",
    "identity_of",
    "is_aliased",
    "is_raw",
    "map_tensors",
    "moved",
    "nodes_behind",
    "on_raw",
    "raw",
    "saving_hooks",
    "tensors_in",
    "uncompiled",
    "without_mode",
]

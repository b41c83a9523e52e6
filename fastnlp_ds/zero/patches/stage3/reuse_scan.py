"""To see when it next needs a weight, stage 3 scans the rest of the step for each module, in quadratic time."""

import bisect
import collections
import functools
import itertools
from typing import Any

from deepspeed.runtime.zero import (
    partitioned_param_coordinator,
)
from deepspeed.utils import z3_leaf_module
from torch import nn

from fastnlp_ds import overrides


def index_reuses(coordinator: Any) -> None:
    """Have it look that up in an index."""
    private = "_PartitionedParameterCoordinator__{}".format
    candidates, reach = (
        getattr(coordinator, private(name)) for name in ("params_to_release", "max_reuse_dist_in_numel")
    )

    @functools.cache
    def index(recurse: bool) -> tuple[list[int], dict[int, list[int]]]:
        """How many elements are used before each move of the step, and the moves that use each weight."""
        before = [0]
        moves = collections.defaultdict(list)
        for move, module in enumerate(getattr(coordinator, private("submodule_order"))):
            used = list(partitioned_param_coordinator.iter_params(module, recurse=recurse))
            before.append(before[-1] + sum(parameter.ds_numel for parameter in used))
            for parameter in used:
                moves[parameter.ds_id].append(move)
        return before, moves

    @functools.cache
    def to_release(module: nn.Module, move: int) -> frozenset[int]:
        before, moves = index(z3_leaf_module(module))

        def is_needed_soon(key: int) -> bool:
            at = bisect.bisect_left(moves[key], move)
            return at < len(moves[key]) and before[moves[key][at]] - before[move] < reach

        with overrides.attribute(coordinator, private("max_reuse_dist_in_numel"), 0):  # which skips its scan
            return frozenset(itertools.filterfalse(is_needed_soon, candidates(module, move)))

    setattr(coordinator, private("params_to_release"), to_release)
    for cached in (index, candidates):  # DeepSpeed clears the cache of `to_release` itself
        overrides.call_before(coordinator, "_clear_trace_structures", cached.cache_clear)

"""Keeping a copy, a pickle or a state dict of a model with spread layers from holding only one rank's part."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.distributed.job import in_user_code
from fastnlp_ds.nn import ShardedEmbedding
from fastnlp_ds.nn.spread import WHOLE_FIX
from fastnlp_ds.parallel.layers import SpreadLayers


def leave_out_ours(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Take what this package has attached to a module out of the attributes that a copy of it will get."""
    overrides.remove_forwards(attributes)
    if not attributes.get("_link"):
        return
    if not in_user_code():  # where experts and tables read whole
        raise _only_a_part("a copy or pickle of the model")
    del attributes["_link"]
    if isinstance(module, ShardedEmbedding):
        attributes.update(module._as_whole())


def guard_experts(model: nn.Module, layers: SpreadLayers) -> list[Callable[[], None]]:
    """Hook the `state_dict` of each module that has another rank's expert. Returns the functions that undo it."""
    absent = set(layers.experts.absent)
    holders = [module for module in model.modules() if not absent.isdisjoint(module.parameters(recurse=False))]
    return [module.register_state_dict_pre_hook(functools.partial(_refuse_part, layers)).remove for module in holders]


def _refuse_part(layers: SpreadLayers, module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not (keep_vars or layers.is_whole or in_user_code()):
        raise _only_a_part("state_dict()")


def _only_a_part(action: str) -> RuntimeError:
    return RuntimeError(
        f"Experts or tables are spread over the ranks, so {action} would hold only this rank's part. {WHOLE_FIX}"
    )

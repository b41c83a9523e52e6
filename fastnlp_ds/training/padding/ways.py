"""Finding the way in which a stack gives its real tokens the same states without the padding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastnlp_ds.distributed.consistency import DifferentPlaces
from fastnlp_ds.hf.stacks import Call, Stack
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.padding.filling import Filling
from fastnlp_ds.training.padding.packed import PackedPass
from fastnlp_ds.training.padding.tokens import Tokens
from fastnlp_ds.training.padding.unpadding import Plan, Way


def barest_plan(way: Way, tokens: Tokens) -> Plan:
    """The plan that leaves out the most, with each row in a group of its own."""
    return Plan(way, tokens, list(np.arange(len(tokens.real))[:, None]))


def find_way(
    stack: Stack, call: Call, tokens: Tokens, expected: Any, *, is_coarse: bool, with_rows: bool = False
) -> Way | None:
    """The first way whose states are the `expected` ones of the padded call, and `with_rows` its pooled ones too."""

    def compared(outputs: Any) -> list[torch.Tensor]:
        pooled = [each.float() for each in tensors_in(outputs) if each.ndim != 3]
        return _real_states(outputs, tokens) + (pooled if with_rows and tokens.real[:, 0].all() else [])

    wanted = compared(expected)

    def is_near(outputs: Any) -> bool:
        pairs = zip(compared(outputs), wanted, strict=True)
        return bool(wanted) and all(
            (own - big).norm() <= (0.05 if is_coarse else 2e-5) * big.norm() for own, big in pairs
        )

    def packs() -> bool:
        run = PackedPass(stack, call, tokens, barest_plan(Way.PACKED, tokens).groups, Filling())
        outputs = run.run()
        if not (is_near(outputs) and run.num_attentions >= run.num_layer_calls > 0):
            return False
        return not stack.has_users_code or _keeps_rows_apart(stack, call, tokens, outputs)

    def runs_in_groups() -> bool:
        is_blurred = is_coarse and stack.has_users_code  # rounding could hide that this reads the padding
        return not is_blurred and is_near(barest_plan(Way.GROUPS, tokens).run(stack, call, Filling()))

    if stack.can_pack and _holds(packs):
        return Way.PACKED
    return Way.GROUPS if _holds(runs_in_groups) else None


def _keeps_rows_apart(stack: Stack, call: Call, tokens: Tokens, outputs: Any) -> bool:
    """Whether the first row's states are the same, to the bit, beside other tokens."""
    first = int(tokens.real[0].sum())
    run = PackedPass(stack, call, tokens, barest_plan(Way.PACKED, tokens).groups, Filling())
    run.edit_states = lambda states: torch.cat([states[:, :first], -states[:, first:]], 1)
    pairs = zip(_real_states(run.run(), tokens), _real_states(outputs, tokens), strict=True)
    return all(torch.equal(one[:first], another[:first]) for one, another in pairs)


def _holds(check: Callable[[], bool]) -> bool:
    """An error only shows that the model cannot be run so."""
    try:
        return check()
    except (torch.OutOfMemoryError, DifferentPlaces):
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False


def _real_states(outputs: Any, tokens: Tokens) -> list[torch.Tensor]:
    states = [each for each in tensors_in(outputs) if each.ndim == 3 and each.shape[:2] == tokens.real.shape]
    return [each.detach().float()[torch.from_numpy(tokens.real).to(each.device)] for each in states]

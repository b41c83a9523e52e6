"""Finding the way in which a stack gives its real tokens the same states without the padding."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastnlp_ds.distributed.consistency import DifferentPlaces
from fastnlp_ds.hf.stacks import Call, Stack
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.error_hints import is_out_of_memory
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
    wanted = _compared(expected, tokens, with_rows=with_rows)

    def packs() -> bool:
        filling = Filling()
        run = PackedPass(stack, call, tokens, barest_plan(Way.PACKED, tokens).groups, filling)
        found = _compared(run.run(), tokens, with_rows=with_rows)
        has_attended = run.num_attentions >= run.num_layer_calls > 0
        return has_attended and not filling.take_flag() and are_near(found, wanted, is_coarse=is_coarse)

    def runs_in_groups() -> bool:
        outputs = barest_plan(Way.GROUPS, tokens).run(stack, call, Filling())
        return are_near(_compared(outputs, tokens, with_rows=with_rows), wanted, is_coarse=is_coarse)

    if wanted and stack.can_pack and _holds(packs):
        return Way.PACKED
    # Code of the user's could begin to mix the rows of a group at any time, unseen.
    return Way.GROUPS if wanted and not stack.users_modules() and _holds(runs_in_groups) else None


def are_near(found: list[torch.Tensor], wanted: list[torch.Tensor], *, is_coarse: bool) -> bool:
    """Whether they differ by rounding alone."""
    if [each.shape for each in found] != [each.shape for each in wanted]:
        return False
    pairs = (
        [each.detach().float().nan_to_num().clamp(-1e4, 1e4) for each in two] for two in zip(found, wanted, strict=True)
    )
    return all((own - big).norm() <= (0.05 if is_coarse else 5e-5) * big.norm() + 1e-6 for own, big in pairs)


def real_states(outputs: Any, tokens: Tokens) -> list[torch.Tensor]:
    """Those of the real tokens, from each of a stack's outputs that has one for each place."""
    states = [each for each in tensors_in(outputs) if each.ndim == 3 and each.shape[:2] == tokens.real.shape]
    return [each.detach()[torch.from_numpy(tokens.real).to(each.device)] for each in states]


def _compared(outputs: Any, tokens: Tokens, *, with_rows: bool) -> list[torch.Tensor]:
    pooled = [each for each in tensors_in(outputs) if each.ndim != 3]
    return real_states(outputs, tokens) + (pooled if with_rows and tokens.real[:, 0].all() else [])


def _holds(check: Callable[[], bool]) -> bool:
    """An error only shows that the model cannot be run so."""
    try:
        return check()
    except DifferentPlaces:
        raise
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False

"""Judging the state that a step keeps from its batch."""

import dis
import functools
import numbers
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from fastnlp_ds.authorship import is_users
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.trial.snapshot import Change


def may_be_read_later(change: Change, readers: Iterable[type]) -> bool:
    """Whether a later loss may read it. A log is a few numbers, which one line of the model names, and no `readers`."""
    tensors = tensors_in(change.value)
    if any(tensor.is_floating_point() and tensor.ndim > 1 for tensor in tensors):
        return True
    if not is_users(change.root):  # such as a metric of torchmetrics
        return False
    is_array = isinstance(change.value, np.ndarray) or any(tensor.numel() > 1 for tensor in tensors)
    is_buffer = isinstance(change.root, nn.Module) and change.name == "_buffers"
    kinds: list[Any] = [type(change.root), *readers]
    return is_array or is_buffer or sum(_num_lines_reading(kind, change.name) for kind in kinds) > 1


@functools.lru_cache(maxsize=256)
def _num_lines_reading(kind: type, name: Any) -> int:
    """In how many lines the methods of a class of the user's read an attribute of that name."""
    functions = [value for base in kind.__mro__ if is_users(base) for value in vars(base).values()]
    codes = [function.__code__ for function in functions if isinstance(function, types.FunctionType)]
    count = 0
    while codes:
        code = codes.pop()
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        reads = [
            each.offset for each in dis.get_instructions(code) if (each.opname, each.argval) == ("LOAD_ATTR", name)
        ]
        count += len({line for start, stop, line in code.co_lines() for offset in reads if start <= offset < stop})
    return count


def differ(one: Any, another: Any) -> bool:
    """Whether two runs have stored different values."""
    if isinstance(one, torch.Tensor) and isinstance(another, torch.Tensor):
        return one.shape != another.shape or not torch.equal(one.detach().nan_to_num(), another.detach().nan_to_num())
    if isinstance(one, np.ndarray) and isinstance(another, np.ndarray):
        return not np.array_equal(one, another)
    if isinstance(one, dict) and isinstance(another, dict):
        return differ(list(one.items()), list(another.items()))
    if isinstance(one, list | tuple) and isinstance(another, list | tuple):
        return len(one) != len(another) or any(map(differ, one, another))
    return not (isinstance(one, numbers.Number | str | None) and one == another) and one is not another

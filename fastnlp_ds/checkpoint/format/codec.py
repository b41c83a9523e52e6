"""Trainer and callback state as JSON, with its tensors kept apart. Decoding runs no code that the user has not named.

Whatever JSON lacks becomes a one-key object whose key starts with "$".
"""

import array
import base64
import collections
import copyreg
import datetime
import pathlib
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.tensors import DTYPE_NAMES, DTYPES

_HARMLESS = (
    *(bool, int, float, complex, str, list, dict, tuple, set, frozenset, bytearray, range, slice),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque),
    *(datetime.datetime, datetime.date, datetime.timedelta, types.SimpleNamespace, random.Random),
    *(torch.Size, torch.device, copyreg.__newobj__),  # type: ignore[attr-defined]
)
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def _name(item: Any) -> str:
    return f"{item.__module__}.{item.__qualname__}"


def encode(value: Any, keep: Callable[[torch.Tensor], str]) -> Any:
    """Turn a value into what JSON can hold. `keep` stores a tensor and returns its key."""

    def each(items: Any) -> list[Any]:
        return [encode(item, keep) for item in items]

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if np.isfinite(value) else {"$float": repr(value)}
    if kind is list:
        return each(value)
    if kind is tuple:
        return {"$tuple": each(value)}
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return dict(zip(value, each(value.values()), strict=True))
    if kind is dict:
        return {"$dict": [each(pair) for pair in value.items()]}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is array.array:
        return {"$array": [value.typecode, each(value)]}
    if isinstance(value, pathlib.PurePath):
        return {"$path": str(value)}
    if isinstance(value, torch.dtype):
        return {"$dtype": DTYPE_NAMES[value]}
    if isinstance(value, torch.Tensor):
        if value.dim() == 0:
            return {"$scalar": [DTYPE_NAMES[value.dtype], encode(value.item(), keep)]}
        return {"$tensor": keep(value)}
    if isinstance(value, np.ndarray | np.generic):
        numeric = value.dtype.kind in "biuf" and value.ndim > 0
        content = torch.from_numpy(np.array(value, order="C")) if numeric else value.tolist()
        return {"$numpy": [value.dtype.str, isinstance(value, np.generic), encode(content, keep)]}
    if kind is np.random.Generator:
        return {"$generator": ["numpy", encode(value.bit_generator.state, keep)]}
    if kind is np.random.RandomState:
        return {"$generator": ["legacy", encode(value.get_state(legacy=False), keep)]}
    if isinstance(value, type | types.FunctionType) or (kind is types.BuiltinFunctionType and value.__module__):
        if "<" in _name(value):
            raise CheckpointError(
                f"A callback's state holds {_name(value)}, which a later run could not find by that name. Define it at "
                f"the top of a module, or leave it out of what on_save_checkpoint returns."
            )
        return {"$name": _name(value)}
    try:
        recipe: tuple[Any, ...] = (*value.__reduce_ex__(4), None, None, None)
    except TypeError as error:
        raise CheckpointError(f"A callback's state holds a {_name(kind)}, which cannot be saved: {error}.") from None
    maker, arguments, state, items, pairs = recipe[:5]
    return {"$object": each([maker, list(arguments), state, list(items or []), [list(p) for p in pairs or []]])}


def decode(data: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    """Rebuild a value that was encoded. `fetch` returns the tensor of a key."""
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if not tag.startswith("$"):
        return {key: decode(item, fetch) for key, item in data.items()}
    readers: dict[str, Callable[[Any], Any]] = {
        "$float": float,
        "$tuple": tuple,
        "$dict": dict,
        "$bytes": base64.b64decode,
        "$array": lambda content: array.array(*content),
        "$path": pathlib.Path,
        "$dtype": DTYPES.__getitem__,
        "$scalar": lambda content: torch.tensor(content[1], dtype=DTYPES[content[0]]),
        "$tensor": fetch,
        "$numpy": lambda content: _numpy(*content),
        "$generator": lambda content: _generator(*content),
        "$name": _trusted,
        "$object": lambda content: _rebuild(*content),
    }
    return readers[tag](decode(data[tag], fetch))


def _numpy(dtype: str, scalar: bool, content: Any) -> Any:
    result = np.array(content.numpy() if isinstance(content, torch.Tensor) else content, dtype=dtype)
    return result[()] if scalar else result


def _generator(kind: str, state: Any) -> Any:
    bits = _BIT_GENERATORS[state["bit_generator"]]()
    if kind == "numpy":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy


def _trusted(name: str) -> Any:
    allowed = [*_HARMLESS, *torch.serialization.get_safe_globals()]
    known: dict[str, Any] = dict(item[::-1] if isinstance(item, tuple) else (_name(item), item) for item in allowed)
    if name not in known:
        raise CheckpointError(
            f"The checkpoint's state holds a {name}, and rebuilding one runs its code. If you trust the checkpoint, "
            f"call torch.serialization.add_safe_globals([{name.rpartition('.')[2]}]) before loading it."
        )
    return known[name]


def _rebuild(maker: Any, arguments: list[Any], state: Any, items: list[Any], pairs: list[Any]) -> Any:
    result = maker(*arguments)
    if state is not None and hasattr(result, "__setstate__"):
        result.__setstate__(state)
    elif state is not None:
        for part in state if isinstance(state, tuple) else [state]:  # a tuple holds attributes and slots
            for name, value in (part or {}).items():
                object.__setattr__(result, name, value)
    for item in items:
        result.append(item)
    for key, value in pairs:
        result[key] = value
    return result

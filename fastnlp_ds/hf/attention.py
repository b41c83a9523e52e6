"""Stepping in where a Transformers model looks up its attention function, and reading a call of that."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any


@functools.cache
def wrap_attention(dispatch: Callable[..., Any]) -> None:
    """Have every model call `dispatch(attention, ...)`. Registering one would change a user's config for good."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    look_up = ALL_ATTENTION_FUNCTIONS.get_interface

    def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        return functools.partial(dispatch, look_up(*args, **kwargs))

    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = get_interface


def implementation_of(config: Any) -> str:
    """The name of a model's attention function, such as "sdpa"."""
    return str(config.get_text_config()._attn_implementation)


def attention_run_by(config: Any, run: Callable[..., Any]) -> AbstractContextManager[None]:
    """A block in which such a model calls `run(usual, ...)`, where `usual` is its own attention. Not for "eager"."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return registered(ALL_ATTENTION_FUNCTIONS, implementation_of(config), run)


@contextmanager
def registered(functions: Any, name: str, run: Callable[..., Any]) -> Iterator[None]:
    """A block in which an entry of one of Transformers' registers, if it has that, is `run(usual, ...)`."""
    if (usual := functions.get(name)) is None:
        yield
        return
    functions[name] = functools.partial(run, usual)
    try:
        yield
    finally:
        functions.pop(name)
        if functions.get(name) is not usual:
            functions[name] = usual


@dataclass(frozen=True)
class Sdpa:
    """The settings with which torch's scaled_dot_product_attention is called. `is_causal` counts without a mask."""

    dropout: float
    scale: float | None
    is_causal: bool


def sdpa_of(attention: Callable[..., Any], module: Any, args: Any, kwargs: dict[str, Any]) -> Sdpa | None:
    """Those of a call of Transformers' "sdpa" that has no bias. `args` are any that follow the mask."""
    if attention is not _sdpa() or args or any(kwargs.get(name) is not None for name in ("position_bias", "softcap")):
        return None
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    return Sdpa(kwargs.get("dropout", 0.0), kwargs.get("scaling"), is_causal)


@functools.cache
def _sdpa() -> Callable[..., Any]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward

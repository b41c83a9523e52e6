"""Putting off a head over a vocabulary until its cross-entropy is known, and then running both in chunks.

A Transformers model that is given `labels` computes all its logits, which outweigh a chunk of its layers by far.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.tensors import map_tensors, tensors_in
from fastnlp_ds.training.chunks.left_out import LeftOut, Source, computed
from fastnlp_ds.training.precision import in_present_autocast
from fastnlp_ds.training.rows import recompute
from fastnlp_ds.training.rows.exchange import Around
from fastnlp_ds.zero.parameters import name_of

_WIDER = 8  # than its input. A feed-forward layer is not
_RESHAPING = {"view", "reshape", "flatten", "contiguous"}
_BY_TOKEN = {"float", "to", "tanh", "add", "sub", "mul", "div", "__add__", "__sub__", "__mul__", "__truediv__"}
_FOLLOWED = {*_RESHAPING, *_BY_TOKEN, "__getitem__", "transpose", "permute", "cross_entropy"}
_IGNORED = -100


def is_head(module: nn.Module) -> bool:
    """Whether a module gives logits, and no hook of the user's looks at them."""
    return (
        type(module) is nn.Linear and module.out_features >= _WIDER * module.in_features and not users_hooks([module])
    )


class Head(Source):
    """One call of a head, which `run` makes for any states. Its cross-entropy takes `count` chunks.

    :param around: makes the block in which those run.
    """

    def __init__(
        self,
        module: nn.Module,
        run: Callable[[torch.Tensor], torch.Tensor],
        hidden: torch.Tensor,
        count: int,
        around: Around,
    ) -> None:
        device = hidden.device
        self.module = module
        self.count = count
        self.around = around
        self._hidden = hidden.clone()
        self._cast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self.run = torch.enable_grad()(in_present_autocast(run, device))
        super().__init__(functools.partial(self.run, self._hidden))

    def logits(self) -> "Logits":
        """What stands in for its outputs."""
        linear: Any = self.module
        dtype = self._cast or linear.weight.dtype
        return _Recipe(self, self._hidden, linear.out_features).stand_in(self, dtype)


@dataclass(frozen=True)
class _Recipe:
    """Some logits as a head's outputs for the `hidden` states, after `steps` that each treat a token by itself."""

    head: Head
    hidden: torch.Tensor
    width: int
    steps: tuple[Callable[[torch.Tensor], torch.Tensor], ...] = ()
    is_transposed: bool = False  # so that the classes lie in the second of three dimensions

    def stand_in(self, source: Source, dtype: torch.dtype) -> "Logits":
        shape = [*self.hidden.shape[:-1], self.width]
        shape = [shape[0], shape[2], shape[1]] if self.is_transposed else shape
        tensor = Logits.of(source, shape, dtype, self.hidden.device)
        tensor.recipe = self
        return tensor


class Logits(LeftOut):
    """Stays a stand-in through what usually lies between a head and a cross-entropy."""

    recipe: _Recipe

    def tell(self, on_values: Callable[[torch.Tensor], None]) -> None:
        self.recipe.head.on_values = on_values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) not in _FOLLOWED:
            return super().__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        first = args[0] if args else None
        others = tensors_in((args[1:], kwargs))
        is_pending = isinstance(first, Logits) and first.recipe.head.values is None and torch.is_grad_enabled()
        result = None
        if is_pending and not any(isinstance(tensor, LeftOut) or tensor.requires_grad for tensor in others):
            result = _cross_entropy(args, kwargs) if func is functional.cross_entropy else _derived(func, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs) if result is None else result


def _derived(func: Any, args: Any, kwargs: dict[str, Any]) -> Logits | None:
    """The stand-in for an operation's result, if it can have one."""
    logits, *rest = args
    recipe: _Recipe = logits.recipe
    hidden = recipe.hidden
    name = name_of(func)
    dtype = logits.dtype
    rest, kwargs = map_tensors((rest, kwargs), torch.clone) if name in {*_BY_TOKEN, "__getitem__"} else (rest, kwargs)
    if recipe.is_transposed:
        return None
    if name in _RESHAPING:
        like = func(torch.empty(logits.shape, dtype=dtype, device="meta"), *rest, **kwargs)
        if like.shape[-1:] != (recipe.width,) or like.dtype != dtype:
            return None
        recipe = replace(recipe, hidden=hidden.reshape(*like.shape[:-1], hidden.shape[-1]))
    elif name == "__getitem__" and _keeps_classes(rest[0], logits.ndim):
        recipe = replace(recipe, hidden=hidden[rest[0]])
    elif name in ("transpose", "permute") and logits.ndim == 3:
        if func(torch.empty(2, 3, 4, device="meta"), *rest, **kwargs).shape != (2, 4, 3):
            return None
        recipe = replace(recipe, is_transposed=True)
    elif name in _BY_TOKEN and all(t.shape in ((), (recipe.width,), (1, recipe.width)) for t in tensors_in(rest)):
        one = func(hidden.new_zeros(1, recipe.width, dtype=dtype), *rest, **kwargs)
        if logits.ndim < 2 or tensors_in(kwargs) or one.device != hidden.device or not one.is_floating_point():
            return None
        dtype = one.dtype
        recipe = replace(recipe, steps=(*recipe.steps, lambda values: func(values, *rest, **kwargs)))
    else:
        return None
    is_copy = name in _BY_TOKEN and not (name in ("float", "to") and dtype == logits.dtype)

    def compute() -> Any:
        with torch.enable_grad():
            return func(logits.source.unedited() if is_copy else computed(logits), *rest, **kwargs)

    return recipe.stand_in(Source(in_present_autocast(compute, hidden.device)), dtype)


def _keeps_classes(index: Any, ndim: int) -> bool:
    """Whether an index chooses among the tokens alone."""
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(isinstance(part, int | slice | torch.Tensor) or part is Ellipsis for part in parts):
        return False
    used = sum(part.ndim if getattr(part, "dtype", None) is torch.bool else 1 for part in parts)
    ends_whole = isinstance(parts[-1], slice) and parts[-1] == slice(None)
    return ends_whole or (used < ndim and not any(part is Ellipsis for part in parts))


def _cross_entropy(args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The loss, which ends in the node that torch's own would. None for a kind that needs the whole logits."""
    bound = inspect.signature(functional.cross_entropy).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    recipe: _Recipe = given["input"].recipe
    target = given["target"]
    ignored = given["ignore_index"]
    is_plain = not given["label_smoothing"] and all(given[key] is None for key in ("weight", "size_average", "reduce"))
    has_tokens = target.shape == recipe.hidden.shape[:-1] and target.ndim == 1 + recipe.is_transposed
    if not (is_plain and has_tokens and target.dtype is torch.int64):
        return None
    head = recipe.head
    is_cast = torch.is_autocast_enabled(target.device.type)

    def scores_of(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = head.run(hidden)
        head.on_values(logits)
        for step in recipe.steps:
            logits = step(logits)
        return -functional.cross_entropy(
            logits.float() if is_cast else logits, labels, None, None, ignored, None, "none"
        )

    states = recipe.hidden.flatten(0, -2)
    sizes = [len(range(number, len(states), head.count)) for number in range(head.count)]
    chunks = zip(states.split(sizes), target.flatten().clone().split(sizes), strict=True)
    with head.around():
        scores = torch.cat([recompute.run(head.module, scores_of, chunk, {}, target.device) for chunk in chunks])
    classes = (target == ignored) * _IGNORED  # each token's only class is its label
    return functional.nll_loss(scores.view(target.shape).unsqueeze(1), classes, reduction=given["reduction"])

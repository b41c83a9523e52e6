"""Taking the chance out of a step: no dropout, and other random numbers that both runs draw alike."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import wrapt
import xxhash
from torch import nn
from torch.nn import functional

from fastnlp_ds import overrides
from fastnlp_ds.authorship import OURS
from fastnlp_ds.devices import randomness
from fastnlp_ds.training.draws import DRAWS, is_one_decision
from fastnlp_ds.training.trial import fixed_draws

_SEEDED_EVENTS = ["on_train_batch_begin", "on_before_backward", "on_after_backward", "on_before_optimizers_step"]
_SEEDED_EVENTS += ["on_after_optimizers_step", "on_train_batch_end"]


class FixedDraws:
    """Changes torch's functions for the rest of the process, since a mode would miss a pass that is recomputed."""

    def __init__(self, trainer: Any, device: torch.device) -> None:
        self.used: set[str] = set()  # the functions that the steps have drawn with
        self._trainer = trainer
        self._device = device
        self._is_in_batch = False
        self._is_evaluating = False
        self._is_in_event = False
        torch.backends.cudnn.allow_tf32 = False  # which is on by default, and rounds as fp16 does
        dropouts = [vars(functional).get(name) for name in fixed_draws.DROPOUTS] + [torch.dropout, torch.dropout_]
        wrappers: dict[Any, Callable[..., Any]] = dict.fromkeys(filter(None, dropouts), _no_dropout)
        wrappers[functional.scaled_dot_product_attention] = _no_attention_dropout
        wrappers |= {getattr(torch, name): self._draw for name in DRAWS if hasattr(torch, name)}
        _replace_everywhere({id(original): _around(original, wrapper) for original, wrapper in wrappers.items()})
        for name in DRAWS.intersection(dir(torch.Tensor)):
            setattr(torch.Tensor, name, _around(getattr(torch.Tensor, name), self._draw))
        for name in _SEEDED_EVENTS:
            wrapt.wrap_function_wrapper(trainer.callback_manager, name, self._seeded_event)
        wrapt.wrap_function_wrapper(trainer, "train_step", self._train_step)
        wrapt.wrap_function_wrapper(torch.utils.data.RandomSampler, "__iter__", self._shuffle)
        wrapt.wrap_function_wrapper("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", self._fetch)

    def begin_batch(self) -> None:
        """Fix the draws from here on."""
        fixed_draws.switch_off_dropout(self._trainer.model.modules())
        self._is_in_batch = True

    def end_batch(self) -> None:
        """Leave the draws alone, so that the data is shuffled as usual."""
        self._is_in_batch = False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give each batch of an evaluation the same samples in both runs, and the same draws as it is read."""
        with overrides.attribute(self, "_is_evaluating", True), overrides.attribute(self, "_is_in_batch", False):
            yield

    def _shuffle(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_evaluating:
            return original(*args, **kwargs)
        with randomness.seeded(0):
            return iter(list(original(*args, **kwargs)))

    def _fetch(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_evaluating:
            return original(*args, **kwargs)
        indices = args[0].tolist() if hasattr(args[0], "tolist") else args[0]
        with randomness.seeded(xxhash.xxh32_intdigest(repr(indices).encode())):
            return original(*args, **kwargs)

    def _seeded_event(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        randomness.seed_from(self._trainer.global_forward_batches)
        with overrides.attribute(self, "_is_in_event", True):
            return original(*args, **kwargs)

    def _train_step(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """A callback's own pass moves the generators otherwise on the ranks, so they are seeded again."""
        outputs = original(*args, **kwargs)
        if self._is_in_event:
            randomness.seed_from(self._trainer.global_forward_batches)
        return outputs

    def _draw(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Draw numbers that a row gets alike in any batch, or else those of this step's seed."""
        is_weight = any(isinstance(arg, nn.Parameter) for arg in args[:1])
        if not self._is_in_batch or is_weight or torch.compiler.is_compiling() or _is_called_by_us():
            return original(*args, **kwargs)
        name = original.__name__
        with randomness.reseeded(self._device, (self._trainer.global_forward_batches,), but=()):
            drawn = original(*args, **kwargs)
        if is_one_decision(drawn):
            return drawn
        self.used.add(name)
        if name not in fixed_draws.ELEMENTWISE:
            return drawn
        with torch._C.DisableTorchFunction():
            return fixed_draws.fixed(name, drawn, args, kwargs)


def _is_called_by_us() -> bool:
    """Whether the caller of a wrapped function is this package, or a function mode that passes a call on."""
    frame = sys._getframe(3)
    return frame.f_code.co_name == "__torch_function__" or frame.f_globals["__name__"].startswith(f"{OURS}.devices")


def _around(original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return function


def _no_dropout(_: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input


def _no_attention_dropout(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*args[:4], 0.0, *args[5:], **kwargs) if args[4:] else original(*args, **kwargs | {"dropout_p": 0.0})


def _replace_everywhere(replacements: dict[int, Any]) -> None:
    """Replace functions, by their ids, in torch and in every module that has imported them by name."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and (module is functional or not name.startswith("torch.")):
            found = {key: id(value) for key, value in list(vars(module).items()) if id(value) in replacements}
            vars(module).update({key: replacements[identity] for key, identity in found.items()})

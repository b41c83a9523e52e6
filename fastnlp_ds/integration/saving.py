"""The driver's methods that save and load."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from fastNLP.core.drivers.torch_driver.deepspeed import DeepSpeedDriver as StockDriver

from fastnlp_ds import overrides
from fastnlp_ds.checkpoint import load
from fastnlp_ds.checkpoint.models import model_functions, pretrained, state_dicts
from fastnlp_ds.config.options import Options
from fastnlp_ds.config.resolve import DTYPES
from fastnlp_ds.distributed.calls import same_call
from fastnlp_ds.integration import checkpoints
from fastnlp_ds.integration.run.progress import Progress
from fastnlp_ds.training.full_tensors.user_code import EVERYTHING

Method = TypeVar("Method", bound=Callable[..., Any])


def _together(*, others_can_join: bool = False) -> Callable[[Method], Method]:
    """Mark a method that takes all ranks. If `others_can_join`, rank 0 may call it alone, and they then call it too."""

    def mark(method: Method) -> Method:
        @functools.wraps(method)
        def call(driver: Any, *args: Any, **kwargs: Any) -> Any:
            part = same_call(call, driver, args, kwargs) if others_can_join else None
            with driver.runtime.calls.on_all_ranks(f"driver.{method.__name__}()", driver, part):
                return method(driver, *args, **kwargs)

        return cast(Method, call)

    return mark


class SavingDriver(StockDriver):  # type: ignore[misc]
    """The part of `DeepSpeedDriver` that saves and loads models and checkpoints."""

    _options: Options
    _progress: Progress | None
    _verified: load.Verified | None = None  # the checkpoint that a Trainer is about to load
    _unloaded: Any = None  # what the last load_model returned

    @_together(others_can_join=True)
    def save_model(
        self, filepath: Any, only_state_dict: bool = False, *, trainable_only: bool = False, **kwargs: Any
    ) -> None:
        """Write one ordinary state dict, whatever `only_state_dict` says."""
        _check_spelling(SavingDriver.save_model, kwargs)
        with self.runtime.access.paused("the saving of a model"):
            state_dicts.save_model(self.runtime, filepath, trainable_only=trainable_only)

    @_together(others_can_join=True)
    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        merge: bool = False,
        *,
        dtype: torch.dtype | str | None = None,
        tokenizer: Any = None,
    ) -> None:
        """Write the Transformers model within the Trainer's as its own `save_pretrained` would.

        Of a peft model it writes the adapter, for `PeftModel.from_pretrained`. No rank holds the whole model.

        :param merge: write the whole model with the adapter merged in. The model that is training stays as it is.
        :param dtype: of the weights on disk, such as `torch.bfloat16` or "bf16". The default is fp32.
        :param tokenizer: a tokenizer or processor to write too, with its chat template.
        """
        if merge not in (True, False, None):
            raise TypeError(f"merge must be True or False, not a {type(merge).__name__}. Name dtype= and tokenizer=.")
        how: dict[str, Any] = {"merge": merge, "dtype": None if dtype is None else _dtype_named(dtype)}
        with self.runtime.access.paused("the saving of a model"):
            pretrained.save_pretrained(self.runtime, Path(folder), tokenizer=tokenizer, **how)

    @_together()
    def load_model(
        self,
        filepath: Any,
        only_state_dict: bool = False,
        *,
        strict: bool = True,
        trainable_only: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Load a state dict, safetensors or the weights of a checkpoint. Every rank must call it.

        Like `load_state_dict`, it returns the `missing_keys` and the `unexpected_keys`.

        :param trainable_only: leave a checkpoint's frozen weights unread, and the model's as they are.
        """
        _check_spelling(SavingDriver.load_model, kwargs)
        with self.runtime.access.paused("the loading of a model", EVERYTHING):
            self._unloaded = state_dicts.load_model(
                self.runtime, filepath, strict=strict, trainable_only=trainable_only
            )
        return self._unloaded

    @_together()
    def save_checkpoint(
        self,
        folder: str | Path,
        states: dict[str, Any],
        dataloader: Any,
        only_state_dict: bool = True,
        should_save_model: bool = True,
        **kwargs: Any,
    ) -> None:
        """Save a checkpoint, always with the weights: a `model_save_fn` may leave out digits that a resume needs."""
        _check_spelling(SavingDriver.save_checkpoint, kwargs)
        states = dict(states)
        num_batches = states.pop("num_consumed_batches", 0)
        how = {"in_background": self._options.async_save, "has_users_files": not should_save_model}
        with self.runtime.access.paused("the saving of a checkpoint"):
            if self._progress is not None and "trainer_state" in states:
                checkpoints.save_run(self.runtime, Path(folder), states, self._progress, **how)
                return
            if dataloader is not None:
                states["sampler_states"] = self.get_sampler_state(dataloader, num_batches)
            checkpoints.save_states(self.runtime, Path(folder), states, **how)

    @_together()
    def load_checkpoint(
        self,
        folder: str | Path,
        dataloader: Any,
        only_state_dict: bool = True,
        should_load_model: bool = True,
        *,
        trainable_only: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Load a checkpoint, and with a dataloader the place in the run. Every rank must call it.

        :param trainable_only: leave its frozen weights unread, and the model's as they are.
        """
        _check_spelling(SavingDriver.load_checkpoint, kwargs)
        with self.runtime.access.paused("the loading of a checkpoint", EVERYTHING):
            resume = dataloader is not None
            keep_edits = not should_load_model
            verified = self._verified or load.verify(self.runtime, folder, trainable_only=trainable_only)
            states = checkpoints.load(self.runtime, verified, self._progress, resume=resume, keep_edits=keep_edits)
        sampler_states = states.pop("sampler_states", None)
        if dataloader is not None and sampler_states is not None:
            states |= self.load_sampler_state(dataloader, sampler_states)
        return states

    def surround(self, name: str, method: Callable[..., Any], call: inspect.BoundArguments) -> Any:
        """Call a Trainer's or an Evaluator's method of this name, with what it cannot do for itself under ZeRO."""
        given = call.arguments
        folder = given["folder"]
        if callable(given.get("model_save_fn")) and isinstance(folder, str | os.PathLike):
            # fastNLP would call it on rank 0 alone, and gathering the weights needs every rank.
            folder = folder if name == "save_model" else Path(folder)
            model_functions.call_save_function(self.runtime, given["model_save_fn"], folder)
            given["model_save_fn"] = lambda folder: None
        verified = None
        if name == "load_checkpoint":  # a model_load_fn must get the checkpoint that a resume falls back to
            verified = load.verify(self.runtime, folder, trainable_only=call.kwargs.get("trainable_only", False))
            given["folder"] = verified.folder
            if given.get("model_load_fn") and not verified.check_users_files():
                given["model_load_fn"] = None
        if callable(function := given.get("model_load_fn")):
            given["model_load_fn"] = functools.partial(model_functions.call_load_function, self.runtime, function)
        with overrides.own_attribute(self, "_verified", verified), overrides.own_attribute(self, "_unloaded", None):
            method(*call.args, **call.kwargs)
            return self._unloaded if name == "load_model" else None  # which fastNLP drops


def _dtype_named(dtype: torch.dtype | str) -> torch.dtype:
    for name in ("fp32", "bf16", "fp16"):
        if dtype in (name, DTYPES[name], str(DTYPES[name]).removeprefix("torch.")):
            return DTYPES[name]
    raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, or a name of one, not {dtype!r}.")


def _check_spelling(method: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    """Refuse a keyword that is nearly one of the method's. Others, such as input_spec, are for other drivers."""
    for name in kwargs:
        for meant in difflib.get_close_matches(name, inspect.signature(method).parameters.keys() - {"kwargs"}, 1, 0.7):
            raise TypeError(f"{method.__name__}() got an unexpected keyword argument {name!r}. Did you mean {meant!r}?")

"""Running a stack's layers on its real tokens, end to end in one row.

They are packed as they enter the first layer, and padded again as they leave the last. So the model makes its own
embeddings, positions and masks, and everything outside the layers sees padded tensors.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.devices.fused.attention import Band
from fastnlp_ds.hf.caches import without_caches
from fastnlp_ds.hf.masks import band_of, made_without_a_wait, masks_made_by
from fastnlp_ds.hf.stacks import Call, Stack, biases
from fastnlp_ds.parallel import attention
from fastnlp_ds.tensors import map_tensors, raw, uncompiled
from fastnlp_ds.training.attention.groups import Rows
from fastnlp_ds.training.attention.masks import CutMask
from fastnlp_ds.training.attention.packing import Packing
from fastnlp_ds.training.padding.by_token import ByToken
from fastnlp_ds.training.padding.filling import Filling
from fastnlp_ds.training.padding.tokens import Gaps, Tokens
from fastnlp_ds.training.unrounded import marked_like

_BY_TOKEN = ("position_embeddings", "position_ids")  # arguments of a layer, with the places in their second dimension


class PackedPass:
    """One call of a stack. A layer that is run again in backward needs only the arguments that it was given here."""

    def __init__(self, stack: Stack, call: Call, tokens: Tokens, groups: list[Rows], filling: Filling) -> None:
        self._stack = stack
        self._call = call
        self._tokens = tokens
        self._groups = groups
        self._filling = filling
        self._users_modules = stack.users_modules()
        config = vars(stack.model.config)
        may_skip_layers = any(value for name, value in config.items() if name.endswith("layerdrop"))
        is_watched = bool(self._users_modules) or stack.asks_for("output_hidden_states", call.arguments)
        self._pads_always = may_skip_layers or is_watched  # after each layer
        self._packings: list[Packing] = []  # of the tokens, and of any source
        self._gaps: list[Gaps] = []  # likewise
        self._bands: dict[int, tuple[Any, Any, Band | None]] = {}  # each mask that is made, its padding, its band
        self._made: dict[tuple[str, int], tuple[Any, Any]] = {}  # an argument, and what the layers get in its place
        self._is_packed = False
        self.num_layer_calls = 0

    def run(self) -> Any:
        """The call's outputs."""
        attention.install()
        with ExitStack() as stack:
            within = set(self._stack.layers.modules()) if self._users_modules else ()
            for module in filter(within.__contains__, self._users_modules):
                stack.enter_context(overrides.around_forward(module, self._run_watched))
            for layer in dict.fromkeys(self._stack.layers):
                stack.enter_context(overrides.around_forward(layer, self._run_layer, layer))
            stack.enter_context(masks_made_by(self._stack.model.config, self._make_mask))
            outputs = self._call()
        if self._is_packed:
            raise RuntimeError(
                "A pass has ended before the model's last layer. Pass deepspeed_kwargs={'unpad': False}."
            )
        return outputs

    @property
    def num_attentions(self) -> int:
        """How often the layers have called the attention function."""
        return sum(made.num_calls for _, made in self._made.values() if isinstance(made, CutMask))

    @uncompiled
    def _make_mask(self, make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mask = made_without_a_wait(make, *args, **kwargs)
        self._bands[id(mask)] = mask, kwargs.get("attention_mask"), band_of(kwargs.get("mask_function"))
        return mask

    def _cut_mask(self, side: int, mask: torch.Tensor | None) -> CutMask:
        """A kernel sees only the mask's band, so the mask must be as it was made, and hide no real token."""
        keys = self._packings[side]
        _, padding, band = self._bands.get(id(mask), (None, None, None))
        is_edited = mask is not None and not mask.is_inference() and mask._version > 0
        if is_edited or (padding is not None and padding.shape != keys.real.shape):
            band = None
        if band:
            self._filling.check_real(padding, self._gaps[side])
        return CutMask(mask, self._packings[0], keys, band)

    @uncompiled
    def _run_layer(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(layer, forward, args, kwargs)
        name, states = next(iter(call.arguments.items()))
        if not self._is_packed and states.shape[:2] != self._tokens.real.shape:  # it has got some of the rows
            return call()
        self.num_layer_calls += 1
        call = Call.of(layer, forward, *(without_caches(self._stack.model, args, kwargs) or (args, kwargs)))
        changed: dict[str, Any] = biases(layer, call.arguments, self._tokens.real.shape[1], states.device)
        with raw():
            if not self._packings:
                sides = list(filter(None, (self._tokens, self._tokens.source)))
                self._packings = [
                    Packing(side.real, self._groups.copy, states.device, may_lengthen=not side.real.all())
                    for side in sides
                ]
                self._gaps = [Gaps.of(side.real, states.device) for side in sides]
                for key, gaps in zip(("attention_mask", "encoder_attention_mask"), self._gaps, strict=False):
                    self._filling.check_mask(self._call.arguments.get(key), gaps)
            changed |= self._arguments_for(call.arguments)
            if not self._is_packed:
                changed[name] = marked_like(states, self._gaps[0].packed(states))
        outputs = call(**changed)

        self._is_packed = not (self._pads_always or layer is self._stack.layers[-1])
        if self._is_packed:
            return outputs
        states = outputs if torch.is_tensor(outputs) else outputs[0]
        with raw():
            padded = self._filling.padded(states.squeeze(0), self._gaps[0])
        return marked_like(states, padded) if torch.is_tensor(outputs) else (marked_like(states, padded), *outputs[1:])

    @uncompiled
    def _run_watched(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ByToken(self._tokens.count, self._filling.flag):
            return forward(*args, **kwargs)

    def _arguments_for(self, given: dict[str, Any]) -> dict[str, Any]:
        """What a layer gets in place of the arguments that describe the padded rows."""
        own, source = self._gaps[0], self._gaps[-1]
        makers: dict[str, Callable[[Any], Any]] = {"attention_mask": functools.partial(self._cut_mask, 0)}
        for name in given.keys() & _BY_TOKEN:
            makers[name] = lambda value: map_tensors(value, lambda tensor: marked_like(tensor, own.packed(tensor)))
        if given.get("encoder_hidden_states") is not None:
            makers["encoder_hidden_states"] = lambda states: marked_like(states, source.packed(states))
            makers["encoder_attention_mask"] = functools.partial(self._cut_mask, -1)
        changed = {}
        for name, make in makers.items():
            value = given.get(name)
            if (name, id(value)) not in self._made:
                self._made[name, id(value)] = value, make(value)
            changed[name] = self._made[name, id(value)][1]
        return changed

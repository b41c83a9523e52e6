"""Sequence parallelism: each rank of a group takes a part of the tokens through a Transformers model's layers.

The sequence is cut as it enters the first layer and joined as it leaves the last. So the model makes its own masks and
positions for the whole of it, and everything outside the layers sees whole tensors. As in AutoTP's exchanges, gradients
inside are multiplied by the size of the group.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.authorship import users_hooks
from fastnlp_ds.devices import randomness
from fastnlp_ds.hf.caches import check_caches, is_cache, without_caches
from fastnlp_ds.hf.models import asks_for, layers_of, reads_one_text, transformers_models, why_place_matters
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.parallel import attention, batch_group
from fastnlp_ds.tensors import map_tensors
from fastnlp_ds.zero.parallel import ulysses

INSTEAD = "Leave sequence_parallel out. activation_checkpointing saves memory on any model."
_KEY = "fastnlp_ds_sequence"
_BY_TOKEN = {"position_embeddings": -2, "position_ids": -1, "cache_position": -1}  # arguments, and their dimension
_MIXING = (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.modules.batchnorm._BatchNorm)


@dataclass(frozen=True)
class Stack:
    """The layers of a Transformers `model`, and the module whose forward runs them."""

    model: Any
    owner: nn.Module
    layers: nn.ModuleList


def stacks_of(model: nn.Module, size: int) -> list[Stack]:
    """The stacks whose sequences `size` ranks will share. Raises if there is none, or one that cannot be shared."""
    stacks = [
        Stack(part, *found)
        for part in transformers_models(model)
        if reads_one_text(part) and (found := layers_of(part))
    ]
    if not stacks:
        raise ValueError(
            f"sequence_parallel needs a Transformers model of text that is a decoder or an encoder alone, and "
            f"{type(model).__name__} holds none. {INSTEAD}"
        )
    for stack in stacks:
        _check_heads(stack, size)
        if reason := _why_not_by_token(stack):
            raise ValueError(f"{type(stack.model).__name__} cannot split its sequences: {reason}. {INSTEAD}")
    return stacks


def _check_heads(stack: Stack, size: int) -> None:
    config = stack.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not isinstance(heads, int):
        return
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    fitting = [n for n in range(2, heads + 1) if not (heads % n or (key_heads % n and n % key_heads))]
    if size not in fitting:
        raise ValueError(
            f"sequence_parallel={size} gives each rank whole attention heads, and {type(stack.model).__name__} has "
            f"{heads}, with {key_heads} for keys and values. "
            + (f"Choose {' or '.join(map(str, fitting))}." if fitting else INSTEAD)
        )


def _why_not_by_token(stack: Stack) -> str | None:
    """What a trial on a few tokens might miss."""
    config = stack.model.config.get_text_config()
    if mixing := {type(module).__name__ for module in stack.layers.modules() if isinstance(module, _MIXING)}:
        return f"its layers mix tokens outside attention, in {messages.some(mixing)}"
    return why_place_matters(stack.model) or _inner_outputs(config, {})


def _inner_outputs(config: Any, kwargs: dict[str, Any]) -> str | None:
    names = [name for name in ("output_attentions", "output_router_logits") if asks_for(name, config, kwargs)]
    return f"{names[0]} would cover only one rank's part, so switch it off" if names else None


def apply(stack: Stack) -> None:
    """Have a stack split the sequences of the passes that a group runs together."""
    attention.install()
    _Owner(stack)
    for layer in stack.layers:
        _Layer(layer, is_last=layer is stack.layers[-1])


@dataclass
class _Sequence:
    """The sequence of one pass. It goes to each layer as a keyword, which a layer that is run again still has."""

    peers: Peers
    joins_always: bool  # after every layer, since something looks at the states between them
    length: int = 0
    is_cut: bool = False
    num_attentions: int = 0

    @property
    def own_length(self) -> int:
        return -(-self.length // self.peers.size)

    def own(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's tokens. Past the end the last is repeated, since zeros could become NaN in a layer."""
        first = self.peers.rank * self.own_length
        places = torch.arange(first, first + self.own_length, device=whole.device).clamp_(max=self.length - 1)
        return whole.index_select(dim, places)

    def padded(self, whole: torch.Tensor) -> torch.Tensor:
        """States of [rows, tokens, ...] with zeros up to a length that the ranks divide."""
        missing = self.own_length * self.peers.size - self.length
        return torch.cat([whole, whole.new_zeros(len(whole), missing, *whole.shape[2:])], 1) if missing else whole

    def joined(self, own: torch.Tensor) -> torch.Tensor:
        """All ranks' states."""
        parts = own.new_empty(self.peers.size * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(parts, own.contiguous(), self.peers.group)
        return parts.view(-1, *own.shape).transpose(0, 1).flatten(1, 2)[:, : self.length]


class _Cut(torch.autograd.Function):
    """This rank's tokens of states that all have. Each rank gets the whole gradient."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, sequence: _Sequence) -> torch.Tensor:
        ctx.sequence = sequence
        return sequence.own(whole, 1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Join.apply(gradient, ctx.sequence, 1 / ctx.sequence.peers.size), None  # type: ignore[no-untyped-call]


class _Join(torch.autograd.Function):
    """All ranks' states, times a factor."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, sequence: _Sequence, factor: float) -> torch.Tensor:
        ctx.sequence = sequence
        ctx.factor = factor
        return sequence.joined(own) * factor  # which also makes it no view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        peers = ctx.sequence.peers
        if torch.is_grad_enabled():
            raise RuntimeError("sequence_parallel has no second derivative, which create_graph=True asks for.")
        return ctx.sequence.padded(gradient).chunk(peers.size, 1)[peers.rank] * (ctx.factor * peers.size), None, None


class _Owner(overrides.Forward):
    """The forward of the module that runs the layers. A pass that fills a cache, as generation does, stays whole."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack.owner)
        self._stack = stack
        self.last: _Sequence | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        group = batch_group.running()
        config = self._stack.model.config.get_text_config()
        layers = self._stack.layers
        if group is None:
            return self.__wrapped__(*args, **kwargs)
        if kwargs.get("use_cache") or any(map(is_cache, (*args, *kwargs.values()))):
            if torch.is_grad_enabled():
                messages.warn_once("sequence_parallel does not split a pass with use_cache=True, a cache or a prefix.")
            return self.__wrapped__(*args, **kwargs)
        inside = (inner for layer in layers for inner in layer.modules() if inner is not layer)
        is_hooked_inside, is_hooked = group.maximum(bool(users_hooks(inside)), bool(users_hooks(layers)))
        if is_hooked_inside and self.last:  # the first pass is the trial
            messages.warn_once("sequence_parallel does not split a pass while a hook looks inside one of the layers.")
            return self.__wrapped__(*args, **kwargs)
        if reason := _inner_outputs(config, kwargs):
            raise ValueError(f"With sequence_parallel, {reason}.")
        is_watched = is_hooked or asks_for("output_hidden_states", config, kwargs) or getattr(config, "layerdrop", 0)
        sequence = self.last = _Sequence(group.peers, joins_always=bool(is_watched))
        outputs = self.__wrapped__(*args, **kwargs, **{_KEY: sequence})
        if sequence.is_cut:
            raise RuntimeError("With sequence_parallel a pass must reach the model's last layer, and this one did not.")
        return outputs


def has_split_each_layer(stack: Stack) -> bool:
    """Whether in the latest pass every layer's attention ran on the whole sequence."""
    last = vars(stack.owner)["forward"].last
    return last is not None and last.num_attentions >= len(stack.layers)


class _Layer(overrides.Forward):
    """The forward of a layer, on this rank's tokens."""

    def __init__(self, layer: nn.Module, *, is_last: bool) -> None:
        super().__init__(layer)
        self._names = list(inspect.signature(type(layer).forward).parameters)[1:]
        self._is_last = is_last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sequence: _Sequence | None = kwargs.pop(_KEY, None)
        check_caches(self.module, args, kwargs, "With sequence_parallel, pass it use_cache=True.")
        if sequence is not None:
            sequence.length = sequence.length or (args[0] if args else kwargs[self._names[0]]).shape[1]
        if sequence is None or sequence.length < 2 or (given := without_caches(self.module, args, kwargs)) is None:
            return self.__wrapped__(*args, **kwargs)

        own = dict(zip(self._names, given[0], strict=False)) | given[1]
        own["attention_mask"] = _WholeMask(sequence, own.get("attention_mask"), own.get("position_ids"))
        for name in own.keys() & _BY_TOKEN.keys():
            own[name] = map_tensors(own[name], lambda whole, dim=_BY_TOKEN[name]: sequence.own(whole, dim))  # type: ignore[misc]
        if (states := own[self._names[0]]).shape[1] == sequence.length:
            own[self._names[0]] = _Cut.apply(states, sequence)  # type: ignore[no-untyped-call]
        positional = [own.pop(name) for name in self._names[: len(args)]]
        with randomness.apart(states.device, sequence.peers.rank):  # or each rank's tokens would get the same dropout
            outputs = self.__wrapped__(*positional, **own)

        sequence.is_cut = not (self._is_last or sequence.joins_always)
        if sequence.is_cut:
            return outputs
        whole = _Join.apply(outputs if torch.is_tensor(outputs) else outputs[0], sequence, 1.0)  # type: ignore[no-untyped-call]
        return whole if torch.is_tensor(outputs) else (whole, *outputs[1:])


@dataclass(frozen=True)
class _WholeMask(attention.Attending):
    """The mask and the positions of the whole sequence, for this rank's heads to attend under."""

    sequence: _Sequence
    mask: Any
    positions: torch.Tensor | None

    def attend(
        self, function: Callable[..., Any], module: Any, states: Any, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        sequence = self.sequence
        sequence.num_attentions += 1
        kwargs |= {"position_ids": self.positions} if "position_ids" in kwargs else {}

        mask = attention.for_own_heads(self.mask, sequence.peers)

        def on_whole(*own_heads: torch.Tensor) -> torch.Tensor:
            query, key, value = (each[:, :, : sequence.length] for each in own_heads)
            with overrides.own_attribute(module, "num_key_value_groups", query.shape[1] // key.shape[1]):
                output, _ = attention.dispatch(function, module, query, key, value, mask, *args, **kwargs)
            return sequence.padded(output)

        return ulysses.attend(on_whole, sequence.peers, *states)

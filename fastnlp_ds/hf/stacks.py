"""Finding the Transformers models that run layers over padded rows, and reading the arguments of their calls."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastnlp_ds.authorship import is_users, modules_of, package_of
from fastnlp_ds.hf.caches import is_cache
from fastnlp_ds.hf.models import asks_for, is_transformers, outermost, why_place_matters

_MIXING = (nn.modules.conv._ConvNd, nn.RNNBase)
_INNER_OUTPUTS = ("output_attentions", "output_router_logits")  # which have entries for the padding
_CACHES = ("cache", "past_key_values", "mems")


@dataclass(frozen=True, eq=False)
class Stack:
    """A model that takes tokens and their `attention_mask`, and runs `layers` on them: an encoder, or a decoder."""

    name: str
    model: Any
    layers: nn.ModuleList
    depth: tuple[int, Any]
    is_decoder: bool  # of an encoder-decoder

    @property
    def can_pack(self) -> bool:
        """Whether its layers may mix tokens in Transformers' attention function alone."""
        is_known = getattr(self.model.config, "_attn_implementation", None) in ("sdpa", "eager")
        return is_known and not any(isinstance(module, _MIXING) for module in self.layers.modules())

    @property
    def has_plain_sdpa(self) -> bool:
        """Whether its attention is torch's, without a bias."""
        return getattr(self.model.config, "_attn_implementation", None) == "sdpa" and not bias_maker(self.layers[0])

    def users_modules(self) -> list[nn.Module]:
        """Those of its modules that are of a class of the user's."""
        modules = modules_of(self.model)
        classes = set(filter(is_users, set(map(type, modules))))
        return [module for module in modules if type(module) in classes] if classes else []

    @property
    def is_intact(self) -> bool:
        """Whether it still runs the layers that it had. A script may prune them."""
        return self.depth == _depth(self.model, self.layers) and any(m is self.layers for m in self.model.modules())

    def embeddings(self) -> set[nn.Module]:
        """The modules that run before its layers, as far as they can be told."""
        parts = [child for name, child in self.model.named_children() if "embed" in name or name in ("wte", "wpe")]
        return {module for part in parts for module in part.modules()}

    def asks_for(self, option: str, arguments: dict[str, Any]) -> bool:
        """Whether a call, or else the config, switches an option on."""
        return asks_for(option, self.model.config, arguments)

    def why_padded(self, arguments: dict[str, Any]) -> str | None:
        """What a call asks for that needs the padding."""
        if asked := [option for option in _INNER_OUTPUTS if self.asks_for(option, arguments)]:
            return f"{asked[0]} is on"
        wants_cache = arguments.get("use_cache") and not self.is_decoder  # which is told so by default
        return "it fills a cache" if wants_cache or has_cache(arguments) else None


def has_cache(arguments: dict[str, Any]) -> bool:
    """Whether a call is given a cache of keys and values, in any release's form."""
    return any(is_cache(value) or (name in _CACHES and value is not None) for name, value in arguments.items())


def stacks_in(root: nn.Module) -> list[Stack]:
    """All that a model holds, but for those in which a token depends on how many others there are."""
    stacks = []
    parents: list[Any] = [module for module in root.modules() if is_transformers(module)]
    decoders = [getattr(each, "decoder", None) for each in parents if getattr(each.config, "is_encoder_decoder", False)]
    for name, model in root.named_modules():
        if is_transformers(model) and {"attention_mask", "input_ids"} <= set(names_of(model)):
            found = outermost(model, lambda m, own=model: m is not own and (is_transformers(m) or _is_list(m)))  # type: ignore[misc]
            lists = [each for _, each in found if _is_list(each)]
            if lists and not _goes_by_length(model):
                layers = max(lists, key=lambda each: sum(not isinstance(m, nn.Embedding) for m in each.modules()))
                stacks.append(Stack(name, model, layers, _depth(model, layers), model in decoders))
    return stacks


def _depth(model: Any, layers: nn.ModuleList) -> tuple[int, Any]:
    return len(layers), getattr(model.config, "num_hidden_layers", None)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and len(module) > 0


def _goes_by_length(model: Any) -> bool:
    """A few rows would not show that."""
    settings = vars(model.config)
    is_sparse = settings.get("attention_type") == "block_sparse" or "lsh_attn_chunk_length" in settings
    has_capacity = any("capacity" in name for name in settings)  # of its experts
    is_current = package_of(type(model.config)) != "fastNLP"
    return is_sparse or has_capacity or (is_current and bool(why_place_matters(model)))


def seq2seq_models(root: nn.Module) -> list[nn.Module]:
    """The encoder-decoders that make their decoder's input from `labels`, and return the loss on those."""
    models: list[Any] = [module for module in root.modules() if is_transformers(module)]
    return [
        model for model in models if hasattr(model, "lm_head") and getattr(model.config, "is_encoder_decoder", False)
    ]


_names: dict[type, list[str]] = {}


def names_of(module: nn.Module) -> list[str]:
    """The names of its forward's arguments, in order."""
    kind = type(module)
    if kind not in _names:
        parameters = list(inspect.signature(kind.forward).parameters.values())[1:]
        _names[kind] = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return _names[kind]


@dataclass(frozen=True)
class Call:
    """A call of a module's forward, with all its `arguments` by name."""

    forward: Any
    arguments: dict[str, Any]
    num_positional: int

    @staticmethod
    def of(module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> "Call":
        """The call `forward(*args, **kwargs)`."""
        names = [*names_of(module), *map(str, range(len(args)))]
        return Call(forward, dict(zip(names, args, strict=False)) | kwargs, len(args))

    def __call__(self, **changed: Any) -> Any:
        """Make it, with some arguments changed."""
        items = list((self.arguments | changed).items())
        return self.forward(*(value for _, value in items[: self.num_positional]), **dict(items[self.num_positional :]))


def bias_maker(layer: nn.Module) -> Any:
    """The module of a layer that computes a bias from the tokens' distances, as in T5's first."""
    return next((module for module in layer.modules() if getattr(module, "has_relative_attention_bias", False)), None)


def biases(layer: nn.Module, arguments: dict[str, Any], width: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The biases that such a layer would compute for padded rows. That on the encoder's tokens is a lone zero."""
    if arguments.get("position_bias", True) is not None or (maker := bias_maker(layer)) is None:
        return {}
    bias = maker.compute_bias(width, width, device=device)
    has_source = arguments.get("encoder_hidden_states") is not None
    return {"position_bias": bias} | ({"encoder_decoder_position_bias": bias.new_zeros(())} if has_source else {})

"""The experts of Transformers' models: finding them, and running some of them on their rows.

Transformers' interface for experts stacks a layer's weights along a first dimension, calls the module with the tokens,
their choices and those choices' weights, and says in a few attributes what an expert computes.
"""

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.devices.fused.grouped import ALIGNMENT, Groups, product
from fastnlp_ds.tensors import raw

_INTERFACE = ("has_gate", "has_bias", "is_transposed")
_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm", "deepgemm", "sonicmoe")  # of one formula

Adapter = tuple[Any, str]
"""One of peft's wrappers around a layer's experts, and the name of one of its adapters."""


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's `module` of experts, and the `wrappers` by which peft adapts its weights."""

    path: str
    module: Any
    wrappers: tuple[Any, ...]  # the outermost first

    @property
    def outermost(self) -> nn.Module:
        """The module that the model calls."""
        return (*self.wrappers, self.module)[0]  # type: ignore[no-any-return]

    @property
    def num_experts(self) -> int:
        """How many the layer has."""
        return int(self.module.num_experts)

    @property
    def runs_one_by_one(self) -> bool:
        """Whether the module's own forward loops over the experts that have got a token."""
        return self.module.config._experts_implementation in (None, "eager")

    @property
    def matrices(self) -> tuple[str, str]:
        """The names of an expert's first and second weight."""
        return "gate_up_proj" if self.module.has_gate else "up_proj", "down_proj"

    def stacked(self) -> dict[str, nn.Parameter]:
        """The parameters that have an entry for each expert."""
        names = [*self.matrices, *(f"{name}_bias" for name in self.matrices if self.module.has_bias)]
        return {name: parameter for name, parameter in self.module.named_parameters(recurse=False) if name in names}

    def why_unusual(self) -> str | None:
        """Why `run` might compute something else than the module does, if it might."""
        module = self.module
        forward = overrides.beneath_ours(module.forward)
        if not inspect.ismethod(forward) or "experts_interface" not in forward.__func__.__code__.co_freevars:
            return "their forward has been replaced"
        if (implementation := module.config._experts_implementation) not in _IMPLEMENTATIONS:
            return f"they have an implementation of their own, {implementation!r}"
        stacked = self.stacked()
        if len(stacked) != 2 + 2 * module.has_bias or any(weight.element_size() < 2 for weight in stacked.values()):
            return "their weights are quantized, pruned or parametrized"
        if not all(
            hasattr(each, "get_delta_factors") and each.parameter_name in self.matrices for each in self.wrappers
        ):
            return "they have another adapter than a recent peft's LoRA on their matrices"
        return None

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> tuple[torch.Tensor, ...]:
        """The tokens, their choices and the weights of a call. The models have different names for them."""
        if not kwargs:
            return tuple(args)
        return inspect.signature(type(self.module).forward).bind(None, *args, **kwargs).args[1:]

    def adapters(self) -> list[Adapter]:
        """All that it has."""
        return [(wrapper, name) for wrapper in self.wrappers for name in wrapper.lora_A]

    def run(self, rows: torch.Tensor, groups: Groups, first: int, adapters: Collection[Adapter]) -> torch.Tensor:
        """The outputs of the experts from `first` on, each for its group of `rows`.

        The module's stacked weights hold those experts alone. An adapter's, and any others, hold all.
        """
        module = self.module
        own = slice(first, first + len(groups.counts))
        up, down = self.matrices
        hidden = self._linear(rows, up, groups, own, adapters)
        hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        outputs = self._linear(hidden.to(rows.dtype), down, groups, own, adapters)
        if getattr(module, "has_post_expert_norm", False):
            numbers = groups.repeated(torch.arange(own.start, own.stop, device=rows.device))
            outputs = module._apply_post_expert_norm(outputs, numbers).to(rows.dtype)
        return outputs

    def _linear(
        self, rows: torch.Tensor, name: str, groups: Groups, own: slice, adapters: Collection[Adapter]
    ) -> torch.Tensor:
        """An adapter is two thin products. peft would add it to a copy of the weights, and take their gradient."""
        module = self.module
        transposes = not module.is_transposed
        outputs = product(rows, self._weight(name, rows.dtype), groups, transposes=transposes)
        if module.has_bias:
            with raw():
                outputs = outputs + groups.repeated(self._weight(f"{name}_bias", rows.dtype))
        for wrapper, adapter in adapters:
            if wrapper.parameter_name == name:
                left, right, scale = wrapper.get_delta_factors(adapter)
                padding = -left.shape[2] % ALIGNMENT
                left = nn.functional.pad(left[own].to(rows.dtype), (0, padding)).contiguous()
                right = nn.functional.pad(right[own].to(rows.dtype), (0, 0, 0, padding)).contiguous()
                inner = product(rows, right if transposes else left, groups, transposes=transposes)
                change = product(inner * scale, left if transposes else right, groups, transposes=transposes)
                outputs = outputs + change
        return outputs

    def _weight(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        weight: torch.Tensor = getattr(self.module, name)
        with raw():
            return weight.to(dtype)


def experts_in(model: nn.Module) -> list[Experts]:
    """The experts of each layer that follows the interface."""
    return list({found.module: found for found in _found(model, "", ())}.values())


def stacked_weights(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of which a rank needs only its own experts' part."""
    return [weight for experts in experts_in(model) for weight in experts.stacked().values()]


def _found(module: nn.Module, path: str, wrappers: tuple[Any, ...]) -> Iterator[Experts]:
    if all(name in vars(module) for name in _INTERFACE):
        yield Experts(path.removesuffix(".base_layer" * len(wrappers)) or "the model", module, wrappers)
        return
    for name, child in module.named_children():
        yield from _found(child, f"{path}.{name}".lstrip("."), (*wrappers, module) if name == "base_layer" else ())


def is_on(adapter: Adapter) -> bool:
    """Whether an adapter adds to its weight in a pass now."""
    wrapper, name = adapter
    return name in wrapper.active_adapters and not (wrapper.disable_adapters or wrapper.merged)


class Bypassed(overrides.Forward):
    """The forward of a wrapper whose adapters are applied by `Experts.run`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.merged or "adapter_names" in kwargs:  # which peft undoes or refuses
            return self.__wrapped__(*args, **kwargs)
        return self.module.base_layer(*args, **kwargs)

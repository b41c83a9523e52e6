"""What a model holds, under the names that its own state dict gives."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, cast

from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.hf import quantized
from fastnlp_ds.hf.models import sole_model
from fastnlp_ds.hf.names import left_out
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.block_state import SavedState


class Contents:
    """A model's parameters, tables, buffers and extra state, by name."""

    def __init__(self, runtime: Runtime) -> None:
        self.model = model = runtime.model
        self._state = runtime.state
        self._views = runtime.views
        self.state_dict = model.state_dict(keep_vars=True)
        self.names: dict[nn.Parameter, str] = {}
        self.aliases: dict[str, str] = {}
        self.others: dict[str, Any] = {}  # buffers, and modules' extra state
        self._kept: set[str] = set()  # the keys that `fitted` has found to need no value
        parameters = set(model.parameters())
        for key, value in self.state_dict.items():
            if not (isinstance(value, nn.Parameter) and value in parameters):
                self.others[key] = value
            elif self.names.setdefault(value, key) != key:
                self.aliases[key] = self.names[value]
        for name, parameter in model.named_parameters():  # those that a hook hides from the state dict
            self.names.setdefault(parameter, name)

    def transformers_part(self) -> tuple[str, Any] | None:
        """The key prefix and module of a Transformers model that is, or holds every parameter of, this model."""
        within = getattr(type(self.model), "_saved_part", "")  # DPO names its model, as it also holds a reference
        found = sole_model(self.model.get_submodule(within))
        return found and (f"{within}.{found[0]}".lstrip("."), found[1])

    def fitted(self, source: dict[str, Any], names: Iterable[str], saver: str) -> dict[str, Any]:
        """What the model takes from `source`, if it has a say. DPO so gets a reference from a model without one."""
        if not hasattr(type(self.model), "_fit_saved"):
            return source
        fitted, self._kept = cast(Any, self.model)._fit_saved(source, [*source, *names], saver)
        return dict(fitted)

    def check(self, source: Mapping[str, Any], origin: object, *, strict: bool = True) -> None:
        """Raise, before anything is changed, unless `source` fits."""
        shapes = {name: tuple(layout_of(parameter).shape) for parameter, name in self.names.items()}
        shapes |= {alias: shapes[name] for alias, name in self.aliases.items()}
        shapes |= {key: tuple(v.shape) for key, v in self.others.items() if hasattr(v, "shape")}
        shapes = {key: shape for key, shape in shapes.items() if not quantized.is_settings(key)}
        missing, unknown = self.unmatched(source)
        prefix, model = self.transformers_part() or ("", None)
        missing = [
            key for key in missing if key not in self.aliases and key.removeprefix(prefix) not in left_out(model)
        ]
        loads_nothing = self._loads_nothing(source)
        problems = []
        if missing and (strict or loads_nothing):
            problems.append(f"it lacks {messages.some(missing)}")
        if unknown and (strict or loads_nothing):
            problems.append(f"the model has no {messages.some(unknown)}")
        found = {key: getattr(source[key], "shape", None) for key in shapes if key in source}
        if wrong := [f"{key} is {shape}, not {shapes[key]}" for key, shape in found.items() if shape != shapes[key]]:
            problems.append(messages.some(wrong, 4))
        if problems:
            fix = "Build the same model, or use load_model(..., strict=False) to load the names that both have."
            if wrong or loads_nothing:
                fix = "Build the model as it was saved and load that. Then resize it or replace its head."
            if loads_nothing:
                fix = f"It has none of the model's parameters. {self._how_to_rename(source) or fix}"
            raise CheckpointError(
                f"{origin} was saved from another model: {'; '.join(problems)}. {fix} Nothing was loaded."
            )

    def unmatched(self, source: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The model's names that `source` gives no value, and the names in `source` that the model lacks."""
        known = dict.fromkeys([*self.state_dict, *self.names.values()])
        present = {self.aliases.get(key, key) for key in (*source, *self._kept)}
        missing = [key for key in known if self.aliases.get(key, key) not in present]
        return missing, [key for key in source if key not in known]

    def _loads_nothing(self, source: Mapping[str, Any]) -> bool:
        return source.keys().isdisjoint([*self.names.values(), *self.aliases] or self.others)

    def _how_to_rename(self, source: Mapping[str, Any]) -> str | None:
        """The fix, if the model's parameters are in `source` under other names."""
        for key, value in source.items():
            if isinstance(value, Mapping) and not self._loads_nothing(value):
                return f"They are within its entry {key!r}. Save that entry alone."
        for name in self.names.values():
            for key in source:
                if key.endswith(f".{name}"):
                    return f"Its names start with {key.removesuffix(name)!r}. Save them without that."
                if name.endswith(f".{key}"):
                    return f"The model's names start with {name.removesuffix(key)!r}. Save them with that."
        return None

    def load(
        self,
        source: Mapping[str, Any],
        optimizer_state: SavedState | None = None,
        *,
        keep_edits: bool = False,
    ) -> None:
        """Put checked weights, and any optimizer state, into the model. Collective."""
        by_name = {self.aliases.get(key, key): value for key, value in source.items()}
        weights = {parameter: by_name[name] for parameter, name in self.names.items() if name in by_name}
        states = None if optimizer_state is None else dict(optimizer_state)
        for parameter in self.names:
            layout_of(parameter).load(weights, states or {}, keep_edits=keep_edits)
        self._state.write(weights, states, keep_edits=keep_edits)
        if keep_edits:
            if part := getattr(type(self.model), "_training_part", None):  # DPO's reference
                self.load({key: value for key, value in source.items() if key.startswith(part)})
            return
        if others := {key: _materialised(source[key]) for key in self.others if key in source}:
            self.model.load_state_dict(others, strict=False)
        self._load_scales(source)
        self._views.follow(by_name)

    def _load_scales(self, source: Mapping[str, Any]) -> None:
        """Give each 4-bit weight that `source` has set the scales that belong to it."""
        layers = {layer.weight: layer for layer in quantized.layers_of(self.model).values()}
        for name, keys in quantized.scale_keys(source).items():
            if name in source and (layer := layers.get(self.state_dict.get(name))):
                scales = {key: _materialised(source[key]) for key in keys}
                quantized.set_state(layer, quantized.state_from(scales, layer.weight.quant_state.absmax.device))


def _materialised(value: Any) -> Any:
    return value.read(0, math.prod(value.shape)).view(value.shape).clone() if hasattr(value, "read") else value

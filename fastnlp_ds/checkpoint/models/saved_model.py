"""The model in a checkpoint, as the files that `from_pretrained` opens. It needs no job."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.tensors import Lazy, Store, Stored
from fastnlp_ds.checkpoint.models import folders
from fastnlp_ds.checkpoint.models.model_files import FileContents, cast, merged_weights, model_files
from fastnlp_ds.checkpoint.models.unpacking import unpacked_for
from fastnlp_ds.hf import adapters, rebuilding
from fastnlp_ds.hf.models import is_fastnlps
from fastnlp_ds.hf.names import without_wrappers

_INSTEAD = "load it into a Trainer and call trainer.driver.save_pretrained"


class SavedModel:
    """A checkpoint's weights, and what its manifest says of their model."""

    def __init__(self, folder: Path, content: manifest.Manifest) -> None:
        self._folder = folder
        self._content = content
        self._stored = Store(folder, content).under("model/")
        self._tensors = {name: _lazy(stored) for name, stored in self._stored.items()}
        self._tensors |= {alias: self._tensors[name] for alias, name in content["aliases"].items()}
        if left_out := content["left_out"]:
            self._tensors = {name: lazy for name, lazy in self._tensors.items() if not name.startswith(left_out)}

    def weights(self) -> Iterator[tuple[torch.Tensor, bool]]:
        """Each whole tensor, and whether it is trained."""
        return ((stored.whole(), self._is_trained(stored)) for stored in self._stored.values())

    def _is_trained(self, stored: Stored) -> bool:
        return not manifest.is_frozen(self._content["tensors"][stored.key]["pieces"][0]["file"])

    def _under(self, prefix: str) -> dict[str, Lazy]:
        """The tensors of a part of the model, by the names that it would give them without torch.compile."""
        prefix = without_wrappers(prefix)
        plain = {without_wrappers(name): lazy for name, lazy in self._tensors.items()}
        return {name.removeprefix(prefix): lazy for name, lazy in plain.items() if name.startswith(prefix)}

    def whole_files(self, dtype: torch.dtype | None) -> FileContents:
        """All weights: those of a Transformers model with its configs, and others with any adapters."""
        described = self._content["transformers"]
        if self._content["adapters"]:
            return {folders.SAFETENSORS.name: cast(self._under(""), dtype)} | self.adapter_files(dtype)
        if described is None:
            return {folders.SAFETENSORS.name: cast(self._tensors, dtype)}
        tensors = self._under(described["prefix"])
        if not described["alone"]:  # a wrapper's buffers
            tensors |= {name: lazy for name, lazy in self._tensors.items() if not name.startswith(described["prefix"])}
        config = described["config"]
        if is_fastnlps(config):
            files = model_files(None, tensors, config, None, dtype)
            return {folders.SAFETENSORS.name: self._without_tied(files[folders.PICKLED.name])} | files
        try:
            model = self._build(described)
            tensors = unpacked_for(model, tensors)
            self._check_same([name for name in model.state_dict() if name not in tensors])
        except CheckpointError as error:
            model = None
            tensors = self._without_tied(unpacked_for(None, tensors))
            if described["rules"] != []:
                messages.warn(
                    f"{error} So its weights keep the names that they have in memory. To be sure, {_INSTEAD}."
                )
        return model_files(model, tensors, config, described["generation_config"], dtype)

    def _without_tied(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        """Leave out what Transformers ties to other weights as it loads them, going by the manifest alone."""
        config = self._content["transformers"]["config"]
        if (tied := self._content["transformers"]["tied"]) is None:  # not recorded, so go by the usual case
            rows = (config.get("vocab_size"),) if config.get("tie_word_embeddings", True) else None
            first = {lazy: name for name, lazy in reversed(tensors.items())}
            tied = {name: first[lazy] for name, lazy in tensors.items() if lazy.shape[:1] == rows}
        same = {a: b for a, b in tied.items() if a != b and a in tensors and tensors[a] is tensors.get(b)}
        return {name: lazy for name, lazy in tensors.items() if name not in same or same[name] in same}

    def adapter_files(self, dtype: torch.dtype | None) -> FileContents:
        """The LoRA adapters, as peft saves them."""
        files = FileContents()
        for name, config in self._configs().items():
            keys = self._content["adapters"][name]["tensors"]
            tensors = {without_wrappers(key): self._tensors[saved] for key, saved in keys.items()}
            files[os.path.join(adapters.folder_of(name), adapters.FILE)] = cast(tensors, dtype)
            files[os.path.join(adapters.folder_of(name), adapters.CONFIG)] = config
        return files

    def _configs(self) -> dict[str, dict[str, Any]]:
        if not (described := self._content["adapters"]):
            raise CheckpointError(f"{self._folder} describes no LoRA adapter. If its model has one, {_INSTEAD}.")
        return {name: adapters.unwrapped_config(each["config"], each["tensors"]) for name, each in described.items()}

    def merged_files(self, dtype: torch.dtype | None) -> FileContents:
        """The base model with the active LoRA adapters merged in. All weights are the checkpoint's own."""
        configs = self._configs()
        messages.require("peft", "fastnlp-ds export --merge", extra="examples")
        try:
            described = self._content["base"] or self._describe_base(configs)
            base = self._build(described)
            rebuilding.add_adapters(base, configs, described["layers"])
            lazies = self._fill(base)
        except CheckpointError as error:
            raise CheckpointError(f"{error} To merge its adapter, {_INSTEAD} with merge=True.") from error
        tensors = merged_weights(base, lazies.__getitem__)
        return model_files(base, tensors, described["config"], described["generation_config"], dtype)

    def _describe_base(self, configs: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """A checkpoint may lack that. Its adapter says where the base came from."""
        name = next(iter(configs.values()))["base_model_name_or_path"]
        if len(configs) > 1:
            raise CheckpointError(f"{self._folder} does not say which of its adapters are active.")
        try:
            described = rebuilding.describe_files(name or "")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self._folder} lacks its base's config, and there is none at {name!r}.") from error
        messages.warn(
            f"{self._folder} lacks its base's config, so the configs are those that {name} has now. The weights are "
            f"the checkpoint's, which has the frozen ones in the type that they were trained in."
        )
        return described | {"layers": {}}

    def _build(self, described: dict[str, Any]) -> Any:
        try:
            return rebuilding.build(described)
        except Exception as error:
            raise CheckpointError(f"Transformers cannot build the model in {self._folder}: {error!r}.") from error

    def _check_same(self, unfit: list[str]) -> None:
        if unfit:
            raise CheckpointError(f"The model in {self._folder} differs from its config in {messages.some(unfit, 3)}.")

    def _fill(self, base: nn.Module) -> dict[torch.Tensor, Lazy]:
        """Give a model placeholders that are tied as the stored tensors are. Returns what each stands for."""
        adapter = next(iter(self._content["adapters"].values()))
        key, saved = next((key, saved) for key, saved in adapter["tensors"].items() if ".lora_" in key)
        inner = without_wrappers(key).removeprefix(adapters.PREFIX).rpartition(".lora_")[0]
        tensors = self._under(without_wrappers(saved).rpartition(f"{inner}.lora_")[0])
        tensors = unpacked_for(base, tensors)
        state = base.state_dict()
        unfit = [name for name, tensor in state.items() if name not in tensors or tensors[name].shape != tensor.shape]
        self._check_same(unfit + [name for name in tensors if name not in state and not adapters.is_part_of_one(name)])
        wide = {lazy: _in_fp32(lazy) for lazy in tensors.values()}
        placeholders = {lazy: nn.Parameter(each.without_values(), False) for lazy, each in wide.items()}
        for name in state:
            path, _, attribute = name.rpartition(".")
            setattr(base.get_submodule(path), attribute, placeholders[tensors[name]])
        return {placeholder: wide[lazy] for lazy, placeholder in placeholders.items()}


def _lazy(stored: Stored) -> Lazy:
    return Lazy(stored.dtype, stored.shape, lambda: stored.read(0, math.prod(stored.shape)).view(stored.shape))


def _in_fp32(lazy: Lazy) -> Lazy:
    """A copy, into which an adapter can be merged."""
    dtype = torch.float32 if lazy.dtype.is_floating_point else lazy.dtype
    return Lazy(dtype, lazy.shape, lambda: lazy.fetch().to(dtype, copy=True))

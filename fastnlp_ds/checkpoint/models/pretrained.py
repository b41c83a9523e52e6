"""Writing the Transformers or peft model of a running job as `from_pretrained` opens it, one tensor at a time."""

import contextlib
import functools
import json
import os
import tempfile
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.errors import CheckpointError, writing
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.checkpoint.models import folders
from fastnlp_ds.checkpoint.models.model_files import (
    FileContents,
    cast,
    chunks_of,
    model_files,
    rounded_at_random,
    tensors_of,
)
from fastnlp_ds.checkpoint.models.unpacking import merged_and_unpacked
from fastnlp_ds.distributed import collectives
from fastnlp_ds.hf import adapters, base_files, configs, names, quantized, rebuilding, stopping
from fastnlp_ds.hf.models import (
    adapters_of,
    base_of,
    has_adapters,
    is_pretrained,
    is_transformers,
    outermost,
    save_own_code,
    saved_config,
    saved_generation_config,
)
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.copies import copy_with_weights
from fastnlp_ds.zero.layout import layout_of


def placeholder_for(parameter: nn.Parameter) -> nn.Parameter:
    """A parameter on the meta device, with the shape and type of the whole weight."""
    dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
    return nn.Parameter(torch.empty(layout_of(parameter).shape, dtype=dtype, device="meta"), parameter.requires_grad)


class Pretrained:
    """The Transformers or peft model that a job trains. `without_values` is a copy on the meta device."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        trained = {
            p: name for name, p in runtime.model.named_parameters() if p.requires_grad or runtime.layout(p).is_trained
        }
        found = dict(outermost(runtime.model, is_pretrained))
        chosen = [path for path, model in found.items() if not trained.keys().isdisjoint(model.parameters())] or [
            *found
        ]
        if len(chosen) != 1:
            has = f"trains several: {messages.some(path[:-1] for path in chosen)}" if chosen else "holds none"
            raise CheckpointError(
                f"save_pretrained writes one Transformers or peft model, and {type(runtime.model).__name__} {has}. "
                f"Use trainer.save_model, or call a part's own save_pretrained under `with driver.weights():`."
            )
        self.prefix = chosen[0]
        self.model = found[chosen[0]]
        self._originals: dict[torch.Tensor, nn.Parameter] = {}
        self.without_values = names.unwrap(copy_with_weights(self.model, self._placeholder))
        names.forget_unpacking(base_of(self.without_values))
        self._trained = {placeholder for placeholder, p in self._originals.items() if p in trained}
        inside = set(self._originals.values())
        self.left_out = [name for parameter, name in trained.items() if parameter not in inside]

    def _placeholder(self, parameter: nn.Parameter) -> nn.Parameter:
        self._originals[placeholder := placeholder_for(parameter)] = parameter
        return placeholder

    def _whole(self, placeholder: torch.Tensor) -> nn.Parameter:
        """A copy of one weight. Collective."""
        return nn.Parameter(self._runtime.layout(self._originals[placeholder]).whole_weight(), False)

    def _lazy(self, tensor: torch.Tensor) -> Lazy:
        if tensor not in self._originals:
            return Lazy.of(tensor)
        return Lazy(tensor.dtype, tuple(tensor.shape), functools.partial(self._whole, tensor))

    def describe_adapters(self) -> dict[str, Any]:
        """For a manifest: each LoRA adapter's config, and the key in the checkpoint of each tensor in its file."""
        stored = {names.without_wrappers(key): key for key in self._runtime.model.state_dict(keep_vars=True)}
        prefix = names.without_wrappers(self.prefix)
        keys = {tensor: stored[prefix + key] for key, tensor in self.without_values.state_dict(keep_vars=True).items()}
        described = {}
        for name, config in adapters_of(self.model).items():
            if config.peft_type == "LORA":
                tensors = adapters.tensors_of(self.without_values, name, self._trained)
                own = {key: keys[tensor] for key, tensor in tensors.items()}
                described[name] = {"config": self._config_of(name, tensors), "tensors": own}
        return described

    def _config_of(self, adapter: str, keys: Collection[str]) -> dict[str, Any]:
        return adapters.unwrapped_config(adapters.config_of(self.without_values, adapter), keys)

    def adapter_files(self, dtype: torch.dtype | None = None) -> FileContents:
        """The adapters are gathered whole, since peft computes what it saves from some of them. Collective."""
        own = {
            p for name, p in self.without_values.named_parameters() if adapters.is_adapters(self.without_values, name)
        }
        filled = copy_with_weights(self.without_values, lambda p: self._whole(p) if p in own else p)
        files = FileContents()
        for name in adapters_of(self.model):
            tensors = adapters.tensors_of(filled, name, self._trained)
            folder = adapters.folder_of(name)
            files[os.path.join(folder, adapters.FILE)] = cast({key: self._lazy(t) for key, t in tensors.items()}, dtype)
            files[os.path.join(folder, adapters.CONFIG)] = self._config_of(name, tensors)
        return files

    def has_other_base(self) -> bool:
        """Whether rank 0 finds other weights in the files that the adapter names as its base. Collective."""
        name = adapters.config_of(self.without_values, next(iter(adapters_of(self.model))))["base_model_name_or_path"]
        compared = base_files.weights_to_compare(self.without_values).items()
        wholes = ((key, self._whole(weight)) for key, weight in compared if weight not in self._trained)
        found = [self._runtime.mesh.rank == 0 and base_files.differs(name or "", key, whole) for key, whole in wholes]
        return any(found)

    def model_files(self, dtype: torch.dtype | None = None) -> FileContents:
        """The whole model, with any adapters merged. It takes them out of `without_values`."""
        if any(c.is_prompt_learning or c.is_adaption_prompt for c in adapters_of(self.model).values()):
            raise CheckpointError("A prompt that was tuned cannot be merged into weights. Pass merge=False.")
        base = base_of(self.without_values)
        packed = {layer.weight: layer.weight.quant_state for layer in quantized.layers_of(self.model).values()}
        states = {placeholder: packed[p] for placeholder, p in self._originals.items() if p in packed}
        tensors = merged_and_unpacked(base, self._lazy, states)
        return model_files(base, tensors, saved_config(base), saved_generation_config(base), dtype)


def describe_adapters(runtime: Runtime) -> dict[str, Any]:
    """What a manifest says of LoRA adapters and their base, for `export`. It never costs the checkpoint."""
    described: dict[str, Any] = {}
    if has_adapters(runtime.model):
        try:
            found = Pretrained(runtime)
            described["adapters"] = found.describe_adapters()
            if described["adapters"] and is_transformers(base := base_of(found.without_values)):
                both = rebuilding.describe(base) | {"layers": rebuilding.describe_layers(base)}
                described["base"] = json.loads(json.dumps(both))
        except Exception as error:
            lacking = "cannot merge their adapter" if described else "will find no adapter"
            messages.warn_once(f"The checkpoints are whole, but `fastnlp-ds export` {lacking}: {error!r}")
    return described


def save_pretrained(
    runtime: Runtime,
    folder: Path,
    *,
    merge: bool,
    dtype: torch.dtype | None,
    tokenizer: Any,
    rounds_at_random: bool = False,
) -> None:
    """Write the model, or without `merge` only its adapters if it has any. Rank 0 writes. Collective."""
    if collectives.alone() and runtime.mesh.size > 1:
        raise CheckpointError("The weights are spread over the ranks, so every rank must call save_pretrained.")
    runtime.check_edits()
    with stopping.also_at(
        runtime.model, runtime.stop_tokens | dict.fromkeys(stopping.end_of_turn(tokenizer))
    ) as stops_anew:
        found = Pretrained(runtime)
        files = found.adapter_files(dtype) if adapters_of(found.model) and not merge else found.model_files(dtype)
        if stops_anew and folders.CONFIG not in files:
            files[folders.GENERATION_CONFIG] = saved_generation_config(base_of(found.model)) or {}
            messages.warn(stopping.ADAPTER_DOES_NOT_STOP.format(folder=str(folder)))
    files = (collectives.on_rank_zero(lambda: _tokenizer_files(tokenizer)) or {}) | files
    if rounds_at_random and runtime.mesh.rank == 0:
        files = rounded_at_random(files)
    write = plan_write(runtime, folder, files)
    if folders.CONFIG not in files and found.has_other_base():
        messages.warn(
            f"The adapter in {folder} names a base whose files have other weights than those that it was trained on, "
            f"as after merge_and_unload or earlier training, so from_pretrained would give another model. Save with "
            f"merge=True."
        )
    if found.left_out:
        messages.warn(
            f"{messages.some(found.left_out)} are trained outside the Transformers model, so {folder} lacks them. "
            f"trainer.save_model writes them too."
        )
    chunks = {name: chunks_of(name, content) for name, content in files.items()}
    failure = None
    try:
        if write:
            folders.put(folder, chunks)
    except CheckpointError as error:
        failure = error
    for rest in chunks.values():
        with contextlib.suppress(CheckpointError):
            deque(rest, maxlen=0)  # every rank takes part in each gathering, whatever became of the files
    collectives.together(functools.partial(_raise, failure))
    collectives.together(lambda: write.finish() if write else None)
    if folders.CONFIG in files:
        collectives.on_rank_zero(lambda: save_own_code(base_of(found.without_values), folder))


def _tokenizer_files(tokenizer: Any) -> FileContents:
    """What a tokenizer or processor saves, so that it takes its place together with the model."""
    if tokenizer is None:
        return {}
    if not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"tokenizer must be a tokenizer or processor of Transformers, not a {type(tokenizer).__name__}. Pass the "
            f"result of AutoTokenizer.from_pretrained."
        )
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as place:
        tokenizer.save_pretrained(place)
        paths = sorted(path for path in Path(place).rglob("*") if path.is_file())
        files: FileContents = {str(path.relative_to(place)): path.read_bytes() for path in paths}
    if folders.TOKENIZER_CONFIG in files:
        files[folders.TOKENIZER_CONFIG] = configs.in_older_words(json.loads(files[folders.TOKENIZER_CONFIG]))
    return files


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure


def plan_write(runtime: Runtime, folder: Path, files: Collection[str]) -> folders.Write | None:
    """Raise unless the live model may be written into a folder as the named files. Changes nothing. Collective.

    Rank 0 gets the write, and calls its `finish` once the files are in place.
    """
    is_first = runtime.mesh.rank == 0
    if collectives.share(is_first and any(folder.glob(manifest.DATA_FOLDER))):
        Background.of(runtime.job).wait()  # a checkpoint may be on its way into this folder
    write = collectives.on_rank_zero(lambda: folders.Write(folder, files, runtime.model))
    others = [(form, form.has_config_in(folder)) for form in write.others] if write else []
    for form, has_config in collectives.share(others):
        weights = _weights_for(runtime, form.config if has_config else None)
        if write:
            write.compare(form, weights)
        deque(weights, maxlen=0)
    collectives.together(lambda: write.check() if write else None)
    return write


def _weights_for(runtime: Runtime, config: str | None) -> Iterator[tuple[torch.Tensor, bool]]:
    """The `Weights` that a file of the live model would hold beside a config of this name. Collective."""
    files = FileContents()
    is_adapted = has_adapters(runtime.model)
    if config == folders.CONFIG or (config and is_adapted):
        with contextlib.suppress(CheckpointError):
            found = Pretrained(runtime)
            files = found.model_files() if config == folders.CONFIG else found.adapter_files()
    yield from ((tensor, False) for tensor in tensors_of(files))
    if folders.CONFIG in files and is_adapted:  # beside that, the base weights alone would be another model
        return
    contents = Contents(runtime)
    for parameter, whole in runtime.state.whole_weights(lambda _: True, keep=runtime.mesh.rank == 0):
        yield whole, parameter.requires_grad
    yield from ((value, False) for value in contents.others.values() if isinstance(value, torch.Tensor))

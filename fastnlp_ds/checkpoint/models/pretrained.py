"""Writing the Transformers or peft model of a running job as `from_pretrained` opens it, one tensor at a time."""

import contextlib
import functools
import json
import os
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.tensors import Lazy, safetensors_chunks
from fastnlp_ds.checkpoint.models import folders
from fastnlp_ds.checkpoint.models.torch_files import torch_file_chunks
from fastnlp_ds.distributed import collectives
from fastnlp_ds.hf import adapters
from fastnlp_ds.hf.models import (
    adapters_of,
    base_of,
    has_adapters,
    is_fastnlps,
    is_pretrained,
    outermost,
    save_own_code,
    saved_config,
    tied_keys,
    with_dtype,
)
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.copies import copy_with_weights
from fastnlp_ds.zero.layout import layout_of

FileContents = dict[str, dict[str, Any]]
"""By file name, the tensors of a file of weights or the content of a JSON file."""
OWN_FILE_NAME = "transformers_weights"  # a config's key that would send `from_pretrained` to the file it was read with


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
        self.without_values = copy_with_weights(self.model, self._placeholder)
        self._trained = {placeholder for placeholder, p in self._originals.items() if p in trained}
        inside = set(self._originals.values())
        self.left_out = [name for parameter, name in trained.items() if parameter not in inside]

    def _placeholder(self, parameter: nn.Parameter) -> nn.Parameter:
        dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
        empty = torch.empty(layout_of(parameter).shape, dtype=dtype, device="meta")
        self._originals[placeholder := nn.Parameter(empty, parameter.requires_grad)] = parameter
        return placeholder

    def _whole(self, placeholder: torch.Tensor) -> nn.Parameter:
        """A copy of one weight. Collective."""
        return nn.Parameter(self._runtime.layout(self._originals[placeholder]).whole_weight(), False)

    def _merged(self, layer: nn.Module, name: str) -> torch.Tensor:
        return adapters.merge(copy_with_weights(layer, self._whole), name)

    def _lazy(self, tensor: torch.Tensor) -> Lazy:
        if tensor not in self._originals:
            return Lazy.of(tensor)
        return Lazy(tensor.dtype, tuple(tensor.shape), functools.partial(self._whole, tensor))

    def describe_adapters(self) -> dict[str, Any]:
        """For a manifest: each LoRA adapter's config, and the key in the checkpoint of each tensor in its file."""
        keys = {tensor: self.prefix + key for key, tensor in self.without_values.state_dict(keep_vars=True).items()}
        return {
            name: {
                "config": adapters.config_of(self.model, name),
                "tensors": {
                    key: keys[t] for key, t in adapters.tensors_of(self.without_values, name, self._trained).items()
                },
            }
            for name, config in adapters_of(self.model).items()
            if config.peft_type == "LORA"
        }

    def adapter_files(self) -> FileContents:
        """The adapters are gathered whole, since peft computes what it saves from some of them. Collective."""
        own = {
            p for name, p in self.without_values.named_parameters() if adapters.is_adapters(self.without_values, name)
        }
        filled = copy_with_weights(self.without_values, lambda p: self._whole(p) if p in own else p)
        files = FileContents()
        for name in adapters_of(self.model):
            tensors = adapters.tensors_of(filled, name, self._trained)
            folder = adapters.folder_of(name)
            files[os.path.join(folder, adapters.FILE)] = {key: self._lazy(tensor) for key, tensor in tensors.items()}
            files[os.path.join(folder, adapters.CONFIG)] = adapters.config_of(self.model, name)
        return files

    def model_files(self) -> FileContents:
        """The whole model, with any adapters merged."""
        base = base_of(self.without_values)
        layers = dict[str, nn.Module]()
        if adapters_of(self.model):
            if any(c.is_prompt_learning or c.is_adaption_prompt for c in adapters_of(self.model).values()):
                raise CheckpointError("A prompt that was tuned cannot be merged into weights. Pass merge=False.")
            layers = adapters.take_out(base)
        state = base.state_dict(keep_vars=True)
        lazies = {tensor: self._lazy(tensor) for tensor in state.values()}
        tensors = {key: lazies[tensor] for key, tensor in state.items()}
        for path, layer in layers.items():
            for key in [key for key in state if key.startswith(path)]:
                merge = functools.partial(self._merged, layer, key.removeprefix(path))
                tensors[key] = Lazy(tensors[key].dtype, tensors[key].shape, merge)
                state[key] = object()
        config = saved_config(base)
        config.pop(OWN_FILE_NAME, None)
        tied = {a: b for a, b in (tied_keys(base) or {}).items() if {a, b} <= state.keys()}
        is_tied = all(state[target] is state[source] for target, source in tied.items())
        if is_tied:
            for target in tied.keys() - set(tied.values()):
                del tensors[target]
        form = folders.PICKLED if is_fastnlps(config) else folders.SAFETENSORS
        files = {form.name: tensors, "config.json": _corrected(config, is_tied=is_tied)}
        if not is_fastnlps(config) and base.can_generate():
            files["generation_config.json"] = json.loads(base.generation_config.to_json_string())
        return files


def describe_adapters(runtime: Runtime) -> dict[str, Any]:
    """What a manifest says of LoRA adapters, so that `export` can write them. It never costs the checkpoint."""
    if has_adapters(runtime.model):
        try:
            return {"adapters": Pretrained(runtime).describe_adapters()}
        except Exception as error:
            messages.warn_once(f"The checkpoints are whole, but `fastnlp-ds export` will find no adapter: {error!r}")
    return {}


def _corrected(config: dict[str, Any], *, is_tied: bool) -> dict[str, Any]:
    """A config, and those within it, as they hold for the written weights. An adapter on one of two unties them."""
    inner = {k: _corrected(v, is_tied=is_tied) for k, v in config.items() if isinstance(v, dict) and "model_type" in v}
    return with_dtype(config | inner, torch.float32) | ({} if is_tied else {"tie_word_embeddings": False})


def save_pretrained(runtime: Runtime, folder: Path, *, merge: bool) -> None:
    """Write the model, or without `merge` only its adapters if it has any. Rank 0 writes. Collective."""
    if collectives.alone() and runtime.mesh.size > 1:
        raise CheckpointError("The weights are spread over the ranks, so every rank must call save_pretrained.")
    runtime.check_edits()
    found = Pretrained(runtime)
    files = found.adapter_files() if adapters_of(found.model) and not merge else found.model_files()
    write = plan_write(runtime, folder, files)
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
        deque(rest, maxlen=0)  # every rank takes part in each gathering, whatever became of the files
    collectives.together(functools.partial(_raise, failure))
    collectives.together(lambda: write.finish() if write else None)
    if "config.json" in files:
        collectives.on_rank_zero(lambda: save_own_code(base_of(found.model), folder))


def _raise(failure: Exception | None) -> None:
    if failure is not None:
        raise failure


def plan_write(runtime: Runtime, folder: Path, names: Collection[str]) -> folders.Write | None:
    """Raise unless the live model may be written into a folder as the named files. Changes nothing. Collective.

    Rank 0 gets the write, and calls its `finish` once the files are in place.
    """
    is_first = runtime.mesh.rank == 0
    if collectives.share(is_first and any(folder.glob(manifest.DATA_FOLDER))):
        Background.of(runtime.job).wait()  # a checkpoint may be on its way into this folder
    write = collectives.on_rank_zero(lambda: folders.Write(folder, names, runtime.model))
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
    if config and has_adapters(runtime.model):
        with contextlib.suppress(CheckpointError):
            found = Pretrained(runtime)
            files = found.model_files() if config == folders.CONFIG else found.adapter_files()
    for content in files.values():
        yield from ((each.fetch(), False) for each in content.values() if isinstance(each, Lazy))
    if folders.CONFIG in files:  # beside that, the base weights without the adapter would be another model
        return
    contents = Contents(runtime)
    for parameter, whole in runtime.state.whole_weights(lambda _: True, keep=runtime.mesh.rank == 0):
        yield whole, parameter.requires_grad
    yield from ((value, False) for value in contents.others.values() if isinstance(value, torch.Tensor))


def chunks_of(name: str, content: dict[str, Any]) -> Iterator[bytes | memoryview]:
    """The bytes of one of the `FileContents`."""
    if name.endswith(".json"):
        return iter([json.dumps(content, indent=2).encode()])
    return torch_file_chunks(content) if name == folders.PICKLED.name else safetensors_chunks(content)

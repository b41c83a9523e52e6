"""The forms in which a folder holds a model, and writing one of them so that no reader gets an older model.

A write replaces its own form. Another form stays if it holds the same weights, and is moved to a subfolder if not.
"""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open
from torch import nn

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError, writing
from fastnlp_ds.checkpoint.format import manifest
from fastnlp_ds.checkpoint.format.tensors import Store
from fastnlp_ds.checkpoint.models import pickles
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.files import atomic
from fastnlp_ds.hf import adapters

SUPERSEDED = "superseded_by_fastnlp_ds"
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_BESIDE_TOKENIZER = (
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "merges.txt",
)
_OUTDATED = "a-newer-model-is-beside-this"  # in a checkpoint's data folder, so it goes when that is replaced
_SHARD = "-{0}-of-{0}".format("[0-9]" * 5)

Weights = Iterable[tuple[torch.Tensor, bool]]
"""Each whole tensor of a model, and whether it is trained."""


@dataclass(frozen=True)
class Form:
    """One way to hold weights: a file, or shards with an index. With its `config`, `from_pretrained` opens it."""

    name: str
    config: str | None = None

    @property
    def entries(self) -> tuple[str, ...]:
        """The names by which a reader finds it: its file, and any index of shards."""
        return (self.name, f"{self.name}.index.json") if self.config == CONFIG else (self.name,)

    def files_in(self, folder: Path) -> list[Path]:
        """Those of its files that the folder has, without the config."""
        stem, suffix = os.path.splitext(self.name)
        names = list(self.entries)
        for index in self.entries[1:]:
            names += [path.name for path in folder.glob(stem + _SHARD + suffix)]
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                names += [name for name in shards_of(folder / index) if Path(name).match(f"{stem}*{suffix}")]
        return [folder / name for name in sorted(set(names)) if os.sep not in name and os.path.lexists(folder / name)]

    def has_config_in(self, folder: Path) -> bool:
        """Whether a config of Transformers or peft lies in the folder. A script's own config.json is none."""
        content = read_config(folder / self.config) if self.config else {}
        return not content.keys().isdisjoint(("model_type", "architectures", "peft_type"))


STATE_DICT = Form(manifest.MODEL_FILE)
CHECKPOINT = Form(manifest.NAME)
SAFETENSORS = Form("model.safetensors", CONFIG)
PICKLED = Form("pytorch_model.bin", CONFIG)
ADAPTER = Form(adapters.FILE, adapters.CONFIG)
MODELS = (
    STATE_DICT,
    SAFETENSORS,
    PICKLED,
    ADAPTER,
    Form("adapter_model.bin", adapters.CONFIG),
)


def shards_of(index: Path) -> list[str]:
    """The names of the files that an index lists."""
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def read_config(path: Path) -> dict[str, Any]:
    """The content of a JSON file, which is empty if there is none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def has_outdated_checkpoint(folder: Path) -> bool:
    """Whether a model with other weights was written beside the folder's checkpoint, after it."""
    return any(folder.glob(f"{manifest.DATA_FOLDER}/{_OUTDATED}"))


class Write:
    """What writing the named files into a folder means for the models that lie there.

    One process calls `compare` for each of `others`, and `check`. Then it writes the files, and calls `finish`.
    """

    def __init__(self, folder: Path, names: Collection[str], model: nn.Module) -> None:
        self.folder = folder.absolute()
        self._names = set(names)
        self._own = [form for form in (*MODELS, CHECKPOINT) if not self._names.isdisjoint(form.entries)]
        self._check_configs()
        others = [form for form in MODELS if form not in self._own and form.files_in(folder)]
        if {STATE_DICT, CHECKPOINT}.isdisjoint(self._own) and (folder / manifest.NAME).is_file():
            others.append(CHECKPOINT)  # `load_model` takes a state dict before a checkpoint in any case
        self._digests = {form: _digests_in(folder, form, model) for form in others}
        self._stale = others
        self._had_whole_model = any(form.files_in(folder) for form in MODELS if form.config == CONFIG)
        self.others = [form for form in others if self._digests[form] is not None]

    def _check_configs(self) -> None:
        """Transformers applies an adapter to a model that lies beside it, which may have it merged in already."""
        for own, other in ((adapters.CONFIG, CONFIG), (CONFIG, adapters.CONFIG)):
            if own in self._names and other not in self._names and (self.folder / other).exists():
                raise CheckpointError(
                    f"{self.folder} has a {other}, which from_pretrained would mix with this model. Choose another "
                    f"folder."
                )

    def compare(self, form: Form, weights: Weights) -> None:
        """Note whether one of `others` holds only these weights. Forms name them differently, so values decide."""
        held = self._digests[form] or set()
        dtypes = {dtype for dtype, _ in held if dtype.is_floating_point}
        unmatched = set(held)
        lacks_trained = False
        for tensor, is_trained in weights:
            casts = dtypes if tensor.is_floating_point() else [tensor.dtype]
            digests = {_digest(tensor.to(dtype)) for dtype in casts}
            unmatched -= digests
            lacks_trained |= is_trained and held.isdisjoint(digests)
        if not unmatched and not (lacks_trained and form == STATE_DICT):
            self._stale.remove(form)

    def check(self) -> None:
        """Raise if the folder has a model with other weights that must stay where it is."""
        places = self.folder, self.folder / SUPERSEDED
        is_rewritten = any(form.files_in(place) for form in self._own for place in places)
        for form in self._stale:
            files = [] if form == CHECKPOINT else form.files_in(self.folder)
            if any(map(self._is_in_checkpoint, files)):
                self._refuse("a checkpoint with other weights", files)
            if form.has_config_in(self.folder) and form.config not in self._names and not is_rewritten:
                self._refuse("another model", files)  # it may be one that runs start from
        for name in self._names:
            if (self.folder / name).is_dir():
                raise CheckpointError(f"Cannot write {self.folder / name}: it is a folder. Choose another place.")

    def _is_in_checkpoint(self, path: Path) -> bool:
        if path.name == manifest.MODEL_FILE and (path.is_dir() or (self.folder / manifest.STOCK_CHECKPOINT).is_file()):
            return True  # as fastNLP's own drivers save them
        users_files = read_config(self.folder / manifest.NAME).get("users_files", {})
        return CHECKPOINT not in self._own and path.name in users_files

    def _refuse(self, what: str, files: list[Path]) -> None:
        raise CheckpointError(
            f"{self.folder} holds {what}, in {messages.some((path.name for path in files), 3)}, which would still be "
            f"loaded from there. Choose another folder, or move that away. Nothing was written."
        )

    def finish(self) -> None:
        """Once the files are in place, put the older model out of its readers' way."""
        try:
            self._set_stale_aside()
            self._delete_replaced()
            for data in self.folder.glob(manifest.DATA_FOLDER):
                if CHECKPOINT in self._stale:
                    (data / _OUTDATED).touch()
                elif CHECKPOINT in self._digests:
                    (data / _OUTDATED).unlink(missing_ok=True)
        except OSError as error:
            raise CheckpointError(
                f"The new model is in {self.folder}, but an older one is still beside it: {error}."
            ) from error

    def _set_stale_aside(self) -> None:
        aside = self.folder / SUPERSEDED
        forms = [form for form in self._stale if form != CHECKPOINT]
        files = [path for form in forms for path in form.files_in(self.folder)]
        if self._had_whole_model and CONFIG in self._names and GENERATION_CONFIG not in self._names:
            files += self.folder.glob(GENERATION_CONFIG)
        if TOKENIZER_CONFIG in self._names:  # a reader would take an older tokenizer's files with the new one's
            older = [self.folder / name for name in _BESIDE_TOKENIZER if name not in self._names]
            templates = self.folder.glob("additional_chat_templates/*.jinja")
            files += [path for path in older if path.exists()]
            files += [path for path in templates if str(path.relative_to(self.folder)) not in self._names]
        if not files:
            return
        aside.mkdir(exist_ok=True)
        for earlier in [path for form in forms for path in form.files_in(aside)]:
            earlier.unlink()
        for path in files:
            os.replace(path, aside / path.name)
        atomic.sync_folder(self.folder)
        names = messages.some((path.name for path in files), 3)
        messages.warn(f"{names} in {self.folder} belonged to an older model, and went to its subfolder {SUPERSEDED}.")

    def _delete_replaced(self) -> None:
        """The written forms' older shards, and what an earlier write has set aside of those forms."""
        aside = self.folder / SUPERSEDED
        for form in self._own:
            for path in (*form.files_in(self.folder), *form.files_in(aside)):
                if path.parent == aside or path.name not in self._names:
                    path.unlink()
        with contextlib.suppress(OSError):
            aside.rmdir()


def put(folder: Path, files: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    """Write files into a folder. None takes its place before all are on disk."""
    with contextlib.ExitStack() as stack:
        for name, chunks in files.items():
            make_folder_of(folder / name)
            stack.enter_context(writing(folder / name))
            file = stack.enter_context(atomic.replacing(folder / name))
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())


def make_folder_of(path: Path) -> None:
    """Make the folders that a file is to be written in."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def _digest(tensor: torch.Tensor) -> tuple[torch.dtype, bytes]:
    values = tensor.detach().to(CPU).to_dense().contiguous().view(-1)
    return tensor.dtype, xxhash.xxh3_128_digest(values.view(torch.uint8).numpy().data if len(values) else b"")


def _digests_in(folder: Path, form: Form, model: nn.Module) -> set[tuple[torch.dtype, bytes]] | None:
    """Those of a form's tensors, or None if it cannot be read, in which case it is not known to be the same model."""
    try:
        return {_digest(tensor) for tensor in _tensors_in(folder, form, model)} or None
    except Exception:
        return None


def _tensors_in(folder: Path, form: Form, model: nn.Module) -> Iterator[torch.Tensor]:
    if form == CHECKPOINT:
        yield from (stored.whole() for stored in Store(folder, manifest.read(folder)).under("model/").values())
        return
    for path in form.files_in(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                yield from map(file.get_tensor, file.keys())
        elif path.suffix != ".json":
            state = pickles.state_dict_in(path, model)
            yield from (value for value in state.values() if isinstance(value, torch.Tensor))

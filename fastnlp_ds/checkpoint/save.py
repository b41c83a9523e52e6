"""Writing a checkpoint. Each rank writes the pieces that it holds, and rank 0 then commits the manifest."""

import functools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash

from ..config.resolve import DTYPES
from ..runtime import collectives
from ..runtime.engine import Runtime
from ..runtime.partitions import ParameterPartitions, Piece, is_scalar, shape_of
from ..runtime.tables import Table
from . import codec, manifest
from .contents import Contents
from .manifest import CheckpointError
from .tensors import DTYPE_NAMES, Lazy, safetensors_chunks

_DATA_FOLDER = re.compile(r"data-[0-9a-f]{12}")
_IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable")


def save(
    runtime: Runtime, folder: Path, shared: dict[str, Any], own: dict[str, Any], buffers: dict[str, torch.Tensor]
) -> None:
    """Collective. Rank 0's `shared` is saved, and every rank's `own`. `buffers` replace the model's of those names."""
    if collectives.alone() and runtime.world.size > 1:
        raise CheckpointError("Every rank holds a part of a checkpoint, so every rank must call save_checkpoint.")
    if runtime.stepper and runtime.stepper.stepping:
        raise CheckpointError("An optimizer step was interrupted, so the weights are half updated and are not saved.")
    if collectives.maximum([runtime.state.edited()], runtime.world.device) == [1]:
        runtime.state.follow_edits()
    contents = Contents(runtime)
    contents.others.update({name: value for name, value in buffers.items() if name in contents.others})
    first = runtime.world.rank == 0
    folder, data = collectives.share((folder, f"data-{uuid.uuid4().hex[:12]}"))
    digests = collectives.share(_digests(contents) if first else {})
    writer = _Writer(runtime, contents, folder, data)
    try:
        collectives.together(lambda: writer.make_folder() if first else None)
        collectives.together(lambda: writer.write_all(shared, own, digests))
        reports = collectives.gather((writer.files, writer.tensors))
        collectives.together(lambda: _commit(runtime, contents, folder, data, reports, shared) if first else None)
    except Exception:
        if first and not _is_committed(folder, data):
            shutil.rmtree(folder / data, ignore_errors=True)
        raise


def _is_committed(folder: Path, data: str) -> bool:
    try:
        return bool(manifest.read(folder)["data"] == data)
    except CheckpointError:
        return False


def _digests(contents: Contents) -> dict[str, int]:
    tensors = {key: value for key, value in contents.others.items() if isinstance(value, torch.Tensor)}
    return {key: xxhash.xxh3_64_intdigest([*safetensors_chunks({key: Lazy.of(t)})][-1]) for key, t in tensors.items()}


def _commit(
    runtime: Runtime, contents: Contents, folder: Path, data: str, reports: list[Any], shared: dict[str, Any]
) -> None:
    files: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for rank_files, rank_tensors in reports:
        files |= rank_files
        for key, entry in rank_tensors.items():
            tensors.setdefault(key, entry | {"pieces": []})["pieces"] += entry["pieces"]
    engine, part = runtime.engine, contents.transformers_part()
    run = {
        "stage": int(engine.zero_optimization_stage()),
        "world_size": runtime.world.size,
        "precision": next(name for name, dtype in DTYPES.items() if dtype == runtime.dtype),
        "model": type(runtime.model).__name__,
        "optimizer": runtime.optimizer and type(runtime.optimizer).__name__,
        "steps": engine.global_steps,
        "epoch": shared.get("trainer_state", {}).get("cur_epoch_idx"),
    }
    content = {
        "data": data,
        "saved_at_ns": time.time_ns(),
        "run": run,
        "aliases": contents.aliases,
        "transformers": part and {"prefix": part[0], "config": _transformers_config(part[1])},
        "files": files,
        "tensors": tensors,
    }
    manifest.check_sizes(folder, content)
    manifest.sync_folder(folder / data)
    manifest.commit(folder, content)
    for parent in folder.absolute().parents[:2]:
        manifest.sync_folder(parent)
    for old in folder.iterdir():
        if _DATA_FOLDER.fullmatch(old.name) and old.name != data:
            shutil.rmtree(old, ignore_errors=True)


def _transformers_config(model: Any) -> dict[str, Any]:
    return dict(json.loads(model.config.to_json_string()), architectures=[type(model).__name__])


class _Writer:
    def __init__(self, runtime: Runtime, contents: Contents, folder: Path, data: str) -> None:
        self.files: dict[str, Any] = {}
        self.tensors: dict[str, Any] = {}
        self._runtime, self._contents, self._folder, self._data = runtime, contents, folder, data
        self._rank, self._world_size = runtime.world.rank, runtime.world.size
        self._queue: dict[str, Lazy] = {}
        self._loads = [0] * self._world_size

    def make_folder(self) -> None:
        try:
            (self._folder / self._data).mkdir(parents=True)
        except OSError as error:
            raise manifest.cannot_write(self._folder, error) from error

    def write_all(self, shared: dict[str, Any], own: dict[str, Any], digests: dict[str, int]) -> None:
        manifest.check_visible(self._folder / self._data, self._rank)
        contents = self._contents
        optimizer = self._write_trained()
        self._queue_frozen()
        for name, digest in (digests if self._rank == 0 else _digests(contents)).items():
            if self._rank == 0 or digest != digests.get(name):
                self._add_whole(
                    f"model/{name}" if self._rank == 0 else f"rank{self._rank}/{name}", contents.others[name]
                )
        if self._rank == 0:
            extra = {key: value for key, value in contents.others.items() if key not in digests}
            self._write_state("state", {"trainer": shared, "optimizer": optimizer, "extra": extra})
        self._write_state(f"state-rank{self._rank}", own)
        self._flush()

    def _write_trained(self) -> dict[str, Any] | None:
        runtime, names = self._runtime, self._contents.names
        partitions, scalars = runtime.partitions, {}
        for block in partitions.blocks:
            with partitions.opened(block) as state:
                tensors = {f"optimizer/{key}": value for key, value in state.items() if not is_scalar(key, value)}
                for piece in (piece for piece in block.pieces if piece.parameter not in self._contents.tables):
                    name = names[piece.parameter]
                    for member in partitions.members(piece.parameter):
                        scalars[names[member]] = {key: value for key, value in state.items() if is_scalar(key, value)}
                    mine = not partitions.replicated or self._is_my_turn(piece)
                    for prefix, tensor in {"model": block.master, **tensors}.items() if mine else []:
                        if partitions.replicated:
                            self._add_whole(f"{prefix}/{name}", tensor)
                        else:
                            self._add_piece(f"{prefix}/{name}", piece, Lazy.of(piece.of(tensor)))
                if not partitions.replicated:
                    self._flush()  # while the block is in memory
        for stand_in, table in self._contents.tables.items():
            scalars[names[stand_in]] = self._queue_table(names[stand_in], table)
        if runtime.optimizer is None or runtime.stepper is None:
            return None
        groups = [
            {
                "settings": {key: value for key, value in group.items() if key not in _IMPLEMENTATION_KEYS},
                "names": sorted(names[parameter] for parameter in parameters),
            }
            for group, parameters in zip(runtime.optimizer.param_groups, runtime.trained_groups(), strict=True)
        ]
        return {"groups": groups, "scalars": scalars, "engine": runtime.stepper.counters()}

    def _queue_table(self, name: str, table: Table) -> dict[str, Any]:
        """Returns the scalars of its optimizer state."""
        tensors = {f"optimizer/{key}": value for key, value in table.state.items() if not is_scalar(key, value)}
        for prefix, rows in {"model": table.rows, **tensors}.items():
            self._add(f"{prefix}/{name}", table.shape, Lazy.of(rows), first_row=self._rank, row_step=self._world_size)
        return {key: value for key, value in table.state.items() if is_scalar(key, value)}

    def _queue_frozen(self) -> None:
        partitions = self._runtime.partitions
        for parameter, name in self._contents.names.items():
            elsewhere = parameter in self._contents.tables or partitions.holder(parameter) is not parameter
            if elsewhere or parameter in partitions.pieces:
                continue
            piece = partitions.local_piece(parameter)
            if isinstance(partitions, ParameterPartitions):
                lazy = Lazy(parameter.dtype, (piece.stop - piece.start,), functools.partial(partitions.live, piece))
                self._add_piece(f"model/{name}", piece, lazy)
            elif self._is_my_turn(piece):
                self._add_whole(f"model/{name}", parameter)

    def _is_my_turn(self, piece: Piece) -> bool:
        """Of what every rank holds, each writes an equal share."""
        if family := self._runtime.partitions.families.get(piece.parameter):
            return family.replicas.rank() == 0
        rank = self._loads.index(min(self._loads))
        self._loads[rank] += piece.stop - piece.start
        return rank == self._rank

    def _add_piece(self, key: str, piece: Piece, lazy: Lazy) -> None:
        shape = tuple(shape_of(piece.parameter))
        if piece.start < piece.stop or (0 in shape and self._rank == 0):
            self._add(key, shape, lazy, start=piece.start, stop=piece.stop)

    def _add_whole(self, key: str, tensor: torch.Tensor) -> str:
        self._add(key, tuple(tensor.shape), Lazy.of(tensor), start=0, stop=tensor.numel())
        return key

    def _add(self, key: str, shape: tuple[int, ...], lazy: Lazy, **place: int) -> None:
        self._queue[key] = lazy
        self.tensors[key] = {"dtype": DTYPE_NAMES[lazy.dtype], "shape": list(shape), "pieces": [place]}

    def _write_state(self, name: str, state: dict[str, Any]) -> None:
        encoded = codec.encode(state, lambda tensor: self._add_whole(f"{name}/{len(self.tensors)}", tensor))
        self._write_file(f"{name}.json", [json.dumps(encoded, allow_nan=False).encode()])

    def _flush(self) -> None:
        if self._queue:
            file = self._write_file(f"rank{self._rank}-{len(self.files)}.safetensors", safetensors_chunks(self._queue))
            for key in self._queue:
                self.tensors[key]["pieces"][0]["file"] = file
            self._queue = {}

    def _write_file(self, name: str, chunks: Iterable[bytes | memoryview]) -> str:
        relative, digest = f"{self._data}/{name}", xxhash.xxh3_128()
        try:
            with open(self._folder / relative, "wb") as file:
                for chunk in chunks:
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
                self.files[relative] = {"size": file.tell(), "xxh3_128": digest.hexdigest()}
        except OSError as error:
            raise manifest.cannot_write(self._folder / relative, error) from error
        return relative

"""One rank's share of a checkpoint: which tensors and state it saves, in which files."""

import functools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.format import codec
from fastnlp_ds.checkpoint.format.tensors import DTYPE_NAMES, Lazy, safetensors_chunks
from fastnlp_ds.parallel.tables import Table
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.attributes import whole_shape_of
from fastnlp_ds.zero.optimizer.block_state import split_state
from fastnlp_ds.zero.optimizer.traits import keeps_state_elsewhere, shared_state
from fastnlp_ds.zero.sharding import Piece

_IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable")
_FROZEN_FILE_BYTES = 2**26  # so that a change to a few frozen weights leaves the others' files as they were

Sink = Callable[[str, Mapping[str, Lazy] | bytes], None]
"""Takes a file's name and content. The tensors are valid only until it returns."""


def digests_of(contents: Contents) -> dict[str, int]:
    """A hash of each buffer."""
    tensors = {key: value for key, value in contents.others.items() if isinstance(value, torch.Tensor)}
    return {key: xxhash.xxh3_64_intdigest([*safetensors_chunks({key: Lazy.of(t)})][-1]) for key, t in tensors.items()}


def _by_prefix(weights: torch.Tensor, state: dict[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    return [("model", weights), *((f"optimizer/{key}", tensor) for key, tensor in state.items())]


class RankWriter:
    """Hands one rank's files to a sink, and lists their tensors for the manifest. Making one is collective."""

    def __init__(self, runtime: Runtime, contents: Contents, data: str) -> None:
        self.tensors: dict[str, Any] = {}
        self._runtime, self._contents, self._data = runtime, contents, data
        self._rank, self._world_size = runtime.mesh.rank, runtime.mesh.size
        self._sharding, self._scalars = runtime.zero.sharding, runtime.zero.state.scalars()
        self._queue: dict[str, Lazy] = {}
        self._loads, self._counts = [0] * self._world_size, {"": 0, "frozen-": 0}

    def num_bytes(self) -> int:
        """About how much it holds of the model and the optimizer's state."""
        sharding, size, total = self._sharding, self._world_size, 0.0
        for parameter in self._contents.names:
            if piece := sharding.pieces.get(parameter):
                own = (piece.stop - piece.start) / (
                    sharding.num_copies(parameter)
                    if parameter in sharding.slices
                    else size
                    if sharding.replicated
                    else 1
                )
                total += own * (4 + sum(dtype.itemsize for dtype in self._scalars[parameter][1].values()))
            elif sharding.holder(parameter) is parameter:
                total += whole_shape_of(parameter).numel() * parameter.element_size() / size
        tables = [(table.rows, table.state) for table in self._contents.tables.values()]
        return int(total) + sum(tensor.nbytes for tensor in tensors_in([tables, self._contents.others]))

    def write(self, sink: Sink, shared: dict[str, Any], own: dict[str, Any], digests: dict[str, int]) -> None:
        """`digests` are those of rank 0's buffers. No other rank takes part."""
        contents, self._sink = self._contents, sink
        self._write_frozen()
        optimizer = self._write_trained()
        for name, digest in (digests if self._rank == 0 else digests_of(contents)).items():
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
        sharding, scalars = self._sharding, dict[str, Any]()
        # A shard goes to its file while it is in memory.
        for piece, weights, state, sliced in runtime.zero.state.trained(
            lambda: None if sharding.replicated else self._flush()
        ):
            if piece.parameter in self._contents.tables:
                continue
            scalars |= {
                names[member]: self._scalars[piece.parameter][0] for member in sharding.members(piece.parameter)
            }
            for prefix, tensor in (
                _by_prefix(weights, state) if not sharding.replicated or self._is_my_turn(piece) else []
            ):
                if piece.parameter not in sharding.slices and (
                    sharding.replicated or not (sliced or prefix == "model")
                ):
                    self._add_whole(f"{prefix}/{names[piece.parameter]}", tensor)
                else:
                    self._add_piece(f"{prefix}/{names[piece.parameter]}", piece, Lazy.of(tensor))
        for placeholder, table in self._contents.tables.items():
            scalars[names[placeholder]] = split_state(table.state)[0]
            self._queue_table(names[placeholder], table)
        if runtime.optimizer is None or runtime.step is None:
            return None
        groups = [
            {
                "settings": {key: value for key, value in group.items() if key not in _IMPLEMENTATION_KEYS},
                "names": sorted(names[parameter] for parameter in parameters),
            }
            for group, parameters in zip(runtime.optimizer.param_groups, runtime.trained_groups(), strict=True)
        ]
        present = {
            member for p in sharding.pieces if p in runtime.step.gradients.present for member in sharding.members(p)
        }
        lacking = [type(each).__name__ for each in runtime.optimizer if keeps_state_elsewhere(each)]
        if lacking:
            messages.warn_once(f"A run cannot resume from its checkpoints: {lacking[0]} keeps state outside `.state`.")
        return {"groups": groups, "scalars": scalars, "engine": runtime.zero.counters()} | {
            "with_gradient": sorted(names[parameter] for parameter in present),
            "numbers": runtime.optimizer.numbers(),
            "shared": [shared_state(each) for each in runtime.optimizer],
            "freezing": runtime.freezing.state(),
            "lacking": lacking,
        }

    def _queue_table(self, name: str, table: Table) -> None:
        for prefix, rows in _by_prefix(table.rows, split_state(table.state)[1]):
            if f"{prefix}/{name}" not in self.tensors:
                self._add_rows(f"{prefix}/{name}", table, rows)

    def _add_rows(self, key: str, table: Table, rows: torch.Tensor) -> None:
        self._add(key, table.shape, Lazy.of(rows), first_row=self._rank, row_step=self._world_size)

    def _write_frozen(self) -> None:
        sharding = self._sharding
        for parameter, name in self._contents.names.items():
            if sharding.holder(parameter) is not parameter or parameter in sharding.pieces:
                continue
            piece = sharding.local_piece(parameter)
            if table := self._contents.tables.get(parameter):
                self._add_rows(f"model/{name}", table, table.rows)
            elif sharding.is_sharded(parameter) or (parameter in sharding.slices and self._is_my_turn(piece)):
                lazy = Lazy(parameter.dtype, (piece.stop - piece.start,), functools.partial(sharding.live, piece))
                self._add_piece(f"model/{name}", piece, lazy)
            elif parameter not in sharding.slices and self._is_my_turn(piece):
                self._add_whole(f"model/{name}", parameter)
            if sum(math.prod(each.shape) * each.dtype.itemsize for each in self._queue.values()) > _FROZEN_FILE_BYTES:
                self._flush("frozen-")
        self._flush("frozen-")

    def _is_my_turn(self, piece: Piece) -> bool:
        """Of what every rank holds, each writes an equal share."""
        if spread := self._sharding.experts.get(piece.parameter) or self._sharding.slices.get(piece.parameter):
            return spread.replicas.rank == 0
        rank = self._loads.index(min(self._loads))
        self._loads[rank] += piece.stop - piece.start
        return rank == self._rank

    def _add_piece(self, key: str, piece: Piece, lazy: Lazy) -> None:
        shape, part = tuple(whole_shape_of(piece.parameter)), self._sharding.slices.get(piece.parameter)
        first = part.bounds[0] * math.prod(shape[1:]) if part and part.dim == 0 else 0
        columns = {"columns": list(part.bounds)} if part and part.dim == 1 else {}
        if piece.start < piece.stop or (0 in shape and self._rank == 0):
            self._add(key, shape, lazy, start=first + piece.start, stop=first + piece.stop, **columns)

    def _add_whole(self, key: str, tensor: torch.Tensor) -> str:
        self._add(key, tuple(tensor.shape), Lazy.of(tensor), start=0, stop=tensor.numel())
        return key

    def _add(self, key: str, shape: tuple[int, ...], lazy: Lazy, **place: Any) -> None:
        self._queue[key] = lazy
        self.tensors[key] = {"dtype": DTYPE_NAMES[lazy.dtype], "shape": list(shape), "pieces": [place]}

    def _write_state(self, name: str, state: dict[str, Any]) -> None:
        encoded = codec.encode(state, lambda tensor: self._add_whole(f"{name}/{len(self.tensors)}", tensor))
        self._sink(f"{name}.json", json.dumps(encoded, allow_nan=False).encode())

    def _flush(self, kind: str = "") -> None:
        if self._queue:
            name = f"rank{self._rank}-{kind}{self._counts[kind]}.safetensors"
            self._sink(name, self._queue)
            for key in self._queue:
                self.tensors[key]["pieces"][0]["file"] = f"{self._data}/{name}"
            self._queue, self._counts[kind] = {}, self._counts[kind] + 1

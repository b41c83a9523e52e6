"""One rank's share of a checkpoint: which tensors and state it saves, in which files."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash

from fastnlp_ds import messages
from fastnlp_ds.checkpoint import optimizer_attributes
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.format import codec
from fastnlp_ds.checkpoint.format.tensors import DTYPE_NAMES, Lazy, safetensors_chunks
from fastnlp_ds.distributed import consistency
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.layout import Layout, layout_of
from fastnlp_ds.zero.optimizer import whole_states
from fastnlp_ds.zero.optimizer.block_state import split_state
from fastnlp_ds.zero.optimizer.state_view import mark_of
from fastnlp_ds.zero.optimizer.traits import Needs, shared_state

_IMPLEMENTATION_KEYS = ("params", "param_names", "fused", "foreach", "capturable")
_FROZEN_FILE_BYTES = 2**26  # so that a change to a few frozen weights leaves the others' files as they were

Sink = Callable[[str, Mapping[str, Lazy] | bytes], None]
"""Takes a file's name and content. The tensors are valid only until it returns."""


def digests_of(contents: Contents) -> dict[str, int]:
    """A hash of each buffer."""
    tensors = {key: value for key, value in contents.others.items() if isinstance(value, torch.Tensor)}
    return {key: xxhash.xxh3_64_intdigest([*safetensors_chunks({key: Lazy.of(t)})][-1]) for key, t in tensors.items()}


class RankWriter:
    """Hands one rank's files to a sink, and lists their tensors for the manifest. Making one is collective."""

    def __init__(self, runtime: Runtime, contents: Contents, data: str) -> None:
        self.tensors: dict[str, Any] = {}
        self._runtime = runtime
        self._contents = contents
        self._data = data
        self._rank = runtime.mesh.rank
        self._sharding = runtime.sharding
        if runtime.step:
            whole_states.store_edits(runtime.zero)
        self._scalars = runtime.state.scalars()
        self._attributes = [optimizer_attributes.pack(each, contents.names) for each in runtime.optimizer or ()]
        self._lacking = self._with_attributes_apart()
        self._queue: dict[str, Lazy] = {}
        self._loads = [0] * runtime.mesh.size
        self._counts = {"": 0, "frozen-": 0}

    def _with_attributes_apart(self) -> list[str]:
        """The classes of the optimizers whose attributes differ between the ranks. Rank 0's alone are saved."""
        needs = self._runtime.optimizer.needs.items() if self._runtime.optimizer else ()
        return [
            type(optimizer).__name__
            for (optimizer, need), own in zip(needs, self._attributes, strict=True)
            if need is Needs.WHOLE_TENSORS and consistency.compare("a save", mark_of(own)).differing
        ]

    def num_bytes(self) -> int:
        """About how much it holds of the model and the optimizer's state."""
        total = float(sum(tensor.nbytes for tensor in tensors_in(self._contents.others)))
        for layout in map(self._runtime.layout, self._contents.names):
            if not layout.is_in_engine:
                total += sum(tensor.nbytes for tensor in tensors_in(layout.to_save(layout.parameter, {})))
            elif layout.holder is not layout.parameter:
                continue
            elif layout.is_trained:
                bytes_each = 4 + sum(dtype.itemsize for dtype in self._scalars[layout.parameter][1].values())
                total += (layout.piece.stop - layout.piece.start) / layout.num_copies * bytes_each
            else:
                bytes_each = 4 if layout.extra_digits else layout.parameter.element_size()
                total += layout.shape.numel() * bytes_each / len(self._loads)
        return int(total)

    def write(self, sink: Sink, shared: dict[str, Any], own: dict[str, Any], digests: dict[str, int]) -> None:
        """`digests` are those of rank 0's buffers. No other rank takes part."""
        contents = self._contents
        self._sink = sink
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
        runtime = self._runtime
        names = self._contents.names
        is_sharded = not self._sharding.replicated
        inner = runtime.zero.inner
        replicated = {p for p, each in inner.user.by_parameter().items() if each in inner.replicated} if inner else ()
        scalars: dict[str, Any] = {}
        after_block = self._flush if is_sharded else lambda: None  # a shard goes to its file while it is in memory
        for piece, master, tensors, is_flat in runtime.state.trained_pieces(after_block):
            layout = runtime.layout(piece.parameter)
            weight, state = layout.to_save(master, self._scalars[piece.parameter][0] | tensors)
            own_scalars, tensors = split_state(state)
            scalars |= {names[member]: own_scalars for member in layout.members}
            if is_sharded or self._is_my_turn(layout):
                name = names[piece.parameter]
                self._add_part(f"model/{name}", layout, weight, is_shard=is_sharded)
                is_copy = is_sharded and layout.replicas.rank > 0 and piece.parameter in replicated
                for kind, tensor in () if is_copy else tensors.items():
                    self._add_part(f"optimizer/{kind}/{name}", layout, tensor, is_shard=is_flat)
        if runtime.optimizer is None or runtime.step is None:
            return None
        groups = [
            {
                "settings": {key: value for key, value in group.items() if key not in _IMPLEMENTATION_KEYS},
                "names": sorted(names[parameter] for parameter in parameters),
            }
            for group, parameters in zip(runtime.optimizer.param_groups, runtime.trained_groups(), strict=True)
        ]
        present = {member for p in runtime.reached if p in self._sharding.pieces for member in layout_of(p).members}
        for name in self._lacking:
            messages.warn_once(
                f"A run cannot resume from its checkpoints: {name} keeps state outside `.state`, and each rank has a "
                f"part of that. Take out its `mixes_parameters = False`."
            )
        return {"groups": groups, "scalars": scalars, "engine": runtime.zero.counters()} | {
            "with_gradient": sorted(names[parameter] for parameter in present),
            "numbers": runtime.optimizer.numbers(),
            "shared": [shared_state(each) for each in runtime.optimizer],
            "freezing": runtime.freezing.state(),
            "attributes": self._attributes,
            "lacking": self._lacking,
        }

    def _write_frozen(self) -> None:
        for parameter, name in self._contents.names.items():
            layout = self._runtime.layout(parameter)
            if layout.is_trained or layout.holder is not parameter:
                continue
            is_shard = self._sharding.is_sharded(parameter)
            if layout.extra_digits:
                weight, place = layout.frozen_share()
                if place is not None:
                    self._add(f"model/{name}", tuple(layout.shape), Lazy.of(weight), **place)
            elif is_shard or self._is_my_turn(layout):
                weight = layout.own_weight() if is_shard or layout.is_split else parameter
                self._add_part(f"model/{name}", layout, weight, is_shard=is_shard)
            if sum(math.prod(each.shape) * each.dtype.itemsize for each in self._queue.values()) > _FROZEN_FILE_BYTES:
                self._flush("frozen-")
        self._flush("frozen-")

    def _is_my_turn(self, layout: Layout) -> bool:
        """Whether this rank writes what several hold. Of what all hold, each writes an equal share."""
        if not layout.is_common:
            return layout.copies.rank == 0
        rank = self._loads.index(min(self._loads))
        self._loads[rank] += layout.piece.stop - layout.piece.start
        return rank == self._rank

    def _add_part(self, key: str, layout: Layout, tensor: torch.Tensor, *, is_shard: bool) -> None:
        """Add this rank's part of a weight or of its state. `is_shard` says whether ZeRO has cut that."""
        if not (is_shard or layout.is_split):
            self._add_whole(key, tensor)
        elif (place := layout.saved_place()) is not None:
            self._add(key, tuple(layout.shape), Lazy.of(tensor), **place)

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
            self._queue = {}
            self._counts[kind] = self._counts[kind] + 1

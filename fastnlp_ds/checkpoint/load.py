"""Opening a checkpoint on every rank: all checks come first, so that a refused load changes nothing."""

import json
from pathlib import Path
from typing import Any

from .. import messages
from ..runtime import collectives
from ..runtime.engine import Runtime
from . import codec, manifest
from .contents import Contents
from .manifest import CheckpointError
from .tensors import Store


class Opened:
    """A verified checkpoint. Constructing one is collective."""

    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime, self.folder = runtime, folder
        self.manifest = collectives.together(lambda: manifest.read(folder))
        seen = collectives.gather((self.manifest["data"], str(folder)))
        if len({data for data, _ in seen}) > 1:
            raise CheckpointError(f"The ranks are loading different checkpoints: {messages.some(p for _, p in seen)}.")
        collectives.together(self._verify_share)
        self._store = Store(folder, self.manifest)
        self._contents = Contents(runtime)
        self.same_world = self.manifest["run"]["world_size"] == runtime.world.size

    def _verify_share(self) -> None:
        world, files = self._runtime.world, self.manifest["files"]
        manifest.check_sizes(self.folder, self.manifest)
        by_size = sorted(files, key=lambda name: files[name]["size"])
        manifest.check_contents(self.folder, self.manifest, by_size[world.rank :: world.size])

    def _state(self, name: str, part: str | None = None) -> Any:
        data = json.loads((self.folder / self.manifest["data"] / f"{name}.json").read_bytes())
        return codec.decode(data if part is None else data[part], lambda key: self._store[key].whole())

    def shared_state(self) -> dict[str, Any]:
        return dict(self._state("state", "trainer"))

    def own_state(self, key: str) -> Any:
        """This rank's state under `key`. A rank that the saved job did not have gets rank 0's."""
        return self._state(f"state-rank{self._runtime.world.rank if self.had_this_rank else 0}", key)

    @property
    def had_this_rank(self) -> bool:
        return bool(self._runtime.world.rank < self.manifest["run"]["world_size"])

    def weights(self) -> dict[str, Any]:
        source: dict[str, Any] = self._store.under("model/") | self._state("state", "extra")
        if self.same_world:
            source |= self._store.under(f"rank{self._runtime.world.rank}/")
        return source | {alias: source[name] for alias, name in self.manifest["aliases"].items()}

    def check(self) -> None:
        """Raise unless this engine can carry on from the checkpoint."""
        self._contents.check(self.weights(), self.folder)
        optimizer = self._runtime.optimizer
        if optimizer is None:
            return
        fix = "Build the optimizer as before, or use trainer.load_model to take the weights alone. Nothing was loaded."
        if (kind := self.manifest["run"]["optimizer"]) != type(optimizer).__name__:
            raise CheckpointError(f"{self.folder} holds the state of {kind}, not of {type(optimizer).__name__}. {fix}")
        saved = [group["names"] for group in self._state("state", "optimizer")["groups"] if group["names"]]
        own = [names for names in self._group_names() if names]
        if saved != own:
            places = [{(name, i) for i, names in enumerate(groups) for name in names} for groups in (saved, own)]
            moved = sorted({name for name, _ in places[0] ^ places[1]})
            raise CheckpointError(
                f"The optimizer in {self.folder} trains other parameters, or groups them differently: "
                f"{messages.some(moved)}. {fix}"
            )

    def _group_names(self) -> list[list[str]]:
        return [sorted(self._contents.names[p] for p in group) for group in self._runtime.trained_groups()]

    def restore(self, *, keep_edits: bool, new_run: bool) -> None:
        """A new run keeps its own learning rates, schedule and step counts."""
        runtime, store = self._runtime, self._store
        if runtime.optimizer is None or runtime.stepper is None:
            self._contents.load(self.weights(), keep_edits=keep_edits)
            return
        saved = self._state("state", "optimizer")
        tensors: dict[str, dict[str, Any]] = {name: {} for name in saved["scalars"]}
        for key, stored in store.under("optimizer/").items():
            kind, _, name = key.partition("/")
            tensors[name][kind] = stored
        names = self._contents.names
        state = {p: (saved["scalars"][names[p]], tensors[names[p]]) for p in runtime.partitions.pieces}
        runtime.stepper.discard()
        self._contents.load(self.weights(), state, keep_edits=keep_edits)
        if new_run:
            return
        settings = iter(group["settings"] for group in saved["groups"] if group["names"])
        for group, own in zip(runtime.optimizer.param_groups, self._group_names(), strict=True):
            if own:
                group.update(next(settings))
        runtime.stepper.set_counters(saved["engine"])

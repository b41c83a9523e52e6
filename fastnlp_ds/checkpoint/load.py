"""Opening a checkpoint on every rank: all checks come first, so that a refused load changes nothing."""

import json
import os
from pathlib import Path
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.checkpoint import optimizer_attributes
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.discovery import NUMBERING, fallbacks_of
from fastnlp_ds.checkpoint.errors import CheckpointError, DamagedError
from fastnlp_ds.checkpoint.format import codec, manifest, verification
from fastnlp_ds.checkpoint.format.tensors import Store, Stored
from fastnlp_ds.checkpoint.format.upgrade import upgrade
from fastnlp_ds.checkpoint.history import History
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.runtime import Runtime
from fastnlp_ds.zero.layout import layout_of
from fastnlp_ds.zero.optimizer.traits import has_known_step


class Verified:
    """A checkpoint whose files the ranks have checked, each its share. Constructing one is collective.

    With `trainable_only` the files of frozen weights are neither checked nor loaded.
    """

    def __init__(self, runtime: Runtime, folder: Path, *, trainable_only: bool) -> None:
        Background.of(runtime.job).wait()
        self.folder = folder
        self.trainable_only = trainable_only
        self._is_first = runtime.mesh.rank == 0
        self.manifest = collectives.together(lambda: manifest.read(folder))
        if consistency.compare("the loading of a checkpoint", self.manifest["data"]).differing:
            folders = messages.some(collectives.gather(folder))
            raise CheckpointError(f"The ranks are loading different checkpoints: {folders}.")
        collectives.together(lambda: self._check_share(runtime.mesh.rank, runtime.mesh.size))

    def check_users_files(self) -> bool:
        """Whether what a `model_save_fn` wrote is as it was when the checkpoint was made. If not, warn. Collective."""

        def is_altered(name: str, checksum: str) -> bool:
            try:
                return verification.checksum_of(self.folder / name) != checksum
            except OSError:
                return True

        files = self.manifest["users_files"] if self._is_first else {}
        if altered := collectives.share([name for name, checksum in files.items() if is_altered(name, checksum)]):
            messages.warn(
                f"In {self.folder}, {messages.some(altered)} of model_save_fn is damaged, or is from a save that did "
                f"not finish. The checkpoint's own weights are loaded, and model_load_fn is not called."
            )
        return not altered

    def _check_share(self, rank: int, size: int) -> None:
        files = self.manifest["files"]
        names = [name for name in files if not (self.trainable_only and manifest.is_frozen(name))]
        verification.check_sizes(self.folder, self.manifest, names)
        by_size = sorted(names, key=lambda name: files[name]["size"])
        verification.check_contents(self.folder, self.manifest, by_size[rank::size])


def verify(runtime: Runtime, given: str | os.PathLike[str], *, trainable_only: bool) -> Verified:
    """Verify a checkpoint. From a damaged one that `latest_checkpoint` found, fall back to the next. Collective."""
    earlier = fallbacks_of(given)
    found = collectives.share(None if earlier is None else [os.fspath(given), *earlier])
    damages: list[DamagedError] = []
    for folder in found or [os.fspath(given)]:
        NUMBERING.follow([Path(folder)] if runtime.mesh.rank == 0 else [])
        try:
            verified = Verified(runtime, Path(folder), trainable_only=trainable_only)
        except DamagedError as error:
            if not found:
                raise
            messages.warn(f"Skipped {folder}: {error}")
            damages.append(error)
            History.of(runtime).damaged.add(Path(folder).absolute())
            continue
        if damages:
            messages.warn(f"Falling back to {folder}, since {len(damages)} later checkpoint(s) are damaged.")
        return verified
    raise type(damages[0])(f"None of the {len(damages)} checkpoint(s) is whole. In the newest, {damages[0]}")


class Opened:
    """A verified checkpoint, to be read into a runtime."""

    def __init__(self, runtime: Runtime, verified: Verified) -> None:
        self._runtime = runtime
        self.folder = verified.folder
        self.manifest = verified.manifest
        self._store = Store(self.folder, self.manifest)
        self._contents = Contents(runtime)
        self.same_world = self.manifest["run"]["world_size"] == runtime.mesh.size
        tensors = self.manifest["tensors"] if verified.trainable_only else {}
        self._unread = {
            key for key, entry in tensors.items() if any(manifest.is_frozen(p["file"]) for p in entry["pieces"])
        }

    def _state(self, name: str, part: str | None = None) -> Any:
        data = json.loads((self.folder / self.manifest["data"] / f"{name}.json").read_bytes())
        return codec.decode(data if part is None else data[part], lambda key: self._store[key].whole())

    def shared_state(self) -> dict[str, Any]:
        """The Trainer's state that all ranks share."""
        return dict(upgrade("trainer", self._state("state", "trainer")))

    def settings(self) -> list[dict[str, Any]]:
        """The settings of each of the saved optimizers' groups."""
        saved = self._optimizer_state()
        return [group["settings"] for group in saved["groups"]] if saved else []

    def _optimizer_state(self) -> Any:
        return upgrade("optimizer", self._state("state", "optimizer"))

    def own_state(self, key: str) -> Any:
        """This rank's state under `key`. A rank that the saved job did not have gets rank 0's."""
        return self._state(f"state-rank{self._runtime.mesh.rank if self.had_this_rank else 0}", key)

    @property
    def had_this_rank(self) -> bool:
        """Whether the saved job had a rank of this number."""
        return bool(self._runtime.mesh.rank < self.manifest["run"]["world_size"])

    def weights(self, *, with_unread: bool = False) -> dict[str, Any]:
        """The model's state dict, whose tensors are read only as they are needed. `with_unread` adds those left out."""
        source: dict[str, Any] = self._store.under("model/") | self._state("state", "extra")
        if self.same_world:
            source |= self._store.under(f"rank{self._runtime.mesh.rank}/")
        source |= {alias: source[name] for alias, name in self.manifest["aliases"].items()}
        return {k: v for k, v in source.items() if with_unread or not (isinstance(v, Stored) and v.key in self._unread)}

    def fitted(self, contents: Contents, *, with_unread: bool = False) -> dict[str, Any]:
        """What a model takes of the `weights`."""
        names = self.weights(with_unread=True)
        return contents.fitted(self.weights(with_unread=with_unread), names, self.manifest["run"]["model"])

    def check(self) -> None:
        """Raise unless this engine can carry on from the checkpoint."""
        self._contents.check(self.fitted(self._contents, with_unread=True), self.folder)
        optimizer = self._runtime.optimizer
        if optimizer is None:
            return
        fix = "Build the optimizer as before, or use trainer.load_model to take the weights alone. Nothing was loaded."
        if (kind := self.manifest["run"]["optimizer"]) != optimizer.name:
            raise CheckpointError(f"{self.folder} holds the state of {kind}, not of {optimizer.name}. {fix}")
        state = self._optimizer_state()
        unknown = {type(each).__name__ for each in optimizer if not has_known_step(each)}
        for name in unknown.intersection(state["lacking"]):
            raise CheckpointError(
                f"{name} keeps some of its state outside `optimizer.state`, and {self.folder} lacks "
                f"that. Use trainer.load_model to take the weights alone. Nothing was loaded."
            )
        if state["freezing"] and self._runtime.freezing.fits(state["freezing"]):
            return
        if state["freezing"]:
            fix += " Of the changes that a run makes to its groups, only add_param_group can be resumed."
        saved = [group["names"] for group in state["groups"] if group["names"]]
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
        """Load the weights and the optimizer. A new run keeps its own learning rates, schedule and step counts."""
        runtime = self._runtime
        store = self._store
        if runtime.optimizer is None or runtime.step is None:
            self._contents.load(self.fitted(self._contents), keep_edits=keep_edits)
            return
        saved = self._optimizer_state()
        tensors: dict[str, dict[str, Any]] = {name: {} for name in saved["scalars"]}
        for key, stored in store.under("optimizer/").items():
            kind, _, name = key.partition("/")
            tensors[name][kind] = stored
        names = self._contents.names
        runtime.step.gradients.discard()
        if (freezing := saved["freezing"]) and not new_run:
            runtime.freezing.resume(freezing)
            self._contents = Contents(runtime)
        trained = [member for holder in runtime.sharding.pieces for member in layout_of(holder).members]
        state = {p: (saved["scalars"].get(names[p], {}), tensors.get(names[p], {})) for p in trained}
        self._contents.load(self.fitted(self._contents), state, keep_edits=keep_edits)
        runtime.step.gradients.set_to_none()
        device = CPU if runtime.engine.zero_offload_optimizer() else runtime.device
        for optimizer, attributes in zip(runtime.optimizer, saved["attributes"], strict=False):
            optimizer_attributes.unpack(optimizer, attributes, names, device)
        if new_run:
            return
        with_gradient = set(saved["with_gradient"])
        runtime.step.gradients.note_present(
            parameter for parameter in runtime.sharding.pieces if names[parameter] in with_gradient
        )
        groups = runtime.optimizer.param_groups
        if len(groups) != len(saved["groups"]) or not (
            freezing or self._group_names() == [g["names"] for g in saved["groups"]]
        ):
            groups = [group for group, own in zip(groups, self._group_names(), strict=True) if own]
            saved["groups"] = [group for group in saved["groups"] if group["names"]]
        for group, earlier in zip(groups, saved["groups"], strict=True):
            group.update(earlier["settings"])
        for optimizer, numbers in zip(runtime.optimizer, saved["numbers"], strict=False):
            vars(optimizer).update(numbers)
        for optimizer, shared in zip(runtime.optimizer, saved["shared"], strict=False):
            optimizer.state.update(shared)
        runtime.zero.set_counters(saved["engine"])

"""The loaders that a script puts in a Trainer's `dataloader`, and getting them back when a run is resumed."""

import copy
import inspect
import math
import traceback
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from fastnlp_ds import messages, overrides
from fastnlp_ds.data.comparison import fingerprints, same_data
from fastnlp_ds.data.sharding import loaders, position
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration import checks
from fastnlp_ds.integration.builtin import callback_state
from fastnlp_ds.training.runtime import Runtime

Record = dict[str, Any]
"""Of a loader: the first `epoch` to use it, its `rows`, and the `hook` that set it, with `counts` and `random`."""

_COUNTS = ("cur_epoch_idx", "batch_idx_in_epoch", "global_forward_batches")
_REPEATABLE = ("on_train_begin", "on_train_epoch_begin", "on_train_batch_end", "on_train_epoch_end")
_ON_LOAD = "on_load_checkpoint"
_ADVICE = "Have the callback save what it needs in on_save_checkpoint, and set the loader in on_load_checkpoint too."


class Replacements:
    """Shares out each new loader, and records those that are set within a run."""

    def __init__(self, trainer: Any, runtime: Runtime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._first = position.bare(trainer.dataloader)
        self.rows = checks.describe_data(self._first, trainer.driver.data_fingerprint)  # of the `first` loader
        self._note_given(trainer.train_dataloader)
        self.is_running = False
        self.is_in_epoch = False
        self.records: list[Record] = []  # of the loader in use, and of later ones
        self._saved: list[Record] = []  # those that a resumed run has yet to come to
        self._is_loaded = False
        self._random: randomness.RandomState | None = None  # as the latest event that `begin_event` was told of began
        self._planned: dict[str, Any] = {}  # the Trainer's counts of batches, before any callback has changed them
        self._added: dict[str, int] = {}  # to those, in the run that is resumed

    def _note_given(self, loader: Any) -> None:
        self._given = loader
        self._collate = getattr(loader, "collate_fn", None)
        for dataset in fingerprints.nested_datasets(loader):
            if getattr(type(dataset), "states_stop_tokens", False):
                self._runtime.stop_tokens |= dict.fromkeys(dataset.stop_tokens)

    def follow_given(self) -> None:
        """Give this rank's share any collate function that the script has since put into its own loader."""
        if getattr(self._given, "collate_fn", None) is not self._collate:
            self._note_given(self._given)
            position.bare(self._trainer.dataloader).collate_fn = self._collate

    def begin_run(self) -> None:
        """Plan a run by the loader that the Trainer has now, unless a checkpoint has been loaded for it."""
        if self.records and not self._is_loaded:
            self.rows = self.records[-1]["rows"]
            self.records = []

    def begin_training(self) -> None:
        """Note the run's plan, before `on_train_begin`."""
        self.is_running = True
        self._is_loaded = False
        self._planned = {name: getattr(self._trainer, name) for name in ("num_batches_per_epoch", "n_batches")}
        self.begin_event("on_train_begin")

    def begin_event(self, event: str) -> None:
        """Note the generators, from which a callback may draw a loader. An event that is repeated gets its old ones."""
        for record in self._saved[:1]:
            is_same = event == "on_train_begin" or record["counts"][0] == self._trainer.cur_epoch_idx
            if is_same and record["hook"] and record["hook"][0] == event:
                randomness.restore(record["random"], None)
        self._random = randomness.capture(None)

    @property
    def first(self) -> Any:
        """The loader by which the run is planned."""
        return self._first if self.records else position.bare(self._trainer.dataloader)

    @property
    def any(self) -> bool:
        """Whether this run, or the one that it resumes, has replaced its loader."""
        return bool(self.records or self._saved)

    def take(self, loader: Any) -> Any:
        """What the Trainer keeps of a loader that it is given: this rank's share. Collective."""
        trainer = self._trainer
        is_wrapper = not isinstance(loader, DataLoader) and loaders.is_share(loader, loaders.TRAINING)
        if (
            is_wrapper
            or isinstance(loader, position.Remainder)
            or position.bare(loader) is position.bare(trainer.dataloader)
        ):
            return loader
        if collectives.alone() and self._runtime.mesh.size > 1:
            raise RuntimeError("Only one rank sets trainer.dataloader. Set it on every rank, to the same data.")
        with self._runtime.access.paused("the setting of trainer.dataloader"):
            trainer.driver.data_fingerprint = None
            self._note_given(loader)
            if not loaders.is_share(loader, loaders.TRAINING):
                is_split = trainer.kwargs.get("use_dist_sampler", True)
                try:
                    loader = trainer.driver.set_dist_repro_dataloader(loader, "dist" if is_split else None)
                except ValueError as error:
                    if self.is_running and "use_dist_sampler" in str(error):  # the ranks' data differ
                        raise ValueError(f"{error} {loaders.MINED_APART}") from None
                    raise
            rows = checks.describe_data(position.bare(loader), trainer.driver.data_fingerprint)
        hook = self._running_hook()
        if self.is_running or hook:
            self._first = self.first
            epoch = trainer.cur_epoch_idx + self.is_in_epoch
            counts = [getattr(trainer, name) for name in _COUNTS]
            earlier = [record for record in self.records if record["epoch"] < epoch]
            self.records = [
                *earlier[-2:],
                {"epoch": epoch, "rows": rows, "hook": hook, "counts": counts, "random": self._random},
            ]
        else:
            self.rows = rows
            self.records = []
        return loader

    def _running_hook(self) -> list[Any] | None:
        """The event of the callback that is running, and its name."""
        running = {frame.f_code for frame, _ in traceback.walk_stack(None)}
        for event in (_ON_LOAD, *_REPEATABLE):
            for hook in self._trainer.callback_manager.callback_fns.get(event, ()):
                if getattr(inspect.unwrap(hook), "__code__", None) in running:
                    return [event, hook.__qualname__]
        return None

    def describe(self, epoch: int) -> dict[str, Any] | None:
        """What a checkpoint of this epoch keeps. It has the record of its loader, and those of later ones."""
        if not self.any:
            return None
        records = sorted([*self.records, *self._saved], key=lambda record: record["epoch"])
        planned = self._planned.items()
        return {
            "records": [r for r in records if r["epoch"] <= epoch][-1:] + [r for r in records if r["epoch"] > epoch],
            "first": position.describe(self.first, self._runtime.group.replicas.size),
            "added": {name: getattr(self._trainer, name) - count for name, count in planned if isinstance(count, int)},
        }

    def restore(self, saved: dict[str, Any] | None, scale: float) -> None:
        """Expect a saved run's loaders. Each of its batches is `scale` of this run's."""
        self._saved = saved["records"] if saved else []
        self._added = {name: math.ceil(count * scale) for name, count in saved["added"].items()} if saved else {}
        self.records = []
        self._is_loaded = not self.is_running

    def restore_plan(self) -> None:
        """Give a resumed run the batches that the stopped one's callbacks had added to its plan."""
        for name, count in self._added.items():
            setattr(self._trainer, name, self._planned[name] + count)

    def catch_up(self, *, is_repeat: bool) -> bool:
        """After `on_train_epoch_begin`, give a resumed run the loader that the stopped one had set for this epoch.

        Returns whether there was one. `is_repeat` says that the stopped run had begun this epoch.
        """
        trainer = self._trainer
        epoch = trainer.cur_epoch_idx
        due = [record for record in self._saved if record["epoch"] <= epoch]
        self._saved = self._saved[len(due) :]
        if not due:
            return False
        saved = due[-1]
        latest = self.records[-1] if self.records else None
        event = latest and latest["hook"] and latest["hook"][0]
        if latest and not is_repeat and latest["epoch"] == epoch and event not in (_ON_LOAD, "on_train_begin"):
            self._added = {}
            return False  # a newer one
        if not (latest and (latest["hook"] == saved["hook"] or event == _ON_LOAD)):
            self._repeat(saved)
        if not self.records:
            raise ValueError(f"The saved run had replaced trainer.dataloader, and this one has not. {_ADVICE}")
        self._compare(saved["rows"], self.records[-1]["rows"])
        self.records = [saved | {"rows": self.records[-1]["rows"]}]
        self.restore_plan()
        if not self._saved:
            self._added = {}
        return True

    def _repeat(self, saved: Record) -> None:
        """Call the hook that had set a loader, at the counts of that time. What callbacks save stays as it is."""
        trainer = self._trainer
        event, name = saved["hook"] or (None, None)
        hooks = trainer.callback_manager.callback_fns.get(event, ()) if event in _REPEATABLE else ()
        with ExitStack() as stack:
            stack.enter_context(randomness.preserved(self._runtime.device))
            if saved["random"]:
                randomness.restore(saved["random"], None)
            stack.enter_context(self._runtime.access.user_code(self._runtime))
            stack.enter_context(callback_state.unchanged(trainer, self._runtime.require_step().optimizer))
            for count, value in zip(_COUNTS, saved["counts"], strict=True):
                stack.enter_context(overrides.attribute(trainer.trainer_state, count, value))
            for hook in (hook for hook in hooks if getattr(hook, "__qualname__", None) == name):
                if not inspect.ismethod(hook):
                    inspect.unwrap(hook)(trainer)  # without the filter of `Trainer.on`, which counts its calls
                    continue
                callback: Any = hook.__self__
                state = copy.deepcopy(callback.on_save_checkpoint(trainer))
                hook(trainer)
                callback.on_load_checkpoint(trainer, state)

    def _compare(self, saved: dict[str, Any] | None, now: dict[str, Any] | None) -> None:
        if not (saved and now):
            return
        if saved["length"] != now["length"]:
            raise ValueError(
                f"The saved run had set trainer.dataloader to {saved['length']} samples, and this one has set it to "
                f"{now['length']}. {_ADVICE}"
            )
        if same_data.differing_fields(saved, now) or saved["splits"] != now["splits"]:
            messages.warn(
                f"The trainer.dataloader that was set on resuming has other rows than the saved one. {_ADVICE}"
            )

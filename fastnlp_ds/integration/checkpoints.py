"""The states that fastNLP hands a driver, into a checkpoint and back."""

from pathlib import Path
from typing import Any, Protocol

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.load import Opened, Verified
from fastnlp_ds.checkpoint.manifest import CheckpointError
from fastnlp_ds.checkpoint.save import save
from fastnlp_ds.data import randomness
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.runtime import Runtime


class Follower(Protocol):
    """Knows a Trainer's place in its run. `callbacks.resume.Progress` describes the methods."""

    def mark(self) -> Any: ...
    def describe(self, mark: Any) -> dict[str, Any]: ...
    def plan(self, saved: dict[str, Any]) -> int: ...
    def check_data(self, saved: dict[str, Any]) -> None: ...
    def resume(self, saved: dict[str, Any], random: dict[str, Any] | None) -> tuple[Any, int]: ...


def stated_settings(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The numbers among the settings of an optimizer's groups, with the learning rate as it was before any schedule."""
    rates = [{"lr": group.get("initial_lr", group.get("lr"))} for group in groups]
    return [
        {
            key: value
            for key, value in (group | rate).items()
            if type(value) in (int, float, tuple) and key != "initial_lr"
        }
        for group, rate in zip(groups, rates, strict=True)
    ]


def _tell_of_overridden(script: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
    changes = {
        f"{'the learning rate' if key == 'lr' else key} is {earlier[key]} and not the script's {value}": None
        for own, earlier in zip(script, saved, strict=False)
        for key, value in own.items()
        if earlier.get(key, value) != value
    }
    if changes:
        messages.warn(
            f"The run goes on with the checkpoint's optimizer settings, so {messages.some(changes, 4)}. For other "
            f"settings, pass resume_training=False to start a new run from it, or set them in on_train_begin."
        )


def save_run(runtime: Runtime, folder: Path, states: dict[str, Any], follower: Follower, **how: bool) -> None:
    """Save a checkpoint from which a Trainer can resume. Collective."""
    mark = follower.mark()
    counts = {
        "cur_epoch_idx": mark.epoch,
        "batch_idx_in_epoch": mark.batch,
        "global_forward_batches": mark.global_batch,
    }
    shared = {"trainer_state": counts, "progress": follower.describe(mark)}
    own = {"states": states, "random": {"random": mark.random, "epoch_random": mark.epoch_random}}
    save(runtime, folder, shared, own, mark.buffers, **how)


def save_states(runtime: Runtime, folder: Path, states: dict[str, Any], **how: bool) -> None:
    """Save a checkpoint for a loop of the user's own, which says where it is through `states`."""
    own = {"states": states, "random": {"random": randomness.capture(runtime.job.device)}}
    save(runtime, folder, {}, own, {}, **how)


def load(
    runtime: Runtime, verified: Verified, follower: Follower | None, *, resume: bool, keep_edits: bool
) -> dict[str, Any]:
    """Load a checkpoint if it fits, and return the states that fastNLP expects. Collective."""
    opened, folder = Opened(runtime, verified), verified.folder

    def checked() -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
        opened.check()
        if follower is not None and not resume:
            return {}, {}, None
        shared = opened.shared_state()
        if follower is not None:
            if "progress" not in shared:
                raise CheckpointError(f"{folder} was saved without a Trainer. Pass resume_training=False to load it.")
            follower.plan(shared["progress"])
            follower.check_data(shared["progress"])
        if resume and runtime.optimizer:
            first = shared.get("progress", {}).get("stated_settings") or stated_settings(opened.settings())
            _tell_of_overridden(stated_settings(runtime.optimizer.param_groups), first)
        return shared, opened.own_state("states"), opened.own_state("random") if opened.had_this_rank else None

    shared, states, random = collectives.together(checked)
    opened.restore(keep_edits=keep_edits, new_run=follower is not None and not resume)
    runtime.resumed_from = folder.absolute(), verified.manifest["files"]
    if follower is not None and resume:
        loader, batch = follower.resume(shared["progress"], random)
        messages.info(f"Resuming from {folder}, at epoch {shared['progress']['epoch']}, batch {batch}.")
        return states | {"trainer_state": shared["trainer_state"], "dataloader": loader, "batch_idx_in_epoch": batch}
    if resume and random:
        randomness.restore(random["random"], runtime.job.device)
    return states

"""The states that fastNLP hands a driver, into a checkpoint and back."""

from pathlib import Path
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.history import History
from fastnlp_ds.checkpoint.load import Opened, Verified
from fastnlp_ds.checkpoint.save import save
from fastnlp_ds.devices import randomness
from fastnlp_ds.distributed import collectives
from fastnlp_ds.integration.run.progress import Progress
from fastnlp_ds.integration.run.resume import stated_settings, warn_of_overridden
from fastnlp_ds.training.runtime import Runtime


def save_run(runtime: Runtime, folder: Path, states: dict[str, Any], progress: Progress, **how: bool) -> None:
    """Save a checkpoint from which a Trainer can resume. Collective."""
    mark = progress.mark()
    counts = {
        "cur_epoch_idx": mark.epoch,
        "batch_idx_in_epoch": mark.batch,
        "global_forward_batches": mark.global_batch,
    }
    shared = {"trainer_state": counts, "progress": progress.describe(mark), "unpadding": runtime.unpadding.describe()}
    random: dict[str, Any] = {"random": mark.random, "epoch_random": mark.epoch_random}
    random |= {"budget": runtime.budget.describe(), "wants_padding_trial": runtime.unpadding.is_wanted}
    save(runtime, folder, shared, {"states": states, "random": random}, mark.buffers, **how)


def save_states(runtime: Runtime, folder: Path, states: dict[str, Any], **how: bool) -> None:
    """Save a checkpoint for a loop of the user's own, which says where it is through `states`."""
    random = {"random": randomness.capture(runtime.device), "budget": runtime.budget.describe()}
    save(runtime, folder, {}, {"states": states, "random": random}, {}, **how)


def load(
    runtime: Runtime, verified: Verified, progress: Progress | None, *, resume: bool, keep_edits: bool
) -> dict[str, Any]:
    """Load a checkpoint if it fits, and return the states that fastNLP expects. Collective."""
    opened = Opened(runtime, verified)
    folder = verified.folder

    def checked() -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
        opened.check()
        if progress is not None and not resume:
            return {}, {}, None
        shared = opened.shared_state()
        if progress is not None:
            if "progress" not in shared:
                raise CheckpointError(f"{folder} was saved without a Trainer. Pass resume_training=False to load it.")
            progress.check(shared["progress"])
        if resume and runtime.optimizer:
            first = shared["progress"]["stated_settings"] if "progress" in shared else None
            now = stated_settings(runtime.optimizer.param_groups)
            warn_of_overridden(now, first or stated_settings(opened.settings()))
        return shared, opened.own_state("states"), opened.own_state("random") if opened.had_this_rank else None

    shared, states, random = collectives.together(checked)
    opened.restore(keep_edits=keep_edits, new_run=progress is not None and not resume)
    History.of(runtime).note_resume(folder, verified.manifest["files"])
    if resume:
        runtime.budget.restore(random and random.get("budget"))
    if progress is not None and resume:
        if "unpadding" in shared:
            runtime.unpadding.restore(shared["unpadding"], is_wanted=bool(random and random["wants_padding_trial"]))
        loader, batch = progress.restore(shared["progress"], random)
        messages.info(f"Resuming from {folder}, at epoch {shared['progress']['epoch']}, batch {batch}.")
        return states | {"trainer_state": shared["trainer_state"], "dataloader": loader, "batch_idx_in_epoch": batch}
    if resume and random:
        randomness.restore(random["random"], runtime.device)
    return states

"""Checking that all ranks have built the same Trainer, on the same data."""

from typing import Any

from fastNLP import CheckpointCallback, LoadBestModelCallback

from fastnlp_ds.data.comparison import fingerprints, same_data
from fastnlp_ds.data.comparison.fingerprints import Fingerprint
from fastnlp_ds.data.sharding.orders import has_order, order_of
from fastnlp_ds.data.sharding.samplers import inner_samplers
from fastnlp_ds.distributed import collectives, consistency
from fastnlp_ds.training.setup.checks import SAME_FILES, check_same

_SAVERS = (CheckpointCallback, LoadBestModelCallback)


def check_trainer(trainer: Any) -> None:
    """Raise unless the ranks' Trainers have the same length, evaluations and savers. Collective."""
    stated = {
        "n_epochs": trainer.n_epochs,
        "n_batches": trainer.n_batches,
        "evaluate_every": trainer.evaluate_every if isinstance(trainer.evaluate_every, int) else "a function",
        "having an evaluator": trainer.evaluator is not None,
    }
    check_same("built another Trainer", stated, SAME_FILES)
    savers = [type(each).__name__ for each in trainer.callback_manager.all_callbacks if isinstance(each, _SAVERS)]
    advice = "Give those to every rank, outside any `if rank == 0`. They see to it that each file is written once."
    check_same("built another Trainer", {"the callbacks that save": savers}, advice)


def check_run(*, resumes: bool) -> None:
    """Raise unless all ranks resume, or none. Collective."""
    advice = "Keep the checkpoints in a folder that all hosts share."
    check_same("starts another run", {"having a checkpoint to resume from": resumes}, advice)


def _fingerprint_of(loader: Any) -> Fingerprint:
    return fingerprints.of(loader.dataset, has_workers=loader.num_workers > 0)


def agree_on_data(loader: Any, *, driver_splits: bool) -> Fingerprint | None:
    """Raise unless all ranks that share out this loader's dataset hold the same. Collective.

    Returns its fingerprint, unless each rank has data of its own.
    """
    samplers = inner_samplers(order_of(loader)) if has_order(loader) else []
    is_shared = bool(samplers) and (driver_splits or any(getattr(each, "num_replicas", 1) > 1 for each in samplers))
    (any_apart,) = consistency.compare("the sharing out of a dataloader", None, not is_shared).maxima
    return None if any_apart else same_data.check_ranks(collectives.gather(_fingerprint_of(loader)))


def describe_data(loader: Any, fingerprint: Fingerprint | None) -> dict[str, Any] | None:
    """What a checkpoint keeps of a Trainer's data. A stream has its own check."""
    if not has_order(loader):
        return None
    return same_data.describe(loader, fingerprint or _fingerprint_of(loader))

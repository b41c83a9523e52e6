"""The memory that every rank needs to compute the loss of the whole batch, and the error if it has not that much."""

from fastnlp_ds.config.memory import gib
from fastnlp_ds.training.rows.search import Found

KEEP_APART = (
    "To keep each rank's batch to itself, which computes another loss, have train_step return 'loss_weight' beside "
    "the loss: the number of samples or tokens that it is a mean over."
)


def check(found: Found, num_samples: int, free_bytes: int, why: str) -> None:
    """Raise unless the gathered outputs, their gradients and all that the script makes of them fit."""
    gathered = round(found.gathered_bytes * num_samples)
    needed = 2 * gathered + round(found.other_bytes * num_samples)
    if needed <= free_bytes:
        return
    what = f"of which {gib(gathered)} are gathered outputs" if found.plans else "as no module treats each row by itself"
    raise ValueError(
        f"The loss does not split over ranks: {why}. So every rank computes it for all {num_samples} samples of a "
        f"round, which takes about {gib(needed)}, {what}, and {gib(free_bytes)} are free. Use a smaller batch or fewer "
        f"ranks, or have one module reduce each row to what the loss needs, such as a pooled vector. {KEEP_APART}"
    )

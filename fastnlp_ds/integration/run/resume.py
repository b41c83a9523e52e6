"""Fitting a saved run to this Trainer, whose ranks, batch size, accumulation or settings may be others."""

from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.data.sharding import position
from fastnlp_ds.data.sharding.orders import layout_of
from fastnlp_ds.data.streams import streams
from fastnlp_ds.distributed import collectives
from fastnlp_ds.nn.exchange import Peers
from fastnlp_ds.parallel.batch_group import BatchGroup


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


def warn_of_overridden(script: list[dict[str, Any]], saved: list[dict[str, Any]]) -> None:
    """Warn if the script states other settings than the saved run began with."""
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


def stream_places(loader: Any, place: streams.Place | None, group: BatchGroup) -> list[dict[str, Any] | None] | None:
    """The place in a stream, to be saved: one if the driver splits it, and otherwise each replica's. Collective."""
    if not streams.is_stream(loader):
        return None
    own = place.to_plain() if place else None
    if streams.ways_of(loader) == group.replicas.size:
        return [own]
    return collectives.gather(own)[:: group.size]


def own_stream_place(saved: dict[str, Any], loader: Any, replicas: Peers) -> streams.Place | None:
    """This rank's among the saved places. Raises if they do not suit its ranks and workers."""
    places = saved["streams"]
    if not (places and streams.is_stream(loader)):
        return None
    count = 1 if streams.ways_of(loader) == replicas.size else replicas.size
    own = places[replicas.rank % count] if len(places) == count else None
    if saved["batch"] and (len(places) != count or (own and len(own["workers"]) != max(loader.num_workers, 1))):
        raise ValueError(
            "The checkpoint stopped inside a stream, where each worker, and with use_dist_sampler=False each rank, "
            "has its own place. Keep their numbers, or pass resume_training=False to start a new run from it."
        )
    return streams.Place.from_plain(own) if own else None


def batches_done(saved: dict[str, Any], loader: Any, num_replicas: int, accumulation: int) -> int | None:
    """How many of this Trainer's batches the saved run had done, where the number of its epoch does not tell."""
    if saved["global_batch"] is None or (position.has_steady_length(loader) and not saved.get("replaced")):
        return None
    before, now = position.samples_per_batch(saved["data"], loader, num_replicas)
    done: int = saved["global_batch"] * before // now
    return done if accumulation == saved["accumulation"] and before == now else done - done % accumulation


def keeps_global_batch(saved: dict[str, Any], loader: Any, batch: int, num_replicas: int, accumulation: int) -> bool:
    """Whether a step has as many samples as in the saved run. It warns if the steps will be other ones."""
    old_size, old_replicas = saved["data"]["layout"]
    before: int = (old_size or 1) * old_replicas * saved["accumulation"]
    size, replicas = layout_of(loader, num_replicas)
    now: int = (size or 1) * replicas * accumulation
    is_regrouped = accumulation != saved["accumulation"] and position.has_steady_length(loader)
    if before != now:
        messages.warn(
            f"The global batch was {before} when this checkpoint was saved, and is {now} now, so the run goes on "
            f"with other steps. To keep them, make batch size x ranks x accumulation_steps equal {before}."
        )
    elif is_regrouped and (len(loader) * saved["epoch"] + batch) % accumulation:
        messages.warn("The epochs do not divide into the same steps under this layout, so the next step is short.")
    return before == now

"""Keeping fastNLP's savers to their own folders after a resume, with a top-k of what really lies there."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastNLP.core.callbacks.topk_saver import Saver, TopkQueue, TopkSaver
from fastNLP.envs import FASTNLP_EVALUATE_RESULT_FILENAME

from fastnlp_ds import messages
from fastnlp_ds.checkpoint import claims, discovery, errors
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.discovery import NUMBERING
from fastnlp_ds.checkpoint.format import manifest, verification
from fastnlp_ds.checkpoint.history import History
from fastnlp_ds.distributed import collectives
from fastnlp_ds.training.runtime import Runtime

_NUMBER = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf|nan)"


def adapt(trainer: Any, runtime: Runtime) -> list[Any]:
    """Change how the savers of a Trainer's callbacks save, resume and delete, and return them."""
    callbacks = trainer.callback_manager.all_callbacks
    savers = [value for callback in callbacks for value in vars(callback).values() if isinstance(value, Saver)]
    for saver in savers:
        saver.save = functools.partial(_save, saver)
        saver.load_state_dict = functools.partial(_resume, saver, savers, runtime)
        saver.rm = functools.partial(_remove, saver, runtime)
        if runtime.mesh.rank == 0 and saver.save_object == "trainer":
            NUMBERING.follow_runs_in(saver.folder)
    return savers


@contextmanager
def claiming_folders(savers: list[Any]) -> Iterator[None]:
    """Keep other jobs out of the savers' folders for the length of a run. Collective."""
    with claims.OWN.held():
        for saver in savers:
            collectives.on_rank_zero(functools.partial(claims.OWN.claim, saver.timestamp_path))
        yield
        discovery.wait_for_writer()


def _save(saver: Any, trainer: Any, folder_name: str) -> Any:
    with claims.OWN.held():
        collectives.on_rank_zero(lambda: claims.claim_new(saver.timestamp_path))
        return type(saver).save(saver, trainer, folder_name)


def _resume(saver: Any, savers: list[Any], runtime: Runtime, states: dict[str, Any]) -> None:
    """Go on in the saved run's subfolder if this saver's folder has one of that name, as a copy does. Collective."""
    if isinstance(states.get("_real_monitor"), str):
        saver._real_monitor = states["_real_monitor"]

    def look() -> tuple[Path, dict[str, float]]:
        name = Path(states["timestamp_path"]).name
        is_there = name not in ("", "..") and (saver.folder / name).is_dir()
        place = saver.folder / name if is_there else saver.timestamp_path
        claims.OWN.claim(place)
        ranked = _ranked_in(place, saver, runtime) if _names_of(saver) else {}
        if [_names_of(other) for other in savers].count(_names_of(saver)) > 1:  # a name does not tell whose it is
            ranked = {name: value for name, value in ranked.items() if name in states.get("topk_queue", ())}
        return place, ranked

    found: Any = collectives.share(collectives.on_rank_zero(look))
    saver.timestamp_path = found[0]
    if _names_of(saver):
        saver.topk_queue = _Queue(saver.topk_queue.topk)
        saver.topk_queue.load_state_dict(found[1])


def _names_of(saver: Any) -> tuple[Path, str, str] | None:
    """What the paths of a saver's top k have in common, if it keeps one."""
    if isinstance(saver, TopkSaver) and saver.topk_queue.topk > 0:
        return saver.folder.resolve(), saver.save_object, str(saver.monitor_name)
    return None


class _Queue(TopkQueue):  # type: ignore[misc]
    """A resumed run may make a save again that lies there already. That must push no other out."""

    def push(self, key: str, value: float | None) -> Any:
        self.topk_dict.pop(key, None)
        return super().push(key, value)


def _ranked_in(place: Path, saver: Any, runtime: Runtime) -> dict[str, float]:
    """The whole top-k saves, by their names. The run may have made and deleted some since its checkpoint."""
    pattern = rf"{saver.save_object}-epoch_\d+-batch_\d+-{re.escape(str(saver.monitor_name))}_({_NUMBER})"
    ranked = {}
    sign = 1 if saver.larger_better else -1
    for path in sorted(place.glob(f"{saver.save_object}-*" + "/*" * str(saver.monitor_name).count("/"))):
        name = path.relative_to(place).as_posix()
        if (match := re.fullmatch(pattern, name)) and _is_whole(path, saver, runtime):
            ranked[name] = sign * float(match[1])
    return ranked


def _is_whole(path: Path, saver: Any, runtime: Runtime) -> bool:
    if saver.save_object == "trainer":
        try:
            verification.check_sizes(path, manifest.read(path))
        except errors.CheckpointError:
            return False
        return path.absolute() not in History.of(runtime).damaged
    names = [each.name for each in path.glob("[!.]*")]
    return any(name != FASTNLP_EVALUATE_RESULT_FILENAME for name in names)


def _remove(saver: Any, runtime: Runtime, folder_name: str) -> None:
    """Delete a save that has left the top k, and any that a killed run left over, once the new one is on disk."""
    job = runtime.job
    queue = getattr(saver, "topk_queue", None)
    names = [folder_name]
    while queue is not None and len(queue.topk_dict) > queue.topk > 0:
        names.append(min(queue.topk_dict, key=queue.topk_dict.get))
        del queue.topk_dict[names[-1]]
    place = saver.timestamp_path.absolute()

    def delete() -> None:
        for name in names:
            try:
                manifest.delete(place / name)
            except OSError as error:
                messages.warn(f"Cannot delete {place / name}: {error.strerror}.")
            for parent in Path(name).parents[:-1]:  # which the slashes in a monitor's name have made
                with suppress(OSError):
                    (place / parent).rmdir()

    if job.mesh.rank == 0:
        Background.of(job).then(delete)

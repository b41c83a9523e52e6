"""Saving a checkpoint: each rank writes its share, and then rank 0 the manifest."""

import functools
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from fastNLP.envs import FASTNLP_EVALUATE_RESULT_FILENAME

from fastnlp_ds.checkpoint import claims
from fastnlp_ds.checkpoint.background import Background
from fastnlp_ds.checkpoint.contents import Contents
from fastnlp_ds.checkpoint.discovery import NUMBERING
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import manifest, verification
from fastnlp_ds.checkpoint.format.files import FileWriter
from fastnlp_ds.checkpoint.format.manifest import Manifest
from fastnlp_ds.checkpoint.format.tensors import Lazy, safetensors_chunks
from fastnlp_ds.checkpoint.history import History
from fastnlp_ds.checkpoint.models import folders, pretrained, rollback
from fastnlp_ds.checkpoint.rank_writer import RankWriter, digests_of
from fastnlp_ds.config.resolve import precision_of
from fastnlp_ds.distributed import collectives
from fastnlp_ds.files import atomic
from fastnlp_ds.hf import rebuilding, stopping
from fastnlp_ds.tensors import tensors_in
from fastnlp_ds.training.runtime import Runtime

_OUR_FILES = (*rollback.OUR_FILES, folders.SUPERSEDED, FASTNLP_EVALUATE_RESULT_FILENAME)


@claims.OWN.held()
def save(
    runtime: Runtime,
    folder: Path,
    shared: dict[str, Any],
    own: dict[str, Any],
    buffers: dict[str, torch.Tensor],
    *,
    in_background: bool,
    has_users_files: bool,
) -> None:
    """Write a checkpoint with rank 0's `shared` and every rank's `own`. `buffers` replace the model's. Collective.

    `has_users_files` says that a `model_save_fn` has just written into the folder.
    """
    if collectives.alone() and runtime.mesh.size > 1:
        raise CheckpointError("Every rank holds a part of a checkpoint, so every rank must call save_checkpoint.")
    if runtime.is_updating:
        raise CheckpointError("An optimizer step was interrupted, so the weights are half updated and are not saved.")
    background = Background.of(runtime.job)
    contents = Contents(runtime)
    first = runtime.mesh.rank == 0
    background.wait()
    in_background = in_background and not collectives.maximum([background.is_off or runtime.calls.has_script_ended])[0]
    runtime.check_edits()
    replacement = None if has_users_files else pretrained.plan_write(runtime, folder, [manifest.NAME])
    contents.others.update({name: value for name, value in buffers.items() if name in contents.others})
    place = folder.absolute() if in_background else folder  # the script may change its folder meanwhile
    folder, data, digests = collectives.share((place, f"data-{uuid.uuid4().hex[:12]}", first and digests_of(contents)))
    files = FileWriter(folder, data, History.of(runtime).begin_save(folder))
    writer = RankWriter(runtime, contents, data)
    with stopping.also_at(runtime.model, runtime.stop_tokens) as stops_anew:
        described = _describe(runtime, contents, data, shared) | {"number": NUMBERING.next(folder)} if first else {}
    if stops_anew and isinstance(base := described.get("base"), dict):
        base["stops_anew"] = True
    if has_users_files:
        described["users_files"] = collectives.together(lambda: _users_files(folder) if first else {})
    commit = functools.partial(_commit, folder, described, replacement)
    if in_background:
        in_background = background.has_room(writer.num_bytes() + sum(t.nbytes for t in tensors_in([shared, own])))

    def write() -> None:
        claims.check_visible(folder / data, runtime.mesh.rank)
        writer.write(background.copy if in_background else functools.partial(_write, files), shared, own, digests or {})

    def undo() -> None:
        if first:
            manifest.discard(folder, data)

    try:
        collectives.on_rank_zero(lambda: _begin(folder, data))
        collectives.together(write)
        if not in_background:
            reports = collectives.gather((files.entries, writer.tensors))
            collectives.on_rank_zero(lambda: commit(reports))
    except Exception:
        background.forget_copies()
        undo()
        raise
    if in_background:
        background.start(files, writer.tensors, commit, undo)


def _users_files(folder: Path) -> dict[str, str]:
    names = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    own = (name for name in names if not any(map(Path(name.parts[0]).match, _OUR_FILES)))
    return {name.as_posix(): verification.checksum_of(folder / name) for name in own}


def _begin(folder: Path, data: str) -> None:
    claims.claim_new(folder)
    manifest.begin(folder, data)


def _write(files: FileWriter, name: str, content: Mapping[str, Lazy] | bytes) -> None:
    files.add(name, lambda: [content] if isinstance(content, bytes) else safetensors_chunks(content))


def _describe(runtime: Runtime, contents: Contents, data: str, shared: dict[str, Any]) -> Manifest:
    """The manifest without its files and tensors."""
    run = {
        "stage": runtime.zero.stage.number,
        "world_size": runtime.mesh.size,
        "precision": precision_of(runtime.config),
        "model": type(runtime.model).__name__,
        "optimizer": runtime.optimizer and runtime.optimizer.name,
        "steps": runtime.engine.global_steps,
        "epoch": shared.get("trainer_state", {}).get("cur_epoch_idx"),
    }
    transformers: dict[str, Any] | None = None
    if part := contents.transformers_part():
        prefix, model = part
        transformers = {"prefix": prefix} | rebuilding.describe(model)
        transformers["alone"] = hasattr(type(contents.model), "_saved_part")
    content = {"data": data, "saved_at_ns": time.time_ns(), "run": run, "aliases": contents.aliases}
    content["left_out"] = getattr(type(contents.model), "_training_part", None)
    return content | {"transformers": transformers} | pretrained.describe_adapters(runtime)


def _commit(folder: Path, described: Manifest, replacement: folders.Write | None, reports: list[Any]) -> None:
    files: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    for rank_files, rank_tensors in reports:
        files |= rank_files
        for key, entry in rank_tensors.items():
            tensors.setdefault(key, entry | {"pieces": []})["pieces"] += entry["pieces"]
    content = described | {"files": files, "tensors": tensors}
    data = described["data"]
    verification.check_sizes(folder, content)
    atomic.sync_folder(folder / data)
    manifest.commit(folder, content)
    for parent in folder.absolute().parents[:2]:
        atomic.sync_folder(parent)
    for other in folder.glob(manifest.DATA_FOLDER):
        if other.name != data:
            manifest.discard(folder, other.name)
    if replacement:
        replacement.finish()

"""What decides a shard's contents, and which files this server turns into which shards."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_INDEX_AND_COUNT = (
    ("RANK", "WORLD_SIZE"),
    ("GROUP_RANK", "GROUP_WORLD_SIZE"),
    ("SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_TASK_COUNT"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("SLURM_NODEID", "SLURM_NNODES"),
    ("NODE_RANK", "NNODES"),
)
_LITTER = ("Thumbs.db", "desktop.ini", "__MACOSX")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that decide a shard's contents."""

    seq_len: int = 512
    max_predictions_per_seq: int = 80
    dupe_factor: int = 1
    seed: int = 0
    pack_documents: bool = False

    def __post_init__(self) -> None:
        for name, least in (("seq_len", 3), ("max_predictions_per_seq", 1), ("dupe_factor", 1), ("seed", 0)):
            if getattr(self, name) < least:
                raise ValueError(f"--{name} must be at least {least}, not {getattr(self, name)}.")


def server_index(stated: int | None, count: int) -> int:
    """This server's number: as stated, or from the launcher's variables."""
    if count < 1:
        raise ValueError(f"--server_num must be at least 1, not {count}.")
    index = 0 if stated is None and count == 1 else stated
    for name, total in _INDEX_AND_COUNT:
        started = os.environ.get(total, "1" if name.startswith("SLURM") else str(count))
        if index is None and name in os.environ and started == str(count):
            index = int(os.environ[name]) - int(os.environ.get("SLURM_ARRAY_TASK_MIN", 0) if "ARRAY" in name else 0)
    if index is None:
        raise ValueError(
            f"With --server_num {count}, pass --server_index (0 to {count - 1}), or start {count} tasks with Slurm or "
            f"torchrun."
        )
    if not 0 <= index < count:
        raise ValueError(f"--server_index must be from 0 to {count - 1}, not {index}.")
    return index


def in_natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts 2.txt before 10.txt."""
    return [(int(digits or -1), rest) for digits, rest in re.findall(r"([0-9]*)([^0-9]*)", name)], name


def shard_names(source: Path) -> dict[str, Path]:
    """For each input file, in a fixed order, the name of its shard."""
    if not source.exists():
        raise ValueError(f"There is no input at {source.absolute()}: the path does not exist.")
    files = {source.name: source}
    if source.is_dir():
        files = {}
        for folder, subfolders, names in os.walk(source, followlinks=True, onerror=_raise):
            subfolders[:] = filter(_is_wanted, subfolders)
            paths = (Path(folder, name) for name in filter(_is_wanted, names))
            files |= {path.relative_to(source).as_posix(): path for path in paths}
        first_names = {files[name].resolve(): name for name in sorted(files, key=in_natural_order, reverse=True)}
        files = {name: files[name] for name in first_names.values()}  # links may lead to one file twice
    if odd := [path for path in files.values() if not path.is_file()]:
        raise ValueError(f"{odd[0]} is a pipe, a device or a broken link. Input is read twice, so save it as a file.")
    if not files:
        raise ValueError(f"The folder {source} holds no files to read.")
    stems = {name: os.path.splitext(re.sub(r"(?i)\.gz$", "", name))[0].replace("/", "__") for name in files}
    counts = Counter(stems.values())
    shards = {
        f"{stems[name] if counts[stems[name]] == 1 else name.replace('/', '__')}.h5": files[name]
        for name in sorted(files, key=in_natural_order)
    }
    if lost := set(files.values()) - set(shards.values()):
        raise ValueError(f"{min(lost)} and another file would share a shard's name. Rename one.")
    return shards


def _is_wanted(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(".h5") or name in _LITTER)


def _raise(error: OSError) -> None:
    raise error

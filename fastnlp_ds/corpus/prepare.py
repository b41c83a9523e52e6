"""One run over a corpus: which shards are still to be made, and making them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from . import shards, workers
from .settings import Settings, known_encoding, server_index, shard_names
from .sources import Source
from .vocabulary import load
from .workers import Window

_WINDOW_CHARACTERS = 2**19
_WINDOW_DOCUMENTS = 2**13


@dataclass(frozen=True)
class _Place:
    shard: str
    bytes_read: int
    is_last: bool


def prepare(
    tokenizer: str,
    source: Path,
    output: Path,
    settings: Settings,
    *,
    encoding: str | None = None,
    num_workers: int | None = None,
    num_servers: int = 1,
    server: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Counter[str]:
    """Returns the counts over this server's shards, also those that it `kept`. `progress` is told of bytes."""
    num_workers = len(os.sched_getaffinity(0)) if num_workers is None else num_workers
    if num_workers < 1:
        raise ValueError(f"--worker must be at least 1, not {num_workers}.")
    encoding, index = known_encoding(encoding), server_index(server, num_servers)
    files = dict(list(shard_names(source).items())[index::num_servers])
    vocabulary = load(tokenizer)
    stated = asdict(settings) | {"tokenizer": vocabulary.digest}
    output.mkdir(parents=True, exist_ok=True)

    totals: Counter[str] = Counter(shards=len(files))
    for name, description in _existing(output, stated).items():
        if name in files and _is_from(description["source"], files[name], encoding):
            totals.update(description["counts"], kept=1)
            del files[name]
    sources = {name: _identity(path, encoding) for name, path in files.items()}
    done, total = 0, sum(identity["size"] for identity in sources.values())
    results = workers.results(_windows(files, encoding, settings.seed), vocabulary, settings, num_workers)
    with closing(results), ExitStack() as stack:  # type: ignore[type-var]
        writer = None
        for place, (blocks, window_counts) in results:
            if writer is None:
                writer, counts = (
                    stack.enter_context(shards.writing(output / place.shard, settings.seq_len)),
                    Counter[str](),
                )
            for block in blocks:
                writer.add(block)
            counts.update(window_counts)
            progress(done + place.bytes_read, total)
            if place.is_last:
                origin = sources[place.shard] | {"xxh3_64": _digest(files[place.shard])}
                ids = {"mask": vocabulary.masking.mask, "ordinary": vocabulary.masking.ranges}
                writer.finish({"settings": stated, "ids": ids, "source": origin, "counts": counts})
                stack.close()
                writer, done = None, done + place.bytes_read
                totals.update(counts)
    _existing(output, stated)  # another server may have begun with other settings meanwhile
    return totals


def _windows(files: dict[str, Path], encoding: str | None, seed: int) -> Iterator[tuple[_Place, Window]]:
    for name, path in files.items():
        source, key = Source(path, encoding), xxhash.xxh3_64_intdigest(os.fsencode(name))
        documents: list[str] = []
        number = size = 0
        for document in source.documents():
            if size >= _WINDOW_CHARACTERS or len(documents) == _WINDOW_DOCUMENTS:
                yield (
                    _Place(name, source.bytes_read, False),
                    Window(documents, source.sentence_per_line, (seed, key, number)),
                )
                documents, number, size = [], number + 1, 0
            documents.append(document)
            size += len(document)
        yield _Place(name, path.stat().st_size, True), Window(documents, source.sentence_per_line, (seed, key, number))


def _existing(output: Path, stated: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The descriptions of the whole shards in the folder, which must all have these settings."""
    found = {}
    for path in sorted(output.glob("*.h5")):
        try:
            file = shards.open_shard(path)
        except ValueError:
            continue  # such as an empty file that a killed program left. It is made again
        with file:
            description = shards.description_of(file)
        fix = "Use another --output_path, or empty this one."
        if description is None:
            raise ValueError(f"{path} was made by another program, so its settings are unknown. {fix}")
        if changed := [key for key, value in stated.items() if description["settings"][key] != value]:
            was = ", ".join(
                "another tokenizer" if key == "tokenizer" else f"--{key} {description['settings'][key]}"
                for key in changed
            )
            raise ValueError(f"{path} was made with {was}, and shards of different settings must not be mixed. {fix}")
        found[path.name] = description
    return found


def _identity(path: Path, encoding: str | None) -> dict[str, Any]:
    return {"size": path.stat().st_size, "mtime_ns": path.stat().st_mtime_ns, "encoding": encoding or "utf-8"}


def _is_from(saved: dict[str, Any], path: Path, encoding: str | None) -> bool:
    now = _identity(path, encoding)
    if (saved["size"], saved["encoding"]) != (now["size"], now["encoding"]):
        return False
    return bool(saved["mtime_ns"] == now["mtime_ns"] or saved["xxh3_64"] == _digest(path))


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()

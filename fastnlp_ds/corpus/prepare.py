"""One run over a corpus: which shards are still to be made, and making them."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import xxhash

from fastnlp_ds.corpus import shards, workers
from fastnlp_ds.corpus.settings import Settings, server_index, shard_names
from fastnlp_ds.corpus.sources import DocumentReader
from fastnlp_ds.corpus.vocabulary import load
from fastnlp_ds.corpus.workers import DocumentWindow
from fastnlp_ds.files.text import known_encoding

_WINDOW_CHARACTERS = 2**19
_WINDOW_DOCUMENTS = 2**13


def prepare(
    tokenizer: str,
    source: Path,
    output: Path,
    settings: Settings,
    *,
    encoding: str | None = None,
    document_per_line: bool = False,
    text_column: str | None = None,
    num_workers: int | None = None,
    num_servers: int = 1,
    server: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Counter[str]:
    """Make this server's missing shards, and return the counts over all of its own. `progress` is told of bytes."""
    num_workers = len(os.sched_getaffinity(0)) if num_workers is None else num_workers
    if num_workers < 1:
        raise ValueError(f"--worker must be at least 1, not {num_workers}.")
    reading = {"encoding": known_encoding(encoding), "document_per_line": document_per_line, "text_column": text_column}
    index = server_index(server, num_servers)
    everyones = shard_names(source)
    files = dict(list(everyones.items())[index::num_servers])
    vocabulary = load(tokenizer)
    stated = asdict(settings) | {"tokenizer": vocabulary.digest}
    output.mkdir(parents=True, exist_ok=True)

    totals: Counter[str] = Counter(shards=len(files))
    for name, description in _finished_shards(output, stated).items():
        origin = description["source"]
        if name not in everyones:
            _refuse_duplicate(output / name, origin, everyones)
            totals.update(others=1)
        elif name in files and _was_made_from(origin, files[name]) and _is_read_alike(origin, files[name], reading):
            totals.update(description["counts"], kept=1)
            del files[name]
        elif name in files and origin["path"] != str(files[name].resolve()) and not _was_made_from(origin, files[name]):
            raise ValueError(
                f"{output / name} was made from {origin['path']}, and {files[name]} would overwrite it. Use another "
                f"--output_path, rename the file, or delete that shard."
            )
    sources = {name: _identity(path) | reading for name, path in files.items()}
    ids = {"mask": vocabulary.masking.mask, "ordinary": vocabulary.masking.ranges, "vocabulary": vocabulary.ids_digest}
    done = 0
    total = sum(path.stat().st_size for path in files.values())
    results = workers.results(_windows(files, reading, settings.seed), vocabulary, settings, num_workers)
    with closing(results):
        for name, path in files.items():
            counts: Counter[str] = Counter()
            first = next(results)  # so that the workers are forked before a shard is open
            with shards.writing(output / name, settings.seq_len) as writer:
                for window, (compressed, window_counts) in chain([first], results):
                    for rows in compressed:
                        writer.add(rows)
                    counts.update(window_counts)
                    progress(done + window.bytes_read, total)
                    if window.is_last:
                        break
                origin = sources[name] | {"xxh3_64": _digest(path)}
                writer.finish({"settings": stated, "ids": ids, "source": origin, "counts": counts})
            done += window.bytes_read
            totals.update(counts)
    _finished_shards(output, stated)  # another server may have begun with other settings meanwhile
    return totals


def _windows(files: dict[str, Path], reading: dict[str, Any], seed: int) -> Iterator[DocumentWindow]:
    """Cut each file's documents into windows. Every file gives at least one."""
    for name, path in files.items():
        reader = DocumentReader(path, **reading)
        key = xxhash.xxh3_64_intdigest(os.fsencode(name))
        documents: list[str] = []
        number = size = 0
        for document in reader.documents():
            if size >= _WINDOW_CHARACTERS or len(documents) == _WINDOW_DOCUMENTS:
                yield DocumentWindow(documents, reader.sentence_per_line, (seed, key, number), reader.file.bytes_read)
                documents = []
                number += 1
                size = 0
            documents.append(document)
            size += len(document)
        end = path.stat().st_size
        yield DocumentWindow(documents, reader.sentence_per_line, (seed, key, number), end, is_last=True)


def _finished_shards(output: Path, stated: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The descriptions of the whole shards in the folder, which must all have these settings."""
    found = {}
    for path in sorted(output.glob("*.h5")):
        try:
            file = h5py.File(path, "r", locking=False)
        except OSError:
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


def _identity(path: Path) -> dict[str, Any]:
    stat = path.stat()
    return {"path": str(path.resolve()), "size": stat.st_size, "mtime_ns": stat.st_mtime_ns}


def _is_read_alike(saved: dict[str, Any], path: Path, reading: dict[str, Any]) -> bool:
    """Whether a shard's file would be read now as it was then. A shard without `text_column` took a table for text."""
    was = {"document_per_line": False, "text_column": None} | saved
    same_flags = all(was[flag] == value for flag, value in reading.items())
    return same_flags and ("text_column" in saved or DocumentReader(path, **reading).table is None)


def _was_made_from(saved: dict[str, Any], path: Path) -> bool:
    stat = path.stat()
    if saved["size"] != stat.st_size:
        return False
    untouched = saved["mtime_ns"] == stat.st_mtime_ns and saved["path"] == str(path.resolve())
    return bool(untouched or saved["xxh3_64"] == _digest(path))


def _refuse_duplicate(shard: Path, origin: dict[str, Any], files: dict[str, Path]) -> None:
    for name, path in files.items():
        if origin["path"] == str(path.resolve()) or (origin["size"] and _was_made_from(origin, path)):
            raise ValueError(
                f"{shard} holds the text of {path}, which now gives {name}. Delete it, or it is read twice."
            )


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()

"""Keeping rows on disk, so that one process of a host makes them, and the others and a restart find them there.

A file has the number of tokens, the tokens, the rows' ends as NumPy saves them, and the summary as JSON.
"""

import contextlib
import dataclasses
import fcntl
import importlib.metadata
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from fastnlp_ds import files, messages
from fastnlp_ds.files import atomic
from fastnlp_ds.lm.data.report import Summary
from fastnlp_ds.lm.data.rows import Settings, write_rows
from fastnlp_ds.lm.data.sources import Source

Rows = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any], Summary]
"""The tokens, of which those that are not learnt have their bits inverted, where each row ends, and the summary."""

_HEAD = 8
_MOST_FILES = 32
_LONGEST_UNUSED_SECONDS = 30 * 24 * 3600


def rows_of(sources: list[Source], tokenizer: Any, settings: Settings) -> Rows:
    """The rows from the cache, made now unless they are there."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("FASTNLP_DS_CACHE") or Path(home, "fastnlp_ds"), "tokens")
    path = folder / f"{_key(sources, tokenizer, settings)}.tokens"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return _found(path) or _made(path, sources, tokenizer, settings)
    except OSError as error:
        messages.warn_once(
            f"Tokens cannot be kept in {folder} ({error}), so every rank tokenizes at every start. Set "
            f"FASTNLP_DS_CACHE to a folder that has room."
        )
    with tempfile.TemporaryFile(prefix="fastnlp_ds-") as file:
        _write(file, sources, tokenizer, settings)
        return _read(file)


def _key(sources: list[Source], tokenizer: Any, settings: Settings) -> str:
    """A hash of the data, the tokenizer, its template, the settings, and the code that reads them."""
    digest = xxhash.xxh3_128()
    code = [path for folder in (Path(__file__).parent, *map(Path, files.__path__)) for path in folder.glob("*.py")]
    for path in [*(source.path for source in sources), *sorted(code)]:
        with open(path, "rb") as file:
            while block := file.read(2**18):
                digest.update(block)
            digest.update(f"{file.tell()} {path.suffixes[-2:]}".encode())
    sample = tokenizer(" A sample, 样本.\n")["input_ids"]  # which also clears an earlier call's padding and truncation
    words = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    described = [type(tokenizer), getattr(tokenizer.apply_chat_template, "__qualname__", None), sample, words]
    described += [tokenizer.added_tokens_decoder, tokenizer.special_tokens_map, tokenizer.chat_template, settings]
    described += [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    digest.update(ascii(described).encode())
    return digest.hexdigest()


def _found(path: Path) -> Rows | None:
    """The rows in a file, unless it is missing or cut short."""
    with contextlib.suppress(FileNotFoundError, ValueError, EOFError), open(path, "rb") as file:
        _lock(file, fcntl.LOCK_SH)  # for as long as the tokens are mapped, so that nobody deletes them
        with contextlib.suppress(OSError):
            os.utime(path)
        return _read(file)
    return None


def _made(path: Path, sources: list[Source], tokenizer: Any, settings: Settings) -> Rows:
    with _turn(path.with_suffix(".lock")):
        if found := _found(path):
            return found
        _delete_unused(path.parent)
        with atomic.replacing(path) as file:
            os.fchmod(file.fileno(), 0o600)
            _write(file, sources, tokenizer, settings)
        if not (found := _found(path)):
            raise OSError(f"{path.name} has gone")
        return found


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """A block that waits for any other process that is in it."""
    with open(path, "ab") as file:
        _lock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            _lock(file, fcntl.LOCK_UN)  # a fork may still have the file open


def _lock(file: IO[bytes], kind: int) -> None:
    with contextlib.suppress(OSError):  # on a file system without locks, each process makes the same file
        fcntl.flock(file, kind)


def _delete_unused(folder: Path) -> None:
    """Delete the files that were opened longest ago, but none that a process has open."""
    with contextlib.suppress(OSError):
        used = sorted(((path.stat().st_mtime, path) for path in folder.glob("*.tokens")), reverse=True)
        for number, (moment, path) in enumerate(used, 1):
            if number >= _MOST_FILES or moment < time.time() - _LONGEST_UNUSED_SECONDS:
                with contextlib.suppress(OSError), open(path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def _write(file: IO[bytes], sources: list[Source], tokenizer: Any, settings: Settings) -> None:
    file.seek(_HEAD)
    ends, summary = write_rows(sources, tokenizer, settings, file)
    np.save(file, np.frombuffer(ends, np.int64))
    file.write(json.dumps(dataclasses.asdict(summary), default=str).encode())
    file.seek(0)
    file.write(ends[-1].to_bytes(_HEAD, "little"))


def _read(file: IO[bytes]) -> Rows:
    file.seek(0)
    count = int.from_bytes(file.read(_HEAD), "little")
    file.seek(min(_HEAD + 4 * count, os.fstat(file.fileno()).st_size))
    ends = np.load(file)
    summary = Summary(**json.loads(file.read()))
    return np.memmap(file, np.int32, "r", _HEAD, (count,)), ends, summary

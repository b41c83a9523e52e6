"""Keeping a script's writes out of its folders. It gets private copies, and sees them as if they were the files.

So it can still make a folder, write a cache and read it back, or delete its last run. This covers Python's own file
functions and a few libraries' that are compiled, and no program that the script starts.
"""

import builtins
import errno
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import wrapt
import xxhash

_CACHES = ["XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"]
_CACHES += ["HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR", "MODELSCOPE_CACHE"]
_SHARED = ("/dev", "/proc", "/sys", "~/.cache", "~/.triton", "~/.fastNLP")
_READING = ("stat", "access", "chdir", "listxattr", "getxattr", "statvfs")
_EDITING = ("mkdir", "mkfifo", "mknod", "chmod", "chown", "utime", "truncate", "setxattr")
_MOST_LINKS = 40
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Compiled code that opens a path by itself: its module, its name, and the path's place and keyword.
_COMPILED_WRITERS = (
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("safetensors.numpy", "save_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 0, "path"),
    ("tokenizers.models", "Model.save", 0, "folder"),
    ("torch._C", "ScriptModule.save", 0, "filename"),
    ("torch._C", "ScriptFunction.save", 0, "filename"),
)
_COMPILED_READERS = (
    ("torch", "load", 0, "f"),
    ("safetensors", "safe_open", 0, "filename"),
    ("tokenizers", "Tokenizer.from_file", 0, "path"),
    ("torch.jit", "load", 0, "f"),
)
_VOCABULARY_READERS = [
    f"models.{name}.{way}" for name in ("BPE", "WordPiece", "WordLevel") for way in ("read_file", "from_file")
]
_VOCABULARY_READERS += [
    f"{name}Tokenizer.__init__" for name in ("ByteLevelBPE", "CharBPE", "SentencePieceBPE", "BertWordPiece")
]
_real = {name: getattr(os, name) for name in ("lstat", "scandir", "readlink")}


class _Layer:
    """A folder that lies over the file system. It has a copy of each file that is written, and marks deleted ones."""

    def __init__(self, folder: Path, shared: list[str]) -> None:
        self._copies = str(folder / "files")
        self._deleted = str(folder / "deleted")
        self._shared = tuple(
            form(os.path.expanduser(p)) + os.sep for p in shared for form in (os.path.abspath, os.path.realpath)
        )

    def covered(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str | None:
        """The real path, or None if it is a descriptor, an open file, or in a place that is written as usual.

        :param follow: whether a symbolic link at its end stands for its target.
        """
        if not isinstance(path, str | bytes | os.PathLike) or not (given := os.fsdecode(path)):
            return None
        base = os.getcwd() if dir_fd is None else _real["readlink"](f"/proc/self/fd/{dir_fd}")
        parts = os.path.join(base, given).split(os.sep)
        name = os.sep
        num_links = 0
        while parts:
            name = os.path.normpath(os.path.join(name, parts.pop(0)))
            if (os.path.normpath(os.sep.join([name, *parts])) + os.sep).startswith(self._shared):
                return None
            if (parts or follow) and num_links < _MOST_LINKS and (target := self._target_of(name)):
                parts = os.path.join(os.path.dirname(name), target).split(os.sep) + parts
                name = os.sep
                num_links += 1
        return name

    def _target_of(self, name: str) -> str | None:
        """Where a symbolic link leads, be it a real one or the script's."""
        is_copied = _exists(self._copies + name)
        with suppress(OSError, ValueError):
            target: str = _real["readlink"](self._copies + name if is_copied else name)
            return target if is_copied or not self._is_deleted(name) else None
        return None

    def _mark_of(self, name: str) -> str:
        return os.path.join(self._deleted, xxhash.xxh3_128_hexdigest(os.fsencode(name)))

    def _is_deleted(self, name: str) -> bool:
        return _exists(self._deleted) and any(_exists(self._mark_of(str(p))) for p in (name, *Path(name).parents))

    def to_read(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Any:
        """Where a path's content is now. A folder that is in both places stays the real one."""
        if (name := self.covered(path, dir_fd, follow=follow)) is None:
            return path
        copy = self._copies + name
        is_copied = _exists(copy) and not (_is_folder(copy) and _is_folder(name))
        if is_copied or self._is_deleted(name):
            return copy
        return path if name == os.path.abspath(os.fsdecode(path)) else name

    def to_write(self, path: Any, dir_fd: int | None = None, *, keep: bool = False, follow: bool = True) -> Any:
        """The path of the private copy. With `keep`, that starts with the real content."""
        if (name := self.covered(path, dir_fd, follow=follow)) is None:
            return path
        copy = self._copies + name
        if os.path.isdir(os.path.dirname(name)):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if not _exists(copy) and (linked := self._target_of(name)):
            os.symlink(linked, copy)
        elif not _exists(copy) and os.path.isdir(name):
            os.makedirs(copy, exist_ok=True)
        elif keep and not _exists(copy) and os.path.isfile(name):
            with open(name, "rb") as source, open(copy, "wb") as target:
                shutil.copyfileobj(source, target)
        return copy

    def to_open(self, path: Any, mode: str) -> Any:
        """The path to open in one of `open`'s modes."""
        return self.to_write(path, keep="w" not in mode) if set(mode) & set("wax+") else self.to_read(path)

    def delete(self, name: str) -> None:
        """Hide a file or a tree."""
        os.lstat(name)  # which raises if there is none
        copy = self._copies + name
        if _exists(copy):
            remove = shutil.rmtree if _is_folder(copy) and not os.path.islink(copy) else os.unlink
            remove(copy)
        if _exists(name):
            os.makedirs(self._deleted, exist_ok=True)
            Path(self._mark_of(name)).touch()

    def move(self, source: str, target: Any) -> None:
        """Rename a file or a tree. A real one is copied."""
        if _exists(source) and not self._is_deleted(source) and os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            os.replace(self.to_write(source, keep=True, follow=False), self.to_write(target, follow=False))
        with suppress(FileNotFoundError):
            self.delete(source)

    def entries(self, path: Any) -> list["os.DirEntry[str]"] | None:
        """What a folder holds now, or None if the layer changes nothing there."""
        name = self.covered(path)
        if name is None or isinstance(path, bytes) or not (_exists(self._copies + name) or _exists(self._deleted)):
            return None
        found = {entry.name: entry for entry in _real["scandir"](self.to_read(path))}
        found = {key: entry for key, entry in found.items() if not self._is_deleted(os.path.join(name, key))}
        for entry in _real["scandir"](self._copies + name) if _exists(self._copies + name) else ():
            if not (entry.name in found and entry.is_dir()):
                found[entry.name] = entry
        return list(found.values())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find a module that the script has written, as an entry of `sys.meta_path`."""
        last = name.rpartition(".")[2]
        for folder in filter(None, (self.covered(entry or os.curdir) for entry in path or sys.path)):
            place = os.path.join(folder, last)
            if _exists(f"{self._copies}{place}.py") or (_exists(self._copies + place) and not _exists(place)):
                spec = PathFinder.find_spec(name, [self._copies + folder], target)
                if spec and (spec.origin or not PathFinder.find_spec(name, path)):  # a mere folder hides no package
                    return spec
            if _exists(f"{place}.py") or _exists(f"{place}/__init__.py"):
                break
        return None


class _Entries:
    """What `os.scandir` returns, for entries that are known already."""

    def __init__(self, entries: list["os.DirEntry[str]"]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator["os.DirEntry[str]"]:
        return self

    def __next__(self) -> "os.DirEntry[str]":
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: Any) -> None:
        """There is nothing to close."""

    __exit__ = close


def _exists(path: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(_real["lstat"](path))
    return False


def _is_folder(path: str) -> bool:
    return _exists(os.path.join(path, os.curdir))


def install(folder: Path, *, writable: Path) -> None:
    """From now on write into `folder`, unless a path lies in `writable` or in a library's cache."""
    layer = _Layer(folder, [str(writable), *_SHARED, *filter(None, map(os.environ.get, _CACHES))])
    _redirect_paths(layer)
    _replace_folder_functions(layer)
    _replace_raw_files(layer)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), layer)
    tempfile.tempdir = None  # the imports so far may have chosen one


def _redirect(module: str, name: str, place: int, keyword: str, locate: Callable[..., Any]) -> None:
    """Have a function get `locate(path, args, kwargs)` for its path, once its module is imported."""

    def call(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if keyword in kwargs:
            return original(*args, **kwargs | {keyword: locate(kwargs[keyword], args, kwargs)})
        if len(args) > place:
            args = (*args[:place], locate(args[place], args, kwargs), *args[place + 1 :])
        return original(*args, **kwargs)

    wrapt.register_post_import_hook(lambda imported: _wrap(imported, name, call), module)


def _wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a function. One of a module stays unbound where a class keeps it, as a built-in one does."""
    if "." in name:
        wrapt.wrap_function_wrapper(module, name, wrapper)
    else:
        setattr(module, name, _Function(getattr(module, name), wrapper))


class _Function(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A function that calls `wrapper(function, None, args, kwargs)`."""

    def __init__(self, function: Any, wrapper: Callable[..., Any]) -> None:
        super().__init__(function)
        self._self_wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_wrapper(self.__wrapped__, None, args, kwargs)


def _redirect_paths(layer: _Layer) -> None:
    def to_read(path: Any, _: Any, kwargs: Any) -> Any:
        return layer.to_read(path, kwargs.get("dir_fd"), follow=kwargs.get("follow_symlinks", True))

    def to_link(path: Any, _: Any, kwargs: Any) -> Any:
        return layer.to_read(path, kwargs.get("dir_fd"), follow=False)

    def to_new_link(path: Any, _: Any, kwargs: Any) -> Any:
        return layer.to_write(path, kwargs.get("dir_fd"), keep=True, follow=False)

    def to_write(path: Any, _: Any, kwargs: Any) -> Any:
        return layer.to_write(path, kwargs.get("dir_fd"))

    def to_edit(path: Any, _: Any, kwargs: Any) -> Any:
        return layer.to_write(path, kwargs.get("dir_fd"), keep=True, follow=kwargs.get("follow_symlinks", True))

    def to_database(path: Any, args: Any, kwargs: Any) -> Any:
        if not str(path).startswith("file:"):
            return path if path == ":memory:" else to_edit(path, args, kwargs)
        uri = urlsplit(str(path))
        if uri.path == ":memory:" or "mode=memory" in uri.query:
            return path
        locate = to_read if "mode=ro" in uri.query else to_edit
        return f"file:{quote(locate(unquote(uri.path), args, kwargs))}?{uri.query}"

    def by_mode(path: Any, args: Any, kwargs: Any) -> Any:
        return layer.to_open(path, args[1] if args[1:] else kwargs.get("mode", "r"))

    def by_flags(path: Any, args: Any, kwargs: Any) -> Any:
        flags = args[1] if args[1:] else kwargs["flags"]
        return (to_edit if flags & _WRITE_FLAGS else to_read)(path, args, kwargs)

    _redirect("io", "open", 0, "file", by_mode)
    builtins.open = io.open
    _redirect("h5py", "File.__init__", 0, "name", by_mode)
    _redirect("sqlite3", "connect", 0, "database", to_database)
    _redirect("os", "open", 0, "path", by_flags)
    for name in _READING:
        _redirect("os", name, 0, "path", to_read)
    for name in ("lstat", "readlink"):
        _redirect("os", name, 0, "path", to_link)
    for name in _EDITING:
        _redirect("os", name, 0, "path", to_edit)
    _redirect("os", "link", 0, "src", to_edit)
    for name in ("link", "symlink"):
        _redirect("os", name, 1, "dst", to_new_link)
    for entry in _COMPILED_WRITERS:
        _redirect(*entry, to_write)
    for entry in _COMPILED_READERS:
        _redirect(*entry, to_read)
    for name in _VOCABULARY_READERS:
        for place, keyword in enumerate(("vocab", "merges")):
            _redirect("tokenizers", name, place, keyword, to_read)


def _replace_raw_files(layer: _Layer) -> None:
    real = io.FileIO

    class Kind(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(io.FileIO, metaclass=Kind):  # type: ignore[metaclass]
        def __init__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
            super().__init__(layer.to_open(file, mode), mode, *args, **kwargs)

    vars(io)["FileIO"] = FileIO


def _replace_folder_functions(layer: _Layer) -> None:
    def delete(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        path = args[0] if args else kwargs["path"]
        if (name := layer.covered(path, kwargs.get("dir_fd"), follow=False)) is None:
            original(*args, **kwargs)
        elif original.__name__ == "rmdir" and os.listdir(name):
            raise OSError(errno.ENOTEMPTY, "Directory not empty", path)
        elif kwargs.get("ignore_errors") or any(args[1:2]):
            with suppress(OSError):  # several ranks may be at it
                layer.delete(name)
        else:
            layer.delete(name)

    def move(original: Any, _: Any, args: Any, kwargs: Any) -> None:
        source, target = list(args) + [kwargs[key] for key in ("src", "dst") if key in kwargs]
        target = layer.covered(target, kwargs.get("dst_dir_fd"), follow=False) or target
        if name := layer.covered(source, kwargs.get("src_dir_fd"), follow=False):
            layer.move(name, target)
        else:
            original(source, layer.to_write(target, follow=False), src_dir_fd=kwargs.get("src_dir_fd"))

    def list_entries(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        entries = layer.entries(args[0] if args else kwargs.get("path", os.curdir))
        if entries is None:
            return original(*args, **kwargs)
        return _Entries(entries) if original.__name__ == "scandir" else [entry.name for entry in entries]

    for module, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
        _wrap(module, name, delete)
    for name in ("rename", "replace"):
        _wrap(os, name, move)
    for name in ("listdir", "scandir"):
        _wrap(os, name, list_entries)
    _wrap(tempfile, "mkdtemp", lambda original, _, args, kwargs: layer.to_read(original(*args, **kwargs)))  # for NVMe

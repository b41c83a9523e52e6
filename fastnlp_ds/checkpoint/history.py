"""What a runtime's earlier loads and saves mean for its next."""

import weakref
from pathlib import Path
from typing import Any

from fastnlp_ds.checkpoint.format import manifest

_HISTORIES: "weakref.WeakKeyDictionary[object, History]" = weakref.WeakKeyDictionary()


class History:
    """The checkpoints that one runtime has resumed from, fallen back from, or may share frozen weights with."""

    def __init__(self) -> None:
        self.resumed_from: Path | None = None  # until the next save
        self.damaged: set[Path] = set()  # those that a resume has fallen back from
        self._resumed_files: dict[str, Any] = {}
        self._frozen_files: dict[str, list[Path]] = {}

    @classmethod
    def of(cls, runtime: object) -> "History":
        """A runtime's own, which lasts as long as that."""
        return _HISTORIES.setdefault(runtime, cls())

    def note_resume(self, folder: Path, files: dict[str, Any]) -> None:
        """Note the checkpoint that was loaded, with its manifest's entries for its files."""
        self.resumed_from = folder.absolute()
        self._resumed_files = files

    def begin_save(self, folder: Path) -> dict[str, list[Path]]:
        """The files of frozen weights that a save into `folder` may link to, by checksum. It adds its own to them.

        Those of the checkpoint that the run resumed from count only if it is among the run's own, as after a restart.
        """
        if self.resumed_from and self.resumed_from.parent == folder.absolute().parent:
            for name in filter(manifest.is_frozen, self._resumed_files):
                checksum = self._resumed_files[name]["xxh3_128"]
                self._frozen_files.setdefault(checksum, []).append(self.resumed_from / name)
        self.resumed_from = None
        return self._frozen_files

"""What the command tells a run of the script, and how that run answers."""

import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NoReturn

VARIABLE = "FASTNLP_DS_CHECK"
HASH_SEED = "314159"  # rank 0's, so that both runs go through a set of words in one order
Kind = Literal["recorded", "needs_ranks", "passed", "failed", "impossible"]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a run has ended. `text` is for the user, or with "needs_ranks" their number."""

    kind: Kind
    text: str


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One run's. Its ranks all inherit them through the environment."""

    folder: Path  # for all that this run writes
    record: Path  # the folder that the first run fills and the second reads
    steps: int
    is_reference: bool
    command_pid: int

    def to_variable(self) -> str:
        """The value of VARIABLE."""
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_environment(cls) -> "Settings":
        """Those of this process."""
        given = json.loads(os.environ[VARIABLE])
        return cls(**given | {"folder": Path(given["folder"]), "record": Path(given["record"])})

    def end_run(self, kind: Kind, text: str = "") -> NoReturn:
        """End this process at once, so that no `finally`, `except` or exit handler of the script's runs."""
        if os.environ.get("RANK", "0") == "0":
            (self.folder / "outcome.json").write_text(json.dumps({"kind": kind, "text": text}))
        exit_at_once(0)

    def outcome(self) -> Outcome | None:
        """What was given to `end_run`, if the run got there."""
        path = self.folder / "outcome.json"
        return Outcome(**json.loads(path.read_text())) if path.exists() else None


def exit_at_once(code: int) -> NoReturn:
    """End the process without unwinding its stack."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)

"""A run file's options, read and checked. This imports no model library, so that a slip is reported at once."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastnlp_ds import messages
from fastnlp_ds.config.files import parse_value, read_config
from fastnlp_ds.config.options import parse_options

TASKS = ("classification", "tagging", "seq2seq", "embedding", "chat", "dpo")
OPTIMIZERS = ("adamw", "adafactor", "sgd")
Columns = dict[str, str | int | None]


@dataclass(frozen=True)
class Entry:
    """One file, folder or hub name under `train` or `evaluate`. An epoch has each of its rows `weight` times."""

    path: str
    weight: float = 1
    columns: Columns = field(default_factory=dict)
    subset: str | None = None
    split: str | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """The options of docs/runs.md. For those that are None, the task or the model may have a default."""

    task: str
    model: str
    train: list[Entry]
    evaluate: list[Entry] | float | None = None
    output: str
    columns: Columns = field(default_factory=dict)
    prefix: str | None = None
    max_length: Any = None
    epochs: Any = None
    steps: int | None = None
    batch_size: Any = None
    optimizer: str = "adamw"
    learning_rate: Any = None
    warmup: float = 0.1
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    evaluate_every: int | None = None
    save_every: int = 500
    metric: Any = None
    lora: int | None = None
    merge: bool | None = None
    quantize: bool = False
    beta: float | None = None
    seed: int = 0
    devices: int | list[int] | str = "all"
    deepspeed: dict[str, Any] = field(default_factory=dict)

    def to_plain(self) -> dict[str, Any]:
        """The content of a run file that states all of this."""
        plain = dataclasses.asdict(self)
        for key in ("train", "evaluate"):
            if isinstance(plain[key], list):
                plain[key] = [{name: value for name, value in each.items() if value} for each in plain[key]]
        return {key: value for key, value in plain.items() if value not in (None, {})}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _are_columns(value: Any) -> bool:
    return isinstance(value, dict) and all(name is None or _is_text(name) or _is_count(name) for name in value.values())


def _are_devices(value: Any) -> bool:
    are_indices = isinstance(value, list) and bool(value) and all(type(each) is int and each >= 0 for each in value)
    return value in ("all", -1) or _is_count(value) or are_indices


Kind = tuple[Callable[[Any], bool], str]
_TEXT: Kind = _is_text, "a text (put a number or a date in quotes)"
_COUNT: Kind = _is_count, "a whole number from 1 up"
_NUMBER: Kind = _is_number, "a number from 0 up"
_POSITIVE: Kind = lambda value: _is_number(value) and value > 0, "a number above 0"
_SWITCH: Kind = lambda value: isinstance(value, bool), "true or false"
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("task", "model", "output", "optimizer", "metric", "path", "subset", "split"), _TEXT),
    **dict.fromkeys(("epochs", "steps", "batch_size", "evaluate_every", "save_every"), _COUNT),
    **dict.fromkeys(("weight_decay", "max_grad_norm"), _NUMBER),
    **dict.fromkeys(("learning_rate", "beta", "weight"), _POSITIVE),
    **dict.fromkeys(("merge", "quantize"), _SWITCH),
    "columns": (_are_columns, "names or numbers of columns by what they hold, such as {text: review, label: stars}"),
    "prefix": (lambda value: isinstance(value, str), "a text in quotes"),
    "max_length": (lambda value: _is_count(value) and value >= 4, "a number of tokens from 4 up"),
    "warmup": (lambda value: _is_count(value) or (_is_number(value) and value < 1), "a share below 1, or whole steps"),
    "lora": (_is_count, "the adapter's rank, such as 16"),
    "seed": (lambda value: type(value) is int and 0 <= value < 2**63, "a whole number from 0 up"),
    "devices": (_are_devices, "all, a number of ranks, or a list of cards such as [0, 2]"),
    "deepspeed": (lambda value: isinstance(value, dict), "keys and values, such as {strategy: deepspeed_stage_3}"),
}
_CHOICES = {"task": TASKS, "optimizer": OPTIMIZERS}
_ONLY_FOR = {"beta": ("dpo",), "prefix": ("seq2seq", "embedding")}
_TAKEN_AS_TYPED = ("model", "output", "prefix", "train", "evaluate")
_OTHER_TOOLS_NAMES = {
    "learning_rate": ("lr",),
    "model": ("base_model", "model_name", "model_name_or_path"),
    "train": ("data", "dataset", "datasets"),
    "evaluate": ("eval", "dev", "test", "valid", "validation", "val_size", "val_set_size", "eval_dataset"),
    "epochs": ("num_train_epochs",),
    "max_length": ("cutoff_len", "sequence_len"),
    "batch_size": ("per_device_train_batch_size", "gradient_accumulation_steps", "accumulation_steps"),
    "evaluate_every": ("eval_steps",),
    "save_every": ("save_steps",),
    "deepspeed.precision": ("precision", "bf16", "fp16"),
    "deepspeed.strategy": ("strategy",),
    "deepspeed.micro_batch_size": ("micro_batch_size",),
    "deepspeed.activation_checkpointing": ("activation_checkpointing", "gradient_checkpointing"),
}
_DECIDED_HERE = {
    "optimizer": "optimizer and learning_rate",
    "scheduler": "warmup",
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "batch_size and deepspeed.micro_batch_size",
    "gradient_accumulation_steps": "batch_size",
}


def read(path: Path, changes: Sequence[str]) -> Run:
    """The options of a file, after changes of the form KEY=VALUE. One error lists all that is wrong."""
    path = path.expanduser()
    if not path.is_file():
        others = sorted(each.name for each in path.parent.glob("*.y*ml"))
        hint = messages.suggestion(path.name, others) if others else ""
        raise FileNotFoundError(f"There is no run file {path}. {hint}".strip())
    given = copy.deepcopy(read_config(path, is_yaml=path.suffix.lower() != ".json"))
    for change in changes:
        _apply(change, given)
    problems = _problems_of(given, Run)
    given = {key: value for key, value in given.items() if value is not None}
    if "train" in given:
        given["train"] = _entries("train", given["train"], problems)
    if "evaluate" in given and not (_is_number(given["evaluate"]) and 0 < given["evaluate"] < 1):
        given["evaluate"] = _entries("evaluate", given["evaluate"], problems)
    if not problems:
        problems = _conflicts(Run(**given))
    if problems:
        raise ValueError(f"{path}: {messages.listed('It has several problems:', problems)}")
    return Run(**given)


def _apply(change: str, given: dict[str, Any]) -> None:
    """A dot in the key leads into a section."""
    key, sign, text = change.partition("=")
    if not (key and sign):
        raise ValueError(f"{change!r} is not of the form KEY=VALUE, as epochs=2 and deepspeed.precision=bf16 are.")
    value: Any = text
    is_plain_text = key in _TAKEN_AS_TYPED and not text.startswith(("[", "{", '"', "'"))
    if not is_plain_text or text == "null" or (key == "evaluate" and text.replace(".", "", 1).isdecimal()):
        value = parse_value(text)
    *sections, last = key.split(".")
    if key in ("epochs", "steps"):  # each says how long the run is
        given.pop("steps" if key == "epochs" else "epochs", None)
    for name in sections:
        if given.get(name) is None:
            given[name] = {}
        given = given[name]
        if not isinstance(given, dict):
            raise ValueError(f"{change!r} cannot be applied: {name} is {given!r:.60}, which has no keys.")
    given[last] = value


def _problems_of(given: Mapping[Any, Any], kind: type) -> list[str]:
    """What is wrong with the keys and values that are to make a Run or an Entry."""
    fields = dataclasses.fields(kind)
    names = [each.name for each in fields]
    problems = []
    for key, value in given.items():
        if key not in names:
            ours = [name for name, others in _OTHER_TOOLS_NAMES.items() if key in others and kind is Run]
            hint = f"Did you mean {ours[0]!r}?" if ours else messages.suggestion(key, names)
            problems.append(f"Unknown option {key!r}. {hint}")
        elif value is not None and key in _KINDS and not _KINDS[key][0](value):
            problems.append(f"{key} must be {_KINDS[key][1]}, not {value!r:.60}.")
        elif value is not None and key in _CHOICES and value not in _CHOICES[key]:
            problems.append(f"Unknown {key} {value!r}. {messages.suggestion(value, _CHOICES[key])}")
    needed = [each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING]
    if missing := [name for name in needed if given.get(name) is None]:
        problems.append(f"It needs {' and '.join(missing)}.")
    return problems


def _entries(key: str, value: Any, problems: list[str]) -> list[Entry]:
    entries = []
    for each in value if isinstance(value, list) and value else [value]:
        each = {"path": each} if isinstance(each, str) else each
        if not isinstance(each, dict):
            share = ", or a share of train below 1" if key == "evaluate" else ""
            problems.append(f"{key} must be a file, a hub name or a list of them{share}, not {each!r:.60}.")
        elif found := _problems_of(each, Entry):
            problems += [f"Under {key}: {problem}" for problem in found]
        elif key == "evaluate" and each.get("weight") not in (None, 1):
            problems.append("Under evaluate, each row counts once. Delete weight.")
        else:
            entries.append(Entry(**{name: stated for name, stated in each.items() if stated is not None}))
    return entries


def _conflicts(run: Run) -> list[str]:
    """What is wrong between options that are each of the right kind."""
    problems = [
        f"{key} is only for {' and '.join(tasks)}. Delete it."
        for key, tasks in _ONLY_FOR.items()
        if getattr(run, key) is not None and run.task not in tasks
    ]
    if run.epochs and run.steps:
        problems.append("epochs and steps both say how long the run is. Keep one.")
    if run.quantize and not run.lora:
        problems.append(
            "quantize holds the model in 4 bits, which cannot be trained. Add an adapter, as with lora: 16."
        )
    if run.evaluate_every and not run.evaluate:
        problems.append(
            "evaluate_every has nothing to evaluate. Add evaluate: a file, or a share of train such as 0.1."
        )
    try:
        parse_options(run.deepspeed)
    except ValueError as error:
        return [*problems, f"Under deepspeed, which is the Trainer's deepspeed_kwargs: {error}"]
    config = deepspeed_config(run)
    for key, options in _DECIDED_HERE.items():
        if config.get(key, "auto") != "auto" and (key, config[key]) != ("gradient_accumulation_steps", 1):
            problems.append(f"DeepSpeed's config has {key!r}. Delete it there: a run file says that with {options}.")
    return problems


def deepspeed_config(run: Run) -> Mapping[str, Any]:
    """The config that `deepspeed` has or names."""
    config = run.deepspeed.get("config") or {}
    return config if isinstance(config, Mapping) else read_config(config)

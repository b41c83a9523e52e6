"""Reading a config file as its author meant it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import json5
import yaml

from fastnlp_ds.config.presets import Config
from fastnlp_ds.files.text import decoded
from fastnlp_ds.messages import suggestion

_MOST_BYTES = 2**18
_MOST_VALUES = 20_000
_DEEPEST = 20


def check_size(config: Any, name: str) -> None:
    """Raise unless a config, or its YAML nodes, has a bounded size. What an alias repeats counts each time."""
    waiting = [(config, 0)]
    count = 0
    while waiting:
        value, depth = waiting.pop()
        if not isinstance(value, Mapping | list | tuple | yaml.CollectionNode):
            continue
        inner = _inner_values(value, depth)
        count += len(inner)
        if count > _MOST_VALUES or depth >= _DEEPEST:
            raise ValueError(_too_large(name))
        waiting += inner


def _inner_values(collection: Any, depth: int) -> list[tuple[Any, int]]:
    """The values in a section or a list, each with its depth."""
    if isinstance(collection, yaml.MappingNode):
        inner = []
        for key, value in collection.value:
            if key.tag == "tag:yaml.org,2002:merge":  # its sections become part of this one
                inner += [(each, depth) for each in (value.value if isinstance(value, yaml.SequenceNode) else [value])]
            else:
                inner.append((value, depth + 1))
            if isinstance(key, yaml.CollectionNode):
                inner.append((key, depth + 1))
        return inner
    if isinstance(collection, yaml.SequenceNode):
        collection = collection.value
    return [(each, depth + 1) for each in (collection.values() if isinstance(collection, Mapping) else collection)]


def _too_large(name: str) -> str:
    return (
        f"{name} is too large: the limits are {_MOST_BYTES // 1024} KiB, {_MOST_VALUES:,} values and {_DEEPEST} "
        f"levels. Check that it is the right one."
    )


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses duplicate keys, and aliases that multiply."""

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        if self.flow_level > 2 * _DEEPEST:  # each token costs time in proportion to the brackets that are open
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, OverflowError) as error:  # such as a date that does not exist
            problem = f"{error}. Correct the value, or put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_document(self, node: yaml.Node) -> Any:
        check_size(node, "The config file")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue  # which is refused below
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 and 5.0e8 as strings.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
# A string or comment that is never closed matches too, or each mark within it would be searched from again.
_STRING_OR_HASH_COMMENT = re.compile(
    r"""("(?:\\[\s\S]|[^"\\\n])*"?|'(?:\\[\s\S]|[^'\\\n])*'?|//.*|/\*[\s\S]*?\*/)|(/\*[\s\S]*)|#.*"""
)


def read_config(file: str | os.PathLike[str], *, is_yaml: bool = False) -> Config:
    """Read a JSON or YAML config, as its suffix says unless it `is_yaml`. An error names the line at fault."""
    path = Path(file).expanduser()
    if not path.is_file():
        siblings = [p.name for p in path.parent.glob("*") if p.suffix.lower() in (".json", ".yaml", ".yml")]
        hint = suggestion(path.name, siblings) if siblings else "`fastnlp-ds config STRATEGY` prints one to start from."
        raise FileNotFoundError(f"There is no config file at {path.absolute()}. {hint}")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(_too_large(f"The config file {path}"))
    try:
        with open(path, "rb") as binary, decoded(binary, "utf-8") as lines:
            text = lines.read().replace("\N{NO-BREAK SPACE}", " ")
        is_yaml = is_yaml or path.suffix.lower() in (".yaml", ".yml")
        config = _parse_yaml(text, path) if is_yaml else _parse_json(text, path)
    except UnicodeDecodeError:
        raise ValueError(f"The config file {path} holds text that is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(_too_large(f"The config file {path}")) from None
    if not isinstance(config, dict):
        raise ValueError(f"The config file {path} must hold keys and values, and it has {config!r:.60}.")
    check_size(config, f"The config file {path}")
    return config


def parse_value(text: str) -> Any:
    """A value as a YAML config would have it."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"{text!r:.80} is no YAML value. Check its brackets and quotation marks.") from None


def _parse_yaml(text: str, path: Path) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _broken(path, text, line, str(error.problem)) from None
    except yaml.reader.ReaderError as error:
        raise _broken(path, text, text.count("\n", 0, error.position) + 1, error.reason) from None


def _parse_json(text: str, path: Path) -> Any:
    if not text.strip():
        return None

    def without_hash_comment(found: re.Match[str]) -> str:
        if found[2]:
            raise _broken(path, text, text.count("\n", 0, found.start()) + 1, "this /* is never closed. Add */")
        return found[1] or ""

    plain = _STRING_OR_HASH_COMMENT.sub(without_hash_comment, text)
    try:
        return json5.loads(plain, allow_duplicate_keys=False)
    except ValueError as error:
        if place := re.match(r"<string>:(\d+) (.*)", str(error), re.DOTALL):
            raise _broken(path, text, int(place[1]), place[2]) from None
        key = re.search(r'key "(.*?)"', str(error))
        line = text.count("\n", 0, max(text.rfind(key[1]), 0)) + 1 if key else 1
        raise _broken(path, text, line, str(error)) from None


def _broken(path: Path, text: str, line: int, problem: str) -> ValueError:
    shown = "".join(text.split("\n")[line - 1 : line]).strip()[:200]
    return ValueError(f"The config file {path} is broken at line {line}: {problem.rstrip('.')}.\n    {shown}")

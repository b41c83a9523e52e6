"""The records of Parquet and Arrow files, and of the folders that `save_to_disk` of `datasets` writes."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_ROWS_AT_ONCE = 256


def files_in(folder: Path) -> list[Path]:
    """The Arrow files of a saved dataset, or the Parquet files of one split, in order."""
    shards = sorted(folder.glob("*.parquet"))
    if len({re.sub(r"[0-9a-f]{16,}|\d", "", path.stem) for path in shards}) == 1:
        return shards
    if (folder / "dataset_dict.json").is_file():
        splits = [folder / name for name in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]]
        if len(splits) != 1:
            raise ValueError(f"{folder} has several splits. Give one of them: {', '.join(map(str, splits))}.")
        folder = splits[0]
    if not (folder / "state.json").is_file():
        raise ValueError(f"{folder} holds no saved dataset, nor one table's shards. Give a list of the files to read.")
    return [folder / each["filename"] for each in json.loads((folder / "state.json").read_bytes())["_data_files"]]


def is_arrow(path: Path) -> bool:
    """Whether `arrow_records` is the reader for a file."""
    return path.suffix.lower() in (".parquet", ".arrow") or _head(path).startswith(b"PAR1")


def arrow_records(path: Path, keys: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's index, and its values under `keys`. The other columns are not read, and hold None."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:
            if path.suffix.lower() == ".arrow":
                batches = _opened(file, path)
                schema = batches.schema
                if hasattr(batches, "get_batch"):
                    batches = map(batches.get_batch, range(batches.num_record_batches))
            else:
                table = pq.ParquetFile(file, arrow_extensions_enabled=True, buffer_size=2**20, pre_buffer=False)
                schema = table.schema_arrow
                batches = table.iter_batches(_ROWS_AT_ONCE, columns=[n for n in schema.names if n in keys] or None)
            wanted = pa.struct([field for field in schema if field.name in keys])
            rows = (row for batch in batches for row in batch.select(wanted.names).to_pylist(maps_as_pydicts="strict"))
            has_json = "arrow.json" in str(wanted)
            for index, row in enumerate(rows):
                yield index, dict.fromkeys(schema.names) | (_with_json_parsed(row, wanted) if has_json else row)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet or Arrow: {error}") from None


def class_names(path: Path, column: str) -> list[str]:
    """The names for which a column's numbers stand, if `datasets` has noted any in the file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.OSFile(str(path)) as file:
        schema = _opened(file, path).schema if path.suffix.lower() == ".arrow" else pq.read_schema(file)
    notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = notes.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # a list of classes
    return list(feature.get("names", []))


def _opened(file: Any, path: Path) -> Any:
    import pyarrow as pa

    return (pa.ipc.open_file if _head(path) == b"ARROW1" else pa.ipc.open_stream)(file)


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(6)


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types as JSON, which pyarrow gives as text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(each, kind.value_type) for each in value]
    if isinstance(value, dict) and hasattr(kind, "names"):
        return {key: _with_json_parsed(each, kind.field(key).type) for key, each in value.items()}
    return value

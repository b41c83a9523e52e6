"""Properties of the pieces of the format, without ranks."""

import collections
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format import codec
from fastnlp_ds.checkpoint.format.tensors import DTYPE_NAMES, Lazy, Store, safetensors_chunks


def round_trip(value):
    kept = {}
    encoded = codec.encode(value, lambda tensor: kept.update({str(len(kept)): tensor}) or str(len(kept) - 1))
    return codec.decode(json.loads(json.dumps(encoded, allow_nan=False)), kept.__getitem__)


KEYS = st.integers() | st.text(max_size=3) | st.sampled_from(["$tuple", "$name"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=5)
    | st.binary(max_size=5),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.sets(KEYS, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
        st.lists(KEYS, max_size=3).map(collections.Counter),
        st.lists(inner, max_size=3).map(collections.deque),
    ),
)


@given(VALUES)
def test_state_comes_back_equal_and_of_the_same_type(value):
    assert round_trip(value) == value and type(round_trip(value)) is type(value)


def test_numbers_arrays_and_paths_come_back():
    state = [
        torch.tensor(0.1),
        torch.ones(2, 0),
        torch.arange(3).bfloat16(),
        np.float32(0.1),
        np.eye(2, dtype=np.uint32),
    ]
    for before, after in zip(state, round_trip(state), strict=True):
        assert type(after) is type(before) and after.dtype == before.dtype and (after == before).all()
    others = [Path("a/b"), torch.float16, collections.defaultdict(list, a=[1])]
    assert round_trip(others) == others and math.isnan(round_trip(math.nan))


def test_random_generators_go_on_where_they_were():
    generators = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]
    assert [copy.random() for copy in round_trip(generators)] == [generator.random() for generator in generators]


def test_what_could_never_be_loaded_is_refused_when_it_is_saved():
    with pytest.raises(CheckpointError, match="<lambda>, which a later run could not find"):
        round_trip(collections.defaultdict(lambda: 0))


def test_decoding_calls_nothing_that_was_not_trusted():
    with pytest.raises(CheckpointError, match="holds a builtins.print"):
        codec.decode({"$object": [{"$name": "builtins.print"}, ["called"], None, [], []]}, {}.__getitem__)


def write(tensors):
    return b"".join(map(bytes, safetensors_chunks({key: Lazy.of(tensor) for key, tensor in tensors.items()})))


def test_the_library_reads_what_the_streaming_writer_writes():
    dtypes = (torch.uint8, torch.float64, torch.bool, torch.bfloat16, torch.int64, torch.float32)
    tensors = {f"键{i}": torch.arange(15).view(3, 5).to(dtype).T for i, dtype in enumerate(dtypes)}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 2)}
    torch.testing.assert_close(safetensors.torch.load(write(tensors)), tensors, atol=0, rtol=0)


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 4), st.booleans(), st.data())
def test_any_slice_reads_back_from_any_split(tmp_path_factory, rows, width, ranks, by_rows, data):
    folder, table, pieces = tmp_path_factory.mktemp("store"), torch.arange(rows * width).view(rows, width), []
    edges = [table.numel() * rank // ranks for rank in range(ranks + 1)]
    for rank in range(ranks):
        start, stop = edges[rank : rank + 2]
        (folder / str(rank)).write_bytes(write({"t": table[rank::ranks] if by_rows else table.view(-1)[start:stop]}))
        pieces.append(
            {"file": str(rank)}
            | ({"first_row": rank, "row_step": ranks} if by_rows else {"start": start, "stop": stop})
        )
    store = Store(
        folder, {"tensors": {"t": {"dtype": DTYPE_NAMES[table.dtype], "shape": [rows, width], "pieces": pieces}}}
    )
    start, stop = sorted(data.draw(st.integers(0, table.numel())) for _ in range(2))
    assert store["t"].read(start, stop).tolist() == list(range(start, stop))

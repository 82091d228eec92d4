"""The columns of one Parquet file, against pyarrow."""

import datetime
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.loaders import assert_same, whole
from helpers.paths import FIXTURES
from helpers.pictures import encoded, photograph, put, write_hub_parquet

PICTURES = [photograph(number, 24, 20) for number in range(30)]
FILES = [encoded(picture, "PNG") for picture in PICTURES]


@pytest.mark.parametrize("options", [{}, {"data_page_version": "2.0", "compression": "zstd"}])
def test_numbers_and_lists_in_parquet_keep_their_values_and_types(options):
    random = np.random.default_rng(0)
    types = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
    arrays = {kind: random.integers(-99, 99, 3000).astype(kind) for kind in types}
    arrays |= {"list": random.random((3000, 5), "f4"), "nested": random.integers(0, 9, (3000, 2, 3, 4))}
    columns = {name: pa.array(array if array.ndim == 1 else array.tolist()) for name, array in arrays.items()}
    columns["list"] = columns["list"].cast(pa.list_(pa.float32(), 5))
    columns |= {"outer": [{"inner": 1.5}] * 3000, "text": ["é"] * 3000, "__index_level_0__": range(3000)}
    table = pa.table(columns)
    pq.write_table(table[:1700], "a.parquet", 700, **options)
    pq.write_table(table[1700:].select(table.column_names[::-1]), "b.parquet", **options)
    batch = whole(ringfeed.Parquet(["a.parquet", "b.parquet"]))
    assert list(batch) == [*arrays, "outer.inner", "text"] and batch["text"] == ["é"] * 3000
    assert_same([batch[name].numpy() for name in arrays], list(arrays.values()))
    with pytest.raises(ValueError, match="no column `lost`; the columns are"):
        ringfeed.Parquet("a.parquet", columns=["lost"])


def test_nulls_and_lists_of_different_lengths():
    columns = {
        "ids": [[1, 2], [], [3, 4, 5], None, [6, None]],
        "x": [1, None, 2.0, 3, 4],
        "n": [1, 2, None, 4, 5],
    }
    pq.write_table(pa.table(columns | {"boxes": [[[1, 2], [3, 4]], [[1], [2]], [[5]], [], None]}), "a.pq")
    ids, x, n, boxes = (ringfeed.Parquet("a.pq", columns=[name]) for name in [*columns, "boxes"])
    assert [ids[row]["ids"].tolist() for row in range(3)] == columns["ids"][:3]
    assert np.isnan(x[1]["x"]) and (x[2]["x"], n[3]["n"]) == (2, 4) and boxes[2]["boxes"].tolist() == [[5]]
    for dataset, row, message in (
        (ids, 3, "is missing"),
        (ids, 4, "a missing"),
        (n, 2, "is missing"),
        (boxes, 4, "is missing"),
    ):
        with pytest.raises(OSError, match=f"row {row} of .*{message}"):
            dataset[row]
    assert boxes[3]["boxes"].shape == (0, 0)
    padded = data.Subset(ringfeed.Parquet("a.pq", columns=["ids"], list_length=2), range(3))
    assert whole(padded)["ids"].tolist() == [[1, 2], [0, 0], [3, 4]]


def test_a_folders_splits_are_never_mixed_and_bad_files_are_named():
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        path = write_hub_parquet(f"hub/data/{name}.parquet", FILES, [0] * 30, ["x"])
    for paths in ("hub", "hub/data/*.parquet", list(Path("hub/data").iterdir())):
        assert [len(ringfeed.Parquet(paths, split=split)) for split in ("train", "TEST")] == [60, 30]
    cases = {
        "holds the splits train, test": "hub",
        "cut.parquet: it is not a whole Parquet": put("cut.parquet", path.read_bytes()[:-99]),
        "choose one with `split`": "hub/*/*.parquet",
    }
    for message, paths in cases.items():
        with pytest.raises(ValueError, match=message):
            ringfeed.Parquet(paths)


def test_changed_bytes_in_parquet_give_samples_or_errors():
    content = write_hub_parquet("a.parquet", FILES[:4], [0, 1, 2, 3], ["x"], 2).read_bytes()
    random, errors = np.random.default_rng(0), 0
    for _ in range(400):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[random.integers(-2500, 150, 2)] = random.integers(256)
        try:
            dataset = ringfeed.Parquet(put("a.parquet", changed.tobytes()))
            dataset[0], dataset[-1]
        except (OSError, ValueError):
            errors += 1
    assert 50 < errors < 400


def values(dataset, name):
    cells = (dataset[row][name] for row in range(len(dataset)))
    return [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells]


def stored(array, **options):
    pq.write_table(pa.table({"x": array}), "a.parquet", **options)
    return ringfeed.Parquet("a.parquet")


MESSAGE = {"role": "user", "content": "hé", "calls": [{"id": 2**40, "cost": 0.5, "done": True}, None]}
NESTED = {
    "words": [["a", None, ""], [], None, ["b"] * 40],
    "blobs": [[[b"\0"], [], None], None, [[]], [[b"a", b"b"], [None]]],
    "messages": [[MESSAGE, None, MESSAGE | {"calls": []}], None, [], [dict.fromkeys(MESSAGE)]],
    "text": ["a", None, "", "b"],
    "bytes": [None, b"a", b"", None],
    "nothing": [None] * 4,
    "empty": [[], [None], None, []],
}


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "brotli"},
        {"compression": "gzip", "use_dictionary": False, "use_compliant_nested_type": False},
        {"compression": "zstd", "write_page_checksum": True},
        {"data_page_version": "2.0", "write_statistics": False},
    ],
)
def test_lists_structs_and_nulls_are_what_pyarrow_gives(options):
    table = pa.table({name: cells * 10 for name, cells in NESTED.items()})
    pq.write_table(table, "a.parquet", 25, max_rows_per_page=7, **options)
    assert list(ringfeed.Parquet("a.parquet")) == table.to_pylist()


def test_a_map_is_a_list_of_pairs():
    maps = pa.array([[("a", [1]), ("b", None)], [], None], pa.map_(pa.string(), pa.list_(pa.uint8())))
    assert values(stored(maps), "x") == [[["a", [1]], ["b", None]], [], None]


def test_a_struct_can_be_chosen_whole_or_by_its_fields():
    row = {"outer": {"a": 1, "b": "x"}, "boxes": [{"at": [1, 2]}], "talk": [{"role": "user", "turn": 3}]}
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    assert list(ringfeed.Parquet("a.parquet")[0]) == ["outer.a", "outer.b", "boxes.at", "talk"]
    assert ringfeed.Parquet("a.parquet", columns=list(row))[0] == row
    parts = ringfeed.Parquet("a.parquet", columns=["talk.role", "talk.turn", "boxes.at"])[0]
    assert parts["talk.role"] == ["user"]
    assert_same([parts["talk.turn"], parts["boxes.at"]], [torch.tensor([3]), torch.tensor([[1, 2]])])


def test_rows_that_go_on_in_the_next_page_are_whole():
    # pyarrow 14 wrote it with `data_page_size=1, write_batch_size=7`. Later versions end a page with its row.
    path = FIXTURES / "rows-across-pages.parquet"
    dataset, expected = ringfeed.Parquet(path), [list(range(row * 5 % 23)) for row in range(30)]
    assert values(dataset, "numbers") == expected
    assert values(dataset, "words") == [list(map(str, row)) for row in expected]


@pytest.mark.parametrize("as_integer", [False, True])
@pytest.mark.parametrize(("digits", "scale"), [(9, 2), (18, 7), (38, 18), (38, 30), (76, 40)])
def test_a_decimal_is_the_nearest_float(digits, scale, as_integer):
    random = np.random.default_rng(0)
    texts = ["".join(map(str, random.integers(10, size=length))) for length in range(1, digits + 1)]
    numbers = [Decimal(f"{sign}{text}e-{scale}") for text in texts for sign in "+-"]
    kind = (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
    found = values(stored(pa.array([*numbers, None], kind), store_decimal_as_integer=as_integer), "x")
    assert found[:-1] == list(map(float, numbers)) and np.isnan(found[-1])


def test_a_whole_decimal_is_exact_or_an_error():
    numbers = [2**63 - 1, -(2**63), -1, 2**63]
    dataset = stored(pa.array(map(Decimal, numbers), pa.decimal128(38, 0)))
    assert_same([dataset[row]["x"] for row in range(3)], numbers[:3])
    with pytest.raises(OSError, match=r"row 3 of .*`x` has a value that does not fit"):
        dataset[3]


def test_int96_times_are_nanoseconds_or_an_error():
    times = [datetime.datetime(*day, 1, 2, 3, 4) for day in [(1950, 1, 2), (2024, 3, 4), (9999, 12, 31)]]
    dataset = stored(pa.array(times), use_deprecated_int96_timestamps=True)
    expected = pq.read_table("a.parquet")["x"].cast(pa.int64()).to_pylist()
    assert [dataset[row]["x"] for row in range(2)] == expected[:2]
    with pytest.raises(OSError, match="does not fit"):
        dataset[2]


@pytest.mark.parametrize("axes", [None, [0, 1, 2], [0, 2, 1], [2, 0, 1]])
def test_a_fixed_shape_tensor_has_its_shape(axes):
    tensors = np.arange(120, dtype="i2").reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=axes)
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(tensors.ravel(), 24))
    pq.write_table(pa.table({"before": [{"a": 1, "b": [2]}] * 5, "x": column}), "a.parquet")
    found = whole(ringfeed.Parquet("a.parquet", columns=["x"]))["x"].numpy()
    assert_same(found, np.stack([tensor.transpose(axes or [0, 1, 2]) for tensor in tensors]))
    assert found.shape == column.to_numpy_ndarray().shape


def test_the_arrays_of_datasets_have_their_shapes():
    arrays = np.arange(48, dtype="f4").reshape(2, 2, 3, 4)
    features = datasets.Features({"x": datasets.Array3D((2, 3, 4), "float32")})
    datasets.Dataset.from_dict({"x": arrays}, features).to_parquet("a.parquet")
    assert_same(whole(ringfeed.Parquet("a.parquet"))["x"].numpy(), arrays)


@pytest.mark.parametrize("index", [[7, 3, 9], range(10, 4, -2)])
def test_a_pandas_index_is_a_column_only_if_it_has_a_name(index):
    frame = pd.DataFrame({"x": [1, 2, 3]}, index)
    frame.to_parquet("plain.parquet")
    frame.rename_axis("id").to_parquet("named.parquet")
    assert list(ringfeed.Parquet("plain.parquet")[0]) == ["x"]
    assert values(ringfeed.Parquet("named.parquet"), "id") == list(index)


@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.parametrize("kind", [pa.binary(), pa.string()])
def test_a_page_that_fails_its_checksum_spoils_only_its_rows(kind, compression):
    cells = [np.random.default_rng(row).bytes(40).hex() for row in range(30)]
    options = {"use_dictionary": False, "write_statistics": False, "max_rows_per_page": 10}
    stored(pa.array(cells, kind), compression=compression, write_page_checksum=True, **options)
    content = bytearray(Path("a.parquet").read_bytes())
    content[content.index(cells[15][20:26].encode())] ^= 1
    dataset, expected = ringfeed.Parquet(put("b.parquet", bytes(content))), pa.array(cells, kind).to_pylist()
    assert [dataset[row]["x"] for row in (9, 20)] == [expected[9], expected[20]]
    for row in (10, 15, 19):
        with pytest.raises(OSError, match=f"row {row} of .*checksum"):
            dataset[row]

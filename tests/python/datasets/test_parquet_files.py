"""Several Parquet files as one table, against pyarrow."""

import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.pictures import encoded, photograph, write_hub_parquet


def write(*tables):
    """The folder `data`, with a file of each dict of columns."""
    Path("data").mkdir()
    for number, columns in enumerate(tables):
        pq.write_table(pa.table(columns), f"data/{number}.parquet")
    return "data"


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ({"note": [1]}, {}, r"in \S*0.parquet but not in \S*1.parquet"),
        ({}, {"note": [1]}, r"in \S*1.parquet but not in \S*0.parquet"),
        ({"note": [1]}, {"note": ["a"]}, r"of another type in \S*1.parquet"),
        ({"note": [1]}, {"note": [[1]]}, r"of another type in \S*1.parquet"),
        ({"note": [1]}, {"note": pa.array([1], pa.timestamp("ms"))}, r"of another type in \S*1.parquet"),
    ],
)
def test_a_column_in_which_files_differ_is_an_error_unless_it_is_left_out(first, second, problem):
    folder = write(first | {"x": [1]}, {"x": [2]} | second)
    assert list(ringfeed.Parquet(folder, columns=["x"])) == [{"x": 1}, {"x": 2}]
    for columns in (["note"], None):
        with pytest.raises(ValueError, match=f"`note` cannot be read: it is {problem}"):
            ringfeed.Parquet(folder, columns=columns)


def test_files_with_other_classes_are_refused():
    image = encoded(photograph(0, 8, 8), "PNG")
    paths = [write_hub_parquet(f"{name}.parquet", [image], [0], [name]) for name in "ab"]
    with pytest.raises(ValueError, match=r"`label` cannot be read.*other classes in \S*b.parquet"):
        ringfeed.Parquet(paths, columns=["label"])


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(ValueError, match="not the only column of that name"):
        ringfeed.Parquet(write({"a.b": [1], "a": [{"b": 2}]}), columns=["a.b"])


def test_a_file_with_only_nulls_or_no_rows_takes_the_types_of_the_others():
    blank = {"text": [None], "words": [[]], "talk": [None], "x": [None]}
    full = {"text": ["a"], "words": [["b"]], "talk": [[{"role": "user"}]], "x": [0.5]}
    first, second = ringfeed.Parquet(write(blank, {"other": []}, full))
    assert second == {name: cells[0] for name, cells in full.items()}
    assert np.isnan(first.pop("x")) and first == {"text": None, "words": [], "talk": None}


@pytest.mark.parametrize(
    ("coarse", "fine", "ratio"),
    [
        (pa.timestamp("ms"), pa.timestamp("ns"), 10**6),
        (pa.date32(), pa.timestamp("us"), 86_400 * 10**6),
        (pa.time32("ms"), pa.time64("us"), 1000),
        (pa.duration("s"), pa.duration("ms"), 1000),
    ],
)
def test_times_are_brought_to_the_finest_unit(coarse, fine, ratio):
    def columns(kind):
        times = pa.array([3], kind)
        return {"t": times, "in": pa.StructArray.from_arrays([pa.array(["a"]), times], ["name", "t"])}

    folder = write(columns(coarse), columns(fine))
    expected = [{"t": count, "in": {"name": "a", "t": count}} for count in (3 * ratio, 3)]
    assert list(ringfeed.Parquet(folder, columns=["t", "in"])) == expected
    assert ringfeed.Parquet("data/0.parquet")[0]["t"] == 3


def test_decimals_of_different_scales_keep_their_values():
    folder = write({"x": [Decimal("12")]}, {"x": [Decimal("0.125")]})
    assert [row["x"] for row in ringfeed.Parquet(folder)] == [12.0, 0.125]


def test_keys_in_the_names_of_folders_are_columns():
    table = pa.table({"x": range(4), "year": [2024, -5, 2024, 7], "city": ["a/b é", "007", None, "007"]})
    pq.write_to_dataset(table, "run=1/data", partition_cols=["year", "city"])
    for paths in ("run=1/data", "run=1/data/*/*/*.parquet", list(Path("run=1").rglob("*.parquet"))):
        assert sorted(ringfeed.Parquet(paths), key=lambda row: row["x"]) == table.to_pylist()
    for path in ("run=1/data/year=7", next(Path("run=1/data/year=7").rglob("*.parquet"))):
        assert list(ringfeed.Parquet(path)) == pq.read_table(path).to_pylist()


@pytest.mark.parametrize("kind", [pa.string(), pa.binary()])
def test_a_file_that_is_rewritten_never_gives_its_new_rows(kind):
    def rewrite(text):
        pq.write_table(pa.table({"x": pa.array([text] * 40, kind)}), "a.parquet", 20)

    rewrite("old")
    os.utime("a.parquet", (0, 0))
    dataset = ringfeed.Parquet("a.parquet")
    rewrite("new")
    with pytest.raises(OSError, match="has changed"):
        dataset[39]


@pytest.mark.parametrize("compression", ["snappy", "lz4", "gzip", "zstd", "brotli"])
def test_a_page_that_is_compressed_as_far_as_its_codec_goes_is_no_damage(compression):
    blank = bytes(8 << 20)
    pq.write_table(
        pa.table({"blob": [blank]}), "blank.parquet", compression=compression, use_dictionary=False
    )
    assert ringfeed.Parquet("blank.parquet")[0]["blob"] == blank

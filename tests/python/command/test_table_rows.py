"""Every row of a text table is used or refused, every bad cell is listed, and limits hold."""

import gzip
import io
import json
import resource
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.command import metadata, refusal, ringfeed, train
from helpers.passenger_list import QUICK


def checked(*arguments, status=0):
    return json.loads(ringfeed("check", *arguments, "--json", status=status).stdout)["splits"][0]


def lines(*rows):
    Path("a.csv").write_text("".join(f"{row}\n" for row in rows))
    return "a.csv"


@pytest.mark.parametrize("header", [[], ["label,a,b"], ["# by hand, in 2024", "# label,a,b"]])
@pytest.mark.parametrize("names", [["#", "%", "//"], ["#ff0000", "#00ff00", "# 1"]])
def test_a_row_is_used_whatever_it_starts_with(header, names):
    rows = [f"{names[n % 3]},{n},{n % 7}" for n in range(30)]
    data = lines(*header, *rows[:9], "# the rest", "#more", *rows[9:])
    assert checked(data)["classes"] == dict.fromkeys(names, 10)
    train(data, *QUICK)
    assert "3 predictions" in ringfeed("predict", "run", lines(*header, *rows[:3])).stderr


def test_the_header_and_the_comments_that_numpy_writes_are_no_rows():
    table = np.column_stack([np.arange(20) / 2, np.arange(20) % 7, np.arange(20) % 2])
    for separator in ", ":
        header = "made by a script\n" * 70 + separator.join(["a", "b", "label"])
        np.savetxt("a.csv", table, delimiter=separator, header=header, footer="that is all")
        assert checked("a.csv")["classes"] == {"0": 10, "1": 10}


def test_a_first_row_with_gaps_is_no_title_and_a_last_column_may_be_mostly_gaps():
    rows = [f"{'xy'[n % 2]}z,{n},{n % 5},{n if n % 9 == 1 else ''}" for n in range(20)]
    for first in ["xz,,,3", "xz,5,,", "xz,NA,NA,NA"]:
        train(lines(first, *rows), "--test-fraction", 0, "--overwrite", *QUICK)
        assert checked("a.csv")["samples"] == 21 and metadata()["rules"][-1]["column"] == "4"


ROWS = [f"{n},{n % 7},{n % 5},{n % 4}" for n in range(20)]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["a,b,c,label", *ROWS, "# 5,1,2,0"], "line 22: column `a` has `# 5`"),
        (["a,b,c,label", "#5,1,2,0", *ROWS], "line 2: column `a` has `#5`"),
        (["a,b,c,label", *ROWS, "#,2"], "line 22: there are 2 fields"),
        (["5,1", *ROWS], "line 1: there are 2 fields"),
        (["5.x,1.5,2x,0", *ROWS], "line 1: column 1 has `5.x`"),
        (["0,1,2,3", *ROWS], "line 1 may number the columns"),
        (["glyph,a,label", "x,1,0", '",2,1', "y,3,0", '",4,1', "x,5,0"], "line 3: a quote opens a cell"),
        (["a,b,label", "1,2,x", "1,2,y", '3,4,"x', "5,6,y", "7,8,x"], "line 4: a quote opens a cell"),
    ],
)
def test_what_may_be_a_row_is_refused_by_its_line(rows, words):
    assert words in refusal("train", lines(*rows), "--label-column", "last")


def test_a_quoted_cell_may_have_several_lines():
    assert (
        checked(lines("note,a,label", *(f'"Dear {n},\nthanks",{n},{n % 2}' for n in range(9))))["samples"]
        == 9
    )


def test_check_lists_every_bad_cell_of_a_text_table():
    rows = [f"{n}.5,{n},{n % 2}" for n in range(40)]
    rows[3], rows[5], rows[8], rows[9], rows[11] = "3.x,1O,", "1,2", "8,,0", "1e99,9,?", '"1,234",11,1'
    report = checked(lines("a,b,label", *rows), status=1)
    assert [(bad["index"], bad["problem"].split(",")[0].split(";")[0]) for bad in report["bad"]] == [
        (3, "line 5: column `a` has `3.x`"),
        (3, "line 5: column `b` has `1O`"),
        (3, "line 5: the label is missing"),
        (5, "line 7: there are 2 fields"),
        (9, "line 11: column `a` has `1e99`"),
        (9, "line 11: the label is `?`"),
        (11, "line 13: column `a` has `1"),
    ]
    assert report["samples"] == 40 and report["classes"] == {"0": 20, "1": 16}
    text = ringfeed("check", "a.csv", status=1).stdout
    assert "bad samples: 4, with 7 bad cells" in text and text.count("a.csv: line") == 7


def test_check_lists_every_bad_cell_of_arrays_labels_and_parquet():
    x = np.ones((4, 3))
    x[1, [0, 2]] = np.nan, np.inf
    np.save("x.npy", x)
    report = checked("x.npy", "--labels", lines("label", "?", "1", "0", "NA"), status=1)
    assert [bad["index"] for bad in report["bad"]] == [0, 1, 1, 3]
    pq.write_table(
        pa.table({"a": [1, np.inf, None], "b": [1, -np.inf, 2], "label": [0, None, 1]}), "a.parquet"
    )
    report = checked("a.parquet", "--workers", 1, status=1)
    assert [(bad["index"], bad["problem"].split("`")[1]) for bad in report["bad"]] == [
        (1, "a"),
        (1, "b"),
        (1, "label"),
    ]


def huge_npy(shape):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f4", "fortran_order": True, "shape": shape}
    )
    return file.getvalue()


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"\t" * 17_000_000, "more fields than the limit of 16777216"),
        (lambda: b"1\t" * 3_000_000, "not enough memory for 3000001 columns"),
        (lambda: b"a,label\n1,x\n" * 40 + b'2,"' + b"x" * (65 << 20), "line 81: a row is longer than 64 MiB"),
        (lambda: gzip.compress(huge_npy((2, 5000, 5000))), "exceed the limit of 16777216"),
        (lambda: zipped(huge_npy((1000, 500_000))), "not enough memory"),
        (lambda: gzip.compress(struct.pack(">HBB2I", 0, 8, 2, 2000, 2**20)), "not enough memory"),
    ],
)
def test_a_table_past_a_limit_is_refused_in_little_memory(make, words):
    Path("big").write_bytes(make())
    done = ringfeed(
        "check", "big", status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30,) * 2)
    )
    assert words in done.stderr

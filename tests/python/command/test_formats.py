"""Files as NumPy, spreadsheets and people write them give the same model, or a clear error."""

import gzip
import random
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets

from helpers.command import COMMAND, metadata, refusal, ringfeed, train, weights

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(0, 100, (60, 2, 3, 2))
Y = np.arange(60) % 3
IRIS = datasets.load_iris()
ROWS = [[*map(str, row), IRIS.target_names[label]] for row, label in zip(IRIS.data, IRIS.target, strict=True)]
HEADER = ["sepal length", "sepal width", "petal length", "petal width", "species"]


def trained(*arguments):
    """The weights and the test score, which together depend on every value that was read."""
    summary = train(*arguments, "--hidden", 4, "--epochs", 2, "--overwrite")
    return {name: tensor.tobytes() for name, tensor in weights().items()}, summary["test_loss"]


def from_arrays(x, y):
    np.save("x.npy", x)
    np.save("y.npy", y)
    return trained("x.npy", "--labels", "y.npy")


@pytest.mark.parametrize("kind", ["i1", "i2", "i4", "i8", "u2", "u4", "u8", "f2", "f4", "f8", "g"])
def test_npy_of_any_dtype_order_and_endianness(kind):
    x = X if kind.startswith("u") else X - 50
    expected = from_arrays(x.reshape(60, 12).astype(float), Y)
    for endianness in "<>":
        for order in "CF":
            assert (
                from_arrays(x.astype(endianness + kind, order=order), Y.astype(endianness + kind)) == expected
            )


def test_bytes_are_divided_by_255_and_all_else_is_standardised():
    assert from_arrays(X.astype(np.uint8), Y) == from_arrays(X.astype(np.uint8, order="F"), Y)
    assert metadata()["scaling"] == "divide_by_255"
    assert from_arrays(X > 50, Y) == from_arrays((X > 50).astype(float), Y)
    np.save("x.npy", X + 1e9)
    trained("x.npy", "--labels", "y.npy", "--test-fraction", 0)
    np.testing.assert_allclose(metadata()["scaling"]["standardize"]["std"], X.std(axis=0).ravel(), rtol=1e-6)


def test_labels_as_numbers_names_columns_or_one_hot_rows():
    expected = from_arrays(X, Y)
    for labels in [Y[:, None], np.eye(3)[Y], Y * 10 - 7, Y.astype(str), np.array([b"a", b"bb", b"c"])[Y]]:
        assert from_arrays(X, labels) == expected
    assert from_arrays(X, np.array(["ant", "bee", "żuk"])[Y]) == expected
    assert metadata()["classes"] == ["ant", "bee", "żuk"]
    for text in [
        "\n".join(map(str, Y)),
        "Kinds, as of 2024\n\nlabel,\n" + "".join(f"kind {'abc'[y]},\n" for y in Y),
        "label\n" + "\n".join("abc"[y] for y in Y),
        "id,Class\n" + "".join(f"{n},{y}\n" for n, y in enumerate(Y)),
    ]:
        Path("y.txt").write_text(text)
        assert trained("x.npy", "--labels", "y.txt") == expected


def test_measurements_are_regressed_unless_the_task_is_given():
    for labels, flags, task in [
        (Y + 0.5, [], "regression"),
        (np.arange(60) * 1000, [], "regression"),
        (Y, ["--task", "regression"], "regression"),
        (Y + 0.5, ["--task", "classification"], "classification"),
    ]:
        np.savez("data.npz", X, labels)
        trained("data.npz", *flags)
        assert metadata()["task"] == task


def idx(array):
    code = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}[array.dtype.str[1:]]
    return (
        struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
        + array.astype(array.dtype.newbyteorder(">")).tobytes()
    )


def test_train_and_test_pairs_are_found_in_archives_and_folders():
    parts = [X[:40].astype("u1"), Y[:40].astype("u1"), X[40:].astype("u1"), Y[40:].astype("u1")]
    for name, part in zip("abcd", parts, strict=True):
        np.save(name, part)
    expected = trained("a.npy", "--labels", "b.npy", "--test", "c.npy", "--test-labels", "d.npy")

    for names in [
        "x_train y_train x_test y_test",
        "train_images train_labels TEST_images TEST_labels",
        "trainX trainY testX testY",
    ]:
        arrays = dict(zip(names.split(), parts, strict=True))
        np.savez_compressed("all.npz", **arrays)
        assert trained("all.npz") == expected
        Path(names).mkdir()
        for name, part in arrays.items():
            np.save(f"{names}/{name}", part)
        assert trained(names) == expected

    names = [
        "train-images-idx3-ubyte",
        "train-labels-idx1-ubyte",
        "t10k-images-idx3-ubyte",
        "t10k-labels-idx1-ubyte",
    ]
    for folder, endings in [("plain", [""]), ("packed", [".gz"]), ("MNIST/raw", ["", ".gz"])]:
        Path(folder).mkdir(parents=True)
        Path(folder, "._train-images-idx3-ubyte").write_text("a Mac was here")
        Path(folder, "README.md").write_text("about the train images")
        for name, part in zip(names, parts, strict=True):
            for ending in endings:
                Path(folder, name + ending).write_bytes(gzip.compress(idx(part)) if ending else idx(part))
        assert trained(folder.removesuffix("/raw")) == expected


@pytest.mark.parametrize("kind", ["i1", "i2", "i4", "f4", "f8"])
def test_idx_of_any_element_type(kind):
    expected = from_arrays(X - 50, Y)
    Path("x.idx").write_bytes(idx((X - 50).astype(kind)))
    assert trained("x.idx", "--labels", "y.npy") == expected


def table(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


CLEAN = table([HEADER, *ROWS])
SAME_AS_CLEAN = {
    "clean": CLEAN,
    "tabs": table([HEADER, *ROWS], "\t"),
    "bars": table([HEADER, *ROWS], "|"),
    "aligned with spaces": table(ROWS, "   "),
    "spaces after commas": table([[f'"{name}"' for name in HEADER], *ROWS], ", "),
    "semicolons and decimal commas": table([HEADER, *ROWS], ";").replace(".", ","),
    "quoted decimal commas": table([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]]).replace(
        ".", ","
    ),
    "Windows": "\ufeff" + table([HEADER, *ROWS], end="\r\n"),
    "old Mac": table([HEADER, *ROWS], end="\r"),
    "UTF-16": table([HEADER, *ROWS], "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last newline": CLEAN.rstrip(),
    "no header": table(ROWS),
    "titles": "Iris flowers, 1936\nExported,2024,,,\n\n" + CLEAN,
    "separator hint": "sep=;\n" + table([HEADER, *ROWS], ";"),
    "comments": "# by hand\n# " + table([HEADER, *ROWS[:9], ["# the rest"], *ROWS[9:]]),
    "empty rows": table([HEADER, [""] * 5, *ROWS[:70], [], [" "], *ROWS[70:], [""] * 5, []]),
    "margins": table([["", *row, "", ""] for row in [HEADER, *ROWS]]),
    "pandas index": table([["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))]),
    "pandas column numbers": table([list("01234"), *ROWS]),
    "label first, in capitals": table([["LABEL", *HEADER[:4]], *([row[4], *row[:4]] for row in ROWS)]),
    "a label in capitals": CLEAN.replace("setosa", "SETOSA", 2),
    "a coordinate named y": table([["x", "y", "z", "w", "kind"], *ROWS]),
    "two files joined": table([HEADER, *ROWS[:80], HEADER, *ROWS[80:]]),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_csv_as_people_save_it(form):
    content = SAME_AS_CLEAN[form]
    Path("iris.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    assert trained("iris.csv") == from_arrays(IRIS.data.astype("f4"), IRIS.target)


def test_columns_are_chosen_by_name_or_place_and_matched_by_name():
    Path("iris.csv").write_text(CLEAN)
    expected = trained("iris.csv", "--test", "iris.csv")
    Path("ids.csv").write_text(table([["Id", *HEADER], *([f"n{n}", *row] for n, row in enumerate(ROWS))]))
    Path("turned.csv").write_text(table(row[::-1] for row in [HEADER, *ROWS]).upper())
    for column in ["SPECIES", "last", "6"]:
        assert (
            trained("ids.csv", "--ignore-columns", "id", "--label-column", column, "--test", "turned.csv")
            == expected
        )


def with_cell(row, column, cell, end="\n"):
    rows = [list(row) for row in ROWS]
    rows[row][column] = cell
    return table([HEADER, [], *rows], end=end)


BAD_TEXT = {
    "line 3: column `sepal width` has `3.x`": with_cell(0, 1, "3.x"),
    "line 103: column `petal length` has `l.5`": with_cell(100, 2, "l.5", end="\r\n"),
    "line 8: column `sepal length` has `inf`": with_cell(5, 0, "inf"),
    "line 8: column `sepal length` has `1e99`": with_cell(5, 0, "1e99"),
    "line 3: column `sepal length` has `#DIV/0!`": with_cell(0, 0, "#DIV/0!"),
    "line 2: column `size` has `big`": "size,label\nbig,0\n2,1\n3,0\n4,1\n",
    "line 9: the label is missing": with_cell(6, 4, ""),
    "line 9: there are 6 fields": with_cell(6, 4, "setosa,7"),
    "line 152: there are 2 fields": CLEAN + "5.1,3",
    "line 9 has `1,234` and line 3 has `5.1`": with_cell(6, 0, '"1,234"'),
    "line 2: the comma in `1,234` may mark": "a;label\n1,234;x\n12;y\n2,500;x\n",
    "line 3: the label is `?`": "a,label\n1,0\n2,?\n3,1\n",
    "line 2 is not UTF-8": "a,label\n1,café\n".encode("cp1252"),
    "--label-column; the columns are a, b": "a,b\n1,2\n3,4\n",
    "every label is `x`": "a,label\n1,x\n2,x\n",
    "no rows of numbers": table([HEADER]),
    "the file is empty": "",
}


@pytest.mark.parametrize("words", BAD_TEXT)
def test_bad_text_is_refused_with_its_place(words):
    content = BAD_TEXT[words]
    Path("bad.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    message = refusal("train", "bad.csv")
    assert "bad.csv" in message and words in message, message


def test_likely_slips_are_pointed_out():
    for text, words in [
        (with_cell(6, 4, "setosa."), 'the label "setosa." occurs only once'),
        (with_cell(6, 4, "NA"), 'the label "NA" may mean a missing value'),
        (CLEAN.replace("sepal length", "Id"), "column `Id` is used as a feature"),
    ]:
        Path("iris.csv").write_text(text)
        assert words in ringfeed("train", "iris.csv", "--epochs", 1).stderr


def test_no_row_of_data_is_taken_for_a_header():
    Path("places.csv").write_text(
        table([str(label), *row[:4]] for row, label in zip(ROWS, IRIS.target, strict=True))
    )
    assert trained("places.csv", "--label-column", 1) == from_arrays(IRIS.data.astype("f4"), IRIS.target)
    assert "no label column `0`" in refusal("train", "places.csv", "--label-column", 0)

    answers = np.array(["y", "n"])[IRIS.target % 2]
    rows = [[*row[:4], answer] for row, answer in zip(ROWS, answers, strict=True)]
    for header in [[HEADER], []]:
        Path("answers.csv").write_text(table([*header, *rows]))
        assert trained("answers.csv") == from_arrays(IRIS.data.astype("f4"), answers)


def test_labels_in_their_own_file_must_line_up_with_the_rows():
    Path("x.csv").write_text(
        table([["Id", *HEADER[:4]], *([str(n), *row[:4]] for n, row in enumerate(ROWS))])
    )
    flags = ["x.csv", "--ignore-columns", "id", "--labels", "y.csv"]
    labelled = [[str(n), row[4]] for n, row in enumerate(ROWS)]
    for rows in [[["id", "kind"], *labelled], [row[4:] for row in [HEADER, *ROWS]]]:
        Path("y.csv").write_text(table(rows))
        assert trained(*flags) == from_arrays(IRIS.data.astype("f4"), IRIS.target)
    Path("y.csv").write_text(table([["id", "kind"], *sorted(labelled)]))
    assert "sort both files alike" in refusal("train", *flags)
    Path("y.csv").write_text(table([str(label)] for label in [0, *IRIS.target]))
    assert "if the first line is a header" in refusal("train", *flags)


def test_bad_arrays_are_refused_with_the_reason():
    holed = X.astype(float)
    holed[17, 1, 0, 1] = np.nan
    np.save("y.npy", Y)
    for array, words in [
        (holed, "feature 7 of row 17 (both from 0) is NaN"),
        (X[:50], "50 rows of features, but 60 labels"),
        (X + 1j, "complex"),
        (X.astype(object), "pickled"),
        (np.zeros(60, [("a", "f4")]), "structured"),
        (X[:, :0], "empty"),
        (np.float32(1), "one number"),
    ]:
        np.save("x.npy", array)
        message = refusal("train", "x.npy", "--labels", "y.npy")
        assert "x.npy" in message and words in message, message

    np.save("x.npy", X)
    assert "--labels" in refusal("train", "x.npy")
    np.savez("unclear.npz", a=X, b=Y)
    assert "cannot tell which of a, b" in refusal("train", "unclear.npz")
    np.savez("new.npz", x_train=X, y_train=Y, x_test=X, y_test=Y + 1)
    assert "label `3` does not occur" in refusal("train", "new.npz")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    assert "cut short" in refusal("train", "cut.npy", "--labels", "y.npy")
    Path("huge.gz").write_bytes(gzip.compress(struct.pack(">HBB2I", 0, 8, 2, 2**32 - 1, 2**20)))
    assert "not enough memory" in refusal("train", "huge.gz", "--labels", "y.npy")
    assert "No such file" in refusal("train", "nowhere")


def test_damaged_files_never_crash_the_command():
    np.save("x.npy", X[:9].astype("f4"))
    np.save("y.npy", Y[:9])
    np.savez_compressed("both.npz", x=X[:9], y=Y[:9])
    originals = [Path("x.npy").read_bytes(), Path("both.npz").read_bytes(), idx(X[:9].astype("u1"))]
    originals += [gzip.compress(originals[-1]), table([HEADER[:4], *(row[:4] for row in ROWS[:9])]).encode()]
    chance, statuses = random.Random(0), []
    for original in originals * 40:
        damaged = bytearray(original)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(min(len(damaged), chance.choice([20, 130, 9999])))
            damaged[at : at + chance.randint(0, 2)] = chance.choice(
                [b"", b"\0", b"\xff", b"9" * 12, b",", b'"', b"\n", b"#"]
            )
        Path("damaged").write_bytes(damaged)
        command = [COMMAND, "train", "damaged", "--labels", "y.npy", "--epochs", "0", "--hidden", "none"]
        done = subprocess.run(command, capture_output=True, timeout=60)
        assert done.returncode == 0 or (done.returncode == 2 and b"damaged" in done.stderr), (
            damaged,
            done.stderr,
        )
        assert b"panicked" not in done.stderr
        statuses.append(done.returncode)
    assert statuses.count(2) > 100


def test_piped_data_is_read_too():
    assert "120 training" in ringfeed("train", "/dev/stdin", "--epochs", 1, input=CLEAN).stderr

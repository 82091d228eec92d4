"""`predict` against a NumPy forward pass of the stored weights."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets

from helpers.command import (
    COMMAND,
    forward,
    history,
    metadata,
    predictions,
    refusal,
    ringfeed,
    train,
    weights,
)
from helpers.paths import ROOT


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_classes_come_back_by_name_whatever_form_the_rows_have():
    x, y = datasets.load_iris(return_X_y=True)
    names = np.array(["=SUM(A1)", "a, b", "plain"])
    write_csv(
        "iris.csv", [[*"abcd", "kind"], *([*row, names[label]] for row, label in zip(x, y, strict=True))]
    )
    train("iris.csv")
    logits = forward(x)
    rows = predictions("run", "iris.csv")
    assert [row["prediction"] for row in rows] == [
        ["'=SUM(A1)", "a, b", "plain"][best] for best in logits.argmax(axis=1)
    ]
    np.testing.assert_allclose(
        [float(row["probability"]) for row in rows], np.exp(logits).max(1) / np.exp(logits).sum(1), atol=1e-5
    )

    write_csv("turned.csv", [["id", *"DCBA"], *([n, *row[::-1]] for n, row in enumerate(x))])
    write_csv("bare.csv", x)
    write_csv("blank.csv", [[*"abcd", "kind"], *([*row, ""] for row in x)])
    write_csv("other.csv", [[*"abcd", "kind"], *([*row, "rose"] for row in x)])
    np.save("x.npy", x.astype("f4"))
    for data in ["turned.csv", "bare.csv", "blank.csv", "other.csv", "x.npy"]:
        assert predictions("run/model.safetensors", data) == rows
    write_csv("one.csv", x[:1])
    assert predictions("run", "one.csv") == rows[:1]

    summary = json.loads(ringfeed("predict", "run", "iris.csv", "--out", "p.csv", "--json").stdout)
    assert summary == {"rows": 150, "accuracy": np.mean(logits.argmax(axis=1) == y)}
    assert list(csv.DictReader(Path("p.csv").read_text().splitlines())) == rows


def test_regression_comes_back_in_the_targets_own_units():
    x, y = datasets.load_diabetes(return_X_y=True)
    np.savez("data.npz", x_train=x[:350], y_train=y[:350], x_test=x[350:], y_test=y[350:])
    assert train("data.npz", "--hidden", "none", "--lr", 0.01)["test_accuracy"] is None
    found = np.array([float(row["prediction"]) for row in predictions("run", "data.npz")])
    targets = metadata()["targets"]
    np.testing.assert_allclose(found, forward(x[350:])[:, 0] * targets["std"] + targets["mean"], rtol=1e-5)
    error = np.sqrt(np.mean((found - y[350:]) ** 2))
    assert error < 0.75 * y.std()
    assert json.loads(ringfeed("predict", "run", "data.npz", "--out", "p.csv", "--json").stdout)[
        "rmse"
    ] == pytest.approx(error)


def test_columns_that_pandas_numbered_predict_without_their_label():
    x, y = datasets.load_iris(return_X_y=True)
    write_csv("all.csv", [range(5), *([*row, label] for row, label in zip(x, y, strict=True))])
    write_csv("features.csv", [range(4), *x])
    train("all.csv", "--label-column", "last", "--epochs", 1)
    assert predictions("run", "features.csv") == predictions("run", "all.csv")


def test_pixels_that_were_already_scaled_get_a_warning():
    x, y = datasets.load_digits(return_X_y=True)
    np.savez("bytes.npz", (15 * x).astype("u1"), y)
    train("bytes.npz", "--epochs", 1)
    for factor in [15, 1 / 16]:
        np.save("x.npy", factor * x)
        assert ("scaled down already" in ringfeed("predict", "run", "x.npy").stderr) == (factor < 1)


def test_an_unfinished_run_predicts_from_its_checkpoint():
    np.save("x.npy", datasets.load_digits().data)
    train("--epochs", 1)
    expected = predictions("run", "x.npy")
    Path("run/model.safetensors").unlink()
    assert predictions("run", "x.npy") == expected


def test_wrong_inputs_are_refused_and_a_closed_pipe_is_no_error():
    train("--epochs", 1)
    np.save("narrow.npy", np.ones((3, 63)))
    assert "rows have 63 features, where the training data has 64" in refusal("predict", "run", "narrow.npy")
    assert "there is no run here" in refusal("predict", ".", "narrow.npy")
    assert "damaged" in refusal("predict", "narrow.npy", "narrow.npy")
    assert "would overwrite" in refusal("predict", "run", "narrow.npy", "--out", "./narrow.npy")

    np.save("many.npy", np.ones((50_000, 64), "u1"))
    with subprocess.Popen([COMMAND, "predict", "run", "many.npy"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"prediction,probability\n"
    assert process.returncode == 0


def test_a_run_of_format_1_still_predicts_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/run-v1", "run")
    stored = list(csv.DictReader(Path("run/predictions.csv").read_text().splitlines()))
    found = predictions("run", "run/data.csv")
    assert [row["prediction"] for row in found] == [row["prediction"] for row in stored]
    assert [float(row["probability"]) for row in found] == pytest.approx(
        [float(row["probability"]) for row in stored], abs=1e-5
    )

    before = history()
    train("--resume", "--epochs", 5)
    train("--config", "run/config.toml", out="straight")
    assert history()[: len(before)] == before
    assert [line["step"] for line in history()] == [line["step"] for line in history("straight")]
    for name, tensor in weights("straight").items():
        # The fixture may come from a processor that rounds differently.
        np.testing.assert_allclose(weights()[name], tensor, atol=1e-5)

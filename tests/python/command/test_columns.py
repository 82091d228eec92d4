"""Which columns the command reads, and which it takes for the labels."""

import csv
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from helpers.command import metadata, model_bytes, refusal, ringfeed, train
from helpers.passenger_list import QUICK
from helpers.paths import ROOT
from helpers.pictures import npy, put, write_shard

ROWS = np.arange(60)
LABELS = ROWS % 2


def table(names):
    """Columns in capitals hold text."""
    return pd.DataFrame(
        {name.lower(): np.array(["p", "q"])[LABELS] if name.isupper() else ROWS % 3 for name in names.split()}
    )


def probabilities(*arguments):
    rows = csv.DictReader(ringfeed("predict", *arguments).stdout.splitlines())
    return [float(row["probability"]) for row in rows]


@pytest.mark.parametrize(
    ("names", "label"),
    [
        ("a b KIND", "kind"),
        ("id KIND a b", "kind"),
        ("x y HUE", "hue"),
        ("a JOB TOWN y", "y"),
        ("a SMOKER charges", None),
        ("a y JOB", None),
        ("CUT HUE price x y z", None),
        ("x y MONTH DAY area", None),
        ("survived age CLASS", None),
    ],
)
def test_a_label_is_guessed_only_if_no_other_column_is_as_likely(names, label):
    table(names).to_csv("a.csv", index=False), table(names).to_parquet("a.parquet")
    for data in ["a.csv", "a.parquet"]:
        if label is None:
            assert "--label-column" in refusal("train", data)
        else:
            said = ringfeed("train", data, *QUICK).stderr
            assert f"classes in column {label}\n" in said
            assert ("the label, because no other is text" in said) == (label != "y")


def test_names_are_no_labels_and_free_text_is_no_feature():
    notes = [f"note {n}" for n in range(57)] + ["none today"] * 3
    table("a b").assign(note=notes).to_csv("a.csv", index=False)
    assert "mostly rare texts" in refusal("train", "a.csv")
    pd.DataFrame({"note": notes, "label": LABELS}).to_csv("a.csv", index=False)
    assert "the texts of `note` are nearly all rare" in refusal("train", "a.csv", "--test-fraction", 0)


def test_text_stays_a_feature_if_the_labels_have_their_own_file():
    table("a HUE").to_parquet("a.parquet"), np.save("y.npy", LABELS)
    train("a.parquet", "--labels", "y.npy", *QUICK)
    assert metadata()["columns"] == ["a", "hue"]
    assert train("--resume", "--epochs", 2)["epochs"] == 2


def test_parquet_with_amounts_as_text_and_columns_of_nulls_gives_the_model_of_the_same_csv():
    amounts = [f"{n}.25" if n % 7 else " " for n in ROWS]
    rows = table("a HUE label").assign(amount=amounts, unused=None)
    rows.to_csv("a.csv", index=False), rows.to_parquet("a.parquet")
    train("a.csv", *QUICK, out="text"), train("a.parquet", *QUICK)
    assert model_bytes() == model_bytes("text")
    unknown = rows[1:3].assign(a=None, hue=None, label=None)
    unknown.to_csv("b.csv", index=False), unknown.to_parquet("b.parquet")
    assert probabilities("run", "b.parquet") == probabilities("run", "b.csv")


def test_times_are_seconds_whatever_unit_a_file_has():
    days = pd.date_range("2020-01-01", periods=60)
    forms = {"ns": days.as_unit("ns"), "ms": days.as_unit("ms"), "dates": days.date}
    for name, when in (forms | {"seconds": days.as_unit("s").astype("int64")}).items():
        table("a label").assign(when=when).to_parquet(f"{name}.parquet")
    train("ns.parquet", *QUICK)
    for name in forms:
        assert probabilities("run", f"{name}.parquet") == probabilities("run", "seconds.parquet")


@pytest.mark.parametrize("folder", ["{}", "split={}"])
def test_every_split_has_its_folders_keys(folder):
    for split, years in [("train", [1, 2]), ("test", [2])]:
        for year in years:
            put(f"data/{folder.format(split)}/year={year}/0.parquet", table("a label").to_parquet())
    train("data", *QUICK)
    assert metadata()["columns"] == ["a", "year"]
    table("a").assign(year=2).to_csv("same.csv", index=False)
    assert probabilities("run", "data") == probabilities("run", "same.csv")


def test_ignoring_excuses_tensors_and_members_that_cannot_be_read():
    features = np.stack([ROWS, -ROWS], 1).astype("f4")
    save_file({"x": features, "y": LABELS, "mean": features.mean(0), "n": np.array(60)}, "a.safetensors")
    members = [[(f"{n}.npy", npy(features[n])), (f"{n}.cls", b"%d" % LABELS[n])] for n in ROWS]
    write_shard("a.tar", [member for pair in members for member in pair])
    with tarfile.open("a.tar", "a") as shard:
        link = tarfile.TarInfo("59.json")
        link.type, link.linkname = tarfile.SYMTYPE, "elsewhere.json"
        shard.addfile(link)
    found = []
    for data, ignored, culprit in [("a.safetensors", "mean,n", "mean"), ("a.tar", "json", "59.json")]:
        assert culprit in refusal("train", data) and culprit in refusal("check", data)
        train(data, "--ignore-columns", ignored, "--overwrite", *QUICK)
        ringfeed("check", data, "--ignore-columns", ignored, "--workers", 1)
        found.append(probabilities("run", data))
    assert found[0] == found[1] and len(found[0]) == 60


def test_a_pipeline_reads_nested_values_as_json_and_nulls_as_empty():
    chats = [[{"role": "user", "turn": 1}], [], None]
    pq.write_table(pa.table({"messages": chats, "note": ["a", None, "c"]}), "a.parquet")
    Path("copy.toml").write_text("""[queues.rows]
        [components.all]
        read = { type = "read", path = "a.parquet", output = "rows" }
        write = { type = "write", path = "-", input = "rows" }
    """)
    rows = list(csv.DictReader(ringfeed("run", "copy.toml").stdout.splitlines()))
    assert [json.loads(row["messages"] or "null") for row in rows] == chats
    assert [row["note"] for row in rows] == ["a", "", "c"]


def test_check_takes_a_member_that_only_some_samples_have_for_a_gap():
    members = [("0.cls", b"0"), ("0.json", b"{}"), ("1.cls", b"1")]
    write_shard("a.tar", members)
    (report,) = json.loads(ringfeed("check", "a.tar", "--json", "--workers", 1).stdout)["splits"]
    assert {column["name"]: column["gaps"] for column in report["columns"]} == {"label": 0, "json": 1}


def test_a_run_of_format_1_keeps_its_columns_though_parquet_now_shows_others():
    shutil.copytree(ROOT / "tests/fixtures/parquet-v1", ".", dirs_exist_ok=True)
    before = metadata()
    assert before["columns"] == ["a", "when", "messages.score"]
    assert "messages.role" in before["ignore_columns"]
    expected = list(pd.read_csv("predictions.csv").probability)
    assert probabilities("run", "data") == pytest.approx(expected, abs=1e-5)
    assert train("--resume", "--epochs", 2)["epochs"] == 2 and metadata() == before
    expected = list(pd.read_csv("resumed.csv").probability)
    assert probabilities("run", "data") == pytest.approx(expected, abs=1e-5)

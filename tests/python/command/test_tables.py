"""Text and gaps among a table's features, against pandas."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.command import metadata, model_bytes, refusal, ringfeed, train, weights
from helpers.passenger_list import QUICK, chances, passengers
from helpers.paths import ROOT
from helpers.server import Server

TRAINING = passengers()


def strangers():
    """Rows with categories that were never seen, and gaps in columns that had none."""
    table = passengers(12, seed=1).astype({"Pclass": "float"})
    table.loc[0, ["Fare", "Sex"]] = None
    table.loc[1, ["Embarked", "Sex"]] = ["Z", "FEMALE"]
    table.loc[3:4, "Embarked"] = ["S.", "\uff31"]
    table.loc[2, ["Pclass", "Age", "Fare"]] = None
    return table


def predicted(data):
    return [
        float(row["probability"]) for row in csv.DictReader(ringfeed("predict", "run", data).stdout.split())
    ]


def rules():
    return {rule["column"]: rule for rule in metadata()["rules"]}


@pytest.fixture
def model():
    TRAINING.to_csv("all.csv", index=False)
    train("all.csv", "--test-fraction", 0, *QUICK)


def test_a_passenger_list_trains_as_it_is_and_its_rules_are_printed():
    TRAINING.to_csv("all.csv", index=False)
    done = ringfeed("train", "all.csv", "--out", "run", "--json", "--hidden", "none", "--lr", 0.05)
    assert json.loads(done.stdout)["test_accuracy"] == 1
    for words in [
        "160 training, 40 test samples; 11 features; 2 classes in column Survived",
        "`PassengerId`: left out, because it is an id",
        "`Name`: left out, because no text is on 2 or more rows",
        "`Sex`: 2 categories (female, male)",
        "`Age`: gaps are filled with the mean",
        "`Cabin`: no text is common enough for a category, so only its gaps are flagged",
        "`Embarked`: 3 categories (C, Q, S)",
    ]:
        assert words in done.stderr
    assert "warning" not in done.stderr
    TRAINING.rename(columns={"Survived": "Rescued"}).to_csv("other.csv", index=False)
    assert "not clear which column holds the labels" in refusal("train", "other.csv")


def test_the_rules_come_from_the_training_rows_and_score_the_test_file():
    TRAINING.to_csv("all.csv", index=False)
    strangers()[TRAINING.columns[::-1]].to_csv("test.csv", index=False)
    accuracy = train("all.csv", "--test", "test.csv", *QUICK)["test_accuracy"]
    assert rules()["Age"]["fill"] == pytest.approx(TRAINING.Age.mean()) and "Fare" not in rules()
    assert metadata()["scaling"]["standardize"]["std"][3] == pytest.approx(TRAINING.Age.std(ddof=0))
    assert predicted("test.csv") == chances(strangers(), TRAINING)
    scored = ringfeed("predict", "run", "test.csv", "--out", "out.csv", "--json").stdout
    assert json.loads(scored)["accuracy"] == accuracy

    # Each row's number is a bit of its own, so the mean tells which rows were trained on.
    table = pd.DataFrame({"bit": 2.0 ** np.arange(40), "pair": [f"p{n // 2}" for n in range(40)]})
    table.assign(label=np.arange(40) % 2).to_csv("bits.csv", index=False)
    train("bits.csv", "--overwrite", *QUICK)
    bits = round(32 * metadata()["scaling"]["standardize"]["mean"][0])
    assert bits.bit_count() == 32
    assert set(rules()["pair"]["categories"]) == {f"p{n}" for n in range(20) if bits >> 2 * n & 3 == 3}


def test_predict_applies_the_rules_to_any_form_of_the_rows(model):
    table, expected = strangers(), chances(strangers(), TRAINING)
    needed = table.drop(columns=["PassengerId", "Survived", "Name", "Ticket"])
    needed.to_csv("needed.csv", index=False, na_rep="NA")
    table.drop(columns="Survived").to_csv("bare.csv", index=False, header=False)
    table.to_csv("tabs.csv", sep="\t")
    needed.to_parquet("needed.parquet")
    for data in ["needed.csv", "bare.csv", "tabs.csv", "needed.parquet"]:
        assert predicted(data) == expected, data
    needed[2:3].to_csv("one.csv", index=False)
    assert predicted("one.csv") == chances(table[2:3], TRAINING)
    needed.drop(columns="Sex").to_csv("less.csv", index=False)
    assert "column `Sex` is missing" in refusal("predict", "run", "less.csv")
    needed.assign(Age="old").to_csv("words.csv", index=False)
    assert "line 2: column `Age` has `old`" in refusal("predict", "run", "words.csv")


def test_a_row_of_nothing_but_gaps_keeps_its_place_among_the_predictions(model):
    table = strangers().drop(columns=["PassengerId", "Survived"])
    table.loc[[0, 5, 6]] = None
    Path("new.csv").write_text(table.to_csv(index=False) + ",,,,,,,\n")
    assert predicted("new.csv") == chances(table, TRAINING)


def test_the_service_applies_the_rules_to_records_lists_and_csv(model, start):
    server, table = Server(start, "--workers", 1), strangers().drop(columns="Survived")
    for body in [
        table.to_json(orient="records"),
        table.drop(columns=["Name", "PassengerId"]).to_json(orient="records"),
        table.to_json(orient="values"),
        table.to_csv(index=False).encode(),
    ]:
        assert server.ask(body)[1]["probabilities"] == chances(table, TRAINING)
    record = json.loads(table.iloc[3].to_json())
    assert "`Age` has `old`, which is not a number" in server.ask(record | {"Age": "old"})[1]["error"]
    del record["Age"]
    assert "no `Age`; give null" in server.ask(record)[1]["error"]


@pytest.mark.parametrize("data", ["new.csv", "new.parquet"])
def test_a_pipeline_applies_the_rules(model, data):
    strangers().to_csv("new.csv", index=False), strangers().to_parquet("new.parquet")
    Path("score.toml").write_text(f"""[queues.rows]
        [queues.batches]
        [queues.scores]
        [components.all]
        read = {{ type = "read", path = "{data}", output = "rows" }}
        batch = {{ type = "batch", size = 5, input = "rows", output = "batches" }}
        predict = {{ type = "predict", run = "run", input = "batches", output = "scores" }}
        write = {{ type = "write", path = "-", input = "scores" }}
    """)
    rows = csv.DictReader(ringfeed("run", "score.toml").stdout.splitlines())
    assert [float(row["probability"]) for row in rows] == chances(strangers(), TRAINING)


def test_a_resumed_run_keeps_its_rules_and_notices_a_changed_text(model):
    train("--resume", "--epochs", 2)
    train("--config", "run/config.toml", out="straight")
    assert model_bytes() == model_bytes("straight")
    Path("all.csv").write_text(Path("all.csv").read_text().replace(",Q\n", ",R\n"))
    assert "data has changed" in refusal("train", "--resume", "--out", "run", "--epochs", 3)


def test_parquet_with_text_nulls_and_nans_gives_the_model_of_the_same_csv():
    table = TRAINING.astype({"Pclass": "Int64"})
    table.loc[[0, 9], "Pclass"] = None
    table.to_csv("all.csv", index=False)
    columns = {name: pa.array(table[name]) for name in table}
    columns["Age"] = pa.array(table.Age.to_numpy(), from_pandas=False)
    columns["Sex"] = columns["Sex"].dictionary_encode()
    pq.write_table(pa.table(columns), "all.parquet", 64)
    train("all.csv", *QUICK, out="text"), train("all.parquet", *QUICK)
    assert model_bytes() == model_bytes("text") and rules()["Pclass"]["rule"] == "fill"
    (report,) = json.loads(ringfeed("check", "all.parquet", "--json", "--workers", 1).stdout)["splits"]
    assert {column["name"]: column["gaps"] for column in report["columns"]} == dict(table.isna().sum())


def test_a_list_may_stand_beside_text_but_may_not_have_gaps():
    columns = {
        "x": [[n, -n] for n in np.arange(30.0)],
        "hue": ["red", "blue", None] * 10,
        "label": [0, 1] * 15,
    }
    pq.write_table(pa.table(columns), "a.parquet")
    train("a.parquet", *QUICK)
    assert metadata()["widths"][0] == 5 and rules()["hue"]["place"] == 2 and len(predicted("a.parquet")) == 30
    columns["x"][4][1] = None
    pq.write_table(pa.table(columns), "a.parquet")
    assert "feature 1 of row 4" in refusal("train", "a.parquet")


@pytest.mark.parametrize(
    ("cells", "outcome"),
    [
        (["1", "2", "3", "4+"] * 15, ["1", "2", "3", "4+"]),
        (["red"] * 28 + ["RED"] * 2 + ["blue"] * 30, ["blue", "red"]),
        (["CO", "Co"] * 30, ["CO", "Co"]),
        (["caf\u00e9", "cafe\u0301", "tea"] * 20, ["caf\u00e9", "tea"]),
        (["NA", "EU", ""] * 20, ["EU", "NA"]),
        ([*map(str, range(57)), "1O", "2l", "x"], "line 59: column `x` has `1O`"),
        ([*"123" * 19, "l", "l", "2"], "line 59: column `x` has `l`"),
        ([f"{n}.5" if n % 2 else "unknown" for n in range(60)], "line 2: column `x` has `unknown`"),
        ([f"${n}" for n in range(60)], "line 2: column `x` has `$0`"),
        ([f"{n} kg" for n in range(60)], "line 2: column `x` has `0 kg`"),
    ],
)
def test_categories_are_told_from_numbers_with_bad_cells(cells, outcome):
    Path("a.csv").write_text("x,z,label\n" + "".join(f"{x},{n},{n % 2}\n" for n, x in enumerate(cells)))
    if isinstance(outcome, str):
        assert outcome in refusal("train", "a.csv")
    else:
        train("a.csv", "--test-fraction", 0, *QUICK)
        assert rules()["x"]["categories"] == outcome


def test_numbers_can_be_named_as_categories():
    TRAINING.to_csv("all.csv", index=False), TRAINING.to_parquet("all.parquet")
    for data in ["all.csv", "all.parquet"]:
        train(data, "--category-columns", "pclass", "--overwrite", *QUICK)
        assert rules()["Pclass"]["categories"] == ["1", "2", "3"]
    TRAINING.astype({"Pclass": float}).to_csv("floats.csv", index=False)
    assert predicted("floats.csv") == predicted("all.parquet")


@pytest.mark.parametrize("separator", ",;\t")
def test_a_table_of_text_alone_keeps_its_header_out_of_its_rows(separator):
    table = pd.DataFrame(
        {"cap shape": ["flat top", "bell"] * 15, "hue": list("rgb") * 10, "kind": list("ep") * 15}
    )
    for header in [True, False]:
        table.to_csv("a.csv", sep=separator, index=False, header=header)
        done = ringfeed("train", "a.csv", "--label-column", "last", "--test-fraction", 0, *QUICK)
        assert "30 training samples; 5 features; 2 classes" in done.stderr


def write_classes(labels, path="a.csv", header="label,x"):
    Path(path).write_text("\n".join([header, *(f"{label},{n}" for n, label in enumerate(labels))]))


def test_classes_that_differ_in_case_are_asked_about_unless_one_is_rare():
    write_classes(["CO", "Co", "Ni"] * 20)
    assert "`CO` (20 rows) and `Co` (20 rows) differ only in letter case" in refusal("train", "a.csv")
    for choice, classes in [("merge", ["CO", "Ni"]), ("keep", ["CO", "Co", "Ni"])]:
        train("a.csv", "--class-case", choice, "--overwrite", *QUICK)
        assert train("--resume", "--epochs", 2)["epochs"] == 2 and metadata()["classes"] == classes
        assert f'class_case = "{choice}"' in Path("run/config.toml").read_text()
    write_classes(["Co", "Ni"] * 20 + ["CO"] * 2)
    train("a.csv", "--overwrite", *QUICK)
    assert metadata()["classes"] == ["Co", "Ni"]


def test_two_spellings_of_an_accent_are_one_class_and_one_column():
    write_classes(["caf\u00e9", "cafe\u0301", "caf\u00e9", "tea"] * 10, header="label,\u00e2ge")
    assert "warning" not in ringfeed("train", "a.csv", "--out", "run", *QUICK).stderr
    assert metadata()["classes"] == ["caf\u00e9", "tea"]
    write_classes(["cafe\u0301"] * 3, "b.csv", header="label,a\u0302ge")
    assert "3 predictions, accuracy" in ringfeed("predict", "run", "b.csv").stderr


def test_a_run_of_format_1_keeps_its_id_its_classes_and_its_comments():
    shutil.copytree(ROOT / "tests/fixtures/table-v1", "run")
    before, stored = metadata(), pd.read_csv("run/predictions.csv")
    assert "rules" not in before and before["classes"] == ["CO", "cafe\u0301", "caf\u00e9"]
    assert predicted("run/new.csv") == pytest.approx(list(stored.probability), abs=1e-5)
    assert "accuracy" in ringfeed("predict", "run", "run/new.csv").stderr
    first = weights()
    assert train("--resume", "--epochs", 2)["epochs"] == 2
    assert metadata() == before and (weights()["layers.0.weight"] != first["layers.0.weight"]).any()

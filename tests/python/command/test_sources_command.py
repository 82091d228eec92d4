"""Images, shards, Parquet, safetensors and tokens in `train`, `predict`, `bench` and `check`."""

import io
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import save_file
from sklearn.datasets import load_digits, load_iris

from helpers.command import (
    forward,
    last_logged,
    metadata,
    model_bytes,
    predictions,
    refusal,
    ringfeed,
    train,
    weights,
)
from helpers.paths import ROOT
from helpers.pictures import (
    NAMES,
    digits,
    encoded,
    huge_png,
    photo_folder,
    photograph,
    put,
    write_hub_parquet,
    write_shard,
)

FILES, LABELS = digits()
SPLITS = {"train": range(1500), "test": range(1500, 1797)}
QUICK = ["--hidden", 32, "--epochs", 10, "--lr", 0.01]


def image_folders():
    for split, rows in SPLITS.items():
        for row in rows:
            put(f"data/{split.title()}/{NAMES[LABELS[row]]}/{row}.png", FILES[row])


def shards():
    for split, rows in SPLITS.items():
        for part in range(2):
            pairs = [
                [(f"{row}.png", FILES[row]), (f"{row}.cls", b"%d" % LABELS[row])] for row in rows[part::2]
            ]
            write_shard(f"data/{split}-{part}.tar", [member for pair in pairs for member in pair])


def hub_parquet():
    put("data/README.md", b"# Digits"), put("data/banner.png", FILES[0])
    for split, rows in SPLITS.items():
        path = f"data/data/{split}-00000-of-00001.parquet"
        write_hub_parquet(path, FILES[rows.start : rows.stop], LABELS[rows.start : rows.stop], NAMES)


def checked(*arguments, status=0):
    return json.loads(ringfeed("check", *arguments, "--json", status=status).stdout)["splits"]


@pytest.mark.parametrize(
    ("write", "classes"), [(image_folders, sorted(NAMES)), (shards, list("0123456789")), (hub_parquet, NAMES)]
)
def test_images_train_predict_and_check_wherever_they_are_stored(write, classes):
    write()
    accuracy = train("data", *QUICK)["test_accuracy"]
    assert accuracy > 0.85 and metadata()["classes"] == classes
    pixels = np.stack([np.array(Image.open(io.BytesIO(FILES[row])).convert("RGB")) for row in SPLITS["test"]])
    expected = [classes[best] for best in forward(pixels.transpose(0, 3, 1, 2)).argmax(1)]
    rows = predictions("run", "data")
    assert (
        sorted(row["prediction"] for row in rows) == sorted(expected)
        and len({row["file"] for row in rows}) == 297
    )
    scored = ringfeed("predict", "run", "data", "--out", "out.csv", "--json").stdout
    assert json.loads(scored)["accuracy"] == pytest.approx(accuracy)
    first, second = checked("data")
    assert (first["split"], first["samples"], second["samples"]) == ("train", 1500, 297)
    assert sorted(first["classes"].values()) == sorted(np.bincount(LABELS[:1500]))
    assert json.loads(ringfeed("bench", "data", "--seconds", 0.02, "--json").stdout)["samples_per_second"] > 0


def test_an_augmented_run_is_the_same_with_a_cache_a_kill_and_a_resume(start):
    recipe = [
        photo_folder(count=60, width=32, height=24),
        "--transform",
        "Random_Resized_Crop=12, flip, normalize",
        "--hidden",
        8,
    ]
    run = start(*recipe, "--epochs", 10**6, "--cache", "10 MB", "--workers", 2).wait_for_step(5)
    run.send(run.processes()["rf:prefetch-0"], signal.SIGKILL)
    run.wait_for_step(last_logged()["step"] + 50).owner.send_signal(signal.SIGINT)
    epochs = run.finish(130)["epochs"] + 2
    assert "with transform" in refusal("train", "--resume", "--out", "run", "--transform", "resize=9")
    train("--resume", "--epochs", epochs)
    train(*recipe, "--epochs", epochs, "--workers", 0, out="plain")
    assert model_bytes() == model_bytes("plain")
    train(
        *recipe[:1],
        "--transform",
        "resize=12,center-crop=12,normalize",
        *recipe[3:],
        "--epochs",
        epochs,
        out="still",
    )
    assert (weights("still")["layers.0.weight"] != weights()["layers.0.weight"]).any()


def test_scoring_takes_the_centre_and_a_flat_folder_or_one_image_can_be_predicted():
    train(photo_folder(), "--transform", "random-resized-crop=6,flip,grayscale", *QUICK)
    put("new/=1+1.png", encoded(photograph(3), "PNG"))
    centre = np.array(photograph(3).resize((8, 6), Image.BILINEAR).crop((1, 0, 7, 6)).convert("L"))
    logits = forward(centre[None])[0]
    for path in ("new", "new/=1+1.png"):
        (row,) = predictions("run", path)
        assert row["file"] == str(Path("new/=1+1.png").resolve())
        assert float(row["probability"]) == pytest.approx(
            np.exp(logits).max() / np.exp(logits).sum(), abs=0.01
        )
    assert "a folder for each class" in refusal("train", "new")
    assert "`blur` is not a step" in refusal("train", "photos", "--transform", "blur")


@pytest.mark.parametrize(
    "others", [["plots/a.png", "plots/b.png", "figures/c.png"], ["old/a.parquet"], ["a.tar.gz"]]
)
def test_other_files_do_not_hide_a_folders_tables(others):
    put("data/train.csv", b"x,label\n1,a\n2,b\n")
    for name in others:
        put(f"data/{name}", FILES[0])
    assert checked("data")[0]["classes"] == {"a": 1, "b": 1}


def test_a_pattern_keeps_its_splits_apart_and_an_unused_folder_is_mentioned():
    shards()
    assert [split["samples"] for split in checked("data/*.tar")] == [1500, 297]
    for folder in ("train", "train_2"):
        photo_folder(f"photos/{folder}")
    assert "train_2 is not used" in ringfeed("check", "photos").stderr


def test_a_splits_folder_beats_a_files_name_and_no_file_is_lost_in_silence():
    def write(name, rows):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": range(rows), "label": [0, 1] * (rows // 2)}), f"{name}.parquet")

    def sizes(path):
        return {split["split"]: split["samples"] for split in checked(path)}

    for name, rows in {"train/a": 2, "train/dev_forums": 4, "test/train": 8, "train/_temporary/a": 2}.items():
        write(f"a/{name}", rows)
    assert sizes("a") == {"train": 6, "test": 8}
    write("a/extra", 2)
    assert "extra.parquet belongs to none of the splits" in refusal("train", "a")
    for name, rows in {"train": 2, "validation": 4, "eval": 6, "unsupervised": 8}.items():
        write(f"b/{name}-00000-of-00001", rows)
    assert sizes("b") == {"train": 2, "validation": 4, "test": 6}
    assert "`unsupervised` of b is not used" in ringfeed("check", "b").stderr
    for name in ("train_sft", "train_gen"):
        write(f"c/{name}-00000-of-00001", 2)
    assert "which of train_gen, train_sft is the train split" in refusal("train", "c")


def test_a_row_with_a_null_or_an_unknown_class_is_named_or_skipped():
    pq.write_table(pa.table({"x": [1000, *range(99)], "label": [None] + [0] * 49 + [1] * 50}), "a.parquet")
    assert "row 0 of" in refusal("train", "a.parquet")
    assert train("a.parquet", "--on-error", "skip", "--test-fraction", 0, *QUICK)["status"] == "finished"
    assert metadata()["scaling"]["standardize"]["mean"] == [49]
    (report,) = checked(write_hub_parquet("b.parquet", FILES[:3], [0, 7, -1], ["a", "b"]), status=1)
    assert [bad["index"] for bad in report["bad"]] == [1, 2]


def test_a_competitions_folders_are_unwrapped_and_its_test_images_have_no_labels():
    photo_folder("download/archive/seg_train/seg_train")
    put("download/archive/test/images/1.png", FILES[0])
    assert "has no labels" in ringfeed("train", "download", "--out", "run", *QUICK).stderr
    assert (
        metadata()["classes"] == ["class-0", "class-1", "class-2"]
        and len(predictions("run", "download")) == 1
    )


def test_a_class_named_train_is_no_split():
    photo_folder()
    Path("photos/class-0").rename("photos/train")
    assert list(checked("photos")[0]["classes"]) == ["class-1", "class-2", "train"]


def test_a_damaged_image_ends_a_run_with_its_path_or_is_skipped():
    bad = put(photo_folder() / "class-1/bad.jpg", encoded(photograph())[:900]).resolve()
    message = ringfeed("train", "photos", "--out", "run", *QUICK, status=1).stderr
    assert str(bad) in message and "--on-error skip" in message
    assert train("--resume", "--on-error", "skip")["status"] == "finished"
    assert str(bad) in ringfeed("predict", "run", "photos", "--out", "out.csv", status=1).stderr
    assert not Path("out.csv").exists()
    rows = predictions("run", "photos", "--on-error", "skip")
    assert [row["file"] for row in rows if not row["prediction"]] == [str(bad)] and len(rows) == 25


@pytest.mark.parametrize("damage", ["negative-offset", "no-dictionary", "wrong-encoding"])
def test_damage_that_the_parquet_library_panics_on_is_a_plain_error(damage):
    path = ROOT / f"tests/fixtures/damaged/{damage}.parquet"
    done = ringfeed("check", path, status=1)
    assert f" of {path}: " in done.stdout and "cannot be read" in done.stdout


def test_a_sample_without_its_label_is_named_or_skipped():
    members = [
        member
        for row in range(99)
        for member in [(f"{row}.png", FILES[row]), (f"{row}.cls", b"%d" % LABELS[row])]
    ]
    write_shard("a.tar", members[:1] + members[2:-1])
    assert "0 in " in refusal("train", "a.tar")
    assert "98 in " in ringfeed(
        "train", "a.tar", "--on-error", "skip", "--out", "run", *QUICK
    ).stderr + "".join(path.read_text() for path in Path("run").rglob("*.log"))


def test_a_test_split_without_labels_is_left_out():
    hub_parquet()
    write_hub_parquet("data/data/test-00000-of-00001.parquet", FILES[:9], [-1] * 9, NAMES)
    assert "test split" in ringfeed("train", "data", "--out", "run", *QUICK).stderr
    assert len(predictions("run", "data")) == 9 and checked("data")[1]["bad"] == []


def test_check_lists_every_bad_file_and_what_the_others_are():
    (exif := Image.Exif())[0x0112] = 6
    put(photo_folder() / "class-0/turned.webp", encoded(photograph(0, 30, 20), "WEBP", exif=exif))
    bad = {
        "empty.jpg": b"",
        "cut.jpg": encoded(photograph())[:-300],
        "huge.png": huge_png(30000),
        "page.png": b"<p>",
    }
    for name, content in bad.items():
        put(f"photos/class-2/{name}", content)
    Path("photos/class-2/gone.jpg").symlink_to("nowhere")
    (report,) = checked("photos", status=1)
    assert {Path(entry["sample"]).name for entry in report["bad"]} == {*bad, "gone.jpg"}
    assert report["classes"] == {"class-0": 9, "class-1": 8, "class-2": 8}
    image = report["columns"][0]
    assert (image["shapes"], image["formats"]) == ({"120x160": 24, "20x30": 1}, {"JPEG": 24, "WebP": 1})
    assert (
        image["exif_rotated"] == 1
        and "30x20" in checked("photos", "--exif-rotate", status=1)[0]["columns"][0]["shapes"]
    )
    text = ringfeed("check", "photos", status=1).stdout
    assert all(f"class-2/{name}: " in text for name in bad) and "class-0 (9)" in text


def test_check_reads_tables_too():
    x = np.ones((6, 3))
    x[[1, 4], 2] = np.nan
    np.savez("a.npz", x=x, y=[0, 1, 1, 1, 0, 1])
    (report,) = checked("a.npz", status=1)
    assert [entry["index"] for entry in report["bad"]] == [1, 4] and report["classes"] == {"0": 2, "1": 4}


def test_the_contact_sheet_shows_a_transformed_batch():
    picture = photograph(0, 20, 20)
    for number in range(70):
        put(f"data/{number % 2}/{number}.png", encoded(picture, "PNG"))
    checked("data", "--transform", "center-crop=10,flip,normalize", "--contact-sheet", "sheet.png")
    tiles = np.array(Image.open("sheet.png"))[2:, 2:].reshape(8, 12, 8, 12, 3)[:, :10, :, :10].swapaxes(1, 2)
    centre = np.array(picture)[5:15, 5:15]
    plain, flipped = ((tiles == shown).all((2, 3, 4)).sum() for shown in (centre, centre[:, ::-1]))
    assert plain + flipped == 64 and min(plain, flipped) > 15


def test_a_parquet_table_gives_the_model_of_the_same_csv():
    iris = load_iris()
    columns = dict(zip("abcd", iris.data.T, strict=True)) | {"Species": iris.target_names[iris.target]}
    pq.write_table(pa.table(columns), "iris.PQ", 40)
    Path("iris.csv").write_text(
        "\n".join(",".join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)])
    )
    train("iris.csv", *QUICK, out="text"), train("iris.PQ", *QUICK)
    assert model_bytes() == model_bytes("text")
    pq.write_table(pa.table({name: columns[name] for name in "dcba"} | {"note": ["x"] * 150}), "new")
    assert predictions("run", "new") == predictions("run", "iris.csv")
    pq.write_table(pa.table(columns | {"note": [b"x"] * 150}), "noted.parquet")
    assert "--ignore-columns" in refusal("train", "noted.parquet")
    train("noted.parquet", "--ignore-columns", "NOTE", *QUICK, out="noted")
    assert all((weights("noted")[name] == tensor).all() for name, tensor in weights().items())


def test_a_parquet_table_that_is_too_large_to_hold_is_streamed():
    labels = np.arange(70_000) // 500 % 2
    rows = pa.FixedSizeListArray.from_arrays(labels.astype(np.float32).repeat(1000), 1000)
    pq.write_table(pa.table({"x": rows, "label": labels}), "large.parquet", 500)
    done = ringfeed("train", "large.parquet", "--hidden", "none", "--epochs", 1, "--workers", 1, "--json")
    assert json.loads(done.stdout)["test_accuracy"] == 1 and "slow" not in done.stderr


def test_safetensors_give_the_model_of_the_same_arrays():
    x, y = load_digits(return_X_y=True)
    arrays = {"x_train": x[:1500], "y_train": y[:1500], "x_test": x[1500:], "y_test": y[1500:]}
    (
        np.savez("a.npz", **arrays),
        save_file({name: array.copy() for name, array in arrays.items()}, "a.safetensors"),
    )
    assert train("a.npz", *QUICK, out="npz")["test_loss"] == train("a.safetensors", *QUICK)["test_loss"]
    assert predictions("run", "a.safetensors") == predictions("run", "a.npz")


def test_a_model_learns_the_next_token():
    Path("data").mkdir()
    tokens = np.arange(9000) * 7 % 311
    (
        tokens[:7000].astype(np.uint16).tofile("data/train.bin"),
        tokens[7000:].astype(np.uint16).tofile("data/test.bin"),
    )
    assert "--window" in refusal("train", "data") and "--window" in refusal("train", "data/train.bin")
    assert "--token-type" in refusal("train", "data", "--window", 3)
    assert "--token-type" in refusal("check", "data", "--window", 3)
    typed = ["--token-type", "uint16"]
    assert train("data", "--window", 3, *typed, *QUICK)["test_accuracy"] == 1
    assert [int(row["prediction"]) for row in predictions("run", "data")] == tokens[7003::3].tolist()
    assert "--token-type" in refusal("train", "data", "--window", 3, "--token-type", "uint32")
    assert checked("data", "--window", 3, *typed)[0]["columns"][0]["shapes"] == {"4": 2333}
    benched = ringfeed("bench", "data", "--window", 1024, *typed, "--seconds", 0.02)
    assert "tokens: i64 [1025]" in benched.stderr


def test_a_run_on_tokens_that_state_their_type_assumes_none_for_others():
    tokens = np.arange(300, dtype=np.uint32) % 7
    np.save("a.npy", tokens), tokens.tofile("b.bin")
    train("a.npy", "--window", 2, *QUICK)
    assert train("--resume", "--epochs", 11)["epochs"] == 11
    assert "--token-type" in refusal("predict", "run", "b.bin")
    assert predictions("run", "b.bin", "--token-type", "uint32") == predictions("run", "a.npy")


def test_a_run_that_format_1_stored_with_no_token_type_still_predicts_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/tokens-v1", ".", dirs_exist_ok=True)
    expected = np.fromfile("tokens.bin", np.uint16)[2::2].tolist()
    for epochs in (6, 7):
        assert [int(row["prediction"]) for row in predictions("run", "tokens.bin")] == expected
        assert train("--resume", "--epochs", epochs)["epochs"] == epochs


def test_a_run_on_images_that_format_1_stored_still_predicts_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/images-v1", ".", dirs_exist_ok=True)
    assert [row["prediction"] for row in predictions("run", "data")] == ["dark"] * 5 + ["light"] * 5
    assert train("data", "--resume", "--epochs", 7)["epochs"] == 7

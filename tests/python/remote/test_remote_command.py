"""The command on remote data."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from helpers.command import model_bytes, ringfeed
from helpers.pictures import digits, put, write_hub_parquet, write_shard


def write_table():
    rows = np.random.default_rng(0).integers(3, size=(60, 4))
    text = "\n".join(["a,b,c,label", *(",".join(map(str, row)) for row in rows)]).encode()
    put("data/train.csv.gz", gzip.compress(text))
    put("data/test.csv", text)
    return ""


def write_folders():
    for number, (file, label) in enumerate(list(zip(*digits(), strict=True))[:40]):
        put(f"data/digits/{'train' if number < 30 else 'test'}/{label}/{number}.png", file)
    return ""


def write_tables():
    files, labels = digits()
    for split, rows in (("train", slice(30)), ("test", slice(30, 40))):
        write_hub_parquet(
            f"data/data/{split}-00000-of-00001.parquet", files[rows], labels[rows], list("0123456789")
        )
    return ""


def write_shards():
    files, labels = digits()
    for shard in range(2):
        members = {}
        for number in range(20 * shard, 20 * shard + 20):
            members |= {f"{number}.png": files[number], f"{number}.cls": b"%d" % labels[number]}
        put(f"data/{shard}.tar.gz", gzip.compress(write_shard("plain.tar", members.items()).read_bytes()))
    return "/{0..1}.tar.gz"


@pytest.mark.parametrize(
    ("write", "scheme"),
    [(write_table, "s3"), (write_folders, "s3"), (write_tables, "hf"), (write_shards, "http")],
)
def test_training_gives_the_model_that_the_local_files_give(store, write, scheme):
    path, options = write(), ["--epochs", 2, "--hidden", "none"]
    ringfeed("train", f"data{path}", *options, "--out", "local")
    ringfeed("train", store.root_of(scheme) + path, *options, "--out", "run", env=store.variables())
    assert model_bytes() == model_bytes("local")
    ringfeed("train", "--resume", "--out", "run", "--epochs", 3, env=store.variables())
    ringfeed("check", store.root_of(scheme) + path, env=store.variables())


def test_a_signed_url_is_in_no_file_of_the_run_and_in_no_message(store):
    url = store.url + write_shards() + "?Signature=hush-signature"
    store.fault = lambda request: None if request.query else 403
    arguments = ["--hidden", "none", "--out", "run", "--epochs"]
    said = [ringfeed("train", url, *arguments, 1)]
    said.append(ringfeed("train", "--resume", *arguments, 2, status=1))
    assert "403" in said[-1].stderr
    said += [ringfeed("train", url, "--resume", *arguments, 2), ringfeed("predict", "run", url)]
    files = [str(file.read_bytes()) for file in Path("run").rglob("*") if file.is_file()]
    assert "hush-" not in "".join([*files, *(done.stdout + done.stderr for done in said)])


def test_two_urls_that_differ_only_in_their_queries_are_not_taken_for_one(store):
    write_table()
    url = f"{store.url}/test.csv"
    for first in (url, f"{url}?part=train"):
        assert (
            "differ only in their queries"
            in ringfeed("train", first, f"--test={url}?part=test", status=2).stderr
        )

"""Which files a folder, a pattern and a split stand for."""

import os
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed
from helpers.pictures import encoded, photograph, put, write_shard

SHARD = "-00000-of-00001"


def write(*names):
    """A table for each name, whose one row holds that name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"name": [name]}), f"{name}.parquet")


def read(paths, split=None):
    return [row["name"] for row in ringfeed.Parquet(paths, split=split)]


LAYOUTS = [
    {"train": [f"train/train{SHARD}"], "test": [f"test/train{SHARD}"]},
    {"train": ["train/dev_forums", "train/test", "train/web"], "test": ["test/test", "test/train"]},
    {"train": ["split=train/test"], "val": ["split=dev/0"], "holdout": ["split=holdout/train"]},
    {"train": ["seg_train/train"], "test": ["seg_test/train"]},
    {"train": ["de/train/0", "en/train/0"], "test": ["de/test/train", "en/test/0"]},
    {"train": ["eval/train/0"], "test": ["eval/test/0"]},
    {"train": ["test_suite/a_train"], "test": ["test_suite/a_test"]},
    {"train": ["train_test_split/train"], "test": ["train_test_split/test"]},
    {"train": ["is_test=0/train", "is_test=1/train"], "test": ["is_test=0/test"]},
    {"train": ["more", "web"], "validation": ["val"]},
    {"train": ["training"], "validation": ["dev", "valid"], "test": ["evaluation"]},
    {"train": [f"de_train{SHARD}", f"en_train{SHARD}"], "test": [f"en_test{SHARD}"]},
    {name: [f"text/{name}{SHARD}"] for name in ("train", "test", "unsupervised")},
    {name: [f"data/{name}{SHARD}"] for name in ("train_sft", "train_gen", "test_sft")},
    {name: [f"all/{name}{SHARD}"] for name in ("dev", "validation")},
    {name: [name] for name in ("train", "sample_submission")},
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_its_own_files_and_they_are_not_merged_unasked(layout, monkeypatch):
    Path("root").mkdir()
    monkeypatch.chdir("root")
    write(*(name for names in layout.values() for name in names))
    files = sorted(Path().rglob("*.parquet"))
    for paths in (".", "**/*.parquet", "*", "**/*", sorted(Path().iterdir()), files):
        assert {split: read(paths, split) for split in layout} == layout, paths
    for paths in (".", "**/*.parquet", "**/{*.parquet,*}"):
        with pytest.raises(ValueError, match=r"it holds the splits .* choose one with `split`"):
            read(paths)
    assert read(files) == [str(file.with_suffix("")) for file in files]


def test_a_folder_that_is_given_by_a_splits_name_is_that_split_unless_it_is_divided():
    write("a/test/train", "a/train/dev_forums", "a/train/test_prep", "dev/x_train", "dev/x_test")
    assert read("a/train") == read("a/train", "train") == ["a/train/dev_forums", "a/train/test_prep"]
    assert read("dev", "train") == ["dev/x_train"]
    with pytest.raises(ValueError, match="only the splits test, and no `train`"):
        read("a/test", "train")


def test_a_list_merges_only_the_splits_that_it_spells_out():
    write("a/train", "b/test", "c/train/0", "c/val/en/0")
    assert read(["a", "b/test*"]) == ["a/train", "b/test"]
    assert read(["c/train", "c/val"]) == read(["c/train", "c/val/en"]) == ["c/train/0", "c/val/en/0"]
    with pytest.raises(ValueError, match="b: it holds the test split, and the other paths hold another"):
        read(["a", "b"])


def test_a_file_of_no_split_is_not_lost_when_one_is_chosen():
    write("a/train", "a/extra")
    assert read("a") == ["a/extra", "a/train"] and read("a/train*", "train") == ["a/train"]
    with pytest.raises(ValueError, match=r"extra\.parquet belongs to none of the splits"):
        read("a", "train")


def test_what_pyarrow_passes_over_is_passed_over_in_parquet_alone():
    write("_a/0", "_a/_temporary/0/0", "_a/_1", "_a/.2", "_a/b/3", "_a/b/.staging/4")
    put("_a/_SUCCESS", b"")
    for paths in ("_a", "_a/*", "_a/**/*.parquet"):
        assert read(paths) == pq.read_table("_a")["name"].to_pylist() == ["_a/0", "_a/b/3"]
    assert read("_a/_temporary") == read("_a/_temp*/*/*.parquet") == ["_a/_temporary/0/0"]
    put("photos/_other/_1.png", encoded(photograph(), "PNG"))
    write_shard("shards/_b/_0.tar", [("0.cls", b"1")])
    assert len(ringfeed.ImageFolder("photos")) == len(ringfeed.TarShards("shards")) == 1


def test_a_pattern_matches_names_that_are_not_utf_8():
    for name in (b"a.tar", b"caf\xe9.tar"):
        write_shard(os.fsdecode(name), [("0.cls", b"1")])
    assert len(ringfeed.TarShards("*.tar")) == 2


@pytest.mark.parametrize("mode", [0o000, 0o111, 0o444])
def test_a_folder_that_cannot_be_listed_is_an_error_unless_it_is_passed_over(mode):
    user = os.geteuid()
    # Only its owner can enter pytest's folder.
    with tempfile.TemporaryDirectory() as root:
        write(*(f"{root}/{name}/0" for name in ("all/a", "all/b", "spark/a", "spark/_temporary")))
        for path in [Path(root), *Path(root).rglob("*")]:
            path.chmod(mode if path.name in ("b", "_temporary") else 0o755)
        read(f"{root}/spark/a")
        # Root can list any folder.
        os.seteuid(user or 65534)
        try:
            for pattern in ("", "*", "*/*.parquet", "**/*.parquet", "{a,b}/*.parquet"):
                with pytest.raises(PermissionError, match="all/b"):
                    read(f"{root}/all/{pattern}")
            for pattern in ("", "*", "*/*.parquet", "**/*.parquet"):
                assert read(f"{root}/spark/{pattern}") == [f"{root}/spark/a/0"]
        finally:
            os.seteuid(user)

"""Remote files give the batches, the order and the state of the same files on a disk."""

import gzip
import itertools
import pickle
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save_file

import ringfeed
from helpers.loaders import assert_same
from helpers.pictures import encoded, photo_folder, photograph, put, write_hub_parquet, write_shard
from helpers.stores import KEYS, assert_batches, moto, write_shards
from helpers.texts import documents, ids_of, samples, trained, write_lines

LISTING = ["s3", "gs", "az", "hf"]
# Its blocks are so small that each file has several.
SMALL_CACHE = 4 << 20
READ_AHEAD = ["pulled", "has_ended", "waiting", "checks"]


def without_read_ahead(state):
    """How far the sampler was read ahead depends on the workers' speed."""
    return state | {"progress": state["progress"] | dict.fromkeys(READ_AHEAD)}


def assert_like_local(make, remote, storage, workers=1):
    """A state moves from the local files to the remote ones, and back."""

    def loader(dataset, workers):
        generator = torch.Generator().manual_seed(0)
        return ringfeed.DataLoader(dataset, 3, shuffle=True, generator=generator, num_workers=workers)

    here, there = make("data"), make(remote, storage=storage)
    assert here._native.content_digest() == there._native.content_digest()
    assert_same(list(loader(there, 0)), list(loader(here, 0)))
    first, second = loader(here, workers), loader(there, workers)
    torch.manual_seed(0)
    next(batches := iter(first))
    torch.manual_seed(0)
    next(iter(second))
    state_here, state_there, rest = first.state_dict(), second.state_dict(), list(batches)
    assert_same(without_read_ahead(state_there), without_read_ahead(state_here))
    for dataset, state in ((there, state_here), (here, state_there)):
        resumed = loader(dataset, workers)
        resumed.load_state_dict(state)
        assert_same(list(resumed), rest)
    return there


@pytest.mark.parametrize("scheme", ["http", *LISTING])
def test_shards_in_every_kind_of_store(store, scheme):
    contents = write_shards()

    def make(root, **options):
        return ringfeed.TarShards(f"{root}/part-{{00..03}}.tar", **options)

    shards = assert_like_local(make, store.root_of(scheme), store.storage(cache_bytes=SMALL_CACHE))
    assert_batches(ringfeed.DataLoader(pickle.loads(pickle.dumps(shards)), 5), contents)
    assert shards.describe(9) == f"00009 in {store.root_of(scheme)}/part-01.tar"


def write_tables():
    files = [encoded(photograph(number, 64, 48)) for number in range(40)]
    for name, rows in [("train-00000-of-00002", slice(25)), ("train-00001-of-00002", slice(25, 35))]:
        write_hub_parquet(f"data/data/{name}.parquet", files[rows], [1] * len(files[rows]), ["a", "b"], 10)
    write_hub_parquet("data/data/test-00000-of-00001.parquet", files[35:], [0] * 5, ["a", "b"])
    put("data/README.md", b"# About")
    return partial(ringfeed.Parquet, split="train")


def write_partitions():
    for year in (2023, 2024):
        put(f"data/year={year}/a b+c.jpg", encoded(photograph(year, 32, 24)))
        images = [{"bytes": None, "path": "a b+c.jpg"}] * 7
        column = pa.array(images, pa.struct([("bytes", pa.binary()), ("path", pa.string())]))
        pq.write_table(
            pa.table({"x": np.arange(7) * year, "image": column}), f"data/year={year}/part.parquet"
        )
    return ringfeed.Parquet


def write_tensors():
    Path("data").mkdir()
    for number in range(3):
        save_file({"x": np.random.default_rng(number).random((7, 3000))}, f"data/{number}.safetensors")
    return ringfeed.Safetensors


def write_tokens():
    Path("data").mkdir()
    for number in range(2):
        np.save(f"data/{number}.npy", np.random.default_rng(number).integers(9, size=50_000, dtype=np.uint16))
    return partial(ringfeed.TokenFile, length=7001)


def write_packed():
    make = write_tokens()
    return lambda root, **options: ringfeed.Pack(make(root, **options), 9000, "best-fit", end_token=0)


def write_photos():
    photo_folder("data", 9, width=64, height=48)
    put("data/dog/deep/no-extension", encoded(photograph(1, 64, 48)))
    put("data/dog/notes.txt", b"no image")
    put("data/.hidden/0.jpg", b"junk")
    return ringfeed.ImageFolder


WRITERS = [write_tables, write_partitions, write_tensors, write_tokens, write_packed, write_photos]


@pytest.mark.parametrize(("write", "scheme"), list(zip(WRITERS * 2, itertools.cycle(LISTING))))
def test_every_reader_takes_a_remote_folder(store, write, scheme):
    make, storage = write(), store.storage(cache_bytes=SMALL_CACHE)
    assert_like_local(make, store.root_of(scheme), storage)
    store.bodies.clear()
    list(make(store.root_of(scheme), storage=storage))
    assert store.bodies == []


@pytest.mark.parametrize("write", WRITERS)
def test_no_reader_blames_a_sample_for_an_outage(store, write):
    dataset = write()("s3://bucket", storage=store.storage(cache_bytes=SMALL_CACHE, retry_for=0))
    shutil.rmtree(".cache")
    store.fault = lambda _: 503
    with pytest.raises(TimeoutError, match="503"):
        list(ringfeed.DataLoader(dataset, 3, sampler=range(len(dataset))[::-1], on_error="skip"))


def test_the_opening_passes_over_large_members(store):
    write_shards(shards=1, samples=40, size=200_000)
    storage = store.storage(cache_bytes=SMALL_CACHE)
    assert len(ringfeed.TarShards("s3://bucket", storage=storage)) == 40
    # Only the first request asks for a long run, which is then dropped.
    assert sum(size > 100_000 for size in store.bodies) <= 2


def test_a_list_of_images_may_have_urls_and_a_missing_one_is_a_bad_sample(store):
    names = [f"{number}.jpg" for number in range(7)]
    for number, name in enumerate(names):
        put(f"data/{name}", encoded(photograph(number, 32, 24)))

    def make(root, names=names, **options):
        return ringfeed.Images(names, range(len(names)), root=root, **options)

    assert_like_local(make, store.url, None)
    loader = ringfeed.DataLoader(make(store.url, [*names, "gone.jpg"]), 4, on_error="skip")
    with pytest.warns(RuntimeWarning, match="gone.jpg: there is no such file"):
        assert [labels.tolist() for _, labels in loader] == [[0, 1, 2, 3], [4, 5, 6]]


def test_text_is_tokenised_from_a_store_once(store):
    texts = documents(900, 200)
    Path("data").mkdir()
    write_lines("data/a.jsonl", texts[:400])
    write_lines("data/b.jsonl.zst", texts[400:800])
    pq.write_table(pa.table({"text": texts[800:]}), "data/c.parquet")
    for is_cold in (True, False):
        store.bodies.clear()
        text = ringfeed.Text("s3://bucket", trained(), storage=store.storage(cache_bytes=SMALL_CACHE))
        assert samples(text) == ids_of(texts) and bool(store.bodies) == is_cold


def test_a_remote_table_cannot_name_a_file_outside_its_folder(store):
    put("secret.jpg", encoded(photograph()))
    put("data/secret.jpg", encoded(photograph()))
    put("data/inner/own.jpg", encoded(photograph()))
    paths = ["own.jpg", str(Path("secret.jpg").absolute()), "../secret.jpg", "secret.jpg"]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    images = pa.array([{"bytes": None, "path": path} for path in paths], kind)
    pq.write_table(pa.table({"image": images}), "data/inner/table.parquet")
    table = ringfeed.Parquet(f"{store.url}/inner/table.parquet")
    assert table[0]["image"].shape == (3, 120, 160)
    for row in (1, 2, 3):
        with pytest.raises(OSError, match="is stored as"):
            table[row]


PATTERNS = [
    "", "/", "/a", "/a/", "/*.tar", "/*", "/*/*.tar", "/**/*.tar", "/**", "/a*", "/a/**/?.tar",
    "/{b,a}/[0-1].tar", "/{a,a/0.tar}", "/a-b/*", "/odd[1].tar", "/a/x y+%41.tar", "/none", "/none*",
    "/a/{0..2}.tar", "/texts",
]  # fmt: skip


@pytest.mark.parametrize("scheme", ["s3", "az", "hf"])
def test_patterns_and_folders_stand_for_the_files_that_they_do_on_a_disk(store, scheme):
    names = [
        "0",
        "odd[1]",
        "a/0",
        "a/1",
        "a/x y+%41",
        "a/deep/er/2",
        "a-b/0",
        "a.b/0",
        "b/0",
        "b/1",
        "b/.0",
        ".c/0",
    ]
    for name in names:
        write_shard(f"data/{name}.tar", [("0.txt", name.encode())])
    put("data/b/1.tar.gz", gzip.compress(Path("data/b/1.tar").read_bytes()))

    def found(path, **options):
        try:
            return [sample["txt"] for sample in ringfeed.TarShards(path, **options)]
        except (FileNotFoundError, ValueError) as error:
            return type(error)

    def compare():
        for pattern in PATTERNS:
            remote = found(store.root_of(scheme) + pattern, storage=store.storage())
            assert remote == found("data" + pattern), pattern

    compare()
    put("data/texts/notes.txt", b"no shard" * 100)
    compare()


def test_a_folder_with_several_splits_is_refused_as_on_a_disk(store):
    write_tables()
    with pytest.raises(
        ValueError, match="hf://datasets/owner/name@~parquet: it holds the splits train, test"
    ):
        ringfeed.Parquet("hf://datasets/owner/name@~parquet", storage=store.storage())


def test_shards_in_motos_s3_with_credentials_from_each_place(monkeypatch):
    import boto3

    contents = write_shards()
    with moto() as endpoint:
        keys = {f"aws_{name}": value for name, value in KEYS.items()}
        s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        s3.create_bucket(Bucket="shards")
        s3.put_object(Bucket="shards", Key="a b/")
        for file in Path("data").iterdir():
            s3.put_object(Bucket="shards", Key=f"a b/{file.name}", Body=file.read_bytes())
        given = ringfeed.Storage(endpoint=endpoint, cache_bytes=SMALL_CACHE, **KEYS)
        assert_like_local(ringfeed.TarShards, "s3://shards/a b", given, workers=2)
        with pytest.raises(PermissionError, match="403"):
            ringfeed.TarShards(
                "s3://shards/a b/part-00.tar", storage=ringfeed.Storage(endpoint=endpoint, anonymous=True)
            )

        signed = [
            s3.generate_presigned_url("get_object", {"Bucket": "shards", "Key": f"a b/part-0{number}.tar"})
            for number in range(4)
        ]
        assert_batches(ringfeed.DataLoader(ringfeed.TarShards(signed), 8), contents)

        printed = '{"Version": 1, "AccessKeyId": "tester", "SecretAccessKey": "hush-key"}'
        put(
            ".aws/config",
            f"[profile work]\nendpoint_url = {endpoint}\ncredential_process = echo '{printed}'".encode(),
        )
        monkeypatch.setenv("AWS_PROFILE", "work")
        assert_batches(
            ringfeed.DataLoader(ringfeed.TarShards("s3://shards/*/part-*"), 8, num_workers=1), contents
        )

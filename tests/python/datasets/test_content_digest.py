"""The digest by which a loader's state recognises a built-in data set."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import save_file

import ringfeed
from helpers.pictures import encoded, put, write_shard


def write_image(path, values):
    put(path, encoded(Image.fromarray(values.astype(np.uint8).reshape(100, -1)), "BMP"))


def write_tar(path, values):
    write_shard(path, [("sample.bin", values.tobytes())])


def write_parquet(path, values):
    pq.write_table(pa.table({"x": values}), path, compression="none", use_dictionary=False)


FORMATS = {
    "bmp": (write_image, lambda folder: ringfeed.ImageFolder(folder)),
    "tar": (write_tar, lambda folder: ringfeed.TarShards(folder)),
    "parquet": (write_parquet, lambda folder: ringfeed.Parquet(folder)),
    "safetensors": (lambda path, x: save_file({"x": x}, path), lambda folder: ringfeed.Safetensors(folder)),
    "npy": (np.save, lambda folder: ringfeed.TokenFile(folder, 10)),
}


@pytest.mark.parametrize("ending", FORMATS)
def test_it_follows_the_files_and_not_their_place_or_time(ending):
    write, open_folder = FORMATS[ending]
    values = np.arange(10_000)
    Path("data/part").mkdir(parents=True)
    for name, offset in [("a", 0), ("b", 1)]:
        write(f"data/part/{name}.{ending}", values + offset)
    opened = open_folder("data")

    def digest_after(change):
        shutil.rmtree("copy", ignore_errors=True)
        shutil.copytree("data", "copy")
        change(*(Path(f"copy/part/{name}.{ending}") for name in "abc"))
        return open_folder("copy")._native.content_digest()

    def swap(a, b, c):
        a.rename(c), b.rename(a), c.rename(b)

    original = digest_after(lambda a, b, c: os.utime(a, (0, 0)))
    # Two values in the middle change places, so sizes, headers and statistics stay as they were.
    values[[5000, 5001]] = 5001, 5000
    changes = [
        lambda a, b, c: shutil.copy(a, c),
        lambda a, b, c: b.unlink(),
        lambda a, b, c: b.rename(c),
        swap,
        lambda a, b, c: write(str(a), values),
    ]
    digests = {original, *map(digest_after, changes)}
    assert len(digests) == 1 + len(changes) and max(digests) < 2**63
    write(f"data/part/a.{ending}", values)
    assert opened._native.content_digest() == original


def test_a_large_file_is_sampled_all_over_and_a_lone_file_may_have_any_name():
    tokens = np.arange(4_000_000).astype(np.uint16)
    digests = []
    for name in ["first.npy", "moved.npy", "changed.npy"]:
        tokens[2_500_000:2_540_000] += name == "changed.npy"
        np.save(name, tokens)
        digests.append(ringfeed.TokenFile(name, 10)._native.content_digest())
    assert digests[0] == digests[1] != digests[2]

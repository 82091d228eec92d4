"""A built-in data set tells a failure of the system from a damaged or missing sample."""

import contextlib
import errno
import resource
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.numpy import save_file

import ringfeed
from helpers.loaders import assert_same
from helpers.pictures import encoded, photo_folder, photograph, put, write_hub_parquet, write_shard

PNG = encoded(photograph(0, 8, 8), "PNG")


def images():
    photo_folder()
    return lambda: ringfeed.ImageFolder("photos")


def shards():
    for number in range(2):
        write_shard(f"{number}.tar", [("a.png", PNG)])
    return lambda: ringfeed.TarShards("*.tar")


def table():
    for number in range(2):
        pq.write_table(pa.table({"x": range(10)}), f"{number}.parquet")
    return lambda: ringfeed.Parquet(".")


def table_of_images():
    for number in range(2):
        write_hub_parquet(f"{number}.parquet", [PNG], [0], ["a"])
    # A column beside the images would be sampled for its role, which leaves the last file open.
    return lambda: ringfeed.Parquet(".", columns=["image"])


def tensors():
    for number in range(2):
        save_file({"x": np.arange(3)}, f"{number}.safetensors")
    return lambda: ringfeed.Safetensors(".")


def tokens():
    for number in range(2):
        np.save(f"{number}.npy", np.arange(9))
    return lambda: ringfeed.TokenFile(".", 3)


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def failure(action):
    with pytest.raises(OSError) as caught:
        action()
    return caught.value


@pytest.mark.parametrize("write", [images, shards, table, table_of_images, tensors, tokens])
def test_an_error_of_the_system_has_its_errno_and_is_not_remembered(write):
    open_data = write()
    expected, dataset = open_data()[-1], open_data()
    with no_descriptors():
        errors = [failure(lambda: dataset[-1]), failure(open_data)]
    assert [error.errno for error in errors] == [errno.EMFILE] * 2
    assert dataset.describe(-1) in str(errors[0])

    last = max(path for path in Path().rglob("*") if path.is_file())
    last.rename("away")
    missing = failure(lambda: dataset[-1])
    # An image is one missing sample, and any other file takes many with it.
    assert missing.errno == (errno.ENOENT if write is images else errno.ESTALE)
    Path("away").rename(last)
    assert_same(dataset[-1], expected)


def test_a_damaged_sample_has_no_errno_and_a_missing_path_has_one():
    (photo_folder() / "class-2/z.png").write_bytes(PNG[:40])
    damaged = failure(lambda: ringfeed.ImageFolder("photos")[-1])
    assert type(damaged) is OSError and damaged.errno is None
    missing = failure(lambda: ringfeed.Parquet("nowhere.parquet"))
    assert type(missing) is FileNotFoundError and missing.errno == errno.ENOENT


def test_a_file_that_cannot_be_read_is_not_left_out_of_an_image_folder():
    # Nothing is mapped at the start of a process's memory, so reading there gives EIO.
    (photo_folder() / "class-0/scan").symlink_to("/proc/self/mem")
    assert failure(lambda: ringfeed.ImageFolder("photos")).errno == errno.EIO


def test_an_image_that_there_is_no_memory_for_is_an_error_and_not_a_crash():
    put("photos/a/large.png", encoded(Image.new("1", (8000, 8000)), "PNG"))
    dataset, limits = ringfeed.ImageFolder("photos"), resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (50 << 20), limits[1]))
    try:
        assert failure(lambda: dataset[0]).errno == errno.ENOMEM
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)

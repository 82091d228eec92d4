"""A file that changes after it was indexed gives its old samples or an error."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ringfeed
from helpers.pictures import write_shard

# More than a data set keeps open.
FILES = 130


def write_tar(path, value):
    write_shard(path, [("0.cls", b"%d" % value)])


def write_tensors(path, value):
    save_file({"x": np.array([value])}, path)


def write_tokens(path, value):
    np.array([value], np.uint16).tofile(path)


FORMATS = {
    "tar": (write_tar, ringfeed.TarShards, lambda sample: sample["label"]),
    "safetensors": (write_tensors, ringfeed.Safetensors, lambda sample: sample["x"]),
    "bin": (write_tokens, lambda path: ringfeed.TokenFile(path, 1, dtype="u2"), lambda sample: sample.item()),
}
LONG_AGO = (10**9, 10**9)


@pytest.fixture(params=FORMATS)
def data(request):
    """The files, which all hold a 1; a reader of the value in each; and a file that holds a 2."""
    write, open_folder, value_of = FORMATS[request.param]
    paths = [Path(f"{number:03}.{request.param}") for number in range(FILES)]
    for path in [*paths, Path("new")]:
        write(path, 1 if path in paths else 2)
        os.utime(path, LONG_AGO)
    dataset = open_folder(".")
    # File times may be coarse, and a change has to get a later one than the files have.
    while Path("new").stat().st_ctime_ns <= paths[-1].stat().st_ctime_ns:
        os.utime("new", LONG_AGO)
    return paths, lambda row: value_of(dataset[row]), Path("new").read_bytes()


def rewrite(path, content):
    path.write_bytes(content)


def rewrite_with_old_time(path, content):
    path.write_bytes(content)
    os.utime(path, LONG_AGO)


def replace_with_old_time(path, content):
    rewrite_with_old_time(Path("next"), content)
    Path("next").replace(path)


def remove(path, _):
    path.unlink()


@pytest.mark.parametrize("change", [rewrite, rewrite_with_old_time, replace_with_old_time, remove])
def test_a_changed_file_never_gives_a_new_value(data, change):
    paths, value, content = data
    assert value(0) == value(-1) == 1
    for row in (0, 1, -1):
        change(paths[row], content)
    # A file that has been read is held open, and so outlives its name.
    is_kept = change in (replace_with_old_time, remove)
    for row in (1,) if is_kept else (0, 1, -1):
        with pytest.raises(OSError, match=f"{paths[row]}: the file has .* since") as caught:
            value(row)
        assert caught.value.errno == errno.ESTALE
    assert value(2) == 1 and (not is_kept or value(0) == 1)


def test_a_new_link_mode_or_name_is_no_change(data):
    paths, value, _ = data
    assert value(0) == 1
    for row in (0, 1, -1):
        for change in (Path.chmod, lambda path, _: os.link(path, f"{path}.link")):
            change(paths[row], 0o400)
            assert value(row) == 1
        paths[row].rename("away").rename(paths[row])
        assert value(row) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_the_rows_of_a_removed_file_are_not_skipped(workers):
    write_tar("a.tar", 1), write_tar("b.tar", 2)
    loader = ringfeed.DataLoader(ringfeed.TarShards("."), 2, num_workers=workers, on_error="skip")
    Path("b.tar").unlink()
    with pytest.raises(OSError, match=r"b\.tar.* has been removed"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_is_read_in_place_is_checked_too(workers):
    np.ones(8, np.uint16).tofile("tokens.bin")
    os.utime("tokens.bin", LONG_AGO)
    dataset = ringfeed.TokenFile("tokens.bin", 2, dtype="u2")
    assert dataset[0].tolist() == [1, 1]
    np.zeros(8, np.uint16).tofile("tokens.bin")
    with pytest.raises(OSError, match="has changed"):
        next(iter(ringfeed.DataLoader(dataset, 4, num_workers=workers, on_error="skip")))

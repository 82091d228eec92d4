"""Files that were open when the workers were started."""

import fcntl
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import ringfeed
from helpers.faults import first_time
from helpers.loaders import Made
from helpers.processes import run
from ringfeed._common.memory_file import memory_file

RECORDS = b"".join(number.to_bytes(8, "little") for number in range(40))


def opened(mode, should_delete=False):
    Path("records").write_bytes(RECORDS)
    file = open("records", mode, buffering=0)  # noqa: SIM115
    if should_delete:
        os.remove("records")
    return file


def filled(file):
    file.write(RECORDS)
    return file


@pytest.mark.parametrize(
    "make",
    [
        lambda: opened("rb"),
        lambda: opened("r+b"),
        lambda: opened("a+b"),
        lambda: opened("rb", should_delete=True),
        lambda: filled(opened("w+b")),
        lambda: filled(tempfile.TemporaryFile(buffering=0)),  # noqa: SIM115
        lambda: filled(tempfile.NamedTemporaryFile(buffering=0)),  # noqa: SIM115
        lambda: filled(open(memory_file("records"), "r+b", buffering=0)),  # noqa: SIM115
    ],
    ids=["rb", "r+b", "a+b", "deleted", "w+b", "temporary", "named temporary", "memfd"],
)
def test_one_workers_seek_does_not_move_anothers_read(make):
    def sample(index):
        file.seek(8 * index)
        both_have_sought.wait(60)
        return int.from_bytes(file.read(8), "little")

    both_have_sought = multiprocessing.Barrier(2)
    with make() as file:
        offset = file.tell()
        assert list(ringfeed.DataLoader(Made(40, sample), None, num_workers=2)) == list(range(40))
        assert file.tell() == offset


@pytest.mark.parametrize("should_flush", [True, False])
def test_a_text_file_at_its_end_is_read_right_by_workers_that_seek(should_flush):
    def sample(index):
        # Seeking to the end empties the buffer, so that the next seek and read both reach the file.
        file.seek(0, os.SEEK_END)
        file.seek(3 * index)
        both_have_sought.wait(60)
        return int(file.readline())

    both_have_sought = multiprocessing.Barrier(2)
    with open("lines", "w+") as file:
        file.writelines(f"{number:02}\n" for number in range(40))
        if should_flush:
            file.flush()
        assert list(ringfeed.DataLoader(Made(40, sample), None, num_workers=2)) == list(range(40))
        file.seek(0)
        assert len(file.readlines()) == 40


def by_numpy(file, index, wait):
    file.seek(8 * index)
    wait()
    return np.fromfile(file, "<i8", 1).tobytes()


def by_descriptor(file, index, wait):
    os.lseek(file.fileno(), 8 * index, os.SEEK_SET)
    wait()
    return os.read(file.fileno(), 8)


def from_the_end(file, index, wait):
    file.seek(0, os.SEEK_END)
    file.seek(8 * index - len(RECORDS), os.SEEK_CUR)
    wait()
    return file.read(8)


def by_a_new_file_object(file, index, wait):
    with open(file.fileno(), "rb", closefd=False) as new:
        new.seek(8 * index)
        wait()
        return new.read(8)


@pytest.mark.parametrize("buffering", [0, 16])
@pytest.mark.parametrize("read", [by_numpy, by_descriptor, from_the_end, by_a_new_file_object])
def test_a_temporary_file_at_its_end_is_read_right_however_workers_seek(read, buffering):
    wait = multiprocessing.Barrier(2, timeout=60).wait
    with tempfile.NamedTemporaryFile(buffering=buffering) as file:
        file.seek(0)
        file.write(RECORDS)
        samples = Made(40, lambda index: read(file, index, wait))
        assert b"".join(ringfeed.DataLoader(samples, None, num_workers=2)) == RECORDS
        assert file.tell() == len(RECORDS)


def test_a_file_that_the_trainer_has_frozen_is_read_right():
    wait = multiprocessing.Barrier(2, timeout=60).wait
    with filled(opened("w+b")) as file:
        gc.freeze()
        try:
            samples = Made(40, lambda index: from_the_end(file, index, wait))
            assert b"".join(ringfeed.DataLoader(samples, None, num_workers=2)) == RECORDS
        finally:
            gc.unfreeze()


def after_a_look_at_the_start(file, record):
    file.seek(0)
    assert file.read(8) == RECORDS[:8]
    file.seek(0, os.SEEK_END)
    file.write(record)


def after_reading_all(file, record):
    file.seek(0)
    assert file.read().startswith(RECORDS)
    file.write(record)


def after_a_return_to_its_place(file, record):
    place = file.tell()
    file.seek(0)
    assert file.read(8) == RECORDS[:8]
    file.seek(place)
    file.write(record)


@pytest.mark.parametrize(
    "make",
    [lambda: opened("w+b"), tempfile.TemporaryFile, tempfile.NamedTemporaryFile],
    ids=["w+b", "temporary", "named temporary"],
)
@pytest.mark.parametrize(
    "write",
    [
        lambda file, record: file.write(record),
        lambda file, record: os.write(file.fileno(), record),
        lambda file, record: np.frombuffer(record, "<i8").tofile(file),
        after_a_look_at_the_start,
        after_reading_all,
        after_a_return_to_its_place,
    ],
    ids=["write", "os.write", "tofile", "after a read", "after reading all", "after a return"],
)
def test_workers_and_the_trainer_add_binary_records_in_turn(make, write):
    def add(number, write=write):
        with lock:
            write(file, number.to_bytes(8, "little"))
            file.flush()

    lock = multiprocessing.Lock()
    with make() as file:
        file.write(RECORDS)
        loader = ringfeed.DataLoader(Made(20, lambda index: add(40 + index)), None, num_workers=2)
        for number, _ in enumerate(loader, 60):
            add(number, lambda file, record: file.write(record))
        file.seek(0)
        assert sorted(np.frombuffer(file.read(), "<i8")) == list(range(80))


@pytest.mark.parametrize(
    "write", [lambda file, record: file.write(record), lambda file, record: record.tofile(file)]
)
def test_workers_write_over_a_files_old_contents_in_turn(write):
    def sample(index):
        with lock:
            write(file, np.array([100 + index]))

    lock = multiprocessing.Lock()
    with opened("r+b") as file:
        list(ringfeed.DataLoader(Made(30, sample), None, num_workers=2))
    assert sorted(np.fromfile("records", "<i8")) == [*range(30, 40), *range(100, 130)]


def test_a_worker_that_has_read_a_log_goes_on_adding_to_it_in_turn():
    def sample(index):
        if index == 0:
            log.seek(0)
            log.read()
        both_are_here.wait(60)
        log.write(f"{index}\n")

    both_are_here = multiprocessing.Barrier(2)
    with open("log", "w+", buffering=1) as log:
        list(ringfeed.DataLoader(Made(40, sample), None, num_workers=2))
    assert sorted(map(int, Path("log").read_text().split())) == list(range(40))


def test_each_worker_reads_a_writable_file_from_where_it_was():
    with opened("r+b") as file:
        file.seek(8)
        samples = Made(2, lambda _: file.read())
        assert list(ringfeed.DataLoader(samples, None, num_workers=2)) == [RECORDS[8:]] * 2


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_a_worker_has_the_trainers_flock_before_and_after_it_seeks(mode):
    def sample(index):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return by_descriptor(file, index, wait)

    wait = multiprocessing.Barrier(2, timeout=60).wait
    with opened(mode) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert b"".join(ringfeed.DataLoader(Made(40, sample), None, num_workers=2)) == RECORDS


@pytest.mark.parametrize("has_read", [False, True])
def test_a_worker_keeps_its_record_lock_when_it_seeks_and_writes(has_read):
    def sample(_):
        if has_read:
            file.read(8)
        fcntl.lockf(file, fcntl.LOCK_EX)
        after_a_look_at_the_start(file, b"new")
        attempt = "import fcntl; fcntl.lockf(open('records', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return subprocess.run([sys.executable, "-c", attempt], capture_output=True, text=True).stderr

    with opened("r+b") as file:
        [error] = ringfeed.DataLoader(Made(1, sample), None, num_workers=1)
        assert "BlockingIOError" in error and file.tell() == len(RECORDS) + 3


def test_later_epochs_do_not_look_at_every_object_again(monkeypatch):
    def get_objects(generation=None, plain=gc.get_objects):
        generations.append(generation)
        return plain(generation)

    generations = []
    loader = ringfeed.DataLoader(Made(1, int), None, num_workers=1)
    bare = os.open("bare", os.O_RDWR | os.O_CREAT)
    for _ in range(3):
        os.write(bare, b"more")
        gc.collect()
        with tempfile.TemporaryFile():
            assert list(loader) == [0]
        monkeypatch.setattr(gc, "get_objects", get_objects)
    os.close(bare)
    assert generations and None not in generations


def test_workers_that_seek_write_each_record_in_its_place():
    def sample(index):
        file.seek(8 * index)
        both_have_sought.wait(60)
        file.write(RECORDS[8 * index : 8 * index + 8])

    both_have_sought = multiprocessing.Barrier(2)
    with opened("w+b") as file:
        list(ringfeed.DataLoader(Made(40, sample), None, num_workers=2))
    assert Path("records").read_bytes() == RECORDS


def test_too_few_descriptors_for_the_workers_is_an_error_that_names_the_limit():
    source = """
import os, resource
from ringfeed import Pool
with Pool(1) as pool:
    pool.submit(int).result()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(64 - len(os.listdir("/proc/self/fd")))]
# Each attempt has one more descriptor, and gets a little further.
while taken:
    os.close(taken.pop())
    try:
        with Pool(6) as pool:
            pool.submit(int).result()
        break
    except Exception as error:
        print(error)
"""
    errors = run([sys.executable, "-c", source]).stdout.splitlines()
    assert errors and all("limit of 64 open files" in error and "ulimit -n" in error for error in errors), (
        errors
    )


INHERITED = []


def read_the_rest():
    rest = INHERITED[0].read()
    if first_time("death"):
        os.kill(os.getpid(), signal.SIGKILL)
    return rest


def test_a_replacement_starts_where_the_file_was_when_the_workers_were_started():
    lines = [f"{number}\n" for number in range(10_000)]
    Path("lines").write_text("".join(lines))
    with (
        pytest.warns(RuntimeWarning, match="was replaced"),
        open("lines") as file,
        ringfeed.Pool(1, "fork", INHERITED.append, [file], retries=1) as pool,
    ):
        assert file.readline() == lines[0]
        pool.submit(int).result()
        assert file.read() == pool.submit(read_the_rest).result() == "".join(lines[1:])


@pytest.mark.parametrize(
    ("mode", "header"), [("w", "a\n"), ("a", "a\n"), ("a+", "a\n"), ("w+", ""), ("w+", "a\n")]
)
def test_workers_and_the_trainer_write_a_log_without_overwriting_each_other(mode, header):
    with open("log", mode, buffering=1) as log:
        log.write(header)
        for _ in ringfeed.DataLoader(Made(20, lambda index: log.write(f"{index}\n")), None, num_workers=2):
            log.write("batch\n")
    expected = [*header.split(), *map(str, range(20)), *["batch"] * 20]
    assert sorted(Path("log").read_text().split()) == sorted(expected)


def test_standard_output_stays_shared_in_a_temporary_file(capfd):
    os.write(1, b"\0\n")
    list(ringfeed.DataLoader(Made(20, lambda index: os.write(1, b"%d\n" % index)), None, num_workers=2))
    assert sorted(capfd.readouterr().out.split()) == sorted(["\0", *map(str, range(20))])


def test_a_reopened_file_keeps_its_flags_and_the_trainers_lock():
    def flags(_):
        with open("records") as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return [[os.get_inheritable(file.fileno()), fcntl.fcntl(file, fcntl.F_GETFL)] for file in files]

    with opened("rb") as first, opened("a+b") as second:
        files = first, second
        os.set_inheritable(first.fileno(), True)
        fcntl.flock(first, fcntl.LOCK_EX)
        assert list(ringfeed.DataLoader(Made(1, flags), None, num_workers=1)) == [flags(0)]


@pytest.mark.parametrize(("mode", "permissions"), [("rb", 0), ("r+b", 0o444)])
def test_a_file_that_cannot_be_opened_again_is_refused_only_if_several_workers_read_it(mode, permissions):
    source = f"""
import ctypes, os, ringfeed
file = open("records", "{mode}")
os.chmod("records", {permissions})
# Root could open it anyway, unless it gives up its capabilities.
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
def read():
    return len(file.read())
with ringfeed.Pool(2) as pool:
    print(pool.submit(int).result(), pool.submit(read).exception())
with ringfeed.Pool(1) as pool:
    print(pool.submit(read).result())
"""
    Path("records").write_bytes(RECORDS)
    several, one = run([sys.executable, "-c", source]).stdout.splitlines()
    assert several.startswith("0 ") and "records again to give a worker its own offset" in several
    assert int(one) == len(RECORDS)

"""Files that were open when the workers were started."""

import fcntl
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import Made, first_time, run

import ringfeed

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
        lambda: filled(open(os.memfd_create("records"), "r+b", buffering=0)),  # noqa: SIM115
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


@pytest.mark.parametrize("buffering", [0, 16])
@pytest.mark.parametrize("read", [by_numpy, by_descriptor, from_the_end])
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
    ],
    ids=["write", "os.write", "tofile", "after a read"],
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


def test_a_file_that_cannot_be_opened_again_is_refused_by_name():
    source = """
import ctypes, os, ringfeed
pool = ringfeed.Pool(1)
file = open("records", "rb")
os.chmod("records", 0)
# Root could open it anyway, unless it gives up its capabilities.
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
try:
    pool.submit(int).result()
except Exception as error:
    print(error)
"""
    Path("records").write_bytes(RECORDS)
    assert "records again to give a worker its own offset" in run([sys.executable, "-c", source]).stdout

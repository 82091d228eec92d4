"""How the command writes and replaces files."""

import contextlib
import os
import signal
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

from helpers.command import COMMAND, ringfeed, train
from helpers.pictures import photo_folder
from helpers.waiting import eventually

PREDICT = ["predict", "run", "x.npy", "--out"]


@pytest.fixture
def expected():
    train("--epochs", 1, "--hidden", "none")
    np.save("x.npy", np.eye(64, dtype="u1"))
    return ringfeed("predict", "run", "x.npy").stdout


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def temporary_files():
    return set(Path().glob(".ringfeed-partial*"))


@pytest.fixture
def suspended_writer(expected):
    """A `predict --out long.csv` of the same rows many times over, stopped in the middle of its file."""
    np.save("long.npy", np.tile(np.load("x.npy"), (400, 1)))

    def has_begun():
        with contextlib.suppress(FileNotFoundError):
            return any(file.stat().st_size for file in temporary_files())

    def start():
        process = subprocess.Popen([COMMAND, "predict", "run", "long.npy", "--out", "long.csv"])
        eventually(lambda: has_begun() or process.poll() is not None)
        process.send_signal(signal.SIGSTOP)
        if process.returncode is None:
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if has_begun():
            return process
        # It finished before the signal came.
        process.kill(), process.wait(), Path("long.csv").unlink()

    with eventually(start) as process:
        yield process
        process.kill()


def test_two_commands_in_one_folder_each_write_their_own_rows(expected, suspended_writer):
    ringfeed(*PREDICT, "short.csv")
    suspended_writer.send_signal(signal.SIGCONT)
    assert suspended_writer.wait() == 0
    header, *rows = expected.splitlines()
    assert Path("long.csv").read_text().splitlines() == [header, *rows * 400]
    assert Path("short.csv").read_text() == expected and not temporary_files()


def test_what_a_killed_writer_left_goes_and_another_machines_file_stays_for_a_day(suspended_writer):
    suspended_writer.kill(), suspended_writer.wait()
    assert not Path("long.csv").exists()
    (recent := Path(".ringfeed-partial-elsewhere-1")).touch()
    (old := Path(".ringfeed-partial-elsewhere-2")).touch()
    os.utime(old, (0, 0))
    ringfeed(*PREDICT, "short.csv")
    assert temporary_files() == {recent}


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode_and_owner(expected):
    for path, command in [
        ("out.csv", [*PREDICT, "out.csv"]),
        ("run/report.html", ["report", "run"]),
        ("sheet.png", ["check", photo_folder(count=3), "--contact-sheet", "sheet.png"]),
        ("other/model.safetensors", ["train", "--config", "run/config.toml", "--out", "other"]),
    ]:
        ringfeed(*command, umask=0o027)
        assert mode(path) == 0o640
        owner = (65534, 65534) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
        os.chown(path, *owner), os.chmod(path, 0o664)
        before = os.stat(path)
        ringfeed(*command, *["--resume"] * (command[0] == "train"), umask=0o077)
        after = os.stat(path)
        assert (mode(path), after.st_uid, after.st_gid) == (0o664, *owner) and after.st_ino != before.st_ino


def test_an_output_goes_through_links_and_a_failure_leaves_the_old_file(expected):
    os.mkdir("links"), os.symlink("../target.csv", "links/out.csv"), os.symlink("loop", "loop")
    ringfeed(*PREDICT, "links/out.csv")
    assert Path("links/out.csv").is_symlink() and Path("target.csv").read_text() == expected
    assert "symbolic links" in ringfeed(*PREDICT, "loop", status=1).stderr

    train(photo_folder(), "--epochs", 1, "--hidden", "none", out="images")
    Path("photos/class-2/023.jpg").write_bytes(b"\xff\xd8\xff")
    done = subprocess.run([COMMAND, "predict", "images", "photos", "--out", "links/out.csv"])
    assert done.returncode and Path("target.csv").read_text() == expected and not temporary_files()


def test_a_link_in_a_runs_folder_is_replaced_and_its_target_is_left_alone(expected):
    os.rename("run/model.safetensors", "kept"), os.symlink("../kept", "run/model.safetensors")
    before = Path("kept").read_bytes()
    train("--resume", "--epochs", 2)
    assert Path("kept").read_bytes() == before != Path("run/model.safetensors").read_bytes()


def test_pipes_and_standard_output_are_written_in_place(expected):
    assert ringfeed(*PREDICT, "/dev/stdout").stdout == expected
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        subprocess.run([COMMAND, *PREDICT, "/dev/stdout"], stdout=log, check=True)
    assert Path("log").read_text() == "earlier\n" + expected

    os.mkfifo("pipe")
    with subprocess.Popen([COMMAND, *PREDICT, "pipe"]):
        assert Path("pipe").read_text() == expected
    assert Path("pipe").is_fifo()

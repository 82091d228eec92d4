"""What the command does about bad samples, failures of the system, and data that has changed."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers.command import refusal, ringfeed, train
from helpers.pictures import digits, put, write_shard

FILES, LABELS = digits()
QUICK = ["--hidden", 8, "--epochs", 1]
FAILING_DISK = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static pid_t first;
__attribute__((constructor)) static void begin(void) { first = getpid(); }

/* Fails on a file called 7.png, once the command has indexed its data and forked. */
ssize_t pread64(int file, void *bytes, size_t len, off64_t start) {
    char link[64], path[4096] = {0};
    sprintf(link, "/proc/self/fd/%d", file);
    if (getpid() == first || readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/7.png"))
        return syscall(SYS_pread64, file, bytes, len, start);
    errno = EIO;
    return -1;
}
"""


def write_images(folder, rows):
    for row in rows:
        put(f"{folder}/{LABELS[row]}/{row}.png", FILES[row])


def test_scores_with_bad_images_skipped_are_those_without_them():
    write_images("train", range(60))
    write_images("sound", range(100, 140))
    shutil.copytree("sound", "torn")
    bad = [put(f"torn/{name}.png", FILES[0][:40]).resolve() for name in ["0/0", "4/x", "4/y", "9/z"]]
    summaries = [
        train("train", "--test", test, "--on-error", "skip", *QUICK, out=f"run-{test}")
        for test in ["sound", "torn"]
    ]
    for score in ["test_loss", "test_accuracy"]:
        assert summaries[1][score] == pytest.approx(summaries[0][score], rel=1e-6)

    def predicted(data):
        done = ringfeed("predict", "run-sound", data, "--on-error", "skip", "--out", "out.csv", "--json")
        return json.loads(done.stdout), list(csv.DictReader(Path("out.csv").read_text().splitlines()))

    (sound_summary, sound), (torn_summary, torn) = predicted("sound"), predicted("torn")
    assert torn_summary == sound_summary
    assert [row["file"] for row in torn if not row["prediction"]] == list(map(str, bad))
    assert [row["probability"] for row in torn if row["prediction"]] == [row["probability"] for row in sound]


def test_a_failing_disk_is_neither_skipped_nor_called_damage():
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "disk.so"], input=FAILING_DISK.encode(), check=True
    )
    write_images("data", range(30))
    train("data", *QUICK)
    Path("pipeline.toml").write_text(
        "[queues]\nrows = {}\n"
        '[components.all.read]\ntype = "read"\npath = "data"\noutput = "rows"\non_error = "skip"\n'
        '[components.all.write]\ntype = "write"\npath = "rows.jsonl"\ninput = "rows"\n'
    )
    commands = [
        ["check", "data"],
        ["train", "data", "--out", "other", "--on-error", "skip", *QUICK],
        ["predict", "run", "data", "--on-error", "skip"],
        ["bench", "data", "--on-error", "skip"],
        ["run", "pipeline.toml"],
    ]
    for command in commands:
        done = ringfeed(*command, status=1, env=os.environ | {"LD_PRELOAD": str(Path("disk.so").resolve())})
        assert "7.png" in done.stderr and "Input/output error" in done.stderr
        assert "skipping it" not in done.stderr and "7.png" not in done.stdout


def test_a_resume_is_refused_on_a_shard_that_was_rewritten_with_the_same_sizes_and_labels():
    def write(path, rows):
        members = [
            [(f"{n}.png", FILES[row].ljust(400)), (f"{n}.cls", b"%d" % (n % 2))] for n, row in enumerate(rows)
        ]
        write_shard(path, [member for sample in members for member in sample])

    write("a.tar", range(40))
    train("a.tar", *QUICK)
    Path("a.tar").rename("moved.tar")
    write("a.tar", reversed(range(40)))
    assert "rewritten" in refusal("train", "--resume", "--out", "run", "--epochs", 2)
    assert train("moved.tar", "--resume", "--epochs", 2)["epochs"] == 2


def test_a_run_goes_on_once_a_damaged_image_has_been_replaced():
    write_images("data", range(30))
    put("data/7/7.png", FILES[7][:40])
    assert "7.png" in ringfeed("train", "data", "--out", "run", *QUICK, status=1).stderr
    put("data/7/7.png", FILES[7])
    assert train("--resume")["status"] == "finished"

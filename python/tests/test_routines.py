"""Python callables in a pipeline, through the package's command."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest
from support import run
from waiting import eventually

COMMAND = [sys.executable, "-m", "ringfeed"]
MODULE = """
import os, signal, time
import numpy as np

def rows(count):
    for row in range(count):
        if row == 11 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        yield {"row": row, "x": np.full((2, 3), row, np.float32), "name": f"={row}!"}

def endless(start):
    while True:
        yield {"row": (start := start + 1), "x": np.zeros((2, 3)), "name": ""}

def check(item):
    if item["row"] == 5:
        raise KeyError("five")
    return None if item["row"] % 2 == 0 else item

class Counter:
    count = 0

    def step(self):
        self.count += 1
        if self.count == 90 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.count > 100:
            raise StopIteration
        time.sleep(0.02)
        return {"row": self.count}

class Gather:
    def __init__(self):
        self.holding = []

    def step(self, item):
        self.holding.append(item)
        return self.flush() if len(self.holding) == 7 else None

    def flush(self):
        items, self.holding = self.holding, []
        return items

def broken(count):
    yield {"row": 1, "x": np.zeros((2, 3)), "name": ""}
    raise OSError("unplugged")

def idle(count):
    yield from list(rows(10))
    open("idle", "w").close()
    time.sleep(600)

class Total:
    def __init__(self, factor=1, zest=1):
        self.factor, self.diary = factor, open("diary", "a", buffering=1)
        print("made", file=self.diary)

    def before_step(self, batch):
        print("before", len(batch["name"]), file=self.diary)

    def step(self, batch):
        totals = self.factor * batch["x"].sum(axis=(1, 2))
        return batch | {"total": totals, "factor": [self.factor] * len(totals)}

    def after_step(self):
        print("after", file=self.diary)

    def set(self, name, value):
        assert value > 0
        setattr(self, name, value)

    def clean_up(self):
        print("cleaned", file=self.diary)
"""
PIPELINE = """[queues]
rows = {}
odd = {}
batches = {}
totals = {}

[components.source.rows]
type = "mine:rows"
count = 20
output = "rows"

[components.work]
check = { type = "mine:check", input = "rows", output = "odd", on_error = "skip" }
batch = { type = "batch", size = 6, input = "odd", output = "batches" }
total = { type = "mine:Total", factor = 2, input = "batches", output = "totals" }
write = { type = "write", path = "out.csv", input = "totals" }
"""


def prepare(text=PIPELINE):
    Path("project").mkdir()
    Path("project/mine.py").write_text(MODULE)
    Path("project/pipeline.toml").write_text(text)
    return [*COMMAND, "run", "project/pipeline.toml"]


def test_generators_functions_and_classes_are_routines():
    done = run(prepare())
    assert "on row 5 failed: KeyError: 'five'" in done.stderr and "in check" in done.stderr
    rows = list(csv.reader(Path("project/out.csv").read_text().splitlines()))
    expected = [[str(row), f"'={row}!", str(12 * row), "2"] for row in range(1, 20, 2) if row != 5]
    assert rows == [["row", "name", "total", "factor"], *expected]
    assert Path("project/diary").read_text() == "made\nbefore 6\nafter\nbefore 3\nafter\ncleaned\n"


def test_a_class_takes_a_new_parameter_without_being_made_again():
    command = prepare(PIPELINE.replace('"mine:rows"\ncount = 20', '"mine:endless"'))
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(Path("project/out.csv").exists)
            run([*COMMAND, "ctl", "--pid", process.pid, "set", "work.total", "factor=77"])
            eventually(lambda: ",77\n" in Path("project/out.csv").read_text())
            assert Path("project/diary").read_text().count("made") == 1
            with pytest.raises(AssertionError, match="in set"):
                run([*COMMAND, "ctl", "--pid", process.pid, "set", "work.total", "factor=5", "zest=0"])
        finally:
            process.terminate()
    assert process.returncode == 143 and Path("project/out.csv").read_text().endswith(",77\n")


def test_a_killed_class_neither_repeats_nor_loses_items_and_its_replay_meets_the_deadline():
    pipeline = """deadline = 1.5
        queues = { rows = {}, gathered = {} }
        [components.all]
        count = { type = "mine:Counter", output = "rows" }
        gather = { type = "mine:Gather", input = "rows", output = "gathered" }
        write = { type = "write", path = "-", input = "gathered" }
    """
    assert run(prepare(pipeline)).stdout.split() == ["row", *map(str, range(1, 101))]


def test_a_generator_that_has_raised_is_no_end_of_the_stream():
    command = prepare(PIPELINE.replace('"mine:rows"', '"mine:broken"\non_error = "skip"'))
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "OSError: unplugged" in done.stderr and "skip" not in done.stderr


def test_ctrl_c_finishes_what_an_idle_source_has_read():
    with subprocess.Popen(prepare(PIPELINE.replace("mine:rows", "mine:idle"))) as process:
        eventually(Path("project/idle").exists)
        process.terminate()
    assert process.returncode == 143 and len(Path("project/out.csv").read_text().split()) == 5


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("count = 20", "cuont = 20", "line 9: routine `source.rows`: there is no parameter `cuont`"),
        ("count = 20", "", "line 7: routine `source.rows`: it cannot be called: missing"),
        ("mine:rows", "mine:none", "line 8: routine `source.rows`: cannot import `mine:none`"),
    ],
)
def test_a_wrong_name_or_parameter_is_an_error_with_its_line(right, wrong, words):
    done = subprocess.run(prepare(PIPELINE.replace(right, wrong)), capture_output=True, text=True)
    assert done.returncode == 2 and words in done.stderr, done.stderr
    assert not Path("project/diary").exists()

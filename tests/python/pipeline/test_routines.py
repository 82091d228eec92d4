"""Python callables in a pipeline, through the package's command."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.processes import run
from helpers.waiting import eventually

COMMAND = [sys.executable, "-m", "ringfeed"]
MODULE = """
import errno, os, signal, time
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

def die_once():
    if not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

def fickle(change):
    is_again = os.path.exists("died")
    for row in range(300):
        if row == 200:
            die_once()
        if is_again and change == "shorter" and row == 150:
            return
        print(row, file=open("asked", "w"))
        item = {"row": -1 if is_again and row == change else row, "x": np.arange(6).reshape(2, 3)}
        yield {"x": np.asfortranarray(item["x"]), "row": item["row"]} if is_again else item

class Gappy:
    row = -1

    def step(self):
        self.row += 1
        if self.row == 3:
            raise ValueError("damaged")
        if self.row == 6:
            die_once()
        if self.row == 9:
            raise StopIteration
        return {"row": self.row}

def ten():
    return ({"row": row} for row in range(10))

class Sum:
    def __init__(self, size=1):
        self.total, self.diary = np.zeros(size, int), open("diary", "a")

    def step(self, item):
        self.total[-1] += item["row"]
        if item["row"] == 6:
            die_once()
        return {"row": self.total[-1]}

class ChosenSum(Sum):
    saved_attributes = ["total"]

def failing(item, error):
    if item["row"] == 5:
        raise MemoryError() if error == "memory" else OSError(getattr(errno, error), "failed")
    return item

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


def run_chain(*routines):
    """Runs the routines one after another, and returns the process and the rows that came out."""
    routines = [*routines, 'type = "write", path = "-", columns = ["row"]']
    lines = ["[queues]", *(f"q{place} = {{}}" for place in range(1, len(routines))), "[components.all]"]
    for place, routine in enumerate(routines):
        ends = [f'input = "q{place}"'] * (place > 0) + [f'output = "q{place + 1}"'] * (
            routine != routines[-1]
        )
        lines.append(f"r{place} = {{ {', '.join([routine, *ends])} }}")
    done = subprocess.run(prepare("\n".join(lines)), capture_output=True, text=True, timeout=120)
    return done, [int(row) for row in done.stdout.split()[1:]]


@pytest.mark.parametrize(("change", "found_at"), [(0, 0), (9, 9), (70, 127), (199, 199), ("shorter", 149)])
def test_a_source_that_gives_other_items_after_a_crash_is_an_error(change, found_at):
    done, rows = run_chain(f'type = "mine:fickle", change = {change!r}, on_error = "skip"')
    assert done.returncode == 1 and "give it a parameter `start`" in done.stderr
    assert rows == list(range(200)) and int(Path("project/asked").read_text()) == found_at


def test_a_replay_is_compared_by_value():
    done, rows = run_chain('type = "mine:fickle", change = "none"')
    assert done.returncode == 0 and rows == list(range(300))


def test_an_item_that_was_skipped_costs_no_other_in_a_replay():
    done, rows = run_chain('type = "mine:Gappy", on_error = "skip"')
    assert rows == [0, 1, 2, 4, 5, 6, 7, 8] and done.stderr.count("skipping it") == 1


@pytest.mark.parametrize("routine", ['type = "mine:Sum"', 'type = "mine:ChosenSum", size = 50_000'])
def test_a_class_keeps_its_attributes_through_a_crash(routine):
    done, rows = run_chain('type = "mine:ten"', routine)
    assert "SIGKILL" in done.stderr and rows == [0, 1, 3, 6, 10, 15, 21, 28, 36, 45]


def test_a_class_that_has_changed_a_large_attribute_is_not_restarted_without_it():
    done, rows = run_chain('type = "mine:ten"', 'type = "mine:Sum", size = 50_000')
    assert done.returncode == 1 and "`total`" in done.stderr and "saved_attributes" in done.stderr
    assert rows == [0, 1, 3, 6, 10, 15]


@pytest.mark.parametrize("error", ["EIO", "EMFILE", "memory", "ENOENT"])
def test_only_a_damaged_or_missing_item_is_skipped(error):
    done, rows = run_chain(
        'type = "mine:ten"', f'type = "mine:failing", error = "{error}", on_error = "skip"'
    )
    expected = (0, [0, 1, 2, 3, 4, 6, 7, 8, 9]) if error == "ENOENT" else (1, [0, 1, 2, 3, 4])
    assert (done.returncode, rows) == expected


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

"""`ringfeed run` and `ringfeed ctl`, with the built-in routines."""

import contextlib
import csv
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets

from helpers.command import COMMAND, history, refusal, ringfeed, train
from helpers.network import read_to_end
from helpers.paths import ROOT
from helpers.pictures import photo_folder, put
from helpers.processes import is_alive
from helpers.waiting import eventually

LIVE = """[queues]
rows = { capacity = 8 }
paced = { capacity = 8 }

[components.source.read]
type = "read"
path = "x.npy"
output = "rows"

[components.middle.pace]
type = "pace"
rate = 500
input = "rows"
output = "paced"

[components.sink.write]
type = "write"
path = "out.csv"
input = "paced"
"""


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def rows(path="out.csv"):
    """Without a line that is being written."""
    return [int(line) for line in Path(path).read_text().split("\n")[1:-1]] if Path(path).exists() else []


def write(text, count=1_000_000):
    np.save("x.npy", np.zeros((count, 2), np.uint8))
    Path("pipeline.toml").write_text(text)
    return "pipeline.toml"


class Live:
    def __init__(self, start, text=LIVE):
        self.run = start(write(text), command="run")
        self.flows()

    def ctl(self, words, status=0):
        done = ringfeed("ctl", "--pid", self.run.owner.pid, *words.split(), status=status)
        return done.stderr if status else done.stdout

    def listed(self, kind, name):
        return next(entry for entry in json.loads(self.ctl("list --json"))[kind] if entry["name"] == name)

    def flows(self, path="out.csv"):
        before = len(rows(path))
        eventually(lambda: len(rows(path)) > before + 20)

    def interrupt(self):
        os.killpg(self.run.owner.pid, signal.SIGINT)
        return {routine["name"]: routine for routine in self.run.finish(130)["routines"]}


def test_the_example_scores_an_image_folder_as_predict_does():
    train(
        photo_folder("images", 150), "--epochs", 1, "--transform", "random-resized-crop=12,flip", out="model"
    )
    expected = list(csv.DictReader(ringfeed("predict", "model", "images").stdout.splitlines()))
    put("images/class-1/torn.jpg", b"\xff\xd8\xff")
    done = ringfeed("run", shutil.copy(ROOT / "examples/score_images.toml", "."))
    assert "torn.jpg failed: the JPEG image is damaged" in done.stderr
    found = table("predictions.csv")
    assert [row | {"probability": f"{np.float32(row['probability']):.6f}"} for row in found] == expected


def test_a_table_is_scored_row_by_row_in_two_shards():
    x, y = datasets.load_diabetes(return_X_y=True)
    np.savetxt(
        "data.csv", np.column_stack([x, y]), delimiter=",", header="a,b,c,d,e,f,g,h,i,j,target", comments=""
    )
    train("data.csv", "--epochs", 1, out="model")
    Path("score.toml").write_text("""\ufeff[queues.rows]\r
        [queues.scores]\r
        [components.all]\r
        even = { type = "read", path = "data.csv", shard = [0, 2], output = "rows" }
        odd = { type = "Read", path = "data.csv", run = "model", shard = [1, 2], output = ["rows"] }
        predict = { type = "predict", run = "model", input = "rows", output = "scores" }
        write = { type = "write", path = "-", input = "scores" }
    """)
    found = sorted(
        csv.DictReader(ringfeed("run", "score.toml").stdout.splitlines()), key=lambda row: int(row["row"])
    )
    assert [row["prediction"] for row in found] == ringfeed("predict", "model", "data.csv").stdout.split()[1:]
    assert [float(row["label"]) for row in found] == y.tolist()


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("out.csv", "./x.npy", "line 18: routine `sink.write`: it would overwrite the file of `source.read`"),
        ('"pace"', '"pause"', "line 11: routine `middle.pace`: there is no type `pause`"),
        ('"pace"', '"mine:pace"', "line 11: routine `middle.pace`: a Python callable needs"),
        ("rate =", "rat =", "line 12: routine `middle.pace`: there is no parameter `rat`"),
        ("500", '"fast"', "line 12: routine `middle.pace`: `rate`: invalid type"),
        ("500", "0", "line 10: routine `middle.pace`: the rate must be above zero"),
        ("rate = 500", "", "line 10: routine `middle.pace`: missing field `rate`"),
        ('input = "rows"', 'input = "row"', "line 13: routine `middle.pace`: there is no queue `row`"),
        ('input = "rows"', "", "line 10: routine `middle.pace`: it needs an `input`"),
        (
            'input = "paced"',
            'input = "rows"',
            "line 19: routine `sink.write`: `middle.pace` reads `rows` too",
        ),
        ('output = "paced"', 'output = "rows"', "line 14: routine `middle.pace`: its items would come back"),
        ('output = "paced"', "", "line 3: no routine writes to the queue `paced`"),
        ("rows = { capacity = 8", "rows = { capacity = 0", "line 2: the capacity must be 1 to"),
        ("rows = { capacity", "rows = { size", "line 2"),
        ("[queues]", "version = 2\n[queues]", "needs a newer ringfeed"),
    ],
)
def test_a_mistake_is_an_error_with_its_line_before_anything_starts(right, wrong, words):
    message = refusal("run", write(LIVE.replace(right, wrong), 9))
    assert "pipeline.toml: " in message and words in message, message
    assert not Path("out.csv").exists()


def test_a_source_that_cannot_be_opened_ends_the_pipeline_and_leaves_an_older_file():
    Path("out.csv").write_text("mine")
    assert "typo.npy" in ringfeed("run", write(LIVE.replace("x.npy", "typo.npy"), 9), status=1).stderr
    assert Path("out.csv").read_text() == "mine"


def test_components_stop_and_start_and_ctrl_c_finishes_what_was_read(start):
    live = Live(start)
    for name in ("sink", "middle", "source"):
        pid = live.listed("components", name)["pid"]
        live.ctl(f"stop {name}")
        assert not is_alive(pid)
        eventually(lambda: live.listed("queues", "paced")["depth"] == 8)
    assert live.ctl("list").count("stopped") == 3
    live.ctl("set sink.write path=nowhere/out.csv")
    assert "no folder nowhere" in live.ctl("start sink", status=2)
    live.ctl("remove sink.write")
    live.ctl("add sink.write write path=out.csv input=paced")
    for name in ("source", "middle", "sink"):
        live.ctl(f"start {name}")
    live.flows()
    eventually(lambda: Path("run/metrics.jsonl").read_text())
    routines = live.interrupt()
    assert rows() == list(range(routines["source.read"]["steps"]))
    assert routines["sink.write"]["latency_seconds"][0] > 0.005 > routines["sink.write"]["step_seconds"][0]
    names = {"depth/rows", "step_seconds/middle.pace", "latency_seconds/sink.write"}
    assert names <= {name for line in history() for name in line}


def test_routines_and_queues_change_live_and_the_export_runs_again(start):
    live = Live(start)
    for words, problem in [
        ("set middle.pace rat=1", "no parameter `rat`"),
        ("set source.read path=typo.npy", "typo.npy"),
        ("add sink.more read path=typo.npy output=rows", "typo.npy"),
        ("add sink.more write path=a.csv input=rows", "one reader"),
        ("remove-queue rows", "uses the queue"),
        ("stop nobody", "no component `nobody`"),
    ]:
        assert problem in live.ctl(words, status=2)
    live.ctl("set middle.pace rate=2000")
    live.ctl("add-queue spare when_full=drop-oldest")
    live.ctl("remove-queue spare")
    live.ctl("remove middle.pace")
    assert "stay = true" in live.ctl("export")
    live.ctl("add-queue batches capacity=2")
    live.ctl("add middle.pace pace rate=300 input=batches output=paced")
    live.ctl("add source.batch batch size=5 max_wait=1 input=rows output=batches")
    live.flows()
    live.ctl("set source.batch size=3")
    live.ctl("set sink.write path=second.csv")
    live.flows("second.csv")
    Path("elsewhere").mkdir()
    Path("elsewhere/again.toml").write_text(live.ctl("export"))
    count = live.interrupt()["source.read"]["steps"]
    assert rows() + rows("second.csv") == list(range(count))

    write("", 10)
    report = json.loads(ringfeed("run", "again.toml", "--json", cwd="elsewhere").stdout)
    assert rows("second.csv") == list(range(10)) and report["routines"][1]["steps"] == 4


def test_with_stay_a_failed_component_can_be_mended_and_loses_nothing(start):
    live = Live(start, f"stay = true\n{LIVE}")
    live.ctl("set sink.write path=/dev/full")
    assert "No space left" in eventually(lambda: live.listed("components", "sink")["failure"])
    live.ctl("set sink.write path=second.csv")
    live.ctl("start sink")
    live.flows("second.csv")
    count = live.interrupt()["source.read"]["steps"]
    assert rows() + rows("second.csv") == list(range(count))


def test_a_component_is_replaced_although_the_supervisor_was_suspended(start):
    live = Live(start)
    processes = live.run.processes()
    os.kill(processes["rf:supervisor"], signal.SIGSTOP)
    os.kill(processes["rf:source"], signal.SIGKILL)
    live.flows()
    live.interrupt()
    assert rows() == list(range(len(rows())))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_no_answer(start):
    live = Live(start)

    def answer(user):
        with socket.socket(socket.AF_UNIX) as link:
            os.seteuid(user)
            try:
                link.connect(f"\0ringfeed.pipeline.0.{live.run.owner.pid}")
            finally:
                os.seteuid(0)
            try:
                link.sendall(b'"Export"')
                link.shutdown(socket.SHUT_WR)
                return link.recv(99)
            except OSError:
                return b""

    assert b"Ok" in answer(0) and answer(65534) == b""


def test_silent_callers_are_dropped_and_keep_nobody_waiting(start):
    live = Live(start)

    def connect():
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(30)
        link.connect(f"\0ringfeed.pipeline.{os.geteuid()}.{live.run.owner.pid}")
        return link

    with contextlib.ExitStack() as stack:
        # Served in turn, these would take two minutes.
        silent, caller = [connect() for _ in range(60)], connect()
        caller.sendall(b'"Export"'), caller.shutdown(socket.SHUT_WR)
        assert "components.middle" in json.loads(read_to_end(caller))["Ok"]
        assert {read_to_end(link) for link in silent} == {b""}


def test_killing_the_owner_leaves_nothing(start):
    live = Live(start)
    processes = live.run.processes().values()
    live.run.owner.kill()
    eventually(lambda: not any(map(is_alive, processes)))
    assert subprocess.run([COMMAND, "ctl", "--pid", str(live.run.owner.pid), "list"]).returncode == 1

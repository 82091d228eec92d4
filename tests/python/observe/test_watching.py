"""The verdict with a delay in each stage in turn, and sinks."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torchvision
from torch.utils.data import Subset

import ringfeed
from helpers.command import COMMAND, history, metrics, top, verdict
from helpers.pictures import photo_folder
from helpers.processes import forked, run, started
from helpers.waiting import eventually

PROGRAM = """
    import gymnasium

    def delayed(stage, value=None):
        # On a busy machine, any other stage may wait some ten milliseconds for a core.
        if stage == "{stage}":
            time.sleep(0.1)
        return value

    def make():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformReward(env, lambda reward: delayed("environment", reward))

    data = Made(10**6, lambda index: delayed("reading", index))
    loader = ringfeed.DataLoader(data, 2, num_workers=2, collate_fn=lambda batch: delayed("transform", batch))
    envs = ringfeed.VectorEnv([make] * 2)
    logger = ringfeed.Logger("logs", sinks=[lambda *_: delayed("logger")])
    envs.reset()
    for step, batch in enumerate(loader):
        envs.step([0, 0])
        delayed("learner")
        logger.scalar("train/loss", 0.25, step)
        if step == 0:
            print("running")
"""


@pytest.mark.parametrize(
    ("stage", "option"),
    [
        ("reading", "num_workers"),
        ("transform", "collate_fn"),
        ("environment", "num_workers"),
        ("learner", "model"),
        ("logger", "sink"),
    ],
)
def test_the_verdict_names_the_stage_that_is_delayed(stage, option):
    with forked(PROGRAM.replace("{stage}", stage)) as program:
        assert program.stdout.readline() == "running\n"
        assert option in verdict(program.pid, stage)["advice"]
        view = top("logs")
        assert (view["pid"], view["loss"], view["unit"]) == (program.pid, 0.25, "batches")
        assert {"prefetch-1", "env-0", "logger"} <= {process["role"] for process in view["processes"]}


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        ("reading", "Made(10**6, slow)"),
        ("transform", "range(10**6), collate_fn=slow"),
        ("sampler", "range(9), sampler=map(slow, [0] * 10**6), num_workers=1"),
        ("start-up", "range(20), num_workers=2, worker_init_fn=lambda _: time.sleep(0.3)"),
    ],
)
def test_the_verdict_covers_the_trainers_own_part_of_loading(stage, options):
    source = f"""
        slow = lambda value: time.sleep(0.01) or value
        loader = ringfeed.DataLoader({options})
        print("running")
        while True:
            list(loader)
    """
    with forked(source) as program:
        program.stdout.readline()
        assert verdict(program.pid, stage)


def test_epochs_that_fall_between_two_looks_are_counted():
    source = """
        loader = ringfeed.DataLoader(range(7), num_workers=1)
        for _ in range(30):
            list(loader)
        batches = iter(loader)
        print(next(batches))
        time.sleep(60)
    """
    with started(source) as program:
        program.stdout.readline()
        assert top(program.pid)["count"] == 211


def test_top_traces_a_loader_whose_workers_last_one_epoch():
    source = """
        loader = ringfeed.DataLoader(Made(20, lambda index: time.sleep(0.01) or index), num_workers=2)
        while not os.path.exists("enough"):
            print(len(list(loader)))
    """

    def has_enough():
        # An epoch is traced only from the moment that it is found, which is late on a busy machine.
        text = Path("trace.json").read_text() if Path("trace.json").exists() else ""
        lengths = re.findall(r'"name":"reading".*"dur":([\d.]+)}', text)
        return text.count('"prefetch-0"') > 5 and sum(float(length) > 10_000 for length in lengths) > 10

    with started(source) as program:
        program.stdout.readline()
        assert verdict(program.pid, "reading")
        with subprocess.Popen([COMMAND, "top", str(program.pid), "--trace", "trace.json"]) as tracer:
            eventually(has_enough)
            Path("enough").touch()
    events = json.loads(Path("trace.json").read_text())
    # An epoch takes over the three tracks of an earlier one, as soon as that one's processes have ended.
    epochs = Path("trace.json").read_text().count('"prefetch-0"')
    assert tracer.returncode == 0 and len({event.get("tid", 1) for event in events}) < 3 * epochs
    assert sum(event["name"] == "reading" and event["dur"] > 10_000 for event in events) > 10


def test_a_loggers_sinks_get_every_line_and_one_that_fails_only_warns():
    lines = []
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:  # noqa: SIM117
        with ringfeed.Logger("logs", sinks=[lambda *_: 1 / 0, lambda *line: lines.append(line)]) as logger:
            for step in range(3000):
                logger.scalars({"a": step, "b": 0.5}, step)
            logger.flush()
            assert len(lines) == 3000
            logger.scalar("a", 1, 3000)
    assert (
        lines == [*(({"a": step, "b": 0.5}, step) for step in range(3000)), ({"a": 1}, 3000)]
        and len(caught) == 1
    )


SINKS = """
import json, time
import numpy  # It starts threads, as real clients do.

class Recorder:
    def __init__(self):
        self.lines = []

    def __call__(self, values, step):
        time.sleep(0.01)
        self.lines.append(values | {"step": step})

    def finish(self):
        json.dump(self.lines, open("lines.json", "w"))

file = open("steps.txt", "w")
file.write("steps\\n")

def writing(values, step):
    print(step, file=file)

def failing(values, step):
    raise OSError("offline")
"""


@pytest.mark.parametrize("command", ["train --epochs 5 --log-every 1", "rl --max-steps 5000"])
def test_the_commands_take_python_sinks_and_wait_for_them(command):
    Path("mine.py").write_text(SINKS)
    flags = ["--sink", "mine:failing", "--sink", "mine:Recorder", "--sink", "mine:writing", "--out", "run"]
    assert (
        run([sys.executable, "-m", "ringfeed", *command.split(), *flags]).stderr.count("a sink failed") == 1
    )
    expected = [
        {key: value for key, value in line.items() if key not in ("time", "version")} for line in metrics()
    ]
    assert json.loads(Path("lines.json").read_text()) == expected and history()
    assert Path("steps.txt").read_text().split() == ["steps", *(str(line["step"]) for line in expected)]


def test_a_slow_sink_is_the_commands_verdict():
    Path("mine.py").write_text(SINKS)
    flags = "train --epochs 1000000 --log-every 1 --hidden none --sink mine:Recorder --out run"
    with subprocess.Popen(
        [sys.executable, "-m", "ringfeed", *flags.split()], stderr=subprocess.DEVNULL
    ) as program:
        try:
            assert "--log-every" in verdict(program.pid, "logger")["advice"]
        finally:
            program.kill()


@pytest.mark.parametrize("persists", [False, True])
def test_persistent_workers_are_recommended_only_to_a_loader_without_them(persists):
    source = f"""
        options = dict(num_workers=1, worker_init_fn=lambda _: time.sleep(600), persistent_workers={persists})
        batches = iter(ringfeed.DataLoader(range(20), **options))
        print("running")
        next(batches)
    """
    with forked(source) as program:
        program.stdout.readline()
        assert ("persistent_workers" in verdict(program.pid, "start-up")["advice"]) != persists


def test_a_loader_is_open_only_to_the_remedies_that_it_lacks():
    def remedies(dataset, **options):
        return iter(ringfeed.DataLoader(dataset, **options))._remedies

    photos = photo_folder(count=3)
    native = ringfeed.ImageFolder(photos, ringfeed.transforms.Resize(4))
    assert remedies(native) == remedies(Subset(native, [0])) == remedies(range(9), batch_size=None) == []
    assert remedies(ringfeed.ImageFolder(photos, repr)) == ["native_transforms"]
    theirs = torchvision.datasets.ImageFolder(photos, torchvision.transforms.ToTensor())
    assert remedies(Subset(theirs, [0])) == ["compile"]
    assert remedies(ringfeed.compile(theirs)) == []
    assert remedies(range(9), collate_fn=list) == ["collate"]

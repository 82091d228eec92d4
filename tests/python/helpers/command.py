"""Runs the real command, and reads what it leaves."""

import contextlib
import csv
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers.paths import ROOT
from helpers.processes import descendants
from helpers.waiting import eventually

COMMAND = os.environ.get("RINGFEED", str(ROOT / "target" / "debug" / "ringfeed"))


def ringfeed(*arguments, status=0, **options):
    done = subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == status, done.stderr
    assert "panicked" not in done.stderr
    return done


def train(*arguments, out="run"):
    """Trains to the end, and returns the summary."""
    return json.loads(ringfeed("train", *arguments, "--out", out, "--json").stdout)


def refusal(*arguments):
    """The message for bad usage or input."""
    return ringfeed(*arguments, status=2).stderr


def predictions(*arguments):
    return list(csv.DictReader(ringfeed("predict", *arguments).stdout.splitlines(keepends=True)))


def top(run):
    return json.loads(ringfeed("top", run, "--json").stdout)


def verdict(pid, stage):
    """Waits until `top` names that stage twice in a row, and returns the verdict."""
    verdicts = []

    def has_settled():
        done = subprocess.run([COMMAND, "top", str(pid), "--json"], capture_output=True, text=True)
        verdicts.append(json.loads(done.stdout or "{}").get("verdict") or {"stage": done.stderr})
        assert len(verdicts) < 30, verdicts
        return [found["stage"] for found in verdicts[-2:]] == [stage] * 2

    eventually(has_settled, limit=120)
    return verdicts[-1]


def model_bytes(folder="run"):
    return Path(folder, "model.safetensors").read_bytes()


def weights(folder="run"):
    return load_file(Path(folder, "model.safetensors"))


def metadata(folder="run"):
    with safe_open(Path(folder, "model.safetensors"), "numpy") as file:
        return json.loads(file.metadata()["ringfeed"])["model"]


def forward(x, folder="run"):
    """What the documented file format says the model computes."""
    tensors, scaling = weights(folder), metadata(folder)["scaling"]
    x = x.reshape(len(x), -1)
    if scaling == "divide_by_255":
        x = x / 255
    else:
        x = (x - scaling["standardize"]["mean"]) / scaling["standardize"]["std"]
    for layer in range(len(tensors) // 2):
        x = np.maximum(x, 0) if layer else x
        x = x @ tensors[f"layers.{layer}.weight"].T + tensors[f"layers.{layer}.bias"]
    return x


def metrics(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def last_logged(folder="run"):
    """The last whole line of the metrics, which may be in the middle of being written."""
    lines = Path(folder, "metrics.jsonl").read_text().split("\n")[:-1]
    return json.loads(lines[-1]) if lines else {"step": 0}


def history(folder="run"):
    """The metrics without their timings, after checking them against TensorBoard's reader."""
    lines = metrics(folder)
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    assert set(events.Tags()["scalars"]) == {key for line in lines for key in line} - {
        "step",
        "time",
        "version",
    }
    for tag in events.Tags()["scalars"]:
        expected = [(line["step"], np.float32(line[tag])) for line in lines if tag in line]
        assert [(event.step, event.value) for event in events.Scalars(tag)] == expected
    return [
        {key: value for key, value in line.items() if not key.startswith(("time", "seconds"))}
        for line in lines
    ]


def checkpoints(folder="run"):
    return sorted(Path(folder, "checkpoints").glob("step-*.safetensors"))


class Run:
    """A run in the background, in a process group of its own as a shell would put it."""

    def __init__(self, *arguments, out="run", prefix=(), command="train"):
        flags = [] if command == "serve" else ["--out", str(out), "--json"]
        command = [*prefix, COMMAND, command, *map(str, arguments), *flags]
        self.folder, self.errors = Path(str(out)), Path(f"{out}.stderr")
        with self.errors.open("w") as errors:
            self.owner = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, process_group=0)

    def processes(self):
        """The live descendants' ids by role, such as `rf:logger`."""
        if self.owner.poll() is not None:
            return {}
        return {name: pid for pid, name in reversed(descendants(self.owner.pid).items())}

    def reaches_step(self, step):
        """Waits for that step or for the end."""

        def is_there():
            return "rf:logger" in self.processes() and last_logged(self.folder)["step"] >= step

        eventually(lambda: self.owner.poll() is not None or is_there())
        return self.owner.poll() is None

    def wait_for_step(self, step):
        assert self.reaches_step(step), self.errors.read_text()
        return self

    def send(self, pid, number):
        """Returns whether the process was still there."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            return True
        return False

    def finish(self, status=0):
        """Waits for the end, and returns the summary if there is one."""
        output, _ = self.owner.communicate(timeout=120)
        assert self.owner.returncode == status, self.errors.read_text()
        return json.loads(output) if output else None

    def close(self):
        self.owner.send_signal(signal.SIGKILL)
        self.owner.communicate()

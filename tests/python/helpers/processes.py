"""Starts scripts, and finds ringfeed's processes. It imports neither PyTorch nor ringfeed."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from helpers.paths import TESTS
from helpers.waiting import eventually

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Ray reads these as it is imported. Only the tests that `bin/offline` runs may start it.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# PyTorch's and NumPy's idle threads sleep, where they would spin on the cores that other tests need.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}
# Each test has a cache of its own, in its scratch folder.
os.environ["RINGFEED_CACHE"] = ".cache"
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}


# Garbage collections find nothing while modules are imported, and would take a quarter of that time.
# Frozen, the modules are spared the later ones too, such as those at exit.
PRELUDE = """\
import ctypes, gc, os, random, resource, signal, subprocess, sys, time
from pathlib import Path
gc.disable()
import numpy as np, ringfeed
from helpers.faults import *
from helpers.processes import *
{}
gc.freeze()
gc.enable()
"""
TORCH = "import torch\nfrom helpers.loaders import *"


def role():
    return Path("/proc/self/comm").read_text().strip()


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] not in "ZX"
    return False


def descendants(pid):
    """The names of the live processes below `pid`, by id, with parents before their children."""
    found, parents = {}, [pid]
    for parent in parents:
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with contextlib.suppress(OSError):
                    parents += map(int, Path(f"/proc/{parent}/task/{thread}/children").read_text().split())
            if parent != pid and is_alive(parent):
                found[parent] = Path(f"/proc/{parent}/comm").read_text().strip()
    return found


def live_processes(pid=None):
    """The live processes of ringfeed below `pid`, or below this process."""
    found = []
    for child, name in descendants(pid or os.getpid()).items():
        if name.startswith("rf:"):
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(child))
    return found


def processes_end():
    """A loader waits only briefly for its workers to end, so on a busy machine they may still be there."""
    return eventually(lambda: not live_processes(), limit=20)


def process_named(name, pid=None):
    for child, found in descendants(pid or os.getpid()).items():
        if found == name:
            with contextlib.suppress(psutil.NoSuchProcess):
                return psutil.Process(child)
    return None


def slot_bytes():
    """The memory of the slots that this process has open."""
    total = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "ringfeed-slot" in os.readlink(descriptor):
                total += 512 * descriptor.stat().st_blocks
    return total


def script(source, with_torch=True):
    """Writes `source` after the usual imports, and returns the command that runs it."""
    Path("script.py").write_text(PRELUDE.format(TORCH if with_torch else "") + textwrap.dedent(source))
    return [sys.executable, "-u", "script.py"]


def run(command, **options):
    options = {"env": ENVIRONMENT} | options
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(source, with_torch=True):
    """A script in the background, in a process group of its own as a shell would put it."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = script(source, with_torch)
    with subprocess.Popen(command, text=True, env=ENVIRONMENT, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def forked(source):
    """A script in a fork of this process, which spares it the seconds that importing PyTorch takes.

    It suits a script that needs no signals, no exit of its own and no fresh interpreter.
    """

    def main():
        with open(writer, "w", buffering=1) as sys.stdout:
            exec(PRELUDE.format(TORCH) + textwrap.dedent(source), {})

    reader, writer = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    os.close(writer)
    try:
        with open(reader) as process.stdout:
            yield process
    finally:
        process.kill()
        process.join()

"""Starts scripts, and finds ringfeed's processes. It imports neither PyTorch nor ringfeed."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from helpers.paths import TESTS
from helpers.waiting import eventually

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])}


def role():
    return Path("/proc/self/comm").read_text().strip()


def live_processes(pid=None):
    """The live processes of ringfeed below `pid`."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("rf:") and child.status() != psutil.STATUS_ZOMBIE:
                found.append(child)
    return found


def processes_end():
    """A loader waits only briefly for its workers to end, so on a busy machine they may still be there."""
    return eventually(lambda: not live_processes(), limit=20)


def process_named(name, pid=None):
    return next((process for process in live_processes(pid) if process.name() == name), None)


def script(source):
    prelude = "import os, signal, sys, time\nimport numpy as np, torch, ringfeed\n"
    prelude += "from helpers.loaders import *\nfrom helpers.processes import *\n"
    Path("script.py").write_text(prelude + textwrap.dedent(source))
    return [sys.executable, "-u", "script.py"]


def run(command, **options):
    options = {"env": ENVIRONMENT} | options
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(source):
    """A script in the background, in a process group of its own as a shell would put it."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(script(source), text=True, env=ENVIRONMENT, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()

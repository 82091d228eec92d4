import gc
import os
import signal
import subprocess
import sys

import pytest

from helpers.paths import ROOT
from helpers.processes import live_processes
from helpers.waiting import eventually

# Under `nohup` or in a script's background these are ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Garbage collections find nothing while modules are imported, and would take a quarter of that time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def built():
    """Builds the command if a collected test file uses it, unless `RINGFEED` names a build."""
    if "helpers.command" in sys.modules and "RINGFEED" not in os.environ:
        subprocess.run([ROOT / "bin/build", "--quiet"], check=True)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def leaves_no_process(in_scratch_folder):
    yield
    # Exceptions that a test has caught keep iterators alive, in cycles.
    if live_processes():
        gc.collect(generation=1)
    eventually(lambda: not live_processes() or (gc.collect() and False), limit=20)


@pytest.fixture
def on_one_core():
    """Processes that take turns spin on a second core while they wait, which triples their processor time."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [sorted(cores)[os.getpid() % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def start():
    """Starts `ringfeed train` in the background, and kills what is left of it afterwards."""
    from helpers.command import Run

    runs = []

    def start(*arguments, **options):
        runs.append(Run(*arguments, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture(scope="session")
def fashion():
    folder = ROOT / "target" / "fashion-mnist"
    if not folder.exists():
        assert "CI" not in os.environ
        pytest.skip("bin/setup has not fetched Fashion-MNIST")
    return folder

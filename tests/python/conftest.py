import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from helpers.cheap_forks import tidy_heap
from helpers.paths import ROOT
from helpers.processes import live_processes
from helpers.waiting import eventually

# Under `nohup` or in a script's background these are ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# PyTorch's and Gymnasium's workers get functions that cannot be pickled, as Python 3.14's default needs.
multiprocessing.set_start_method("fork")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Garbage collections find nothing while modules are imported, and would take a quarter of that time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes tens of seconds, and so starts early")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deals the long tests to the front of each process's share, so that no process ends long after the rest.

    xdist gives each process one stretch of the list, and an idle process steals from the end of another's.
    """
    processes = getattr(config, "workerinput", {}).get("workercount")
    if not processes:
        return
    long = [item for item in items if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    for process in range(processes):
        # The stretches' lengths are rounded down, so they start here at the latest.
        start = process * len(items) // processes
        rest[start:start] = long[process::processes]
    items[:] = rest


def pytest_unconfigure():
    # Some libraries would report their frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def built():
    """Builds the command if a collected test file uses it, unless `RINGFEED` names a build."""
    if "helpers.command" in sys.modules and "RINGFEED" not in os.environ:
        subprocess.run([ROOT / "bin/build", "--quiet"], check=True)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def forks_cheaply():
    tidy_heap()


@pytest.fixture(autouse=True)
def leaves_no_process(in_scratch_folder):
    def have_ended():
        if not live_processes():
            return True
        # A loader that has looked for a frozen file object has frozen the test's own objects afterwards.
        if time.monotonic() > thaw_at:
            gc.unfreeze()
        # Exceptions that a test has caught keep iterators alive, in cycles.
        gc.collect()
        return False

    yield
    thaw_at = time.monotonic() + 3
    eventually(have_ended, limit=20)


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

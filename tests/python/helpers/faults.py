"""Ways for a sample or a worker to go wrong."""

import contextlib
import ctypes
import os
import resource
import signal
import time
from pathlib import Path


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    time.sleep(600)


def fail():
    raise KeyError("no label")


def failing(action, bad=(237,), make=int):
    def sample_code(index):
        if index in bad:
            action()
        return make(index)

    return sample_code


def first_time(name):
    """True once, in whichever process asks first."""
    with contextlib.suppress(FileExistsError):
        Path(str(name)).touch(exist_ok=False)
        return True
    return False


def kill_workers(loader):
    for worker in loader.stats().workers:
        os.kill(worker.pid, signal.SIGKILL)

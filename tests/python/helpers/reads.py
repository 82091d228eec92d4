"""Data sets that are slow enough for the loader's measures against stalls, and a log of what they read."""

import os
import time
from pathlib import Path

from helpers.waiting import eventually


def log_read(index):
    with open("reads", "a") as log:
        log.write(f"{index} {os.getpid()}\n")


def reads():
    """The index and the process of each read so far."""
    lines = Path("reads").read_text().split("\n")[:-1] if Path("reads").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def wait_for_reads(indices):
    eventually(lambda: set(indices) <= {index for index, _ in reads()})


class Slow:
    """Each sample takes a few milliseconds, and is logged."""

    def __init__(self, length, make=int, seconds=0.004):
        self.length, self.make, self.seconds = length, make, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        sample = self.make(index)
        log_read(index)
        return sample

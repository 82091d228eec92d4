"""Kills and suspends a program's processes at random."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil

from helpers.processes import ENVIRONMENT, is_alive, live_processes
from helpers.waiting import eventually

FAULTS = int(os.environ.get("RINGFEED_CHAOS_FAULTS", 20))
SEED = int(os.environ.get("RINGFEED_CHAOS_SEED", 0))


def holdings(pid):
    """The descriptors, the mappings and the bytes of private memory of a process."""
    process = psutil.Process(pid)
    memory = process.memory_info()
    return process.num_fds(), Path(f"/proc/{pid}/maps").read_bytes().count(b"\n"), memory.rss - memory.shared


def assert_flat(samples, slack):
    """No figure stays above what it reached in the first half, by more than its `slack`."""
    half, last = samples[: len(samples) // 2], samples[-len(samples) // 4 :]
    for place, most in enumerate(slack):
        assert min(own[place] for own in last) <= max(own[place] for own in half) + most, samples


@contextlib.contextmanager
def with_random_faults(command, progress, status=0, root=None):
    """Runs `command`, harms it, and then lets the caller end it. Its work changes the file `progress`.

    The victims are ringfeed's processes below the command, or below the process `root`.
    """
    with Path("stderr").open("w") as errors:
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, env=ENVIRONMENT
        )
    chance, tally, victims, held = random.Random(SEED), collections.Counter(), set(), []

    def has_worked(since):
        assert process.poll() is None, Path("stderr").read_text()[-3000:]
        return Path(progress).exists() and Path(progress).stat().st_mtime > since

    def candidates():
        assert process.poll() is None, Path("stderr").read_text()[-3000:]
        return live_processes(root or process.pid)

    try:
        while tally.total() < FAULTS:
            if tally.total() % 10 == 0:
                eventually(lambda since=time.time(): has_worked(since), limit=120)  # noqa: B008
            if tally.total() >= 50 * (len(held) + 1):
                held.append(holdings(process.pid))
            time.sleep(chance.choice([0, 0.002, 0.01, 0.04]) * chance.random())
            with contextlib.suppress(psutil.NoSuchProcess):
                victim = chance.choice(eventually(candidates))
                # A killed supervisor ends the run, which other tests cover. One in fifty stays suspended.
                fault = chance.choices(["kill", "pause", "suspend"], [35, 14, 1])[0]
                fault = "suspend" if victim.name() == "rf:supervisor" and fault == "kill" else fault
                victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
                tally[fault] += 1
                victims.add(victim)
                if fault == "pause":
                    time.sleep(0.03 * chance.random())
                    victim.resume()
        eventually(lambda since=time.time(): has_worked(since))  # noqa: B008
        victims.update(live_processes(root or process.pid))
        yield process
        assert process.wait(timeout=120) == status, Path("stderr").read_text()[-3000:]
        # A long run's ids come round again, which `is_running` sees through.
        eventually(lambda: not any(own.is_running() and is_alive(own.pid) for own in victims), limit=10)
        # Only a long run has enough figures to tell a leak from growth at the start.
        if len(held) >= 20:
            assert_flat(held, (4, 16, 8 << 20))
        print(dict(tally), held[:: max(1, len(held) // 10)])
    finally:
        process.kill()
        process.wait()

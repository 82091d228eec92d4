"""Starts a pool's workers, and gives each the surroundings that a process of multiprocessing has."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker, util
from multiprocessing.context import ForkProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

from ._native import LAST_WORDS, Pool, Station, relay

# Terminals and Slurm send these to every process, and they are the trainer's to handle.
_TRAINERS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def warn(message: str) -> None:
    """Each event is shown, even if Python has shown the same words before."""
    warnings.warn_explicit(f"ringfeed: {message}", RuntimeWarning, "<ringfeed>", 0, module="ringfeed")


class Occupation(Protocol):
    """What workers do. It is made before the fork, from a function that returns their plan."""

    def __init__(self, plan: Callable[[], Any]) -> None: ...

    def serve(self, station: Station, last_words: str | None) -> None: ...


def start(pool: Pool, kind: type[Occupation], plan: Any, method: str | None) -> Any:
    """Returns the relay's process, if the start method needs one."""
    method = method or multiprocessing.get_start_method(allow_none=True)
    if method not in (None, "fork"):
        return _start_relay(pool, kind, plan, method)
    # Otherwise each worker would print the buffered text again.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError, OSError):
            stream.flush()
    life = _Life(len(pool.pids()), kind(lambda: plan))
    try:
        pool.fork(life)
    finally:
        life.close()
    return None


class _Life:
    """Made just before the supervisor is forked, so all workers and their replacements share it."""

    def __init__(self, workers: int, occupation: Occupation) -> None:
        self._occupation = occupation
        # Where each worker's Python stack goes as it dies.
        self._stacks = [os.memfd_create("ringfeed-stack") for _ in range(workers)]

    def close(self) -> None:
        for stack in self._stacks:
            os.close(stack)

    def __call__(self, station: Station) -> None:
        # The trainer's garbage is not this process's to finalise, and scanning it would copy its pages.
        gc.freeze()
        # This renews the queues, locks and proxies that user code holds, as multiprocessing does.
        process = ForkProcess(
            target=self._serve, args=(station,), name=f"worker-{station.lane}", daemon=False
        )
        status = process._bootstrap()  # type: ignore[attr-defined]
        util._exit_function()  # type: ignore[attr-defined]
        if status:
            os._exit(status)

    def _serve(self, station: Station) -> None:
        file = self._stacks[station.lane]
        lines = os.pread(file, 1 << 16, 0).decode(errors="replace").splitlines()
        os.ftruncate(file, 0)
        os.lseek(file, 0, os.SEEK_SET)
        # If it is on already, enabling would not put back a handler that a library has replaced.
        faulthandler.disable()
        faulthandler.enable(file, all_threads=False)
        faulthandler.register(LAST_WORDS, file, all_threads=False, chain=True)
        # Below this file's first frame lies only the trainer's stack as it was at the fork.
        end = next((number for number, line in enumerate(lines) if __file__ in line), len(lines))
        last_words = "\n".join(line for line in lines[:end] if line.startswith(("Stack", "  File")))
        self._occupation.serve(station, last_words or None)


class _Sealed:
    """Arrives as a pickle that is still unopened, so that CUDA, say, is first used after the last fork.

    Locks and shared tensors can be pickled only while a process is being started, hence the detour.
    """

    def __init__(self, plan: Any) -> None:
        self._plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(ForkingPickler.dumps(self._plan)),)


def _start_relay(pool: Pool, kind: type[Occupation], plan: Any, method: str) -> Any:
    context: Any = multiprocessing.get_context(method)
    arguments = (bytes(pool.plan()), len(pool.pids()), kind, _Sealed(plan))
    process = context.Process(target=_relay, args=arguments, name="relay", daemon=True)
    resource_tracker.ensure_running()
    # A spawned process inherits the mask, which shields its slow start. A fork server must not inherit it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINERS_SIGNALS if method == "spawn" else ())
    try:
        process.start()
        pool.adopt(process.pid)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _relay(address: bytes, workers: int, kind: type[Occupation], plan: bytes) -> None:
    for number in _TRAINERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    relay(address, _Life(workers, kind(lambda: pickle.loads(plan))))

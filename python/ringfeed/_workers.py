"""Starts and ends a loader's worker processes."""

import multiprocessing
import pickle
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing import resource_tracker, util
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ._native import Fatality, Parcel, Pool, relay
from ._recipe import Launch
from ._stats import Meter
from ._worker import Life

Ready = dict[int, Parcel | Fatality | Exception]

# Terminals and Slurm send these to every process, and they are the trainer's to handle.
_TRAINERS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def warn(message: str) -> None:
    """Each event is shown, even if Python has shown the same words before."""
    warnings.warn_explicit(f"ringfeed: {message}", RuntimeWarning, "<ringfeed>", 0, module="ringfeed")


class Workers:
    """They end when this is closed or dropped, and at exit."""

    def __init__(self, launch: Launch, context: Any, window: int, timeout: float, meter: Meter) -> None:
        self.pool = Pool(launch.recipe.workers, window, timeout)
        self.seeds, self.timeout = launch.seeds, timeout
        relays: list[Any] = []
        # Unlike atexit's, this runs before multiprocessing waits for its children at exit.
        self.close = util.Finalize(self, _close, (self.pool, relays, meter), exitpriority=10)
        method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
        if method in (None, "fork"):
            _fork(self.pool, launch)
        else:
            relays.append(_start_relay(self.pool, launch, method))
            self.pool.adopt(relays[0].pid)
        meter.pool = self.pool

    def collect(self, ready: Ready, should_wait: bool) -> None:
        while notice := self.pool.collect(ready, should_wait):
            warn(notice)
            should_wait = False


def _close(pool: Pool, relays: list[Any], meter: Meter) -> None:
    meter.part_with(pool)
    pool.close()
    for process in relays:
        process.join(0)


def _fork(pool: Pool, launch: Launch) -> None:
    # Otherwise each worker would print the buffered text again.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError, OSError):
            stream.flush()
    life = Life(launch.recipe.workers, lambda: launch)
    try:
        pool.fork(life)
    finally:
        life.close()


class _Sealed:
    """Arrives as a pickle that is still unopened, so that CUDA, say, is first used after the last fork.

    Locks and shared tensors can be pickled only while a process is being started, hence the detour.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(ForkingPickler.dumps(self._launch)),)


def _start_relay(pool: Pool, launch: Launch, method: str) -> Any:
    context: Any = multiprocessing.get_context(method)
    arguments = (bytes(pool.plan()), launch.recipe.workers, _Sealed(launch))
    process = context.Process(target=_relay, args=arguments, name="relay", daemon=True)
    resource_tracker.ensure_running()
    # A spawned process inherits the mask, which shields its slow start. A fork server must not inherit it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINERS_SIGNALS if method == "spawn" else ())
    try:
        process.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _relay(plan: bytes, workers: int, launch: bytes) -> None:
    for number in _TRAINERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    relay(plan, Life(workers, lambda: pickle.loads(launch)))

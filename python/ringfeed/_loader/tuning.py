"""The number of workers under `num_workers="auto"`.

Workers are added while the loop waits and all of them are busy, up to the number that would keep the cores
full. If that only makes each batch take longer, then a disk or another program is the limit, and they are
parked again. Workers that a loop which never waits does not need are parked too.
"""

import resource
from math import ceil
from statistics import fmean, median
from time import perf_counter, process_time

from .._common.cores import cores
from .._native import memory_budget
from .pace import Pace
from .stats import StatsRecorder

_MOST_WORKERS = 128
# The loop waits if it does so for more than this share of its time, and workers are busy above that share.
_WAITING = 0.03
_BUSY = 0.5
_HEADROOM = 1.25
_LARGEST_STEP = 4
# Batches that take this many times as long as before a step show that it went too far.
_SLOWED = 1.3
_LEAST_BATCHES = 4
_PERIOD_SECONDS = 0.1
_CALM_SECONDS = 1.0
_FIRST_HOLD_SECONDS = 5.0


def most_workers(start: int) -> int:
    """What `start` workers may grow to. Each takes a descriptor, even while it is only kept in reserve."""
    return max(start, min(_MOST_WORKERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8))


class Tuner:
    """Measures periods of delivered batches, and sets `pace.workers` after each."""

    def __init__(self, pace: Pace, recorder: StatsRecorder, start: int) -> None:
        self._pace, self._recorder, self._most, self._cores = pace, recorder, most_workers(start), cores()
        pace.workers = self._started = pace.workers or start
        self._first, self._size = start, 0
        """The number of workers that are always started, and the private bytes of one."""
        self._before: tuple[int, float] | None = None
        """The workers and a batch's median seconds before the last step up, until that has been judged."""
        self._held_until, self._hold = 0.0, _FIRST_HOLD_SECONDS
        self.waited = 0.0
        """The seconds for which the loop has waited for workers. The queue adds to it."""
        self.begin_period(0)

    def begin_period(self, key: int) -> None:
        """Measures afresh from the job at `key` on."""
        self._first_key, self._cpu = key, 0.0
        self._seconds: list[float] = []
        self._start: tuple[float, ...] = ()

    def _clocks(self) -> tuple[float, ...]:
        return perf_counter(), process_time(), self.waited

    def add(self, key: int, seconds: float, cpu: float, next_key: int) -> None:
        """Counts a batch that took a worker `seconds`, with the processor at work for `cpu` of them."""
        if key < self._first_key:
            return
        if not self._start:
            self._start = self._clocks()
            return
        self._seconds.append(seconds)
        self._cpu += cpu
        count = self._pace.workers
        if (
            len(self._seconds) < max(count, _LEAST_BATCHES)
            or perf_counter() < self._start[0] + _PERIOD_SECONDS
        ):
            return
        if chosen := self._choose(
            *(now - then for now, then in zip(self._clocks(), self._start, strict=True))
        ):
            self.begin_period(key if chosen == count else next_key)
            self._pace.workers, self._started = chosen, max(self._started, chosen)
            if self._size:
                self._pace.added_bytes = max(self._started - self._first, 0) * self._size

    def _choose(self, elapsed: float, own_cpu: float, waited: float) -> int | None:
        """The number of workers for the next period, or None if this one should go on."""
        count, batches, usual = self._pace.workers, len(self._seconds), median(self._seconds)
        before, self._before = self._before, None
        if before and usual > _SLOWED * before[1]:
            self._held_until, self._hold = perf_counter() + self._hold, 2 * self._hold
            return max(before[0], ceil(count * before[1] / usual))
        needed = ceil(_HEADROOM * fmean(self._seconds) * batches / max(elapsed - waited, 1e-9))
        if waited < _WAITING * elapsed:
            return None if elapsed < _CALM_SECONDS else min(count, max(needed, count * 3 // 4, 1))
        if perf_counter() < self._held_until or sum(self._seconds) < _BUSY * count * elapsed:
            return count
        filling = int(self._cores * sum(self._seconds) / max(self._cpu + own_cpu, 1e-9))
        chosen = min(max(needed, count + 1), max(filling, min(count + 1, self._cores)), _LARGEST_STEP * count)
        if chosen > self._started:
            chosen = min(chosen, self._most, max(self._started, self._first + self._affordable()))
        if chosen <= count:
            return count
        self._before = count, usual
        return chosen

    def _affordable(self) -> int:
        """How many added workers fit into half of the budget, if they grow as large as the first."""
        self._size = max(self._recorder.private_bytes_of_a_worker(), 1)
        return memory_budget() // 2 // self._size

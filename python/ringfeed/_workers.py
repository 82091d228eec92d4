"""A loader's worker processes."""

from multiprocessing import util
from typing import Any

from ._life import start, warn
from ._native import Fatality, Parcel, Pool
from ._recipe import Launch
from ._stats import Meter
from ._worker import Prefetching

Ready = dict[int, Parcel | Fatality | Exception]


class Workers:
    """They end when this is closed or dropped, and at exit."""

    def __init__(self, launch: Launch, context: Any, window: int, timeout: float, meter: Meter) -> None:
        self.pool = Pool("prefetch", "sample", launch.recipe.workers, window, timeout)
        self.seeds, self.timeout = launch.seeds, timeout
        relays: list[Any] = []
        # Unlike atexit's, this runs before multiprocessing waits for its children at exit.
        self.close = util.Finalize(self, _close, (self.pool, relays, meter), exitpriority=10)
        relays.append(start(self.pool, Prefetching, launch, context and context.get_start_method()))
        meter.pool = self.pool

    def collect(self, ready: Ready, should_wait: bool) -> None:
        while notice := self.pool.collect(ready, should_wait):
            warn(notice)
            should_wait = False


def _close(pool: Pool, relays: list[Any], meter: Meter) -> None:
    meter.part_with(pool)
    pool.close()
    for process in filter(None, relays):
        process.join(0)

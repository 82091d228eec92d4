"""How many map-style batches may be in flight.

The window starts at `prefetch_factor` batches for each worker. Unless the user gave that factor, it grows
while the loop waits for one batch and the workers have finished those behind it. But no more batches than at
the start are ever *unfinished*. So however suddenly batches grow, the added ones have sizes that are known to
fit.
"""

from time import monotonic

from .._native import WorkerGroup, memory_budget
from .pace import Pace

_MOST_FOR_EACH_WORKER = 16
_MOST = 1024
# The budget has room for batches of this many times the largest so far.
_HEADROOM = 2
# Stalls that come close together need more than one alone has shown.
_GROWTH = 1.5
_BUDGET_SECONDS = 1.0


def largest_window(workers: int) -> int:
    return min(_MOST_FOR_EACH_WORKER * workers, _MOST)


class Window:
    """Counts the batch that is being delivered too."""

    def __init__(
        self, group: WorkerGroup, pace: Pace, prefetch: int, workers: int, most: int, *, grows: bool
    ) -> None:
        self._group, self._pace, self._prefetch, self._most, self._grows = group, pace, prefetch, most, grows
        self.workers = workers
        """The number of workers that take jobs."""
        self.least = prefetch * workers + 1
        """What torch has in flight, which is allowed whatever the budget."""
        self._slots = 0
        self._budget, self._budget_due = 0, 0.0

    def size(self) -> int:
        return min(max(self._prefetch * self.workers + 1, self._pace.window), self._affordable())

    def _affordable(self) -> int:
        if (now := monotonic()) > self._budget_due:
            self._budget, self._budget_due = memory_budget(), now + _BUDGET_SECONDS
        wanted = max(largest_window(self.workers), self._prefetch * self.workers + 1)
        fitting = (self._budget - self._pace.added_bytes) // (_HEADROOM * self._group.largest_result or 1)
        return max(self.least, min(fitting, wanted, self._most))

    def has_room(self, in_flight: int, finished: int, *, is_stalled: bool) -> bool:
        """Whether one more batch may be asked for."""
        is_fed = in_flight - finished > self._prefetch * self.workers
        if is_stalled and self._grows and not is_fed:
            self._pace.window = max(
                self._pace.window, min(int(_GROWTH * (in_flight + 1)), self._affordable())
            )
        if (size := self.size()) != self._slots:
            self._group.set_window(size)
            self._slots = size
        return in_flight < size and not is_fed

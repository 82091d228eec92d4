"""What a loader learns about its map-style batches, and keeps for its next workers."""

from dataclasses import dataclass

from .note import SLOW

# Batches count as slow once they have taken this many seconds for each worker, beyond `SLOW` each.
_SLOW_ENOUGH = 0.025
_MOST_EXCESS = 1.0


@dataclass
class Pace:
    """Quick batches need none of the measures against stalls, and do not pay for them."""

    excess: float = 0.0
    """The seconds by which recent batches have passed `SLOW`. Quick ones use it up."""
    is_slow: bool = False
    depends_on_worker: bool = False
    """Whether a batch was seen to depend on the worker that makes it."""
    window: int = 0
    """The batches in flight that waits have shown the need for."""
    workers: int = 0
    """The number of workers that "auto" has arrived at, or 0."""
    added_bytes: int = 0
    """The memory of the workers that "auto" has added, which the window cannot have."""
    batch_seconds: float = 0.0
    """A moving mean of the time that a worker takes for a batch."""
    travel: float = 0.0
    """The seconds that a batch counts for beyond its worker's."""

    def become_remote(self) -> None:
        """A batch from another machine is always worth watching and moving."""
        self.excess, self.is_slow, self.travel = _MOST_EXCESS, True, SLOW

    def add(self, seconds: float, workers: int) -> None:
        self.excess = min(max(self.excess + seconds + self.travel - SLOW, 0.0), _MOST_EXCESS)
        self.is_slow = self.excess > (0 if self.is_slow else min(_SLOW_ENOUGH * workers, _MOST_EXCESS / 2))
        self.batch_seconds += (seconds - self.batch_seconds) / (8 if self.batch_seconds else 1)

"""What the queues need from an epoch of a map-style data set's sampler."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from typing import Any

from .._inspect.samplers import Samplers
from .positions import State
from .sample_seeds import Draws


class Cursor:
    """How far a run through the sampler has got."""

    def __init__(self, pulled: int) -> None:
        # A plain dict finds its first key only after all the places of those that were deleted.
        self.waiting = OrderedDict[int, tuple[Any, Any]]()
        """The indices of each undelivered batch and of the one before it, by the batch's number."""
        self.pulled, self.has_ended = pulled, False
        self.last: Any = None


class SamplerRun(ABC):
    """The batches that the sampler has given, and which of them the trainer has yet to get."""

    cursor: Cursor
    epoch: int | None
    _samplers: Samplers

    def is_split(self) -> bool:
        """Whether the sampler gives each rank its share."""
        return (self._samplers.ranks() or 1) > 1

    def first_owed(self) -> int:
        """The number of the first batch that the trainer has yet to get."""
        return next(iter(self.cursor.waiting), self.cursor.pulled)

    def draws(self, number: int) -> Draws | None:
        """The seeds of a batch's samples, if each has its own."""
        return None

    @property
    @abstractmethod
    def settled(self) -> int:
        """How many of the epoch's batches may be pulled as soon as the first has been."""

    @abstractmethod
    def can_pull_early(self) -> bool:
        """Whether the next `pull` gives and draws the same now as it would at torch's moment."""

    @abstractmethod
    def pull(self) -> bool:
        """Gets further with the sampler, and may replace `cursor`. Returns false at its end."""

    @abstractmethod
    def state(self) -> State: ...

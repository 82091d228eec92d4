"""How ranks divide the rest of an epoch into batches.

All ranks have one order of an epoch's samples, and a *position* is a place in it. In each *step*, every rank
takes one batch, and together they take the next stretch of positions. So one number says how far all have
got, and any number of ranks can go on from there. A position past the order's end repeats one from its start.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt


class Share(NamedTuple):
    """Which of each step's samples a rank takes."""

    rank: int
    ranks: int
    is_in_step: bool = True
    """Whether all ranks must take equally many batches, or a collective operation would wait for ever."""
    is_strided: bool = True
    """Whether the ranks take a step's samples in turn, as in torch, or each a run of them."""


class Steps(Protocol):
    def __len__(self) -> int: ...

    def start_of(self, step: int) -> int:
        """The positions that all ranks have taken before `step`."""

    def positions(self, step: int) -> range:
        """This rank's positions. They are empty only in the last step of ranks that are not in step."""


@dataclass(frozen=True)
class EvenSteps:
    """Batches of one size, over the positions from `start` to below `end`."""

    start: int
    end: int
    share: Share
    batch_size: int
    drop_last: bool
    keeps_turns: bool = False
    """Whether the ranks take samples in turn in all steps but the last, whatever `share` says."""

    def __len__(self) -> int:
        left, (rank, ranks, is_in_step, is_strided) = max(0, self.end - self.start), self.share
        if not self.drop_last:
            return -(-left // (self.batch_size * ranks))
        # A rank that need not wait for the others keeps a full batch that they lack.
        return (left + (ranks - 1 - rank if is_strided and not is_in_step else 0)) // (
            self.batch_size * ranks
        )

    def start_of(self, step: int) -> int:
        start, ranks = self.start + step * self.batch_size * self.share.ranks, self.share.ranks
        if self.end - ranks < start < self.end and step and self.batch_size > 1:
            # The step before leaves enough for every rank to have a last sample.
            return self.end - ranks if self.share.is_in_step and not self.drop_last else start
        return min(start, self.end)

    def positions(self, step: int) -> range:
        start, stop = self.start_of(step), self.start_of(step + 1)
        rank, ranks, is_in_step, is_strided = self.share
        together = range(start, max(stop, start + ranks) if is_in_step else stop)
        if is_strided or (self.keeps_turns and stop < self.end):
            return together[rank::ranks]
        if is_in_step:
            return together[len(together) * rank // ranks : len(together) * (rank + 1) // ranks]
        return together[rank * self.batch_size :][: self.batch_size]


class CutSteps:
    """Batches of many sizes from `start` on, which the ranks take in turn. `ends` has where each one ends."""

    def __init__(self, start: int, ends: npt.NDArray[np.int64], share: Share) -> None:
        cuts = np.concatenate([[start], ends[ends > start]])
        while share.is_in_step and (missing := -(len(cuts) - 1) % share.ranks):
            # The last batches are halved. Only if none can be are samples repeated.
            halved = np.flatnonzero(np.diff(cuts) > 1)[-missing:]
            middles = (cuts[halved] + cuts[halved + 1]) // 2
            repeats = cuts[-1] + 1 + np.arange(missing)
            cuts = np.insert(cuts, halved + 1, middles) if len(halved) else np.concatenate([cuts, repeats])
        self._cuts, self._share = cuts, share

    def __len__(self) -> int:
        return -(-(len(self._cuts) - 1) // self._share.ranks)

    def _cut(self, batch: int) -> int:
        return int(self._cuts[min(batch, len(self._cuts) - 1)])

    def start_of(self, step: int) -> int:
        return self._cut(step * self._share.ranks)

    def positions(self, step: int) -> range:
        batch = step * self._share.ranks + self._share.rank
        return range(self._cut(batch), self._cut(batch + 1))

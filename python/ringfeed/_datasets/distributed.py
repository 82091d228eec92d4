"""`DistributedSampler`, and what it has in common with `LengthGroupedSampler`."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from .._backend import backend
from .._common import import_hooks
from .._common.public import public
from .._inspect.ranks import rank_and_world
from .order import chunks, indices_at, order_of, word
from .steps import Share

T_co = TypeVar("T_co", covariant=True)

IndicesAt = Callable[[range], list[int]]
"""Gives the indices at some positions of one epoch's order."""


class ElasticSampler(ABC):
    """A sampler whose order depends on its seed and epoch alone, so any number of ranks can go on with it."""

    def __init__(self, num_replicas: int | None, rank: int | None, shuffle: bool, seed: int) -> None:
        word("seed", seed)
        self.shuffle, self.seed, self.epoch = bool(shuffle), operator.index(seed), 0
        self._rank = None if rank is None else operator.index(rank)
        self._ranks = None if num_replicas is None else operator.index(num_replicas)
        self._is_whole = False
        if num_replicas is not None and (rank is not None or num_replicas < 1):
            self._share()

    def _share(self) -> Share:
        if self._is_whole:
            return Share(0, 1)
        rank, ranks = self._rank, self._ranks
        if rank is None or ranks is None:
            group = rank_and_world()
            if group is None and rank is None and (ranks or 0) > 1:
                raise ValueError("there is no process group to tell the rank; pass rank with num_replicas")
            own_rank, world = group or (0, 1)
            rank, ranks = own_rank if rank is None else rank, world if ranks is None else ranks
        if not 0 <= rank < ranks:
            raise ValueError(f"rank should be at least 0 and below num_replicas={ranks}, but got {rank}")
        return Share(rank, ranks)

    @property
    def rank(self) -> int:
        """The rank whose share it gives."""
        return self._share().rank

    @property
    def num_replicas(self) -> int:
        """The number of ranks among which it splits the data."""
        return self._share().ranks

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass give the order of `epoch`. Call it before each epoch."""
        word("epoch", epoch)
        self.epoch = operator.index(epoch)

    def _leave_splitting(self, *, is_split: bool) -> None:
        """Makes it give the whole order to a framework, unless only the program itself splits the data."""
        self._is_whole = is_split or self._ranks is None

    @abstractmethod
    def _samples(self) -> int:
        """The length of an epoch's order."""

    @abstractmethod
    def _indices_at(self) -> IndicesAt:
        """The order of the epoch that is set now."""

    @abstractmethod
    def _layout(self) -> str:
        """All that the order depends on, besides the seed, the epoch and the data set."""


def _unshuffled(length: int, positions: range) -> list[int]:
    return list(positions) if positions.stop <= length else [position % length for position in positions]


@public
class DistributedSampler(ElasticSampler, backend.DistributedSampler[T_co]):  # type: ignore[override]
    """Gives each rank its share of a data set, like torch's, but resumes on any number of ranks.

    It computes the order, so it needs no list of indices. With it, the `state_dict()` of any one rank's
    `ringfeed.DataLoader` resumes all ranks, and each sample's random draws depend on its position in the
    epoch and not on the rank that reads it.

    Args:
        dataset: A map-style data set.
        num_replicas: The number of ranks. The default is that of the process group or of torchrun, or else 1.
        rank: This process's rank, with the same kind of default.
        shuffle: Whether each epoch has its own random order.
        seed: Decides the order and the random draws. It must be the same on every rank.
        drop_last: Whether to leave out the last samples if the ranks cannot share them evenly.
        pad: Whether to repeat the first samples in that case. Pass False for evaluation, to get each sample
            exactly once. Some ranks may then take one batch fewer.

    Example:
        >>> def loader(rank, ranks):
        ...     sampler = ringfeed.DistributedSampler(range(8), ranks, rank, shuffle=False)
        ...     return ringfeed.DataLoader(range(8), 4 // ranks, sampler=sampler)
        >>> second_of_two, alone = loader(1, 2), loader(0, 1)
        >>> next(iter(second_of_two))
        tensor([1, 3])
        >>> alone.load_state_dict(second_of_two.state_dict())
        >>> list(alone)
        [tensor([4, 5, 6, 7])]
    """

    _needs_turns = False
    """Whether the ranks should take the positions in turn even where a framework gives each a run of them."""

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        if backend.is_iterable(dataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"dataset should be map-style and have a length, but is a {type(dataset).__name__}"
            )
        super().__init__(num_replicas, rank, shuffle, seed)
        self.dataset, self.drop_last, self.pad = dataset, drop_last, pad

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """The number of indices that all ranks get in an epoch."""
        length, ranks = self._samples(), self.num_replicas
        if self.drop_last:
            return length - length % ranks
        return length + -length % ranks if self.pad else length

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """The number of indices that this rank gets in an epoch."""
        return len(self._positions())

    def _samples(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def _positions(self) -> range:
        return range(self.rank, self.total_size, self.num_replicas)

    def _indices_at(self) -> IndicesAt:
        if not self.shuffle:
            return partial(_unshuffled, self._samples())
        return partial(indices_at, order_of(self.dataset), self.seed, self.epoch)

    def _layout(self) -> str:
        return f"DistributedSampler(shuffle={self.shuffle})"

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._indices_at(), chunks(self._positions())))


import_hooks.watch()

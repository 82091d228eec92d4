"""The plain data that the trainer and its workers exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._backend import backend
from ._source import is_source


class Seeds(NamedTuple):
    """All that an epoch's random draws in workers depend on, besides the rank."""

    base: int
    """Drawn when the workers start, as torch does."""
    round: int
    """The epochs since then. Only persistent workers get past 0."""
    epoch: int
    offset: int = 0
    """The batches of this epoch that a framework has cut off the sampler's start."""
    echo: int | None = None
    """What a `worker_init_fn` seeded in the loader's first epoch."""


class Mark(NamedTuple):
    """How far one worker has got through its iterable."""

    batches: int = 0
    digest: int | None = 0
    """Of those batches. None if it is not known."""
    has_ended: bool = False
    samples: int = 0
    snapshot: bytes | None = None
    """The pickled state of an iterable that has a `state_dict`."""


@dataclass
class Recipe:
    """How batches are made."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    workers: int
    is_iterable: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    skips: bool
    rank: int
    world: int
    """0 without a process group."""

    def reads_directly(self) -> bool:
        """Whether it is worth asking `reading_of` for a batch."""
        return self.is_batched and is_source(self.dataset) and backend.is_default(self.collate_fn)

    def shard(self, lane: int) -> None:
        """Gives a DataPipe its part of the data."""
        rank, world = (self.rank, self.world) if self.world else (0, 1)
        backend.shard_pipe(self.dataset, lane * world + rank, max(1, self.workers) * world)


class Launch(NamedTuple):
    """What workers start with."""

    recipe: Recipe
    seeds: Seeds

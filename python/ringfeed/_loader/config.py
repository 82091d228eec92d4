"""The plain data that the trainer and its workers exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .._backend import backend
from .._inspect.contents import Contents
from .direct import DirectReader, direct_reader
from .options import Options


class Seeds(NamedTuple):
    """What an epoch's random draws in workers depend on, besides the batches' indices."""

    base: int
    """Drawn when the workers start, as torch does."""
    round: int
    """The epochs since then. Only persistent workers get past 0."""
    epoch: int
    """The epochs that the loader has begun before this one, or the sampler's epoch if that is later."""
    offset: int = 0
    """The batches of this epoch that a framework has cut off the sampler's start."""
    kept: int = 0
    """A digest of the data set's own generators as the workers start."""


class Round(NamedTuple):
    """What every job tells persistent workers about its epoch."""

    number: int
    changes: bytes | None
    """The plain attributes that the trainer has changed since the workers started, pickled."""


@dataclass
class LoaderConfig:
    """How batches are made."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    workers: int
    is_iterable: bool
    is_batched: bool
    batch_size: int | None
    drop_last: bool
    options: Options
    is_shuffled: bool
    """Whether the sampler is known to draw a random order."""
    process_group: tuple[int, int] | None
    """The rank and the size of the process group, if there is one."""
    compiles: bool
    """Whether the data set is read as a compiled one."""

    def __post_init__(self) -> None:
        self.skips = self.options.on_error == "skip"

    def contents(self) -> Contents:
        return contents_of(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_direct"}

    @cached_property
    def _direct(self) -> DirectReader | None:
        """Forked workers inherit the plans that the trainer has made and checked."""
        return direct_reader(self.dataset, self.compiles)

    def direct_reader(self) -> DirectReader | None:
        """What makes whole batches in Rust, if that may be possible."""
        return self._direct if self.is_batched and backend.is_default(self.collate_fn) else None

    def prepare(self) -> None:
        """Does once in the trainer what each worker would otherwise do."""
        if not self.is_iterable and (reader := self.direct_reader()):
            reader.is_whole()

    def may_depend_on_worker(self) -> bool:
        """Whether the user's code has a part in a batch. It may keep a cache or a counter in each worker."""
        reader = self.direct_reader()
        return not (reader and reader.is_whole()) or bool(self.worker_init_fn)

    def shard(self, worker: int) -> None:
        """Gives a DataPipe its part of the data."""
        rank, world = self.process_group or (0, 1)
        backend.shard_pipe(self.dataset, worker * world + rank, max(1, self.workers) * world)


def contents_of(holder: Any) -> Contents:
    """What is in the data set and the `collate_fn` of a loader or a `LoaderConfig`."""
    return Contents(roots_of(holder))


def roots_of(holder: Any) -> dict[str, Any]:
    return {"dataset": holder.dataset, "collate_fn": holder.collate_fn}


class Launch(NamedTuple):
    """What workers start with."""

    config: LoaderConfig
    seeds: Seeds

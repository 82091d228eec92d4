"""The plain data that the trainer and its workers exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._backend import backend
from .._datasets.source import is_source, runs_no_user_code
from .._inspect.contents import Contents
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
    compiles: bool = False
    """Whether the data set is read as `compile` would give it, as `patch(compile=True)` asks."""

    def __post_init__(self) -> None:
        self.skips = self.options.on_error == "skip"

    def contents(self) -> Contents:
        return contents_of(self)

    def reads_directly(self) -> bool:
        """Whether Rust may be able to make whole batches, so that `native_batch_of` is worth asking."""
        return self.is_batched and is_source(self.dataset) and backend.is_default(self.collate_fn)

    def may_depend_on_worker(self) -> bool:
        """Whether the user's code has a part in a batch. It may keep a cache or a counter in each worker."""
        return bool(self.worker_init_fn) or not (self.reads_directly() and runs_no_user_code(self.dataset))

    def shard(self, worker: int) -> None:
        """Gives a DataPipe its part of the data."""
        rank, world = self.process_group or (0, 1)
        backend.shard_pipe(self.dataset, worker * world + rank, max(1, self.workers) * world)


def contents_of(holder: Any) -> Contents:
    """What is in the data set and the `collate_fn` of a loader or a `LoaderConfig`."""
    return Contents({"dataset": holder.dataset, "collate_fn": holder.collate_fn})


class Launch(NamedTuple):
    """What workers start with."""

    config: LoaderConfig
    seeds: Seeds

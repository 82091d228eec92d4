"""What the four queues have in common: over a map-style or an iterable data set, with workers or without.

A KeyboardInterrupt can come between almost any two steps of Python, and a signal handler can take a
`state_dict()` there. So `peek` may be cut short and repeated anywhere, and only `commit` moves the
position. CPython handles signals at calls and at jumps back, so `commit` has neither between its stores.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from .._backend import backend
from .._common.failure import Failure
from .._common.pickling import loads
from .._common.skipping import is_samples_fault
from .._native import BatchReader, Stage, collate, cores, staged
from .config import LoaderConfig
from .state import StateTracker

_PINNED_AHEAD = 4

END = object()
"""What `peek` returns after the last batch."""
OMITTED = object()
"""What `peek` returns for a batch that has no samples."""


@dataclass
class Raise:
    """What `peek` returns for an error that takes a batch's place."""

    error: Exception
    is_owed: bool = False
    """Whether no sample is to blame, so that the next `peek` has to try the same batch again."""


class BatchQueue(Protocol):
    """An epoch's batches. `peek` returns the next one, and `commit` counts it as delivered."""

    def peek(self) -> Any: ...
    def commit(self) -> None: ...


@dataclass
class QueueContext:
    """The loader's options and progress, as every `BatchQueue` needs them."""

    config: LoaderConfig
    tracker: StateTracker
    prefetch: int
    in_order: bool
    pins: bool

    def __post_init__(self) -> None:
        self.is_default = backend.is_default(self.config.collate_fn)
        self.budget = self.config.options.max_skipped

    def replacement_for(self, report: tuple[Any, ...], name: Callable[[int], str]) -> Any:
        """What takes the place of the batch that `report` is about, or None if it stands."""
        (seconds, position), skipped, failure, is_empty = report
        if seconds > self.tracker.recorder.slow_enough:
            self.tracker.recorder.record_slow(name(position), seconds)
        if failure and failure.is_final:
            return Raise(failure.exception(), is_owed=True)
        if skipped and (error := self.tracker.skip_all(skipped, self.budget)):
            return Raise(error)
        if failure:
            return Raise(failure.exception())
        return OMITTED if is_empty else None

    def collate(self, samples: Any, place: Callable[[], str]) -> Any:
        """Makes a batch in the trainer."""
        try:
            if self.is_default and type(samples) is list:
                batch = collate(samples, self.config.collate_fn, backend.wrap)
            else:
                batch = staged(Stage.TRANSFORM, self.config.collate_fn, samples)
            return backend.pin(batch) if self.pins else batch
        except Exception as error:
            failure = Failure(place(), error)
            return Raise(failure.exception(), failure.is_final)


class BatchOpener:
    """Takes batches out of their slots. It pins the next few on threads, while the trainer computes."""

    def __init__(self, pins: bool) -> None:
        # More threads pay only where they have cores to run on.
        self._threads = backend.pinning_threads(max(1, min(_PINNED_AHEAD, cores() // 4))) if pins else None
        self._ahead: dict[BatchReader, Future[Any]] = {}

    def open(self, reader: BatchReader, upcoming: Callable[[], Iterable[object]]) -> Any:
        """Returns the batch in `reader`. `upcoming` gives what has arrived for the batches after it."""
        if self._threads is None:
            return self._open(reader)
        for following in islice(upcoming(), _PINNED_AHEAD):
            if isinstance(following, BatchReader) and following not in self._ahead:
                self._ahead[following] = self._threads.submit(self._open, following)
        if reader not in self._ahead:
            return self._open(reader)
        batch = self._ahead[reader].result()
        del self._ahead[reader]
        return batch

    def _open(self, reader: BatchReader) -> Any:
        try:
            batch = reader.open(backend.wrap, loads)
            return batch if self._threads is None else backend.pin(batch)
        except Exception as error:
            return Raise(error, not is_samples_fault(error))

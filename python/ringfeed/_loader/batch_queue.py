"""What the four queues have in common: over a map-style or an iterable data set, with workers or without.

A KeyboardInterrupt can come between almost any two steps of Python, and a signal handler can take a
`state_dict()` there. So `peek` may be cut short and repeated anywhere, and only `commit` moves the
position. CPython handles signals at calls and at jumps back, so `commit` has neither between its stores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .._backend import backend
from .._common.engine import RemoteEngine
from .._common.failure import Failure
from .._native import SlotRegistry, Stage, collate, staged
from .config import LoaderConfig
from .state import StateTracker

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
    registry: SlotRegistry | None
    """What pins batches in their slots, if they are not to be copied."""
    copier: Any
    """The backend's `DeviceCopier`, if batches are delivered on a device."""
    grows_window: bool
    tunes_workers: bool
    engine: RemoteEngine | None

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
            batch = backend.pin(batch) if self.pins else batch
        except Exception as error:
            failure = Failure(place(), error)
            return Raise(failure.exception(), failure.is_final)
        return self.on_device(batch)

    def on_device(self, batch: Any) -> Any:
        return self.copier.finish(self.copier.start(batch)) if self.copier else batch

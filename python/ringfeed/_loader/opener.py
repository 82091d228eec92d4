"""Takes batches out of their slots, and brings them to pinned memory or to a device."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import islice
from typing import Any

from .._backend import backend
from .._common.cores import cores
from .._common.pickling import loads
from .._common.skipping import is_samples_fault
from .._native import BatchReader
from .batch_queue import QueueContext, Raise

_AHEAD = 4


class BatchOpener:
    """Pins the next few batches on threads, and starts their copies, while the trainer computes."""

    def __init__(self, context: QueueContext) -> None:
        self._registry, self._copier = context.registry, context.copier
        # More threads pay only where they have cores to run on.
        count = max(1, min(_AHEAD, cores() // 4)) if context.pins else 0
        self._threads = backend.pinning_threads(count, self._copier) if count else None
        self._ahead: dict[BatchReader, Future[Any]] = {}

    def open(self, reader: BatchReader, upcoming: Callable[[], Iterable[object]]) -> Any:
        """Returns the batch in `reader`. `upcoming` gives what has arrived for the batches after it."""
        if self._threads is not None:
            for following in islice(upcoming(), _AHEAD):
                if isinstance(following, BatchReader) and following not in self._ahead:
                    self._ahead[following] = self._threads.submit(self._open, following)
        elif self._copier is None:
            return self._open(reader)
        if reader in self._ahead:
            # An error of the device is raised from here, and the next call tries again.
            self._ahead[reader].exception()
            batch = self._ahead.pop(reader).result()
        else:
            batch = self._open(reader)
        return self._copier.finish(batch) if self._copier and type(batch) is not Raise else batch

    def forget(self) -> None:
        """Drops the batches that were opened ahead."""
        self._ahead.clear()

    def _open(self, reader: BatchReader) -> Any:
        try:
            batch = reader.open(backend.wrap, loads, self._registry)
            if self._threads is not None:
                batch = backend.pin(batch)
        except Exception as error:
            return Raise(error, not is_samples_fault(error))
        return self._copier.start(batch) if self._copier else batch

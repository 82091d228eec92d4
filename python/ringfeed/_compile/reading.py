"""Whether this thread is reading a compiled data set. ringfeed's hooks do nothing at any other time."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import ref

from .observer import Observer

T = TypeVar("T")


class Reading:
    """What the hooks share while samples are read."""

    def __init__(self, programs: dict[int, Any], observer: Observer | None) -> None:
        self.programs = programs
        self.lazy_images: list[ref[Any]] = []
        self.bypassed: Any = None
        """A step that is about to be called so that its own code runs."""
        self.observer = observer

    def within(self, read: Callable[..., T], *arguments: Any) -> T:
        """Reads a compiled data set inside the one that is being read. Under `explain`, that may be plain."""
        if self.observer is None:
            return read(*arguments)
        before, self.observer.uses_rust = self.observer.uses_rust, True
        try:
            return read(*arguments)
        finally:
            self.observer.uses_rust = before


class _Current(threading.local):
    reading: Reading | None = None


current = _Current()

"""Python callables as sinks."""

import gc
import io
import pkgutil
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._common.warning import warn

Sink = Callable[[dict[str, float], int], object]

# With this many calls waiting, logging waits too.
_BACKLOG = 1000


class SinkQueue:
    """Feeds a `Logger`'s sinks from a thread, since their clients belong to the process that made them."""

    def __init__(self, sinks: list[Sink], blocked: Callable[[bool], None]) -> None:
        self._sinks, self._blocked = sinks, blocked
        self._lines = queue.Queue[tuple[list[tuple[str, float]], int] | None](_BACKLOG)
        self._thread = threading.Thread(target=self._call_sinks, name="ringfeed-sinks", daemon=True)
        self._thread.start()

    def put(self, values: list[tuple[str, float]], step: int) -> None:
        self._blocked(self._lines.full())
        try:
            self._lines.put((values, step))
        finally:
            self._blocked(False)

    def flush(self) -> None:
        self._lines.join()

    def finish(self) -> None:
        self._lines.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _call_sinks(self) -> None:
        failed = set[int]()
        while line := self._lines.get():
            for number, sink in enumerate(self._sinks):
                try:
                    sink(dict(line[0]), line[1])
                except BaseException:
                    if number not in failed:
                        failed.add(number)
                        with suppress(RuntimeWarning):
                            warn(f"a sink failed:\n{traceback.format_exc()}")
            self._lines.task_done()
        self._lines.task_done()


class CommandSink:
    """A command's `--sink`. It is found in the owner, and called in the logger's process."""

    def __init__(self, name: str) -> None:
        sys.path.insert(0, "")
        self._sink: Any = pkgutil.resolve_name(name)
        if not callable(self._sink):
            raise TypeError("it is not callable")
        # Otherwise both processes would write what its module has buffered.
        _flush_files()

    def metrics(self, values: list[tuple[str, float]], step: int) -> None:
        if isinstance(kind := self._sink, type):
            # If this raises, it is not tried again.
            self._sink = lambda *_: None
            self._sink = kind()
        self._sink(dict(values), step)

    def finish(self) -> None:
        try:
            if not isinstance(self._sink, type) and hasattr(self._sink, "finish"):
                self._sink.finish()
        finally:
            # The logger's process ends without the interpreter's own shutdown.
            _flush_files()


def _flush_files() -> None:
    for thing in gc.get_objects():
        if type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                thing.flush()

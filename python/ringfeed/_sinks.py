"""Feeds a `Logger`'s sinks from a thread, since their clients belong to the process that made them."""

import queue
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress

from ._life import warn

Sink = Callable[[dict[str, float], int], object]

# With this many calls waiting, logging waits too.
_BACKLOG = 1000


class Outlet:
    def __init__(self, sinks: list[Sink], blocked: Callable[[bool], None]) -> None:
        self._sinks, self._blocked = sinks, blocked
        self._lines = queue.Queue[tuple[list[tuple[str, float]], int] | None](_BACKLOG)
        self._thread = threading.Thread(target=self._feed, name="ringfeed-sinks", daemon=True)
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

    def _feed(self) -> None:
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

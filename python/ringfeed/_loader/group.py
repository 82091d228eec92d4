"""A loader's worker processes."""

import signal
from contextlib import suppress
from multiprocessing import util
from pathlib import Path
from typing import Any

from .._common.bootstrap import start
from .._common.warning import warn
from .._native import BatchReader, DeathReport, WorkerGroup
from .config import Launch
from .stats import StatsRecorder
from .worker import LoaderWorker

Ready = dict[int, BatchReader | DeathReport | Exception]


class Workers:
    """A loader's `WorkerGroup`. The workers end when this is closed or dropped, and at exit."""

    def __init__(
        self,
        launch: Launch,
        context: Any,
        window: int,
        timeout: float,
        recorder: StatsRecorder,
        most: tuple[int, int] = (0, 0),
    ) -> None:
        """`most` is what the number of workers and the window may be raised to."""
        self.group = WorkerGroup.prefetchers((launch.config.workers, most[0]), (window, most[1]), timeout)
        self.seeds, self.timeout = launch.seeds, timeout
        relays: list[Any] = []
        # Unlike atexit's, this runs before multiprocessing waits for its children at exit.
        self.close = util.Finalize(self, _close, (self.group, relays, recorder), exitpriority=10)
        relays.append(start(self.group, LoaderWorker, launch, context and context.get_start_method()))
        recorder.group = self.group

    def is_usable(self) -> bool:
        """Whether the workers can serve another epoch."""
        return not self._is_supervisor_dying() and self.group.is_usable()

    def _is_supervisor_dying(self) -> bool:
        """A killed supervisor looks alive until it has freed its copy of the trainer's memory."""
        for pid in filter(None, self.group.pids()):
            with suppress(OSError):
                pending = _status(_status(pid, "PPid"), "ShdPnd")
                return bool(int(pending, 16) >> (signal.SIGKILL - 1) & 1)
        return False

    def collect(self, ready: Ready, should_wait: bool, limit: float | None = None) -> None:
        while notice := self.group.collect(ready, should_wait, limit):
            warn(notice)
            should_wait = False


def _status(pid: int | str, field: str) -> str:
    return Path(f"/proc/{pid}/status").read_text().partition(f"\n{field}:")[2].split()[0]


def _close(group: WorkerGroup, relays: list[Any], recorder: StatsRecorder) -> None:
    recorder.keep_figures_of(group)
    group.close()
    for process in filter(None, relays):
        process.join(0)

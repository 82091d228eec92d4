"""A loader's worker processes."""

import pickle
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util
from pathlib import Path
from typing import Any

from .._common.bootstrap import start
from .._common.engine import RemoteEngine
from .._common.pickling import NestedPickle
from .._common.warning import warn
from .._native import BatchReader, DeathReport, LoaderMonitor, WorkerGroup
from .config import Launch
from .state import StateTracker
from .stats import StatsRecorder
from .worker import LoaderWorker

Ready = dict[int, BatchReader | DeathReport | Exception]


class _NoMonitor:
    """Workers on other machines have no board on this one."""

    @staticmethod
    def with_timer(peek: Callable[[], Any], _end: object) -> Any:
        return peek()


class Workers:
    """A loader's `WorkerGroup`. The workers end when this is closed or dropped, and at exit."""

    def __init__(
        self,
        launch: Launch,
        context: Any,
        window: int,
        timeout: float,
        tracker: StateTracker,
        most: tuple[int, int] = (0, 0),
        engine: RemoteEngine | None = None,
    ) -> None:
        """`most` is what the number of workers and the window may be raised to."""
        method, relays = context and context.get_start_method(), list[Any]()
        self.group: WorkerGroup = (
            engine._group(launch, tracker, (window, most[1]), timeout, method)
            if engine
            else WorkerGroup.prefetchers((launch.config.workers, most[0]), (window, most[1]), timeout)
        )
        self.seeds, self.timeout, self.is_remote = launch.seeds, timeout, engine is not None
        # Unlike atexit's, this runs before multiprocessing waits for its children at exit.
        self.close = util.Finalize(self, _close, (self.group, relays, tracker.recorder), exitpriority=10)
        if not engine:
            relays.append(start(self.group, LoaderWorker, launch, method))
        tracker.recorder.group = self.group

    def is_usable(self) -> bool:
        """Whether the workers can serve another epoch."""
        return (self.is_remote or not self._is_supervisor_dying()) and self.group.is_usable()

    def _is_supervisor_dying(self) -> bool:
        """A killed supervisor looks alive until it has freed its copy of the trainer's memory."""
        for pid in filter(None, self.group.pids()):
            with suppress(OSError):
                pending = _status(_status(pid, "PPid"), "ShdPnd")
                return bool(int(pending, 16) >> (signal.SIGKILL - 1) & 1)
        return False

    def monitor(self, remedies: list[str]) -> Any:
        """What times the trainer's waits for `ringfeed top`."""
        return _NoMonitor if self.is_remote else LoaderMonitor(self.group, remedies)

    def pickled(self, job: Any) -> bytes:
        """A job whose indices are more than numbers. Plain pickling would send all that a view is of."""
        return self.group.pickled(job) if self.is_remote else pickle.dumps(NestedPickle(job))  # type: ignore[attr-defined]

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

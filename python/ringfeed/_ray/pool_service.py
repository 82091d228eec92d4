"""A pool's workers on one node. The caller retries jobs and backs them up, since any node may take them."""

import struct
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._common import failure
from .._common.bootstrap import start
from .._common.failure import Pickled
from .._common.pickling import loads
from .._native import BatchReader, Scheduler, WorkerGroup, WorkerHandle
from .._pool.worker import Answer, JobWorker
from .host import Mailbox
from .messages import Abort, Done, Notice, Ready, Returned, Site, Staff, Submit
from .service import Hosted, Service, flush_output

TRAILER = struct.Struct("<qd?")
"""What follows the pickle of each result: the worker's number, the call's seconds, and whether it failed."""

# A job that has waited this long behind others goes back, since another node may be free.
_RETURN_SECONDS = 0.2


class PoolOrder(NamedTuple):
    """What a pool asks of each host."""

    setup: Pickled
    deadline: float


class _HostedWorker(JobWorker):
    def __init__(self, load: Callable[[], Hosted]) -> None:
        self._load = load

    def serve(self, handle: WorkerHandle, crash_stack: str | None) -> None:
        hosted = self._load()
        hosted.enter(handle)
        self._load_setup, self._number = hosted.load, handle.number
        super().serve(handle, crash_stack)

    def _answer(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Answer:
        started = time.perf_counter()
        has_failed, data, arrays = super()._answer(function, arguments, keywords)
        flush_output()
        # A failure has a trailer already, with no time in it.
        data = data[: -TRAILER.size] if has_failed else data
        return (
            has_failed,
            data + TRAILER.pack(self._number, time.perf_counter() - started, has_failed),
            arrays,
        )

    def _failure(self, error: BaseException) -> Answer:
        error.add_note(f"It was raised on node {failure.node}.")
        _, data, arrays = super()._failure(error)
        return True, data + TRAILER.pack(self._number, 0, True), arrays


class PoolService(Service):
    def __init__(self, order: PoolOrder, mailbox: Mailbox, site: Site, kept: dict[Any, Any]) -> None:
        super().__init__(mailbox, site)
        self._order = order
        self._waiting = deque[Submit]()
        self._arrived: dict[int, float] = {}
        """When each open job came."""
        self._scheduler: Scheduler | None = None

    def run(self) -> None:
        order, site = self._order, self._site
        self._mailbox.post(Ready())
        if not self._first_staff():
            return
        group = WorkerGroup.jobs((len(self._numbers), site.most_workers), order.deadline, is_listed=False)
        start(group, _HostedWorker, self._hosted(partial(loads, *order.setup)), site.start_method)
        self._scheduler = scheduler = Scheduler(group, 0, False)
        self._exits.callback(scheduler.close)
        self._mailbox.wake = scheduler.wake
        scheduler.tend(partial(self._turn, scheduler))

    def _take(self, message: Any) -> None:
        super()._take(message)
        kind = type(message)
        if kind is Submit:
            self._waiting.append(message)
            self._arrived[message.serial] = time.monotonic()
        elif kind is Staff and self._scheduler:
            self._scheduler.use_workers(len(self._numbers))
        elif kind is Abort and self._scheduler and self._arrived.pop(message.serial, None):
            self._scheduler.abort(message.serial)

    def _turn(self, scheduler: Scheduler, ended: list[tuple[int, Any]], notices: list[str]) -> bool:
        mailbox, messages = self._mailbox, self._printed()
        for serial, outcome in ended:
            del self._arrived[serial]
            messages.append(_done(serial, outcome))
        while mailbox.inbox:
            self._take(mailbox.inbox.popleft())
        while self._waiting and scheduler.wants_more():
            if (job := self._waiting.popleft()).serial in self._arrived:
                try:
                    scheduler.submit(job.serial, job.data, job.arrays)
                except Exception as error:
                    del self._arrived[job.serial]
                    messages.append(_done(job.serial, error))
        messages += [(Notice(notice), 0) for notice in notices]
        messages += [(Returned(serial), 0) for serial in self._withdraw_overdue(scheduler)]
        mailbox.post_all(messages + self._figures(0) if self._arrived else messages)
        return not mailbox.is_closed

    def _withdraw_overdue(self, scheduler: Scheduler) -> list[int]:
        due = time.monotonic() - _RETURN_SECONDS
        if len(self._arrived) <= self._reserved or next(iter(self._arrived.values())) > due:
            return []
        waiting = {job.serial for job in self._waiting}
        extra = [serial for serial, arrived in list(self._arrived.items())[self._reserved :] if arrived < due]
        withdrawn = [serial for serial in extra if serial in waiting or scheduler.cancel(serial)]
        for serial in withdrawn:
            del self._arrived[serial]
        return withdrawn


def _done(serial: int, outcome: Any) -> tuple[Done, int]:
    """The message about a job's end, and its bytes."""
    if type(outcome) is bytes:
        return Done(serial, outcome), len(outcome)
    if type(outcome) is BatchReader:
        outcome = list(outcome.parts())
        return Done(serial, outcome), len(outcome[2]) + sum(array.nbytes for array in outcome[3])
    return Done(serial, outcome), 0

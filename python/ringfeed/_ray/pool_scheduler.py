"""A pool's jobs on a cluster: which node gets each, and what follows a death, a lost node or a slow job."""

import itertools
import math
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from .._common.pickling import Arrays
from .._native import BatchReader
from .._pool.manager import PoolOptions, WorkerDied
from .._pool.packer import Packer
from .._pool.status import NodeStatus
from .._pool.worker import WorkerSetup
from .cluster import Cluster
from .copies import Copier
from .link import Link
from .messages import Abort, Done, Lost, Returned, Submit
from .pool_service import TRAILER, PoolOrder, PoolService
from .reservations import Needs

_TICK = 0.05
# A node is given this many seconds of work ahead, within these limits. A long job waits for a free worker.
_AHEAD_SECONDS, _MOST_AHEAD, _MOST_BYTES_AHEAD = 0.05, 256, 16 << 20
# As on one machine, backups need this many finished jobs, and percentiles are of each worker's latest.
_SEVERAL, _RECENT = 5, 256
# Arrays that several jobs share are put into the object store once. This many sets of them are kept there.
_MOST_SHARED = 8


@dataclass(eq=False, slots=True)
class _Job:
    number: int
    data: bytes
    arrays: Any
    size: int
    history: list[str] = field(default_factory=list)
    attempts: dict[int, Link] = field(default_factory=dict)
    """The host of each attempt that is under way, by its serial."""
    backup: int | None = None
    """The serial of its backup, if it has had one."""
    sent: float = 0.0
    may_be_partly_done: bool = False
    """Whether an attempt was lost with its node, so that nothing is known of its calls."""


class _Times:
    """A worker's jobs."""

    def __init__(self) -> None:
        self.jobs, self.recent = 0, deque[float](maxlen=_RECENT)


def _percentiles(times: Iterable[_Times]) -> tuple[int, float, float]:
    """The jobs of some workers, with the median and the 95th percentile of their seconds."""
    times = list(times)
    seconds = sorted(itertools.chain.from_iterable(own.recent.copy() for own in times)) or [0.0]
    median, p95 = (seconds[math.ceil(len(seconds) * share) - 1] for share in (0.5, 0.95))
    return sum(own.jobs for own in times), median, p95


class RayScheduler:
    """Has the methods of `Scheduler`. Any thread may call `wake`, `cancel`, `is_running` and the statuses."""

    def __init__(self, needs: Needs, options: PoolOptions) -> None:
        self._options, self._packer, self._copier = options, Packer(None), Copier()
        setup = self._packer.pack(WorkerSetup(None, options.initializer))
        service = partial(PoolService, PoolOrder(setup, options.deadline))
        workers = None if options.fills_cluster else options.workers
        self._cluster = Cluster(needs, workers, options.start_method, service, has_guests=False)
        self.wake = self._cluster.wake
        self._waiting: dict[int, _Job] = {}
        """The jobs that no host has. Whoever pops one has it."""
        self._sent: dict[int, _Job] = {}
        self._ended: list[tuple[int, Any]] = []
        self._serials, self._shared = itertools.count(), OrderedDict[tuple[int, ...], Any]()
        self._room = self._retries = self._backups = 0
        self._mean, self._backups_due = _AHEAD_SECONDS * 2, 0.0
        self._times = defaultdict[int, _Times](_Times)
        self._node_times: dict[str, _Times] = {}

    def wants_more(self) -> bool:
        # One job always waits here, which shows that there is work.
        return len(self._waiting) <= self._room

    def submit(self, job: int, pickle: bytes, arrays: Arrays, serials: Iterable[int] = ()) -> None:
        size, stored = len(pickle) + sum(array.nbytes for array in arrays), arrays
        if key := tuple(serials):
            stored = self._shared[key] = self._shared.pop(key, None) or ray.put(arrays)
            if len(self._shared) > _MOST_SHARED:
                self._shared.popitem(last=False)
        self._waiting[job] = _Job(job, pickle, stored, size)
        if size > _MOST_BYTES_AHEAD // _MOST_AHEAD:
            self._room = min(self._room, self._free_workers() + _MOST_BYTES_AHEAD // size)

    def inherit(self, job: int, deaths: list[str]) -> None:
        if deaths and (record := self._waiting.get(job)):
            self._retries += 1
            record.history = list(deaths)

    def cancel(self, job: int) -> bool:
        record = self._waiting.get(job)
        return bool(record and not record.history and self._waiting.pop(job, None))

    def is_running(self, job: int) -> bool:
        return job in self._sent

    def status(self) -> tuple[int, int, int, list[tuple[int, float, float]]]:
        times = self._times.copy()
        workers = [_percentiles([times[number]]) for number in range(self._cluster.reservations.wanted)]
        return sum(node.in_flight for node in self.nodes()), self._retries, self._backups, workers

    def nodes(self) -> tuple[NodeStatus, ...]:
        links = {link.node.name: link for link in self._cluster.links.copy().values()}
        times = dict.fromkeys(links, _Times()) | self._node_times
        statuses = []
        for name, own in times.items():
            workers, jobs = (len(link.reserved), len(link.jobs)) if (link := links.get(name)) else (0, 0)
            statuses.append(NodeStatus(name, workers, min(jobs, workers), *_percentiles([own])))
        return tuple(statuses)

    def tend(self, turn: Callable[[list[tuple[int, Any]], list[str]], bool]) -> None:
        cluster = self._cluster
        while True:
            self._room = sum(max(0, self._limit(link) - len(link.jobs)) for link in cluster.ready_links())
            ended, notices, self._ended, cluster.notices = self._ended, cluster.notices, [], []
            if not turn(ended, notices):
                return
            self._dispatch()
            for link, message in cluster.turn(_TICK, has_work=bool(self._waiting or self._sent)):
                self._take(link, message)

    def close(self) -> None:
        self._waiting.clear()
        self._sent.clear()
        self._shared.clear()
        # The pool has its futures to settle even if the cluster has gone.
        with suppress(ray.exceptions.RayError, OSError):
            self._cluster.close(waits=True)

    def _limit(self, link: Link) -> int:
        return len(link.reserved) * min(1 + int(_AHEAD_SECONDS / max(self._mean, 1e-9)), _MOST_AHEAD)

    def _free_workers(self) -> int:
        return sum(max(0, len(link.reserved) - len(link.jobs)) for link in self._cluster.ready_links())

    def _dispatch(self) -> None:
        links = self._cluster.ready_links()
        for link in links:
            link.staff(list(link.reserved.values()))
        limits = {link: self._limit(link) for link in links}
        for number in sorted(self._waiting.copy()) if links else ():
            link = min(links, key=_load)
            if len(link.jobs) >= limits[link]:
                break
            if job := self._waiting.get(number):
                is_ahead = len(link.jobs) >= len(link.reserved)
                if is_ahead and job.size * len(link.jobs) > _MOST_BYTES_AHEAD * len(link.reserved):
                    break
                if self._waiting.pop(number, None):
                    job.sent, self._sent[number] = time.monotonic(), job
                    self._attempt(job, link)
        if self._options.backups and not self._waiting and time.monotonic() > self._backups_due:
            self._backups_due = time.monotonic() + _TICK / 2
            self._back_up(links)

    def _attempt(self, job: _Job, link: Link) -> int:
        serial = next(self._serials)
        job.attempts[serial], link.jobs[serial] = link, job
        link.outbox.append(Submit(serial, None, job.data, job.arrays))
        return serial

    def _back_up(self, links: list[Link]) -> None:
        """Starts the longest straggler again on an idle worker, of another node if there is one."""
        idle = [link for link in links if len(link.jobs) < len(link.reserved)]
        candidates = [job for job in self._sent.values() if job.backup is None]
        if not (idle and candidates):
            return
        job, (count, _, p95) = min(candidates, key=lambda job: job.sent), _percentiles(self._times.values())
        if count >= _SEVERAL and time.monotonic() - job.sent > 1.5 * p95 + _AHEAD_SECONDS + _TICK:
            link = min(idle, key=lambda link: (link in job.attempts.values(), _load(link)))
            job.backup = self._attempt(job, link)
            self._backups += 1

    def _take(self, link: Link, message: Any) -> None:
        kind = type(message)
        if kind is Lost:
            for serial, job in list(link.jobs.items()):
                # An earlier turn of this loop may have ended the job, with its other attempt on this node.
                if job.attempts.pop(serial, None):
                    job.may_be_partly_done |= serial != job.backup
                    self._lose(job, serial, [f"node {link.node.name} was lost"])
        elif kind in (Done, Returned) and (job := link.jobs.pop(message.serial, None)):
            del job.attempts[message.serial]
            if kind is Done:
                self._settle(link, job, message.serial, message.outcome)
            else:
                # The jobs are no longer as short as they were.
                self._mean = max(self._mean, 2 * _AHEAD_SECONDS)
                self._lose(job, message.serial, [])

    def _settle(self, link: Link, job: _Job, serial: int, outcome: Any) -> None:
        if type(outcome) is bytes:
            has_failed = self._count(link, outcome)
        elif type(outcome) is list:
            outcome = BatchReader(*outcome[:3], list(map(self._copier.copy, outcome[3])))  # type: ignore[call-arg]
            has_failed = self._count(link, outcome.note)
        elif type(outcome) is tuple:
            records = [(data, list(map(self._copier.copy, arrays))) for data, arrays in outcome[0]]
            deaths = [f"on node {link.node.name}, {death}" for death in outcome[1]]
            if not records:
                return self._lose(job, serial, deaths)
            if deaths and job.may_be_partly_done:
                # The call that has died may have run on the lost node too.
                deaths = job.history + deaths
            outcome, has_failed = (
                (records, deaths),
                self._count(link, *(data for data, _ in records)) or bool(deaths),
            )
        else:
            outcome.add_note(f"It was raised on node {link.node.name}.")
            has_failed = True
        if has_failed and serial == job.backup:
            return self._lose(job, serial, [])
        self._end(job, outcome)

    def _count(self, link: Link, *results: bytes) -> bool:
        """Notes the time of a job that gave these results. Returns whether any is a failure."""
        seconds, has_failed = 0.0, False
        for result in results:
            worker, own, is_failure = TRAILER.unpack_from(result, len(result) - TRAILER.size)
            seconds, has_failed = seconds + own, has_failed or is_failure
        if link.node.name not in self._node_times:
            self._node_times = self._node_times | {link.node.name: _Times()}
        for times in (self._times[worker], self._node_times[link.node.name]):
            times.jobs += 1
            times.recent.append(seconds)
        self._mean += (seconds - self._mean) / 8
        return has_failed

    def _lose(self, job: _Job, serial: int, deaths: list[str]) -> None:
        """Deals with an attempt that gave no result. One with no `deaths` is not held against the job."""
        if serial != job.backup:
            job.history += deaths
        if job.attempts:
            # The job waits for its other attempt.
            return
        if len(job.history) <= self._options.retries:
            self._retries += bool(deaths and job.history)
            self._waiting[job.number] = self._sent.pop(job.number)
        else:
            # The rest of a chunk is submitted again, which is safe only if none of it can have run.
            self._end(job, WorkerDied(job.history) if job.may_be_partly_done else ([], job.history))

    def _end(self, job: _Job, outcome: Any) -> None:
        for serial, link in job.attempts.items():
            del link.jobs[serial]
            link.outbox.append(Abort(serial))
        job.attempts.clear()
        del self._sent[job.number]
        self._ended.append((job.number, outcome))


def _load(link: Link) -> float:
    return len(link.jobs) / len(link.reserved)

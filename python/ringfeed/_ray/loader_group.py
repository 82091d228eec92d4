"""A loader's workers on a cluster, as the trainer sees them.

A thread makes every call to Ray. So batches travel while the trainer computes, and a KeyboardInterrupt can
leave nothing half done: each of the trainer's methods changes what the thread sees in a single step.
"""

import itertools
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from .._backend import backend
from .._loader.config import Launch
from .._loader.state import StateTracker
from .._loader.stats import NodeStats
from .._native import BatchReader
from .cluster import Cluster
from .copies import Copier
from .link import Link
from .loader_service import LoaderOrder, LoaderService
from .messages import Clear, Done, Lost, Place, Ready, Seeded, Submit
from .missing_files import missing_on_node
from .reservations import Needs, check_joined
from .shipment import ship

# A batch that this many hosts were lost with may be what kills them, as by filling a node's memory.
_MOST_LOSSES = 5
_TICK, _CLOSE_SECONDS = 0.1, 2


@dataclass(eq=False)
class _Job:
    key: int
    worker: int | None
    data: bytes
    link: Link | None = None
    """The host that was given it last."""
    sent: float = 0.0
    queued: float = 0.0
    """The jobs that its host had for each worker as it was sent."""
    losses: int = 0
    outcome: Any = None


@dataclass(eq=False)
class _Jobs:
    """The jobs since the last `clear`, by their keys."""

    renewals: int
    """How often the trainer has asked for new workers."""
    open: dict[int, _Job] = field(default_factory=dict)


class RayGroup:
    """Has the methods of `WorkerGroup` that a map-style loader uses."""

    def __init__(
        self,
        needs: Needs,
        launch: Launch,
        tracker: StateTracker,
        window: tuple[int, int],
        timeout: float,
        start_method: str | None,
    ) -> None:
        check_joined()
        self._config, workers = launch.config, launch.config.workers
        # The loader keeps it, so that an unchanged data set is not sent again for the next epoch.
        self._shipment = tracker.shipment = ship(launch.config, tracker.shipment)
        self.pickled = self._shipment.pickled
        stored = self._shipment.stored.reference
        service = partial(
            LoaderService, LoaderOrder(stored.hex(), backend.__name__, launch.seeds, window[1], timeout)
        )
        self._cluster = Cluster(
            needs, workers, start_method or "fork", service, has_guests=True, stored=stored
        )
        self._depth = -(-window[0] // workers)
        """The batches that a node is given for each of its reservations."""
        self._jobs = self._known = _Jobs(0)
        """The trainer's jobs, and those that the thread last saw."""
        self._homes: dict[int, Link] = {}
        self._seeded: Seeded | None = None
        self._serials, self._batches = itertools.count(), Counter[str]()
        self._nodes: dict[str, NodeStats] = {}
        self._past_restarts = self._restarts = self.largest_result = 0
        self._copier = Copier()
        self._bell = SimpleQueue[None]()
        self._error: Exception | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._tend, name="ringfeed-ray", daemon=True)
        self._thread.start()
        _GROUPS.add(self)

    def submit(self, key: int, worker: int | None, job: bytes) -> None:
        self._jobs.open.setdefault(key, _Job(key, worker, job))
        self._cluster.wake()

    def collect(self, ready: dict[int, Any], should_wait: bool, limit: float | None = None) -> str | None:
        if not self._thread.is_alive():
            raise self._error or RuntimeError(
                "the loader's workers were closed, or belong to another process"
            )
        if not self._take_ended(ready) and should_wait and not self._cluster.notices:
            with suppress(Empty):
                self._bell.get(timeout=limit or _TICK)
            self._take_ended(ready)
        return self._cluster.notices.pop(0) if self._cluster.notices else None

    def _take_ended(self, ready: dict[int, Any]) -> bool:
        while not self._bell.empty():
            self._bell.get()
        jobs = self._jobs.open
        ended = [job for job in jobs.values() if job.outcome is not None]
        for job in ended:
            ready[job.key] = missing_on_node(self._config, job.data, job.outcome) or job.outcome
            del jobs[job.key]
        return bool(ended)

    def clear(self) -> None:
        self._jobs = _Jobs(self._jobs.renewals)
        self._cluster.wake()

    def renew_workers(self) -> bool:
        self._jobs = _Jobs(self._jobs.renewals + 1)
        return True

    def rebalance(self) -> None:
        """Each host does this for its own workers."""

    def set_window(self, window: int) -> None:
        """Each host keeps as many slots as it has jobs."""

    def is_usable(self) -> bool:
        return self._thread.is_alive() and self._cluster.is_joined() and self._shipment.is_current()

    def restarts(self) -> int:
        return self._restarts

    def nodes(self) -> tuple[NodeStats, ...]:
        return tuple(self._nodes.values())

    def close(self) -> None:
        self._is_closed = True
        self._cluster.wake()
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)

    def _tend(self) -> None:
        try:
            while not self._is_closed:
                self._dispatch()
                for link, message in self._cluster.turn(_TICK, has_work=bool(self._jobs.open)):
                    self._take(link, message)
                if self._cluster.notices:
                    self._bell.put(None)
        except Exception as error:
            self._error = error
        finally:
            with suppress(Exception):
                self._cluster.close(waits=False)
            self._bell.put(None)

    def _take(self, link: Link, message: Any) -> None:
        kind = type(message)
        if kind is Done and (job := link.jobs.pop(message.serial, None)) and job.outcome is None:
            outcome = self._opened(*message.outcome)
            if link is job.link:
                link.pace.add(time.monotonic() - job.sent, job.queued)
            self._batches[link.node.id] += 1
            self._count(link)
            job.outcome = outcome
            self._bell.put(None)
        elif kind is Ready and self._seeded:
            link.outbox.append(self._seeded)
        elif kind is Seeded and not self._seeded:
            self._seeded = message
            for other in self._cluster.links.values():
                other.outbox.append(message)
        elif kind is Lost:
            self._past_restarts += link.figures.restarts + len(link.started)
            link.figures = link.figures._replace(memory=())
            self._count(link)
            for job in link.jobs.values():
                job.losses += 1
                if job.losses >= _MOST_LOSSES and job.outcome is None:
                    job.outcome = RuntimeError(
                        f"the workers of {job.losses} nodes were lost while they had one batch, the last on "
                        f"{link.node.name}\n\n{message.story}"
                    )

    def _opened(self, kind: Any, arguments: tuple[Any, ...]) -> Any:
        if kind is not BatchReader:
            return kind(*arguments)
        structure, pickled, note, arrays = arguments
        self.largest_result = max(
            self.largest_result, len(pickled or b"") + sum(array.nbytes for array in arrays)
        )
        return BatchReader(structure, pickled, note, list(map(self._copier.copy, arrays)))

    def _count(self, link: Link) -> None:
        """Brings the figures that the trainer reads up to date."""
        stats = NodeStats(link.node.name, self._batches[link.node.id], link.figures.memory)
        self._nodes = self._nodes | {link.node.id: stats}
        self._restarts = self._past_restarts + sum(
            other.figures.restarts for other in self._cluster.links.values()
        )

    def _dispatch(self) -> None:
        jobs, cluster = self._jobs, self._cluster
        if jobs is not self._known:
            self._forget(renews=jobs.renewals != self._known.renewals)
            self._known = jobs
        if not (links := cluster.ready_links()):
            return
        if self._config.worker_init_fn and not self._seeded:
            # The others cannot begin before worker 0 has, even if it has no job.
            self._home(0, links)
        # Ray takes up to a minute to report a node that has fallen silent. Others need not wait for that.
        now = time.monotonic()
        silent = {link for link in links if link.jobs and now > link.heard + link.pace.patience()}
        answering = [link for link in links if link not in silent]
        for job in list(jobs.open.values()):
            is_in_hand = job.link and job.link.is_ready and (job.link not in silent or job.worker is not None)
            if job.outcome is not None or is_in_hand:
                continue
            if link := self._quickest(answering) if job.worker is None else self._home(job.worker, links):
                job.link, job.sent, job.queued = link, now, len(link.jobs) / max(1, len(link.reserved))
                link.jobs[serial := next(self._serials)] = job
                link.outbox.append(Submit(serial, job.worker, job.data, []))

    def _forget(self, *, renews: bool) -> None:
        if renews:
            self._past_restarts = self._restarts
            self._cluster.stop_hosts()
            self._homes.clear()
        for link in self._cluster.links.values():
            if link.jobs:
                link.jobs.clear()
                link.outbox.append(Clear())

    def _quickest(self, links: list[Link]) -> Link | None:
        """The host from which one more batch would arrive first, among those that have room for it."""
        free = [link for link in links if len(link.jobs) < self._depth * len(link.reserved)]
        link = min(
            free, key=lambda link: link.pace.estimate(len(link.jobs) / len(link.reserved)), default=None
        )
        if link:
            link.staff(list(link.reserved.values()))
        return link

    def _home(self, worker: int, links: list[Link]) -> Link | None:
        """The host that runs `worker`, or None if that has to wait.

        Only its own process can stand for a worker. So one that has no reservation runs as a *guest* beside
        others. It stays there when it gets one, since it may keep something that no batch has shown yet.
        """
        cluster, home = self._cluster, self._homes.get(worker)
        if home and home.is_ready:
            return home
        reservation = cluster.reservations.of_worker.get(worker)
        own = reservation and cluster.links.get(reservation.node.id)
        if own and own.is_ready:
            own.staff(list(own.reserved.values()))
            self._homes[worker] = own
            return own
        if not home and (own or cluster.reservations.is_coming(worker)):
            return None
        if not home and not all(link.is_ready for link in cluster.links.values()):
            # The first host to be ready would get all the guests.
            return None
        link = min(
            links, key=lambda link: (len(link.started | link.reserved.keys()) + 1) / len(link.reserved)
        )
        places = list(link.reserved.values())
        link.staff([*places, Place(worker, places[len(link.started) % len(places)].gpus)])
        self._homes[worker] = link
        return link


_GROUPS = weakref.WeakSet[RayGroup]()


def _at_exit() -> None:
    for group in list(_GROUPS):
        group.close()


# Unlike atexit's, this is sure to run before Ray leaves the cluster.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]

"""A loader's workers on one node."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._backend import backend
from .._common.bootstrap import start
from .._common.failure import Pickled
from .._common.pickling import loads
from .._datasets.ahead import cached_sources, fetch_ahead
from .._inspect.watch import leave_out_surroundings
from .._loader.config import Launch, LoaderConfig, Seeds
from .._loader.note import indices_of
from .._loader.seeding import Roots
from .._loader.stats import memory_of
from .._loader.worker import LoaderWorker
from .._native import BatchReader, DeathReport, WorkerGroup, WorkerHandle
from .host import Mailbox
from .messages import Clear, Done, Notice, Ready, Seeded, Site, Staff, Submit
from .service import Hosted, Service, path_of
from .shipment import fetched


class LoaderOrder(NamedTuple):
    """What a loader asks of each host."""

    key: str
    """Stands for the data set, which the host may have already."""
    backend: str
    seeds: Seeds
    most_jobs: int
    timeout: float


def _launch(config: Pickled, seeds: Seeds) -> Launch:
    return Launch(loads(*config), seeds)


class _HostedWorker(LoaderWorker):
    def __init__(self, load: Callable[[], tuple[Hosted, str]]) -> None:
        self._load = load

    def serve(self, handle: WorkerHandle, crash_stack: str | None) -> None:
        hosted, roots = self._load()
        hosted.enter(handle)
        leave_out_surroundings()
        self._load_launch, self._roots = hosted.load, Roots(roots)
        super().serve(handle, crash_stack)


class LoaderService(Service):
    def __init__(self, order: LoaderOrder, mailbox: Mailbox, site: Site, kept: dict[Any, Any]) -> None:
        super().__init__(mailbox, site)
        self._order, self._kept = order, kept
        self._roots_file = self._new_file("ringfeed-roots")
        os.ftruncate(self._roots_file, Roots.BYTES)
        self._roots, self._has_told_roots = Roots(path_of(self._roots_file)), False
        self._waiting = deque[Submit]()
        self._running = 0
        self._group: WorkerGroup | None = None

    def _config(self) -> LoaderConfig:
        key, kept = self._order.key, self._kept
        if backend.__name__ != self._order.backend:
            raise RuntimeError("either the node and the program both need torch, or neither may have it")
        if key not in kept:
            # Unpickling a class of the main script also changes it for the instances that are here.
            kept.clear()
            config = loads(*fetched(self._site.stored))
            config.prepare()
            kept[key] = config
        return kept[key]  # type: ignore[no-any-return]

    def run(self) -> None:
        self._loaded = config = self._config()
        self._is_cached = any(True for _ in cached_sources(config.dataset))
        self._mailbox.post(Ready())
        if not self._first_staff():
            return
        group = self._start(Launch(config, self._order.seeds))
        while not self._mailbox.is_closed:
            while self._mailbox.inbox:
                self._take(self._mailbox.inbox.popleft())
            self._feed(group)
            ready: dict[int, Any] = {}
            notice = group.collect(ready, True)
            self._running -= len(ready)
            self._feed(group)
            self._report(group, ready, notice)

    def _start(self, launch: Launch) -> WorkerGroup:
        order, site = self._order, self._site
        group = WorkerGroup.prefetchers(
            (len(self._numbers), site.most_workers), (1, order.most_jobs), order.timeout, is_listed=False
        )
        self._exits.callback(group.close)
        load = (
            (lambda: launch)
            if site.start_method == "fork"
            else partial(_launch, fetched(site.stored), order.seeds)
        )
        start(
            group,
            _HostedWorker,
            (self._hosted(load), path_of(self._roots_file)),
            site.start_method,
        )
        self._group, self._mailbox.wake = group, group.wake
        return group

    def _take(self, message: Any) -> None:
        super()._take(message)
        kind = type(message)
        if kind is Submit:
            self._waiting.append(message)
            if self._is_cached:
                indices = indices_of(message.data, is_batched=self._loaded.is_batched)
                fetch_ahead(self._loaded.dataset, indices, len(self._waiting) + self._running)
        elif kind is Seeded:
            self._roots.publish(message.roots)
            self._has_told_roots = True
        elif kind is Staff and self._group:
            self._group.use_workers(len(self._numbers))
        elif kind is Clear and self._group:
            self._group.clear()
            self._waiting.clear()
            self._running = 0

    def _feed(self, group: WorkerGroup) -> None:
        """Where there are more workers than reservations, no more of them work at once than that."""
        is_limited = len(self._numbers) > self._reserved and self._has_roots()
        while self._waiting and not (is_limited and self._running >= self._reserved):
            job = self._waiting.popleft()
            self._running += 1
            group.submit(job.serial, None if job.worker is None else self._numbers[job.worker], job.data)
        group.set_window(max(self._running + 2, 3 * self._reserved))
        group.rebalance()

    def _has_roots(self) -> bool:
        """Until then, workers wait for worker 0."""
        return not self._loaded.worker_init_fn or self._roots.published() is not None

    def _report(self, group: WorkerGroup, ready: dict[int, Any], notice: str | None) -> None:
        messages = self._printed()
        if not self._has_told_roots and (roots := self._roots.published()) is not None:
            self._has_told_roots = True
            messages.append((Seeded(roots), 0))
        if notice:
            messages.append((Notice(notice), 0))
        if ready or self._running:
            messages += self._figures(group.restarts(), partial(memory_of, group, "smaps_rollup"))
        for serial, outcome in ready.items():
            if type(outcome) is BatchReader:
                parts = outcome.parts()
                size = len(parts[1] or b"") + sum(array.nbytes for array in parts[3])
                messages.append((Done(serial, (BatchReader, parts)), size))
            elif type(outcome) is DeathReport:
                story = f"on node {self._site.node}, {outcome.story}"
                details = story, outcome.item, outcome.is_bad_item, outcome.is_timeout, outcome.stack
                messages.append((Done(serial, (DeathReport, details)), 0))
            else:
                messages.append(
                    (Done(serial, (type(outcome), (f"on node {self._site.node}, {outcome}",))), 0)
                )
        self._mailbox.post_all(messages)

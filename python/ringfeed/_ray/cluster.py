"""The hosts of one loader or pool, which follow its reservations as nodes are lost and join."""

import os
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import ray

from .._native import MAX_WORKERS
from .link import Link
from .messages import Broken, Done, Figures, Lost, Notice, Place, Printed, Ready, Site
from .reservations import Needs, Node, Reservations, check_joined, connection, fitting
from .settings import present_settings

# A host that is lost this often on a live node before it has a job, with none done in between, is given up.
_MOST_LOSSES = 3
_QUICKEST_POLL, _SLOWEST_POLL = 0.01, 0.5
# Waiting this long for resources, or for a host, is reported.
_SHORTAGE_SECONDS, _SILENCE_SECONDS = 10, 30
_STOP_SECONDS = 10


class Cluster:
    """Any thread may call `wake` and take `notices`. One thread does everything else."""

    def __init__(
        self,
        needs: Needs,
        workers: int | None,
        start_method: str | None,
        service: Callable[..., Any],
        *,
        has_guests: bool,
        stored: Any = None,
    ) -> None:
        """With no number of `workers`, there are as many as fit. `service` makes a `Service` on a node.

        If it `has_guests`, workers may also run on nodes where they have no reservation.
        """
        check_joined()
        self._needs, self._workers, self._start_method = needs, workers, start_method
        self._service, self._has_guests, self._connection = pickle.dumps(service), has_guests, connection()
        has_own_folder = "working_dir" in {**ray.get_runtime_context().runtime_env, **needs.runtime_env}
        self._folder = None if has_own_folder else os.getcwd()
        self._stored, self._settings = stored, present_settings()
        self.reservations = Reservations(needs)
        self.links: dict[str, Link] = {}
        """The hosts, by the ids of their nodes."""
        self.notices = list[str]()
        self._bell = SimpleQueue[None]()
        self.wake = partial(self._bell.put, None)
        self._changed = self._poll_due = time.monotonic()
        self._is_stale, self._has_warned = True, False
        self._losses = Counter[str]()
        self._last_loss: dict[str, str] = {}
        self._reported: dict[str, float] = {}
        """For each node, the `heard` of the last silence that was reported."""

    def is_joined(self) -> bool:
        return connection() == self._connection

    def _check_joined(self) -> None:
        """A call to Ray would otherwise start a cluster on this machine."""
        if not self.is_joined():
            raise RuntimeError("the program has left the Ray cluster that the workers were on")

    def ready_links(self) -> list[Link]:
        return [link for link in self.links.values() if link.is_ready and link.reserved]

    def turn(self, limit: float, *, has_work: bool) -> Iterator[tuple[Link, Any]]:
        """Sends what the links hold, and waits for news for at most `limit` seconds.

        It gives the messages that the loader or the pool has to act on, and raises if they cannot go on. With
        no work it makes no call to Ray, so that the program can safely leave the cluster.
        """
        self._check_joined()
        for link in self.links.values():
            link.flush()
        is_polling = has_work and (self._is_stale or not (self._workers and self.reservations.is_complete()))
        with suppress(Empty):
            self._bell.get(
                timeout=max(0, min(limit, self._poll_due - time.monotonic())) if is_polling else limit
            )
            while True:
                self._bell.get_nowait()
        self._check_joined()
        for link in list(self.links.values()):
            for message in link.messages():
                if not self._handle(link, message):
                    yield link, message
        if is_polling and time.monotonic() >= self._poll_due:
            self._poll()
        self._report_silence()

    def _handle(self, link: Link, message: Any) -> bool:
        """Returns true if that is all there is to do about `message`."""
        kind = type(message)
        if kind is Done:
            self._losses[link.node.id] = 0
        elif kind is Printed:
            with suppress(AttributeError, OSError, ValueError):
                print(message.text, end="", file=getattr(sys, message.stream), flush=True)
        elif kind is Figures:
            link.figures = message
        elif kind is Notice:
            self.notices.append(f"on node {link.node.name}, {message.text}")
        elif kind is Ready:
            link.is_ready = True
        elif kind is Broken:
            # A later attempt gets a new process, which sees the modules that have been installed since.
            self.links.pop(link.node.id).kill()
            raise message.failure.exception()
        elif kind is Lost:
            del self.links[link.node.id]
            # A host's jobs may be what killed it, and they have their own limits.
            self._losses[link.node.id] += not link.jobs
            self._last_loss[link.node.id] = message.story
            self._is_stale, self._changed, self._poll_due = True, time.monotonic(), 0
            if link.started:
                self.notices.append(f"the workers on node {link.node.name} were lost")
        return kind in (Printed, Figures, Notice)

    def _poll(self) -> None:
        """Asks where the reservations are, and starts a host on each of those nodes that has none."""
        reservations, before = self.reservations, self.reservations.of_worker
        reservations.want(self._workers or min(fitting(self._needs), MAX_WORKERS))
        reservations.refresh()
        places: dict[Node, dict[int, Place]] = {}
        for worker, reservation in reservations.of_worker.items():
            places.setdefault(reservation.node, {})[worker] = Place(worker, reservation.gpus)
        for link in self.links.values():
            link.reserved = {}
        for node, own in places.items():
            (self.links.get(node.id) or self._open(node)).reserved = own
        now = time.monotonic()
        if reservations.of_worker != before:
            self._changed = now
        self._is_stale = False
        self._poll_due = now + min(max((now - self._changed) / 4, _QUICKEST_POLL), _SLOWEST_POLL)
        placed, wanted = len(reservations.of_worker), reservations.wanted
        if placed < wanted and now > self._changed + _SHORTAGE_SECONDS and not self._has_warned:
            self._has_warned = True
            self.notices.append(
                f"Ray has room for {placed} of {wanted} workers, which each need {self._needs.resources}; "
                "the others wait for a node to join, or for other work to end"
            )

    def _open(self, node: Node) -> Link:
        if self._losses[node.id] >= _MOST_LOSSES:
            raise RuntimeError(
                f"the workers on node {node.name} were lost {_MOST_LOSSES} times, with no job done; "
                f"the node needs the program's Python packages, with ringfeed\n\n{self._last_loss[node.id]}"
            )
        most = self._workers or MAX_WORKERS
        site = Site(
            node.name,
            most if self._has_guests else min(most, node.room),
            self._start_method,
            self._folder,
            self._settings,
            self._stored,
        )
        link = self.links[node.id] = Link(node, self._needs, site, self._service, self.wake)
        return link

    def _report_silence(self) -> None:
        now = time.monotonic()
        for link in self.links.values():
            if link.is_ready and not link.jobs:
                link.heard = now
            elif now > link.heard + _SILENCE_SECONDS and self._reported.get(link.node.id) != link.heard:
                self._reported[link.node.id] = link.heard
                doing = "has not answered" if link.is_ready else "has been starting its workers"
                self.notices.append(f"node {link.node.name} {doing} for {_SILENCE_SECONDS} s")

    def stop_hosts(self) -> list[Any]:
        """Ends every worker, until the next turn. Returns references that are ready once they have ended."""
        links, self.links = self.links, {}
        self._is_stale, self._poll_due = True, 0
        return [link.stop() for link in links.values()]

    def close(self, *, waits: bool) -> None:
        """Gives the resources back. If it `waits`, that is after the workers have ended."""
        if not self.is_joined():
            return
        stopped = self.stop_hosts()
        if waits and stopped:
            ray.wait(stopped, num_returns=len(stopped), timeout=_STOP_SECONDS)
        self.reservations.release()

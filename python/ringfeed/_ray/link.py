"""A caller's connection to the host on one node."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .._native import VERSION
from .host import HostActor
from .messages import Figures, Lost, Place, Site, Staff
from .reservations import Needs, Node, connection

# With two calls open, a host prepares one reply while another travels.
_OPEN_CALLS = 2
# A new host takes seconds to import torch, so an idle one is kept for the next epoch or pool.
_IDLE_SECONDS = 120
_HALF_LIFE = 0.5
# A host that has jobs gives a sign of life every second.
_LEAST_PATIENCE = 3.0

_sessions = itertools.count(1)
_idle: dict[int, tuple[Any, Any, threading.Timer]] = {}
"""For each idle host: its purpose, its actor, and the timer that drops it. Whoever pops one has it."""


def _take_idle(purpose: Any) -> Any:
    for number, (own, actor, timer) in _idle.copy().items():
        if own == purpose and _idle.pop(number, None):
            timer.cancel()
            return actor
    return None


class Turnaround:
    """How long a host takes to answer, with its workers' speed and the network's."""

    def __init__(self) -> None:
        self._seconds, self._measured = 0.0, 0.0

    def add(self, seconds: float, queued: float) -> None:
        """Takes in a job that found `queued` others for each worker."""
        self._seconds += (seconds / (1 + queued) - self._seconds) / (4 if self._seconds else 1)
        self._measured = time.monotonic()

    def patience(self) -> float:
        """The seconds of silence after which the host may well be gone."""
        return max(_LEAST_PATIENCE, 10 * self._seconds)

    def estimate(self, queued: float) -> tuple[float, float]:
        """The seconds for one more job, and what decides between hosts that have not answered yet."""
        if not self._seconds:
            return math.inf if queued >= 1 else 0, queued
        # A slow answer may have been chance, so an idle host is tried again after a while.
        trust = 1 if queued else 0.5 ** ((time.monotonic() - self._measured) / _HALF_LIFE)
        return self._seconds * trust * (1 + queued), queued


class Link:
    """One session with a host. Only one thread uses it."""

    def __init__(
        self, node: Node, needs: Needs, site: Site, service: bytes, wake: Callable[[], None]
    ) -> None:
        self.node, self._wake, self._session = node, wake, next(_sessions)
        self.is_ready = False
        """Whether the host has started, and has not been lost since."""
        self.reserved: dict[int, Place] = {}
        """The workers whose resources are on this node."""
        self.started: set[int] = set()
        """The workers that the host has been told to run."""
        self.jobs: dict[int, Any] = {}
        """The jobs that the host has, by their serials."""
        self.pace = Turnaround()
        self.figures = Figures(0, ())
        self.heard = time.monotonic()
        """When the host last answered, or had no reason to."""
        self.outbox: list[Any] = []
        self._staffed = 0
        self._purpose = connection(), node.id, needs.runtime_env
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        self._actor = (
            _take_idle(self._purpose)
            or HostActor.options(scheduling_strategy=strategy, runtime_env=needs.runtime_env or None).remote()
        )
        self._calls = deque([self._watched(self._actor.start.remote(self._session, VERSION, site, service))])
        """The calls whose failure would mean that messages were lost."""
        self._replies = deque(self._receive() for _ in range(_OPEN_CALLS))

    def _watched(self, reference: Any) -> Future[Any]:
        future: Future[Any] = reference.future()
        wake = self._wake
        future.add_done_callback(lambda done: done.exception() and wake())
        return future

    def _receive(self) -> Future[Any]:
        future: Future[Any] = self._actor.receive.remote(self._session).future()
        wake = self._wake
        future.add_done_callback(lambda _: wake())
        return future

    def staff(self, places: list[Place]) -> None:
        """Has the host run those of `places` that it does not yet."""
        new = [place for place in places if place.number not in self.started]
        if new or self._staffed != len(self.reserved):
            self.started.update(place.number for place in new)
            self._staffed = len(self.reserved)
            self.outbox.append(Staff(new, max(1, self._staffed)))

    def flush(self) -> None:
        if self.outbox:
            self._calls.append(self._watched(self._actor.send.remote(self.outbox)))
            self.outbox = []

    def messages(self) -> Iterator[Any]:
        """What has arrived. The last may be `Lost`."""
        try:
            while self._replies[0].done():
                reply = self._replies.popleft().result()
                self._replies.append(self._receive())
                self.heard = time.monotonic()
                yield from reply
            while self._calls and self._calls[0].done():
                self._calls.popleft().result()
        except ray.exceptions.RayError as error:
            self.kill()
            yield Lost(str(error))

    def kill(self) -> None:
        self.is_ready = False
        ray.kill(self._actor)

    def stop(self) -> Any:
        """Ends the session, and keeps the host for another. Returns a reference that is ready at that end."""
        self.is_ready, stopped = False, self._actor.stop.remote()
        # Ray ends an actor as its last handle goes.
        timer = threading.Timer(_IDLE_SECONDS, _idle.pop, [self._session, None])
        timer.daemon = True
        _idle[self._session] = self._purpose, self._actor, timer
        timer.start()
        self._actor = None
        return stopped

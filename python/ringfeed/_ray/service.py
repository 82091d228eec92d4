"""What the loader's and the pool's work on a node have in common: the workers' places and their output."""

import codecs
import fcntl
import os
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self

import ray

from .._common import failure
from .._common.memory_file import memory_file
from .._native import WorkerHandle
from .host import Mailbox
from .messages import Figures, Place, Printed, Site, Staff
from .settings import Settings, apply

_STREAMS = {"stdout": 1, "stderr": 2}
_PIPE_BYTES = 1 << 20
_SIGN_SECONDS = 1.0
# Measuring the workers' memory may take this share of a host's time.
_MEMORY_SHARE = 0.01


class Hosted(NamedTuple):
    """What a worker on a node starts with. Paths stand for descriptors, which a spawned worker lacks."""

    node: str
    settings: Settings
    places: str
    """The file that has a pickled `Place` for each worker."""
    pipes: dict[str, str]
    load: Callable[[], Any]
    """Gives what a local worker starts with."""

    def enter(self, handle: WorkerHandle) -> None:
        """Gives the worker its number and its GPUs, and sends its output to the host."""
        with open(self.places, "rb") as file:
            place: Place = [pickle.load(file) for _ in range(handle.number + 1)][-1]
        handle.number, failure.node = place.number, self.node
        apply(self.settings)
        if place.gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = place.gpus
        for name, number in _STREAMS.items():
            pipe = os.open(self.pipes[name], os.O_WRONLY)
            os.dup2(pipe, number)
            os.close(pipe)
            stream = open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)
        if ray.is_initialized():
            # Ray's threads did not survive the fork, and every call would wait for them for ever.
            ray._private.worker.Worker.core_worker = property(_refuse_ray)
            ray._private.worker.global_worker.mode = None


def _refuse_ray(_: Any) -> None:
    raise RuntimeError(
        'a forked worker cannot call Ray; start the workers with "spawn", and call ray.init there'
    )


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


class Service(ABC):
    """Runs one session's workers on a node. One thread uses it.

    Their board is not listed. Ray kills a host together with its supervisor, so nobody would remove the name.
    """

    def __init__(self, mailbox: Mailbox, site: Site) -> None:
        self._mailbox, self._site, self._exits = mailbox, site, ExitStack()
        self._numbers: dict[int, int] = {}
        """Each worker's number in this node's group, by its number among all of the caller's."""
        self._reserved = 0
        self._places = self._new_file("ringfeed-places")
        self._pipes = {name: self._new_pipe() for name in _STREAMS}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in _STREAMS}
        self._last, self._figures_due, self._memory_due = Figures(0, ()), 0.0, 0.0
        # Where the nodes share a file system, relative paths then mean what they mean to the caller.
        if site.folder:
            with suppress(OSError):
                os.chdir(site.folder)
        apply(site.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @abstractmethod
    def run(self) -> None:
        """Says `Ready`, and works until the mailbox is closed."""

    def _new_file(self, name: str) -> int:
        file = memory_file(name)
        self._exits.callback(os.close, file)
        return file

    def _new_pipe(self) -> int:
        reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        for end in (reader, writer):
            self._exits.callback(os.close, end)
        with suppress(OSError):
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return reader

    def _hosted(self, load: Callable[[], Any]) -> Hosted:
        pipes = {name: path_of(pipe) for name, pipe in self._pipes.items()}
        return Hosted(self._site.node, self._site.settings, path_of(self._places), pipes, load)

    def _first_staff(self) -> bool:
        """Waits for the first workers' places. Returns false if the session ends before that."""
        mailbox = self._mailbox
        while not self._numbers and not mailbox.is_closed:
            mailbox.bell.wait()
            mailbox.bell.clear()
            while mailbox.inbox and not self._numbers:
                self._take(mailbox.inbox.popleft())
        return not mailbox.is_closed

    def _take(self, message: Any) -> None:
        """Acts on a message from the caller."""
        if type(message) is Staff:
            for place in message.places:
                os.write(self._places, pickle.dumps(place))
                self._numbers[place.number] = len(self._numbers)
            self._reserved = message.reserved

    def _printed(self) -> list[tuple[Any, int]]:
        """Messages with what the workers have written since the last call."""
        messages: list[tuple[Any, int]] = []
        for name, pipe in self._pipes.items():
            try:
                data = os.read(pipe, _PIPE_BYTES)
            except BlockingIOError:
                continue
            messages.append((Printed(name, self._decoders[name].decode(data)), len(data)))
        return messages

    def _figures(self, restarts: int, memory: Callable[[], tuple[Any, ...]] = tuple) -> list[tuple[Any, int]]:
        """A message with the figures, if one is due."""
        if (now := time.monotonic()) < self._figures_due and restarts == self._last.restarts:
            return []
        if now >= self._memory_due or restarts != self._last.restarts:
            self._last = Figures(restarts, memory())
            self._memory_due = now + (time.monotonic() - now) / _MEMORY_SHARE
        self._figures_due = now + _SIGN_SECONDS
        return [(self._last, 0)]


def path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"

"""What a caller and its hosts tell each other."""

from typing import Any, NamedTuple

from .._common.failure import Failure
from .._common.pickling import Arrays
from .settings import Settings


class Site(NamedTuple):
    """What a host has to know to run workers of any kind."""

    node: str
    """The node's name in messages."""
    most_workers: int
    start_method: str | None
    folder: str | None
    """The caller's working directory, unless a runtime environment has replaced it."""
    settings: Settings
    stored: Any
    """A reference to what the workers need from Ray's object store. Only Ray can pickle it."""


class Place(NamedTuple):
    """A worker that a host is to run."""

    number: int
    """Its number among all of the caller's workers."""
    gpus: str | None
    """Its `CUDA_VISIBLE_DEVICES`."""


class Staff(NamedTuple):
    """Tells a host to start these workers too. Of all its workers, `reserved` may work at once."""

    places: list[Place]
    reserved: int


class Submit(NamedTuple):
    """Gives a host a job."""

    serial: int
    worker: int | None
    """The only worker that may do it."""
    data: bytes
    arrays: Arrays | Any
    """The arrays, or a reference to them in Ray's object store."""


class Abort(NamedTuple):
    """Tells a pool's host to drop a job, even if it has begun."""

    serial: int


class Clear(NamedTuple):
    """Tells a loader's host to forget every job."""


class Seeded(NamedTuple):
    """What `worker_init_fn` has seeded in worker 0. That worker's host says it, and the others are told."""

    roots: dict[str, int]


class Ready(NamedTuple):
    """Says that a host can take jobs."""


class Done(NamedTuple):
    """Says how a job ended."""

    serial: int
    outcome: Any


class Returned(NamedTuple):
    """Gives back a job that no worker has started."""

    serial: int


class Notice(NamedTuple):
    """A warning for the caller's user."""

    text: str


class Printed(NamedTuple):
    """What workers have written to "stdout" or "stderr"."""

    stream: str
    text: str


class Figures(NamedTuple):
    """A host's sign of life, with its count of replaced workers and each worker's memory."""

    restarts: int
    memory: tuple[Any, ...]


class Broken(NamedTuple):
    """Says that a host's workers cannot start or go on."""

    failure: Failure


class Lost(NamedTuple):
    """Stands for a host's last message, once Ray has reported that it or its node is gone."""

    story: str

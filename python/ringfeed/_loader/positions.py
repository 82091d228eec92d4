"""Positions in an iterable data set, and their saved form."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Self

State = dict[str, Any]


class Position(NamedTuple):
    """What one worker's iterable has given in this epoch."""

    batches: int = 0
    samples: int = 0
    digest: int | None = 0
    """The digest of the samples in their order, or None if it is not known."""
    digest_sum: int = 0
    """A digest of the samples that does not depend on their order."""


class ResumePoint(NamedTuple):
    """How far one worker has got, with all that a new worker needs to get there too.

    The new worker restores `memory`, loads `snapshot` if there is one, and replays the batches from `origin`
    to `position`.
    """

    position: Position = Position()
    has_ended: bool = False
    origin: Position = Position()
    """Where `snapshot` was taken, or the epoch's start."""
    snapshot: bytes | None = None
    """The pickled state of an iterable that has a `state_dict`."""
    checks: tuple[tuple[int, int], ...] = ()
    """Some counts of batches after `origin`, each with the digest there."""
    memory: bytes | None = None
    """What the data set remembered from earlier epochs as this one began, pickled."""
    next_memory: bytes | None = None
    """What the data set will remember as the next epoch begins."""

    def packed(self) -> tuple[Any, ...]:
        """The point as plain tuples, which pickle several times faster."""
        return tuple(self.position), self.has_ended, tuple(self.origin), *self[3:]

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> Self:
        return cls(Position(*packed[0]), packed[1], Position(*packed[2]), *packed[3:])

    def saved(self) -> State:
        # A pickle inside the state would get round `weights_only=True`.
        return {
            "position": list(self.position),
            "has_ended": self.has_ended,
            "origin": list(self.origin),
            "checks": list(map(list, self.checks)),
        } | {name: (value := getattr(self, name)) and pickle.loads(value) for name in _PICKLED}

    @classmethod
    def load(cls, saved: State) -> Self:
        return cls(
            position=Position(*saved["position"]),
            has_ended=saved["has_ended"],
            origin=Position(*saved["origin"]),
            checks=tuple(map(tuple, saved["checks"])),
            **{name: saved[name] and pickle.dumps(saved[name]) for name in _PICKLED},
        )


_PICKLED = ("snapshot", "memory", "next_memory")


class StreamPositions:
    """How much of each worker's iterable the trainer has had. With no workers there is one point."""

    def __init__(self, points: list[ResumePoint], turn: int, pipe_seed: int | None) -> None:
        self.points, self.turn, self.pipe_seed = points, turn, pipe_seed
        self.random: State | None = None
        """The global random states at the iterable's `iter` and first `next`, if there are no workers."""
        self.refresh: Callable[[], None] = lambda: None

    @classmethod
    def load(cls, state: State) -> Self:
        positions = cls(list(map(ResumePoint.load, state["marks"])), state["turn"], state["pipe_seed"])
        positions.random = state["random"]
        return positions

    def state(self) -> State:
        self.refresh()
        points = list(map(ResumePoint.saved, self.points))
        return {"marks": points, "turn": self.turn, "pipe_seed": self.pipe_seed, "random": self.random}

    def carried_over(self) -> list[ResumePoint]:
        """The next epoch's points, for data sets that live on from one epoch to the next."""
        return [ResumePoint(memory=point.next_memory or point.memory) for point in self.points]

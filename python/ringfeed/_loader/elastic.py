"""An epoch under an `ElasticSampler`, which is computed and never replayed."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._datasets.batching import Batching, Place, batching_of
from .._datasets.distributed import IndicesAt
from .._datasets.steps import Steps
from .._inspect.rng import mix
from .._inspect.samplers import Samplers
from .._native import Stage, staged
from .options import Options
from .positions import State
from .run import Cursor, SamplerRun
from .sample_seeds import Draws, draws_at
from .sampler import ReplayedRun


class _Course(NamedTuple):
    """What settles the rest of an epoch."""

    start: Place
    steps: Steps
    length: int
    indices_at: IndicesAt
    seed: int
    """The seed of the samples' draws."""


class ElasticRun(SamplerRun):
    """This rank's batches, from where any number of ranks have stopped."""

    def __init__(self, samplers: Samplers, batching: Batching, state: State | None = None) -> None:
        self._samplers, self._batching, self._gives_lists = samplers, batching, batching.gives_lists()
        self._saved = Place(**state["place"]) if state else None
        self._first = state["number"] if state else 0
        """The number of the first batch. It goes on counting, so that workers keep their turns."""
        self._course: _Course | None = None
        """As in torch, the sampler's epoch counts as the first batch is pulled."""
        samplers.set_epoch(state["epoch"] if state else None)
        self.epoch, self.cursor = samplers.epoch(), Cursor(self._first)
        if self._first:
            self.cursor.last = self._batch_before()

    def _settle(self) -> _Course:
        if self._course is None:
            sampler, start = self._batching.sampler, self._batching.start(self._saved)
            steps, seed = self._batching.steps(start), mix(sampler.seed, sampler.epoch)
            self._course = _Course(start, steps, len(steps), sampler._indices_at(), seed)
        return self._course

    def _batch(self, positions: range) -> list[int] | int:
        indices = self._settle().indices_at(positions)
        return indices if self._gives_lists else indices[0]

    def batches(self) -> Iterator[list[int] | int]:
        """The indices of all the batches that `pull` gives."""
        course = self._settle()
        for step in range(course.length):
            if positions := course.steps.positions(step):
                yield self._batch(positions)

    def _batch_before(self) -> list[int] | int | None:
        """Samples that come just before the first batch. One stands in if all of that batch are bad."""
        start = self._settle().start
        earlier = self._batching.steps(start._replace(consumed=max(0, start.consumed - start.global_batch)))
        return self._batch(earlier.positions(0)) if len(earlier) and earlier.positions(0) else None

    @property
    def settled(self) -> int:
        return sys.maxsize

    def can_pull_early(self) -> bool:
        return not self.cursor.has_ended

    def pull(self) -> bool:
        cursor, course = self.cursor, self._settle()
        step = (number := cursor.pulled) - self._first
        if step >= course.length or not (positions := course.steps.positions(step)):
            cursor.has_ended = True
            return False
        index = staged(Stage.SAMPLER, self._batch, positions)
        cursor.waiting[number], cursor.last, cursor.pulled = (index, cursor.last), index, number + 1
        return True

    def draws(self, number: int) -> Draws:
        course = self._settle()
        return draws_at(course.seed, course.steps.positions(number - self._first))

    def state(self) -> State:
        number, course = self.first_owed(), self._course
        place = course.start if course else self._batching.start(self._saved)
        if course and number > self._first:
            place = place._replace(consumed=course.steps.start_of(number - self._first))
        return {"epoch": self.epoch, "number": number, "place": place._asdict()}


def begin_run(samplers: Samplers, options: Options, *, may_be_spent: bool = False) -> SamplerRun:
    """A new epoch of a loader's samplers."""
    if batching := batching_of(samplers.sampler):
        return ElasticRun(samplers, batching)
    return ReplayedRun(samplers, options, may_be_spent=may_be_spent)


def is_elastic(state: State) -> bool:
    """Whether any rank of any number of ranks can go on from a loader's state."""
    return state["shape"].get("sampler") is not None


def steps_left(sampler: Any, state: State) -> int | None:
    """The steps that a loader's outermost `sampler` takes after an elastic state from inside an epoch."""
    if not (is_elastic(state) and state["progress"] and (batching := batching_of(sampler))):
        return None
    return len(batching.steps(batching.start(Place(**state["progress"]["place"]))))

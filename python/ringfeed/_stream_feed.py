"""The trainer's side of an epoch over an iterable data set."""

import pickle
from collections.abc import Callable
from copy import copy
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from . import _random
from ._backend import backend
from ._failure import Failure, error_of, name_of, story_of
from ._feed import END, Opener, Terms
from ._fetch import Findings
from ._ledger import State
from ._life import warn
from ._native import Fatality, Parcel
from ._recipe import Mark
from ._stream import Stream
from ._workers import Ready, Workers


class Marks:
    """How much of each worker's iterable the trainer has had. With no workers there is one mark."""

    def __init__(self, marks: list[Mark], turn: int, pipe_seed: int | None) -> None:
        self.marks, self.turn, self.pipe_seed = marks, turn, pipe_seed
        self.random: _random.States | None = None
        """With no workers, the random state that the iterable started from."""
        self.refresh: Callable[[], None] = lambda: None

    @classmethod
    def load(cls, state: State, *, is_own_rank: bool) -> "Marks":
        def mark(saved: State) -> Mark:
            if not is_own_rank:
                # Lightning gives every rank the state of rank 0, of which only the count holds for all.
                return Mark(saved["batches"], None)
            return Mark(**saved)._replace(snapshot=saved["snapshot"] and pickle.dumps(saved["snapshot"]))

        marks = cls(list(map(mark, state["marks"])), state["turn"], state["pipe_seed"])
        marks.random = state["random"]
        return marks

    def state(self) -> State:
        self.refresh()
        # A pickle inside the state would get round `weights_only=True`.
        marks = [
            mark._asdict() | {"snapshot": mark.snapshot and pickle.loads(mark.snapshot)}
            for mark in self.marks
        ]
        return {"marks": marks, "turn": self.turn, "pipe_seed": self.pipe_seed, "random": self.random}

    def delivered(self) -> int:
        return sum(mark.batches for mark in self.marks)

    def origins(self) -> list[Mark]:
        """An iterable with no state of its own is replayed from its beginning."""
        return [mark if mark.snapshot else Mark() for mark in self.marks]

    def carried_over(self) -> list[Mark]:
        """The next epoch's marks, for data sets that live on from one epoch to the next."""
        states: list[State] = [
            pickle.loads(mark.snapshot) if mark.snapshot and mark.has_ended else {} for mark in self.marks
        ]
        return [
            Mark(snapshot=pickle.dumps({"dataset": state["dataset"]}) if "dataset" in state else None)
            for state in states
        ]


class LocalStreamFeed:
    """With no workers."""

    def __init__(self, terms: Terms, marks: Marks) -> None:
        self._terms = terms
        backend.seed_pipe(terms.recipe.dataset, marks.pipe_seed)
        (mark,), (origin,) = marks.marks, marks.origins()
        if mark.batches > origin.batches:
            self._stream = stream = self._replay(mark.batches, marks.random or {})
        else:
            marks.random = _random.capture()
            self._stream = stream = Stream(terms.recipe, None, origin)
        self._findings: list[Findings] = []
        """It has an entry from the start of a batch until its commit."""
        self._batch: list[Any] = []
        held, findings = marks.marks, self._findings

        def refresh() -> None:
            # In the middle of a batch, the data set's own state is ahead of the trainer; a count is not.
            held[0] = Mark(stream.batches, None) if findings else stream.mark(None)

        # The data set is at hand, so it is asked for its state only when that is wanted.
        marks.refresh = refresh

    def _replay(self, batches: int, states: _random.States) -> Stream:
        with _random.unobserved():
            _random.restore(states)
            stream = Stream(self._terms.recipe, None, Mark())
            opened = _random.capture()
            while stream.batches < batches:
                stream.fill(Findings())
                stream.advance()
            has_drawn = _random.capture() != opened
        if has_drawn:
            warn(
                "the iterable draws from the trainer's global generators, so if its order depends on "
                "that, the rest of this epoch may repeat or miss samples; use workers, or another generator"
            )
        return stream

    def peek(self) -> Any:
        stream = self._stream
        if not self._findings:
            if stream.has_ended:
                return END
            self._findings.append(Findings())
        if not self._batch:
            samples = stream.fill(self._findings[0])
            verdict = self._terms.verdict(self._findings[0].pack(), name_of)
            self._batch.append(verdict or self._terms.collate(samples, lambda _: stream.place()))
        return self._batch[0]

    def commit(self) -> None:
        self._stream.advance()
        del self._findings[:], self._batch[:]


class _Arrival(NamedTuple):
    parcel: Parcel
    before: int | None
    mark: Mark
    findings: tuple[Any, ...]


def _exception(note: bytes) -> Exception:
    failure: Failure = pickle.loads(note)
    return failure.exception()


class WorkerStreamFeed:
    """A job asks a worker for its next batch, and the answer says which one that is.

    A replacement replays its iterable up to what had been delivered when the job was submitted, so it
    may answer with batches that have arrived already. Those are dropped. Each batch carries a digest of
    all before it, and is delivered only if that is the digest of what the trainer has had.
    """

    def __init__(self, terms: Terms, marks: Marks, workers: Workers, number: int) -> None:
        self._terms, self._marks, self._workers, self._round = terms, marks, workers, number
        self._lanes = len(marks.marks)
        self._opener, self._serial = Opener(terms.pins), count()
        self._ready: Ready = {}
        self._arrived: list[dict[int, _Arrival]] = [{} for _ in marks.marks]
        self._errors: dict[int, Callable[[], Exception]] = {}
        """Each makes a new exception, since a kept one's traceback would keep the workers alive."""
        self._origins = marks.origins()
        self._peeked: tuple[int, Mark]
        workers.pool.clear()
        self._fill()

    def _fill(self) -> None:
        self._sort()
        asked = [key % self._lanes for key in self._workers.pool.keys()]  # noqa: SIM118
        for lane, mark in enumerate(self._marks.marks):
            if not mark.has_ended and lane not in self._errors:
                room = self._terms.prefetch + (lane == self._marks.turn) - len(self._arrived[lane])
                for _ in range(room - asked.count(lane)):
                    job = pickle.dumps(
                        (self._round, self._marks.pipe_seed, *self._origins[lane], mark.batches)
                    )
                    self._workers.pool.submit(next(self._serial) * self._lanes + lane, lane, job)

    def _sort(self) -> None:
        """Files what has been collected under its worker and its number."""
        for key, outcome in list(self._ready.items()):
            lane = key % self._lanes
            if isinstance(outcome, Exception):
                self._errors.setdefault(lane, partial(copy, outcome))
            elif isinstance(outcome, Fatality):
                place = "a batch" if outcome.item is None else name_of(outcome.item)
                error = error_of(
                    outcome, story_of(outcome, f"{place} of worker {lane}", self._workers.timeout)
                )
                self._errors.setdefault(lane, partial(copy, error))
            elif type(note := pickle.loads(outcome.note)) is Failure:
                self._errors.setdefault(lane, partial(_exception, outcome.note))
            elif (arrival := _Arrival(outcome, *note)).mark.batches > self._marks.marks[lane].batches:
                self._arrived[lane].setdefault(arrival.mark.batches - 1, arrival)
            del self._ready[key]

    def peek(self) -> Any:
        marks, turn = self._marks.marks, self._marks.turn
        lanes = [lane for lane in (*range(turn, self._lanes), *range(turn)) if not marks[lane].has_ended]
        if not lanes:
            return END
        should_wait = False
        while True:
            self._workers.collect(self._ready, should_wait)
            self._fill()
            for lane in lanes[:1] if self._terms.in_order else lanes:
                if arrival := self._arrived[lane].get(marks[lane].batches):
                    return self._unpack(lane, arrival, lanes[(lanes.index(lane) + 1) % len(lanes)])
                if lane in self._errors:
                    # The rest of this worker's data cannot be had, and going on would hide that.
                    raise self._errors[lane]()
            should_wait = True

    def commit(self) -> None:
        lane, mark = self._peeked
        self._marks.marks[lane], self._marks.turn = mark, (lane + 1) % self._lanes
        del self._arrived[lane][mark.batches - 1]

    def _unpack(self, lane: int, arrival: _Arrival, next_lane: int) -> Any:
        mark = self._marks.marks[lane]
        if mark.digest not in (None, arrival.before):
            raise RuntimeError(
                f"worker {lane} replayed its iterable, and the first {mark.batches} batches differ from "
                "those that it had delivered (a digest mismatch), so going on could repeat or lose "
                "samples; make the data set depend only on seeds, such as get_worker_info().seed"
            )
        self._peeked = lane, arrival.mark
        following = self._arrived[next_lane].get(self._marks.marks[next_lane].batches + (next_lane == lane))
        verdict = self._terms.verdict(
            arrival.findings, lambda position: f"{name_of(position)} of worker {lane}"
        )
        return verdict or self._opener.open(arrival.parcel, following and following.parcel)

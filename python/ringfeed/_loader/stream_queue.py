"""The trainer's side of an epoch over an iterable data set."""

import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from .._backend import backend
from .._common.failure import Failure, error_of, name_of, story_of
from .._inspect import rng
from .._native import BatchReader, DeathReport
from .batch_queue import END, Opener, Raise, Terms
from .config import Round
from .duplicates import duplicated
from .epoch_memory import recall
from .fetch import Findings
from .group import Ready, Workers
from .positions import Mark, Marks
from .stream import Stream, mismatch


class LocalStreamFeed:
    """With no workers."""

    def __init__(self, terms: Terms, marks: Marks, *, is_resumed: bool) -> None:
        self._terms, self._marks = terms, marks
        self._findings: list[Findings] = []
        """It has an entry from the start of a batch until its commit."""
        self._sealed: list[Mark] = []
        self._batch: list[Any] = []
        backend.seed_pipe(terms.recipe.dataset, marks.pipe_seed)
        (mark,) = marks.marks
        if mark.has_ended:
            recall(terms.recipe, mark.next_memory, is_new_epoch=True)
        elif is_resumed and (marks.random or mark.position.batches):
            self._adopt(self._replay(mark))
        else:
            if is_resumed:
                recall(terms.recipe, mark.memory, is_new_epoch=True)
            marks.random = {"opened": rng.capture()}
            self._adopt(Stream(terms.recipe, None, mark))

    def _adopt(self, stream: Stream) -> None:
        held, findings = self._marks.marks, self._findings

        def refresh() -> None:
            # In the middle of a batch, the data set's own state is ahead of the trainer.
            if not findings and stream.is_snapshot_due(stream.mark):
                held[0] = stream.mark = stream.with_snapshot(stream.mark)

        # The data set is at hand, so it is asked for its state only when that is wanted.
        self._stream, self._marks.refresh, held[0] = stream, refresh, stream.mark

    def _replay(self, mark: Mark) -> Stream:
        """Starts the iterable again from the recorded random states, and takes it to `mark`."""
        terms, recorded = self._terms, self._marks.random or {}
        recall(terms.recipe, mark.memory, is_new_epoch=False)
        last: list[rng.States] = []
        with rng.unobserved():
            rng.restore(recorded.get("opened", {}))
            stream = Stream(terms.recipe, None, mark)
            rng.restore({} if mark.snapshot else recorded.get("started", {}))
            for samples in stream.replay(mark):
                # A `collate_fn` may draw from the same generators as the iterable.
                with suppress(Exception):
                    if not terms.is_default:
                        terms.recipe.collate_fn(samples)
                if stream.mark.position.batches >= mark.position.batches - 1:
                    last.append(rng.capture())
        if len(last) == 2 and terms.recipe.options.on_mismatch == "raise":
            # Only the iterable draws from these, or its replay would have differed. So they go on from here.
            rng.restore({name: state for name, state in last[1].items() if state != last[0][name]})
        return stream

    def peek(self) -> Any:
        if not self._findings:
            if self._marks.marks[0].has_ended:
                return END
            if self._marks.random and "started" not in self._marks.random:
                self._marks.random = self._marks.random | {"started": rng.capture()}
            self._findings.append(Findings())
        if self._stream.is_cut:
            self._findings[0] = Findings()
            self._adopt(self._replay(self._stream.mark_after_cut()))
        if not self._batch:
            batch = self._make(self._stream, self._findings[0])
            if type(batch) is Raise and batch.is_owed:
                return batch
            self._batch.append(batch)
        return self._batch[0]

    def _make(self, stream: Stream, findings: Findings) -> Any:
        samples = stream.fill(findings)
        if not self._sealed:
            mark = stream.seal()
            is_spaced = self._terms.recipe.options.snapshot_every_n_steps != 1
            self._sealed.append(
                stream.with_snapshot(mark) if is_spaced and stream.is_snapshot_due(mark) else mark
            )
        verdict = self._terms.verdict(findings.pack(), name_of)
        return verdict or self._terms.collate(samples, lambda _: stream.place())

    def commit(self) -> None:
        self._stream.advance(self._sealed[0])
        self._marks.marks[0] = self._sealed[0]
        del self._findings[:], self._sealed[:], self._batch[:]


class _Arrival(NamedTuple):
    parcel: BatchReader
    before: int | None
    """The digest of all that the worker had given before this batch."""
    mark: Mark
    findings: tuple[Any, ...]
    signatures: list[Any]


def _exception(note: bytes) -> Exception:
    failure: Failure = pickle.loads(note)
    return failure.exception()


class WorkerStreamFeed:
    """A job asks a worker for its next batch, and the answer says which one that is.

    Each job has the mark of what had been delivered when it was submitted. A replacement goes there, so it
    may answer with batches that have arrived already, and those are dropped. Each batch carries a digest of
    all before it, and is delivered only if that is the digest of what the trainer has had.
    """

    def __init__(self, terms: Terms, marks: Marks, workers: Workers, news: Round) -> None:
        self._terms, self._marks, self._workers, self._round = terms, marks, workers, news
        self._lanes = len(marks.marks)
        self._opener, self._serial = Opener(terms.pins), count()
        self._ready: Ready = {}
        self._arrived: list[dict[int, _Arrival]] = [{} for _ in marks.marks]
        self._attempts = [0] * self._lanes
        """A worker that sees its number grow starts again from the job's mark."""
        self._errors: dict[int, Callable[[], Exception]] = {}
        """Each makes a new exception, since a kept one's traceback would keep the workers alive."""
        self._signed: dict[Any, int] = {}
        """The worker that first gave each signature."""
        self._peeked: tuple[int, Mark]
        workers.pool.clear()
        self._fill()

    def _fill(self) -> None:
        self._sort()
        asked = Counter(key % self._lanes for key in self._workers.pool.keys())  # noqa: SIM118
        for lane, mark in enumerate(self._marks.marks):
            if not mark.has_ended and lane not in self._errors:
                room = self._terms.prefetch + (lane == self._marks.turn) - len(self._arrived[lane])
                for _ in range(room - asked[lane]):
                    job = pickle.dumps(
                        (*self._round, self._attempts[lane], self._marks.pipe_seed, mark.packed())
                    )
                    self._workers.pool.submit(next(self._serial) * self._lanes + lane, lane, job)

    def _sort(self) -> None:
        """Files what has been collected under its worker and its number."""
        for key, outcome in list(self._ready.items()):
            lane = key % self._lanes
            if isinstance(outcome, Exception):
                self._errors.setdefault(lane, partial(copy, outcome))
            elif isinstance(outcome, DeathReport):
                place = "a batch" if outcome.item is None else name_of(outcome.item)
                error = error_of(
                    outcome, story_of(outcome, f"{place} of worker {lane}", self._workers.timeout)
                )
                self._errors.setdefault(lane, partial(copy, error))
            elif type(note := pickle.loads(outcome.note)) is Failure:
                self._errors.setdefault(lane, partial(_exception, outcome.note))
            else:
                attempt, before, packed, *rest = note
                mark = Mark.unpack(packed)
                is_new = mark.position.batches > self._marks.marks[lane].position.batches
                if is_new and attempt == self._attempts[lane]:
                    arrival = _Arrival(outcome, before, mark, *rest)
                    self._arrived[lane].setdefault(mark.position.batches - 1, arrival)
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
                arrival = self._arrived[lane].get(marks[lane].position.batches)
                if arrival and self._follows(lane, arrival):
                    return self._unpack(lane, arrival, lanes[(lanes.index(lane) + 1) % len(lanes)])
                if lane in self._errors:
                    # The rest of this worker's data cannot be had, and going on would hide that.
                    raise self._errors[lane]()
            should_wait = True

    def commit(self) -> None:
        lane, mark = self._peeked
        self._marks.marks[lane], self._marks.turn = mark, (lane + 1) % self._lanes
        del self._arrived[lane][mark.position.batches - 1]

    def _follows(self, lane: int, arrival: _Arrival) -> bool:
        """Whether the batch goes on from what was delivered. If not, the worker is sent back there."""
        mark = self._marks.marks[lane]
        if mark.position.digest in (None, arrival.before):
            return True
        if mark.snapshot and mark.origin == mark.position:
            # The replacement had started from an older state, and has made other batches of it.
            self._attempts[lane], self._arrived[lane] = self._attempts[lane] + 1, {}
            self._fill()
            return False
        if self._terms.recipe.options.on_mismatch == "raise":
            raise mismatch(f"the iterable of worker {lane}", mark.position.batches)
        return True

    def _unpack(self, lane: int, arrival: _Arrival, next_lane: int) -> Any:
        for signature in arrival.signatures:
            if (first := self._signed.setdefault(signature, lane)) != lane:
                raise duplicated(first, lane)
        self._peeked = lane, arrival.mark
        next_number = self._marks.marks[next_lane].position.batches + (next_lane == lane)
        following = self._arrived[next_lane].get(next_number)
        verdict = self._terms.verdict(
            arrival.findings, lambda position: f"{name_of(position)} of worker {lane}"
        )
        return verdict or self._opener.open(arrival.parcel, following and following.parcel)

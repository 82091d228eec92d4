"""The trainer's side of an epoch over an iterable data set."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from .._backend import backend
from .._common.failure import Failure, death_error, describe_death, name_of
from .._inspect import rng
from .._native import BatchReader, DeathReport
from .batch_queue import END, QueueContext, Raise
from .config import Round
from .duplicates import duplicated
from .epoch_memory import recall
from .fetch import BatchReport
from .group import Ready, Workers
from .opener import BatchOpener
from .positions import ResumePoint, StreamPositions
from .stream import Stream, mismatch


class LocalStreamQueue:
    """The batches of an iterable that runs in the trainer."""

    def __init__(self, context: QueueContext, positions: StreamPositions, *, is_resumed: bool) -> None:
        self._context, self._positions = context, positions
        self._reports: list[BatchReport] = []
        """The report of the batch that is begun and not yet committed. `commit` empties these three lists."""
        self._next_point: list[ResumePoint] = []
        self._batch: list[Any] = []
        backend.seed_pipe(context.config.dataset, positions.pipe_seed)
        (point,) = positions.points
        if point.has_ended:
            recall(context.config, point.next_memory, is_new_epoch=True)
        elif is_resumed and (positions.random or point.position.batches):
            self._adopt(self._replay(point))
        else:
            if is_resumed:
                recall(context.config, point.memory, is_new_epoch=True)
            positions.random = {"opened": rng.capture()}
            self._adopt(Stream(context.config, None, point))

    def _adopt(self, stream: Stream) -> None:
        held, reports = self._positions.points, self._reports

        def refresh() -> None:
            # In the middle of a batch, the data set's own state is ahead of the trainer.
            if not reports and stream.is_snapshot_due(stream.point):
                held[0] = stream.point = stream.with_snapshot(stream.point)

        # The data set is at hand, so it is asked for its state only when that is wanted.
        self._stream, self._positions.refresh, held[0] = stream, refresh, stream.point

    def _replay(self, point: ResumePoint) -> Stream:
        """Starts the iterable again from the recorded random states, and takes it to `point`."""
        context, recorded = self._context, self._positions.random or {}
        recall(context.config, point.memory, is_new_epoch=False)
        last: list[rng.States] = []
        with rng.unobserved():
            rng.restore(recorded.get("opened", {}))
            stream = Stream(context.config, None, point)
            rng.restore({} if point.snapshot else recorded.get("started", {}))
            for samples in stream.replay(point):
                # A `collate_fn` may draw from the same generators as the iterable.
                with suppress(Exception):
                    if not context.is_default:
                        context.config.collate_fn(samples)
                if stream.point.position.batches >= point.position.batches - 1:
                    last.append(rng.capture())
        if len(last) == 2 and context.config.options.on_mismatch == "raise":
            # Only the iterable draws from these, or its replay would have differed. So they go on from here.
            rng.restore({name: state for name, state in last[1].items() if state != last[0][name]})
        return stream

    def peek(self) -> Any:
        if not self._reports:
            if self._positions.points[0].has_ended:
                return END
            if self._positions.random and "started" not in self._positions.random:
                self._positions.random = self._positions.random | {"started": rng.capture()}
            self._reports.append(BatchReport())
        if self._stream.is_cut:
            self._reports[0] = BatchReport()
            self._adopt(self._replay(self._stream.point_after_cut()))
        if not self._batch:
            batch = self._make(self._stream, self._reports[0])
            if type(batch) is Raise and batch.is_owed:
                return batch
            self._batch.append(batch)
        return self._batch[0]

    def _make(self, stream: Stream, report: BatchReport) -> Any:
        samples = stream.fill(report)
        if not self._next_point:
            point = stream.next_point()
            is_spaced = self._context.config.options.snapshot_every_n_steps != 1
            self._next_point.append(
                stream.with_snapshot(point) if is_spaced and stream.is_snapshot_due(point) else point
            )
        replacement = self._context.replacement_for(report.pack(), name_of)
        return replacement or self._context.collate(samples, stream.place)

    def commit(self) -> None:
        self._stream.advance(self._next_point[0])
        self._positions.points[0] = self._next_point[0]
        del self._reports[:], self._next_point[:], self._batch[:]


class _Arrival(NamedTuple):
    """A worker's batch that has been collected and not yet delivered."""

    reader: BatchReader
    before: int | None
    """The digest of all that the worker had given before this batch."""
    point: ResumePoint
    report: tuple[Any, ...]
    signatures: list[Any]


def _exception(note: bytes) -> Exception:
    failure: Failure = pickle.loads(note)
    return failure.exception()


def _first_from(workers: int, start: int) -> int:
    """The first of a non-empty set of workers, going round from `start`. The set has a bit for each."""
    later = workers >> start << start or workers
    return (later & -later).bit_length() - 1


class WorkerStreamQueue:
    """The batches of an iterable that runs in workers. A job asks for a worker's next batch, whichever it is.

    Each job has the `ResumePoint` of what had been delivered when it was submitted. A replacement worker goes
    there, so it may answer with batches that have arrived already, and those are dropped. Each batch carries
    a digest of all before it, and is delivered only if that is the digest of what the trainer has had.

    No step looks at every worker. Sets of workers are the bits of an integer, which `commit` can change
    without a call.
    """

    def __init__(
        self, context: QueueContext, positions: StreamPositions, workers: Workers, this_round: Round
    ) -> None:
        self._context, self._positions, self._workers, self._round = context, positions, workers, this_round
        self._count = len(positions.points)
        self._opener = BatchOpener(context)
        self._ready: Ready = {}
        self._arrived: list[dict[int, _Arrival]] = [{} for _ in positions.points]
        self._submitted, self._collected = [0] * self._count, [0] * self._count
        """Each worker's count of jobs."""
        self._attempts = [0] * self._count
        """A worker that sees its number grow starts again from the job's point."""
        self._errors: dict[int, Callable[[], Exception]] = {}
        """A function that makes each worker's error. A kept traceback would keep the workers alive."""
        self._signed: dict[Any, int] = {}
        """The worker that first gave each signature."""
        self._unfinished = sum(1 << at for at, point in enumerate(positions.points) if not point.has_ended)
        """The workers that have batches left."""
        self._unfilled = self._unfinished
        """The workers that may have room for another job."""
        self._answered = 0
        """The workers that may have a batch or an error to deliver."""
        self._peeked: tuple[int, ResumePoint]
        workers.group.clear()
        self._fill()

    def _fill(self) -> None:
        while self._unfilled:
            worker = _first_from(self._unfilled, 0)
            point = self._positions.points[worker]
            if not point.has_ended and worker not in self._errors:
                ahead = self._context.prefetch + (worker == self._positions.turn)
                target = self._collected[worker] + ahead - len(self._arrived[worker])
                while self._submitted[worker] < target:
                    job = *self._round, self._attempts[worker], self._positions.pipe_seed, point.packed()
                    # After an interrupt, the same key is submitted again before any collect, to no effect.
                    key = self._submitted[worker] * self._count + worker
                    self._workers.group.submit(key, worker, pickle.dumps(job))
                    self._submitted[worker] += 1
            self._unfilled &= ~(1 << worker)

    def _collect(self, should_wait: bool) -> None:
        self._workers.collect(self._ready, should_wait)
        for key, outcome in list(self._ready.items()):
            worker = key % self._count
            self._answered |= 1 << worker
            if not self._keep(worker, outcome):
                self._unfilled |= 1 << worker
            self._collected[worker] += 1
            del self._ready[key]

    def _keep(self, worker: int, outcome: BatchReader | DeathReport | Exception) -> bool:
        """Stores a worker's answer as an error or under its batch's number. Returns false if it is stale."""
        if isinstance(outcome, Exception):
            self._errors.setdefault(worker, partial(copy, outcome))
        elif isinstance(outcome, DeathReport):
            place = "a batch" if outcome.item is None else name_of(outcome.item)
            message = describe_death(outcome, f"{place} of worker {worker}", self._workers.timeout)
            self._errors.setdefault(worker, partial(copy, death_error(outcome, message)))
        elif type(note := pickle.loads(outcome.note)) is Failure:
            self._errors.setdefault(worker, partial(_exception, outcome.note))
        else:
            attempt, before, packed, *rest = note
            point = ResumePoint.unpack(packed)
            number = point.position.batches - 1
            is_delivered = number < self._positions.points[worker].position.batches
            if is_delivered or number in self._arrived[worker] or attempt != self._attempts[worker]:
                return False
            self._arrived[worker][number] = _Arrival(outcome, before, point, *rest)
        return True

    def peek(self) -> Any:
        if not self._unfinished:
            return END
        points, turn = self._positions.points, self._positions.turn
        wanted = 1 << _first_from(self._unfinished, turn) if self._context.in_order else self._unfinished
        should_wait = False
        while True:
            self._fill()
            self._collect(should_wait)
            while self._answered & wanted:
                worker = _first_from(self._answered & wanted, turn)
                arrival = self._arrived[worker].get(points[worker].position.batches)
                if arrival and self._follows(worker, arrival):
                    return self._unpack(worker, arrival)
                if worker in self._errors:
                    # The rest of this worker's data cannot be had, and going on would hide that.
                    raise self._errors[worker]()
                self._answered &= ~(1 << worker)
            should_wait = True

    def commit(self) -> None:
        worker, point = self._peeked
        turn = (worker + 1) % self._count
        self._positions.points[worker], self._positions.turn = point, turn
        self._unfinished &= ~(point.has_ended << worker)
        self._unfilled |= 1 << worker | 1 << turn
        del self._arrived[worker][point.position.batches - 1]

    def _follows(self, worker: int, arrival: _Arrival) -> bool:
        """Whether the batch goes on from what was delivered. If not, the worker is sent back there."""
        point = self._positions.points[worker]
        if point.position.digest in (None, arrival.before):
            return True
        if point.snapshot and point.origin == point.position:
            # The replacement had started from an older state, and has made other batches of it.
            self._attempts[worker], self._arrived[worker] = self._attempts[worker] + 1, {}
            self._unfilled |= 1 << worker
            return False
        if self._context.config.options.on_mismatch == "raise":
            raise mismatch(f"the iterable of worker {worker}", point.position.batches)
        return True

    def _unpack(self, worker: int, arrival: _Arrival) -> Any:
        for signature in arrival.signatures:
            if (first := self._signed.setdefault(signature, worker)) != worker:
                raise duplicated(first, worker)
        self._peeked = worker, arrival.point
        replacement = self._context.replacement_for(
            arrival.report, lambda position: f"{name_of(position)} of worker {worker}"
        )
        return replacement or self._opener.open(arrival.reader, self._upcoming)

    def _upcoming(self) -> Iterator[BatchReader | None]:
        """What has arrived for the batches after the one that was last peeked at, in their turn."""
        worker = self._peeked[0]
        taken = Counter([worker])
        while True:
            worker = _first_from(self._unfinished, worker + 1)
            arrival = self._arrived[worker].get(
                self._positions.points[worker].position.batches + taken[worker]
            )
            taken[worker] += 1
            yield arrival.reader if arrival else None

"""The trainer's side of an epoch over a map-style data set that workers read."""

import itertools
import pickle
import sys
from collections.abc import Iterator
from time import perf_counter, thread_time
from typing import Any

from .._backend import backend
from .._common.failure import death_error, describe_death, name_of
from .._inspect.inputs import are_unchanged
from .._native import UNNAMED, BatchReader, DeathReport
from .batch_queue import END, OMITTED, QueueContext, Raise
from .config import Round, Seeds
from .fetch import SkipPlan
from .map_queue import MapQueue
from .map_workers import EPOCH_KEYS, MapWorkers
from .note import GUESSED, NOTE, REFUSED, SLOW
from .opener import BatchOpener
from .run import SamplerRun
from .state import over_budget

# A wait of this many seconds for one batch is a stall. Workers that are starting get longer.
_STALL, _STALL_AT_START = 0.01, 0.1
_AGAIN = object()
"""What takes the place of a batch that has been asked for again."""


class WorkerMapQueue(MapQueue):
    """The batches of a map-style data set that workers read."""

    def __init__(
        self, context: QueueContext, order: SamplerRun, workers: MapWorkers, seeds: Seeds, this_round: Round
    ) -> None:
        super().__init__(context, order)
        self._workers, self._offset, self._round = workers, seeds.offset, (*this_round,)
        self._placement, self._pace, self._ready = workers.placement, context.tracker.pace, workers.ready
        self._least, self._skips = workers.window.least, context.config.skips
        self._opener = BatchOpener(context)
        self._oldest_last: list[int] = []
        """Without order, the keys that were in `_ready` when this list was last empty."""
        self._plans: dict[int, SkipPlan] = {}
        self._sent = order.first_owed()
        """Every waiting batch below this number has been submitted."""
        self._guessed = 0
        """The batches below this number were submitted as a guess."""
        self._unsure_files: set[int] = set()
        self._must_resubmit = False
        self._before_outage: set[int] = set()
        self._base = workers.first_key = workers.first_key + EPOCH_KEYS
        self._placement.begin_epoch(self._base, this_round.changes)
        self._adopt_guess()
        if workers.tuner:
            workers.tuner.begin_period(self._base)
            workers.follow_tuner()
        self._fill(self._least - 1)

    def _adopt_guess(self) -> None:
        """Starts the sampler, and takes over the guessed jobs if they are right. It drops all other jobs."""
        workers, order = self._workers, self._order
        guess, workers.guess, was_whole = workers.guess, None, not workers.waiting
        is_new = not order.cursor.pulled and not self._offset
        if workers.guesser:
            workers.guesser.learn()
        started = thread_time()
        if is_new:
            order.pull()
        self._sampler_seconds = thread_time() - started
        if guess and workers.guesser and is_new:
            count = len(guess.digests)
            while (pulled := order.cursor.pulled) < count:
                if not ((pulled < self._least - 1 or order.can_pull_early()) and order.pull()):
                    break
            indices = [index for index, _ in order.cursor.waiting.values()]
            workers.guesser.score(is_hit=(is_hit := guess.matches(self._round, indices, order.draws(0))))
            if is_hit and was_whole and guess.submitted == count:
                self._sent = self._guessed = count
                self._unsure_files = guess.unsure_files
        if not self._guessed:
            workers.forget_jobs()
        workers.waiting = order.cursor.waiting

    def _fill(self, target: int) -> None:
        order = self._order
        while True:
            cursor = order.cursor
            while self._sent < cursor.pulled:
                if self._sent in cursor.waiting:
                    self._submit(self._sent)
                self._sent += 1
            if len(cursor.waiting) >= target or not order.pull():
                return

    def _look_ahead(self, *, is_stalled: bool) -> None:
        """Submits what the window allows beyond torch's: this epoch's batches, and then the next one's."""
        workers, order = self._workers, self._order
        self._workers.collect(self._ready, False)
        workers.group.rebalance()
        while True:
            in_flight = len(order.cursor.waiting) + (workers.guess.submitted if workers.guess else 0)
            if not (order.cursor.has_ended or order.can_pull_early()):
                return
            if not workers.window.has_room(in_flight, len(self._ready), is_stalled=is_stalled):
                return
            if not order.cursor.has_ended:
                order.pull()
                self._fill(0)
            elif not self._submit_guess():
                return

    def _submit_guess(self) -> bool:
        """Submits one more batch of the next epoch, if that is safe and worth it."""
        workers, pace = self._workers, self._pace
        if not (workers.guesser and pace.is_slow and self._placement.free_homes):
            return False
        # The sampler would start twice, and a sample that kills its worker would be read.
        if self._sampler_seconds > pace.batch_seconds or any(self._context.tracker.skipped.values()):
            return False
        workers.waiting = self._order.cursor.waiting
        guess = workers.guess = workers.guess or workers.guesser.guess(self._round)
        if not guess:
            return False
        # The real sampler has to get as far at once, for the comparison.
        if guess.submitted >= max(self._least - 1, self._order.settled) or not guess.extend():
            return False
        number = guess.submitted
        job = (guess.round, number, guess.latest, None, GUESSED, guess.draws(number))
        self._send(self._base + EPOCH_KEYS + number, job)
        guess.submitted += 1
        return True

    def _plan_for(self, number: int) -> SkipPlan:
        if number in self._plans:
            return self._plans[number]
        spare, skipped = self._spare(number), self._context.tracker.skipped
        if not any(skipped.values()):
            return SkipPlan(spare)
        indices = self._indices(self._order.cursor.waiting[number][0]) + spare
        return SkipPlan(
            spare, [position for position, index in enumerate(indices) if skipped.get(name_of(index))]
        )

    def _submit(self, number: int) -> None:
        plan = self._plan_for(number) if self._skips or self._plans else None
        index, draws = self._order.cursor.waiting[number][0], self._order.draws(number)
        job = (self._round, number + self._offset, index, plan, self._placement.kind, draws)
        self._send(self._base + number, job)

    def _send(self, key: int, job: tuple[Any, ...]) -> None:
        index = job[2]
        if self._is_cached and not self._workers.is_remote:
            self._fetch_ahead(index)
        is_plain = type(index[0] if type(index) is list and index else index) is int
        pickled = pickle.dumps(job) if is_plain else self._workers.pickled(job)
        worker, first_jobs = self._placement.worker_for(job[1]), self._workers.first_jobs
        if worker not in first_jobs and worker is not None:
            first_jobs[worker] = key, pickled
        self._workers.group.submit(key, worker, pickled)

    def _resubmit(self) -> None:
        """Drops every job, and asks for the waiting batches again."""
        self._must_resubmit = True
        self._workers.forget_jobs()
        self._opener.forget()
        first = self._order.first_owed()
        if self._placement.is_spoilt:
            self._workers.renew(self._base + first)
            self._placement.is_spoilt = False
        self._sent, self._guessed, self._must_resubmit = first, 0, False

    def peek(self) -> Any:
        ready, in_order, waited_since = self._ready, self._context.in_order, 0.0
        while True:
            if self._must_resubmit or self._placement.is_spoilt:
                self._resubmit()
                waited_since = 0.0
            if not waited_since:
                # Torch takes one more batch from the sampler for each that it delivers.
                self._fill(self._least)
                if self._pace.is_slow:
                    self._look_ahead(is_stalled=False)
            if not (waiting := self._order.cursor.waiting):
                return END
            key = self._base + next(iter(waiting)) if in_order else self._next_ready()
            if key not in ready:
                waited_since = self._wait(waited_since)
                if (key := key if in_order else self._next_ready()) not in ready:
                    continue
                if self._workers.tuner:
                    self._workers.tuner.waited += perf_counter() - waited_since
            elif self._context.pins:
                # The batches behind this one are pinned as they arrive.
                self._workers.collect(ready, False)
            self._number, outcome, waited_since = key - self._base, ready[key], 0.0
            if type(outcome) is BatchReader:
                if (batch := self._unpack(outcome)) is not _AGAIN:
                    return batch
            elif self._number < self._guessed:
                self._reject_guess()
            elif error := self._recover(outcome):
                return Raise(error)

    def _wait(self, since: float) -> float:
        """Waits once. `since` is when the wait for this batch began, or 0. Returns that for the next call."""
        now, patience = perf_counter(), _STALL if self._number >= 0 or self._pace.is_slow else _STALL_AT_START
        left = (since or now) + patience - now
        if left > 0:
            self._workers.collect(self._ready, True, left)
            return since or now
        count = len(self._ready)
        self._look_ahead(is_stalled=True)
        self._workers.collect(self._ready, len(self._ready) == count)
        return since

    def _next_ready(self) -> int:
        """The key of one of this epoch's oldest ready batches, or -1, found without a search for each."""
        keys = self._oldest_last
        while keys and keys[-1] not in self._ready:
            keys.pop()
        if not keys:
            keys += sorted(filter((self._base + EPOCH_KEYS).__gt__, self._ready), reverse=True)
        return keys[-1] if keys else -1

    def commit(self) -> None:
        del self._order.cursor.waiting[self._number], self._ready[self._base + self._number]

    def _unpack(self, reader: BatchReader) -> Any:
        if (note := reader.note)[0]:
            return self._refusal(note)
        slowest, position, seconds, cpu, worker, mark = NOTE.unpack_from(note)
        if mark or seconds > SLOW or self._pace.excess:
            self._learn(seconds, cpu, worker, mark)
            if self._placement.is_spoilt:
                return _AGAIN
        rest = note[NOTE.size :]
        if self._number < self._guessed:
            if not rest or rest == REFUSED or not are_unchanged(pickle.loads(rest), self._unsure_files):
                return self._reject_guess(is_final=rest == REFUSED)
            rest = b""
        if not rest and slowest > (recorder := self._context.tracker.recorder).slow_enough:
            recorder.record_slow(self._name(position), slowest)
        if rest and (replacement := self._context.replacement_for(pickle.loads(rest), self._name)):
            batch = self._omission() if replacement is OMITTED else replacement
        else:
            batch = self._opener.open(reader, self._upcoming)
        if type(batch) is Raise and batch.is_owed:
            self._retry(self._plan_for(self._number))
            if self._is_cached and isinstance(batch.error, TimeoutError):
                return self._outage(batch)
        return batch

    def _outage(self, failure: Raise) -> Any:
        """Raises an outage once. The batches that were asked for before that get another try."""
        if self._number in self._before_outage:
            self._before_outage.remove(self._number)
            return _AGAIN
        self._before_outage = set(self._order.cursor.waiting)
        return failure

    def _refusal(self, note: bytes) -> Any:
        """What takes the place of a batch whose worker cannot make any."""
        workers, failure = self._workers, pickle.loads(note)
        if workers.has_grown and not self._pace.depends_on_worker:
            # It may be an added worker that failed to start. Only the first ones have to.
            self._placement.give_up(self._base + self._number)
            workers.follow_tuner()
            self._must_resubmit = True
            return _AGAIN
        if failure.is_final:
            self._retry(self._plan_for(self._number))
        return Raise(failure.exception(), failure.is_final)

    def _learn(self, seconds: float, cpu: float, worker: int, mark: int) -> None:
        """Takes in what a worker has said about the current batch."""
        workers, cursor = self._workers, self._order.cursor
        key, next_key = self._base + self._number, self._base + self._sent
        self._pace.add(seconds, self._context.config.workers)
        self._placement.hear(key, worker, mark, next_key, cursor.pulled if cursor.has_ended else sys.maxsize)
        if workers.tuner:
            if self._placement.free_homes and self._pace.is_slow:
                workers.tuner.add(key, seconds, cpu, next_key)
            workers.follow_tuner()

    def _reject_guess(self, *, is_final: bool = False) -> object:
        """Has the guessed batches made again. If it `is_final`, no guess of these workers can be checked."""
        assert self._workers.guesser
        self._workers.guesser.score(is_hit=False)
        if is_final:
            self._workers.guesser.stop()
        self._must_resubmit = True
        return _AGAIN

    def _upcoming(self) -> Iterator[object]:
        return map(self._ready.get, itertools.count(self._base + self._number + 1))

    def _retry(self, plan: SkipPlan) -> None:
        self._plans[self._number] = plan
        if self._number < self._guessed:
            self._reject_guess()
            return
        self._submit(self._number)
        del self._ready[self._base + self._number]

    def _recover(self, outcome: DeathReport | Exception) -> Exception | None:
        """Submits the current batch again, or returns the error that takes its place."""
        context, plan = self._context, self._plan_for(self._number)
        if isinstance(outcome, Exception):
            # No sample is to blame, so the batch is still owed.
            self._retry(plan)
            raise outcome
        indices, item = self._indices(self._order.cursor.waiting[self._number][0]) + plan.spare, outcome.item
        place = self._name() if item is None else name_of(item if item < UNNAMED else indices[item - UNNAMED])
        message = describe_death(outcome, place, self._workers.timeout)
        if not outcome.is_bad_item:
            self._retry(plan)
            raise death_error(outcome, message)
        if item is None:
            if plan.is_probing or not (
                context.config.is_batched and backend.fetches_batches(context.config.dataset)
            ):
                return death_error(outcome, message)
            self._retry(plan._replace(is_probing=True))
            return None
        if not context.config.skips:
            return death_error(outcome, f'{message}; pass on_error="skip" to go on without it')
        avoid = {
            *plan.avoid,
            *(position for position, index in enumerate(indices) if name_of(index) == place),
        }
        if len(avoid) == len(plan.avoid):
            return death_error(outcome, message)
        if not context.tracker.skip(place, message, context.budget, is_fatal=True):
            return death_error(outcome, f"{message}; {over_budget(context.budget)}")
        self._retry(plan._replace(avoid=sorted(avoid)))
        return None

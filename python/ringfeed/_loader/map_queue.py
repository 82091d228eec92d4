"""The trainer's side of an epoch over a map-style data set."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from .._backend import backend
from .._common.failure import Failure, death_error, describe_death, name_of, name_of_batch
from .._common.pickling import NestedPickle
from .._native import UNNAMED, BatchReader, DeathReport
from .batch_queue import END, OMITTED, BatchOpener, QueueContext, Raise
from .config import Round, Seeds
from .fetch import NO_SKIPS, PLAIN_NOTE, BatchReport, Fetcher, SkipPlan
from .group import Ready, Workers
from .sampler import SamplerRun
from .state import over_budget


class _MapQueue:
    """What the two queues over a map-style data set share: the sampler's run and the samples' names."""

    def __init__(self, context: QueueContext, order: SamplerRun) -> None:
        self._context, self._order = context, order
        self._number = -1
        """The batch that `peek` last returned."""

    def _indices(self, index: Any) -> list[Any]:
        return list(index) if self._context.config.is_batched else [index]

    def _name(self, position: int = -1, samples: Any = None) -> str:
        """The name of a sample of the current batch, or with no position, of the batch."""
        indices = self._indices(self._order.cursor.waiting[self._number][0])
        return name_of(indices[position]) if position >= 0 else name_of_batch(self._number, indices, samples)

    def _spare(self, number: int) -> list[Any]:
        """The first index of the batch before or, for the first batch, of the second."""
        order = self._order
        if not (self._context.config.skips and self._context.config.is_shuffled):
            return []
        if number:
            before = order.cursor.waiting[number][1]
            return [] if before is None else self._indices(before)[:1]
        while order.cursor.pulled < 2 and order.pull():
            pass
        return self._indices(order.cursor.waiting[1][0])[:1] if 1 in order.cursor.waiting else []

    def _omission(self) -> Any:
        """What takes the place of the current batch, none of whose samples can be read."""
        if (self._context.config.process_group or (0, 1))[1] == 1 or not self._order.is_split():
            return OMITTED
        return Raise(
            RuntimeError(
                f"no sample of {self._name()} can be read, and leaving the batch out would put this rank "
                "out of step with the others; repair or remove those samples, or use larger batches"
            )
        )


class LocalMapQueue(_MapQueue):
    """The batches of a map-style data set that the trainer reads itself."""

    def __init__(self, context: QueueContext, order: SamplerRun) -> None:
        super().__init__(context, order)
        self._fetcher, self._direct = Fetcher(context.config, None), context.config.direct_reader()

    def peek(self) -> Any:
        while not self._order.cursor.waiting:
            if not self._order.pull():
                return END
        self._number = number = next(iter(self._order.cursor.waiting))
        report, index = BatchReport(), self._order.cursor.waiting[number][0]
        native_batch = self._direct and self._direct.batch(index, None, None)
        if native_batch and (read := native_batch.read_here(backend.wrap)):
            batch, report.slowest = read
            backend.set_random_state(native_batch.torch_state())
            return self._context.replacement_for(report.pack(), self._name) or (
                backend.pin(batch) if self._context.pins else batch
            )
        plan = SkipPlan(self._spare(number)) if self._context.config.skips else NO_SKIPS
        samples = self._fetcher.fetch(number, index, plan, report)
        if replacement := self._context.replacement_for(report.pack(), self._name):
            return self._omission() if replacement is OMITTED else replacement
        return self._context.collate(samples, lambda: self._name(-1, samples))

    def commit(self) -> None:
        del self._order.cursor.waiting[self._number]


class WorkerMapQueue(_MapQueue):
    """The batches of a map-style data set that workers read. A job's key is its batch's number."""

    def __init__(
        self, context: QueueContext, order: SamplerRun, workers: Workers, seeds: Seeds, this_round: Round
    ) -> None:
        super().__init__(context, order)
        self._workers, self._offset, self._round = workers, seeds.offset, tuple(this_round)
        self._window = context.prefetch * context.config.workers
        self._skips = context.config.skips
        self._turns = (
            context.config.workers if context.in_order and context.config.may_depend_on_worker() else 0
        )
        """The number of workers that take the jobs in turn, or 0 if any may take any."""
        self._opener = BatchOpener(context.pins)
        self._ready: Ready = {}
        self._oldest_last: list[int] = []
        """Without order, the numbers that were in `_ready` when this list was last empty."""
        self._plans: dict[int, SkipPlan] = {}
        self._sent = next(iter(order.cursor.waiting), order.cursor.pulled)
        """Every waiting batch below this number has been submitted."""
        workers.group.clear()
        self._fill(self._window)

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
        index = self._order.cursor.waiting[number][0]
        job: object = (self._round, number + self._offset, index, plan)
        is_plain = type(index[0] if type(index) is list and index else index) is int
        # Plain pickling would send the whole tensor that an index is a view of.
        job = job if is_plain else NestedPickle(job)
        # In turn, as in torch: a data set may keep a cache or a counter in each worker.
        worker = (number + self._offset) % self._turns if self._turns else None
        self._workers.group.submit(number, worker, pickle.dumps(job))

    def peek(self) -> Any:
        # Torch takes one more batch from the sampler for each that it delivers.
        self._fill(self._window + 1)
        ready, waiting, in_order = self._ready, self._order.cursor.waiting, self._context.in_order
        if not waiting:
            return END
        first = next(iter(waiting))
        while True:
            self._workers.collect(ready, first not in ready if in_order else not ready)
            self._number = number = first if in_order or not ready else self._next_ready()
            if number in ready:
                outcome = ready[number]
                if type(outcome) is BatchReader:
                    return self._unpack(outcome)
                if error := self._recover(outcome):
                    return Raise(error)

    def _next_ready(self) -> int:
        """The number of one of the oldest ready batches, found without a search for each."""
        numbers = self._oldest_last
        while numbers and numbers[-1] not in self._ready:
            numbers.pop()
        if not numbers:
            numbers += sorted(self._ready, reverse=True)
        return numbers[-1]

    def commit(self) -> None:
        del self._order.cursor.waiting[self._number], self._ready[self._number]

    def _unpack(self, reader: BatchReader) -> Any:
        if not (data := reader.note)[0]:
            (seconds, position), recorder = PLAIN_NOTE.unpack(data), self._context.tracker.recorder
            if seconds > recorder.slow_enough:
                recorder.record_slow(self._name(position), seconds)
            batch = self._opener.open(reader, self._upcoming)
        elif type(note := pickle.loads(data)) is Failure:
            batch = Raise(note.exception(), note.is_final)
        elif replacement := self._context.replacement_for(note, self._name):
            batch = self._omission() if replacement is OMITTED else replacement
        else:
            batch = self._opener.open(reader, self._upcoming)
        if type(batch) is Raise and batch.is_owed:
            self._retry(self._plan_for(self._number))
        return batch

    def _upcoming(self) -> Iterator[object]:
        return map(self._ready.get, itertools.count(self._number + 1))

    def _retry(self, plan: SkipPlan) -> None:
        self._plans[self._number] = plan
        self._submit(self._number)
        del self._ready[self._number]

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

"""The trainer's side of an epoch over a map-style data set."""

import pickle
from typing import Any

from .._backend import backend
from .._common.failure import Failure, error_of, name_of, name_of_batch, story_of
from .._common.pickling import Parted
from .._datasets.source import reading_of
from .._native import UNNAMED, BatchReader, DeathReport
from .batch_queue import END, OMITTED, Opener, Raise, Terms
from .config import Round, Seeds
from .fetch import NO_CARE, Care, Fetcher, Findings
from .group import Ready, Workers
from .sampler import Order
from .state import over_budget


class _MapFeed:
    def __init__(self, terms: Terms, order: Order) -> None:
        self._terms, self._order = terms, order
        self._number = -1
        """The batch that `peek` last returned."""

    def _indices(self, index: Any) -> list[Any]:
        return list(index) if self._terms.recipe.is_batched else [index]

    def _name(self, position: int = -1, error: Exception | None = None) -> str:
        """Of a sample of the current batch, or of all of it."""
        indices = self._indices(self._order.cursor.waiting[self._number][0])
        return name_of(indices[position]) if position >= 0 else name_of_batch(self._number, indices, error)

    def _spare(self, number: int) -> list[Any]:
        """The first index of the batch before or, for the first batch, of the second."""
        order = self._order
        if not (self._terms.recipe.skips and self._terms.recipe.is_shuffled):
            return []
        if number:
            before = order.cursor.waiting[number][1]
            return [] if before is None else self._indices(before)[:1]
        while order.cursor.pulled < 2 and order.pull():
            pass
        return self._indices(order.cursor.waiting[1][0])[:1] if 1 in order.cursor.waiting else []

    def _omission(self) -> Any:
        """What takes the place of the current batch, none of whose samples can be read."""
        if (self._terms.recipe.group or (0, 1))[1] == 1 or not self._order.is_split():
            return OMITTED
        return Raise(
            RuntimeError(
                f"no sample of {self._name()} can be read, and leaving the batch out would put this rank "
                "out of step with the others; repair or remove those samples, or use larger batches"
            )
        )


class LocalMapFeed(_MapFeed):
    """With no workers."""

    def __init__(self, terms: Terms, order: Order) -> None:
        super().__init__(terms, order)
        self._fetcher, self._is_direct = Fetcher(terms.recipe, None), terms.recipe.reads_directly()

    def peek(self) -> Any:
        while not self._order.cursor.waiting:
            if not self._order.pull():
                return END
        self._number = number = next(iter(self._order.cursor.waiting))
        findings, index = Findings(), self._order.cursor.waiting[number][0]
        reading = reading_of(self._terms.recipe.dataset, index) if self._is_direct else None
        if reading and (read := reading.here(backend.wrap)):
            batch, findings.slowest = read
            return self._terms.verdict(findings.pack(), self._name) or (
                backend.pin(batch) if self._terms.pins else batch
            )
        care = Care(self._spare(number)) if self._terms.recipe.skips else NO_CARE
        samples = self._fetcher.fetch(number, index, care, findings)
        if verdict := self._terms.verdict(findings.pack(), self._name):
            return self._omission() if verdict is OMITTED else verdict
        return self._terms.collate(samples, lambda error: self._name(-1, error))

    def commit(self) -> None:
        del self._order.cursor.waiting[self._number]


class WorkerMapFeed(_MapFeed):
    def __init__(self, terms: Terms, order: Order, workers: Workers, seeds: Seeds, news: Round) -> None:
        super().__init__(terms, order)
        self._workers, self._offset, self._round = workers, seeds.offset, tuple(news)
        self._window = terms.prefetch * terms.recipe.workers
        self._opener = Opener(terms.pins)
        self._ready: Ready = {}
        self._cares: dict[int, Care] = {}
        self._sent = next(iter(order.cursor.waiting), order.cursor.pulled)
        """Every waiting batch below this number has been submitted."""
        workers.pool.clear()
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

    def _care(self, number: int) -> Care:
        if number in self._cares:
            return self._cares[number]
        spare, skipped = self._spare(number), self._terms.ledger.skipped
        if not any(skipped.values()):
            return Care(spare)
        indices = self._indices(self._order.cursor.waiting[number][0]) + spare
        return Care(
            spare, [position for position, index in enumerate(indices) if skipped.get(name_of(index))]
        )

    def _submit(self, number: int) -> None:
        terms = self._terms
        care = self._care(number) if terms.recipe.skips or self._cares else None
        index = self._order.cursor.waiting[number][0]
        job: object = (self._round, number + self._offset, index, care)
        is_plain = type(index[0] if type(index) is list and index else index) is int
        # Plain pickling would send the whole tensor that an index is a view of.
        job = job if is_plain else Parted(job)
        # In turn, as in torch: a data set may keep a cache or a counter in each worker.
        lane = (number + self._offset) % terms.recipe.workers if terms.in_order else None
        self._workers.pool.submit(number, lane, pickle.dumps(job))

    def peek(self) -> Any:
        # Torch takes one more batch from the sampler for each that it delivers.
        self._fill(self._window + 1)
        ready, waiting, in_order = self._ready, self._order.cursor.waiting, self._terms.in_order
        if not waiting:
            return END
        first = next(iter(waiting))
        while True:
            self._workers.collect(ready, first not in ready if in_order else not ready)
            self._number = number = first if in_order or not ready else min(ready)
            if number in ready:
                outcome = ready[number]
                if type(outcome) is BatchReader:
                    return self._unpack(outcome)
                if error := self._recover(outcome):
                    return Raise(error)

    def commit(self) -> None:
        del self._order.cursor.waiting[self._number], self._ready[self._number]

    def _unpack(self, parcel: BatchReader) -> Any:
        note = pickle.loads(parcel.note)
        if type(note) is Failure:
            batch = Raise(note.exception(), note.is_final)
        elif verdict := self._terms.verdict(note, self._name):
            batch = self._omission() if verdict is OMITTED else verdict
        else:
            batch = self._opener.open(parcel, self._ready.get(self._number + 1))
        if type(batch) is Raise and batch.is_owed:
            self._retry(self._care(self._number))
        return batch

    def _retry(self, care: Care) -> None:
        self._cares[self._number] = care
        self._submit(self._number)
        del self._ready[self._number]

    def _recover(self, outcome: DeathReport | Exception) -> Exception | None:
        """Submits the current batch again, or returns the error that takes its place."""
        terms, care = self._terms, self._care(self._number)
        if isinstance(outcome, Exception):
            # No sample is to blame, so the batch is still owed.
            self._retry(care)
            raise outcome
        indices, item = self._indices(self._order.cursor.waiting[self._number][0]) + care.spare, outcome.item
        place = self._name() if item is None else name_of(item if item < UNNAMED else indices[item - UNNAMED])
        story = story_of(outcome, place, self._workers.timeout)
        if not outcome.is_guilty:
            self._retry(care)
            raise error_of(outcome, story)
        if item is None:
            if care.is_probing or not (
                terms.recipe.is_batched and backend.fetches_batches(terms.recipe.dataset)
            ):
                return error_of(outcome, story)
            self._retry(care._replace(is_probing=True))
            return None
        if not terms.recipe.skips:
            return error_of(outcome, f'{story}; pass on_error="skip" to go on without it')
        avoid = {
            *care.avoid,
            *(position for position, index in enumerate(indices) if name_of(index) == place),
        }
        if len(avoid) == len(care.avoid):
            return error_of(outcome, story)
        if not terms.ledger.skip(place, story, terms.budget, is_fatal=True):
            return error_of(outcome, f"{story}; {over_budget(terms.budget)}")
        self._retry(care._replace(avoid=sorted(avoid)))
        return None

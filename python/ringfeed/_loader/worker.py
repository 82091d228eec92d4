"""What a loader's worker does."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._backend import backend
from .._common.failure import Failure, name_of_batch
from .._common.pickling import dumps
from .._datasets.source import reading_of
from .._inspect import rng
from .._inspect.contents import Contents
from .._native import BatchWriter, NativeBatch, Stage, Stopped, WorkerHandle, staged
from .config import Launch, Recipe, Round
from .duplicates import Signer
from .epoch_memory import recall
from .fetch import NO_CARE, Care, Fetcher, Findings
from .positions import Mark
from .seeding import BatchSeeder, Roots
from .stream import Stream

Answer = tuple[BatchWriter, bytes]
Direct = tuple[NativeBatch, list[Any], Callable[[tuple[float, int] | None], Answer]]
Work = Callable[[bytes], Answer | Direct]


class Prefetching:
    def __init__(self, plan: Callable[[], Launch]) -> None:
        self._launch = plan
        self._roots = Roots()

    def serve(self, station: WorkerHandle, last_words: str | None) -> None:
        try:
            work: Work = staged(Stage.START, self._prepare, station)
        except Stopped:
            return
        except Exception as error:
            refusal = _refusal(Failure(f"the start of worker {station.lane}", error))

            def work(_: bytes) -> Answer:
                return refusal

        def guarded(job: bytes) -> Answer | Direct:
            try:
                return work(job)
            except Stopped:
                raise
            except SystemExit as ending:
                os._exit(ending.code if isinstance(ending.code, int) else 1)
            except BaseException:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)

        station.serve(guarded, last_words)

    def _prepare(self, station: WorkerHandle) -> Work:
        try:
            launch = self._launch()
            recipe, lane = launch.recipe, station.lane
            backend.enter_worker(lane, recipe.workers, launch.seeds.base, recipe.dataset)
            recipe.shard(lane)
            contents = recipe.contents()
            if not recipe.is_iterable:
                seeder = BatchSeeder(recipe, launch.seeds)
                seeder.start(station, self._roots, contents)
                return _MapWork(recipe, station, contents, seeder)
            if recipe.worker_init_fn:
                recipe.worker_init_fn(lane)
            return _StreamWork(recipe, station, contents)
        finally:
            if station.lane == 0:
                # The other workers must not wait for one that has failed.
                self._roots.publish({})


def _apply(changes: bytes | None, contents: Contents) -> None:
    """Sets the attributes that the trainer has changed."""
    if changes:
        contents.set(pickle.loads(changes))


class _Drafter:
    def __init__(self, recipe: Recipe, station: WorkerHandle) -> None:
        self._collate_fn, self._station = recipe.collate_fn, station
        self._is_default = backend.is_default(recipe.collate_fn)
        self.nothing = BatchWriter.of(None, dumps)

    def draft(self, samples: Any, findings: Findings, place: Callable[[Exception], str]) -> BatchWriter:
        if findings.failure or findings.is_empty:
            return self.nothing
        self._station.begin(None)
        try:
            if self._is_default and type(samples) is list:
                return BatchWriter.collate(samples, backend.TENSOR, self._collate_fn, dumps)
            return BatchWriter.of(staged(Stage.TRANSFORM, self._collate_fn, samples), dumps)
        except Exception as error:
            findings.failure = Failure(place(error), error)
            return self.nothing


def _refusal(failure: Failure) -> Answer:
    """An answer with `failure` in place of a note."""
    return BatchWriter.of(None, dumps), pickle.dumps(failure)


class _MapWork:
    def __init__(
        self, recipe: Recipe, station: WorkerHandle, contents: Contents, seeder: BatchSeeder
    ) -> None:
        self._recipe, self._contents, self._seeder = recipe, contents, seeder
        self._fetcher, self._drafter = Fetcher(recipe, station), _Drafter(recipe, station)
        self._round, self._is_first = Round(-1, None), True
        self._is_direct = recipe.reads_directly()

    def __call__(self, job: bytes) -> Answer | Direct:
        news, number, index, care = pickle.loads(job)
        if news != self._round:
            self._round = Round(*news)
            _apply(self._round.changes, self._contents)
        care = care or NO_CARE
        if self._is_direct and not care.avoid:
            self._seeder.seed(self._round.number, number, index)
            if reading := reading_of(self._recipe.dataset, index):
                return reading, list(index), partial(self._finish, reading, number, index, care)
        return self._first(number, index, care) if self._is_first else self._one_by_one(number, index, care)

    def _first(self, number: int, index: Any, care: Care) -> Answer:
        """Many data sets set themselves up as they are first read."""
        answer = self._one_by_one(number, index, care)
        try:
            should_repeat = self._seeder.look_again()
        except RuntimeError as error:
            return _refusal(Failure(f"batch {number}", error).final())
        self._is_first = False
        return self._one_by_one(number, index, care) if should_repeat else answer

    def _finish(
        self, reading: NativeBatch, number: int, index: Any, care: Care, slowest: tuple[float, int] | None
    ) -> Answer:
        """A batch with a bad sample is made again in the ordinary way, which names or skips it."""
        if slowest is None:
            return self._one_by_one(number, index, care)
        findings = Findings()
        findings.slowest = slowest
        return reading.draft, pickle.dumps(findings.pack())

    def _one_by_one(self, number: int, index: Any, care: Care) -> Answer:
        self._seeder.seed(self._round.number, number, index)
        findings = Findings()
        samples = self._fetcher.fetch(number, index, care, findings)
        draft = self._drafter.draft(
            samples,
            findings,
            lambda error: name_of_batch(number, list(index) if self._recipe.is_batched else [index], error),
        )
        return draft, pickle.dumps(findings.pack())


class _StreamWork:
    """Answers each job with the next batch. A job says only where a new worker has to catch up to."""

    def __init__(self, recipe: Recipe, station: WorkerHandle, contents: Contents) -> None:
        self._recipe, self._station, self._drafter = recipe, station, _Drafter(recipe, station)
        self._contents, self._seeded = contents, rng.capture()
        self._round, self._attempt = -1, 0
        self._stream: Stream
        self._signer: Signer | None = None
        self._refusal: Answer | None = None
        """Once the iterable cannot go on, the answer to every job of this round."""

    def __call__(self, job: bytes) -> Answer:
        number, changes, attempt, pipe_seed, packed = pickle.loads(job)
        try:
            if number != self._round or attempt > self._attempt:
                # A worker that has lived through the last round has the data set's memory already.
                has_memory = -1 != self._round != number
                self._round, self._attempt, self._refusal = number, attempt, None
                backend.seed_pipe(self._recipe.dataset, pipe_seed)
                self._begin(changes, Mark.unpack(packed), has_memory=has_memory)
            return self._refusal or self._advance()
        except Exception as error:
            self._refusal = _refusal(Failure(f"worker {self._station.lane}", error))
            return self._refusal

    def _begin(self, changes: bytes | None, mark: Mark, *, has_memory: bool) -> None:
        recipe, is_new_epoch = self._recipe, not mark.position.batches
        # A replacement could not reach a later round's random state without replaying the earlier ones.
        if self._round:
            rng.seed_round(self._seeded, self._round)
        _apply(changes, self._contents)
        if not has_memory:
            recall(recipe, mark.memory, is_new_epoch=is_new_epoch)
            _apply(changes if is_new_epoch else None, self._contents)
        self._stream = Stream(recipe, self._station, mark)
        is_signed = is_new_epoch and recipe.workers > 1 and not recipe.options.allow_duplicates
        self._signer = Signer() if is_signed else None
        for samples in self._stream.replay(mark):
            # A `collate_fn` may draw from the same generators as the iterable.
            if not backend.is_default(recipe.collate_fn):
                self._station.begin(None)
                with suppress(Exception):
                    recipe.collate_fn(samples)

    def _advance(self) -> Answer:
        stream, findings = self._stream, Findings()
        samples = stream.fill(findings)
        before, mark = stream.mark.position.digest, stream.seal()
        signatures = self._signer.signatures(stream.pending, mark) if self._signer else []
        draft = self._drafter.draft(samples, findings, lambda _: stream.place())
        if findings.failure and findings.failure.is_final:
            self._refusal = _refusal(findings.failure)
            return self._refusal
        stream.advance(stream.with_snapshot(mark) if stream.is_snapshot_due(mark) else mark)
        return draft, pickle.dumps((self._attempt, before, stream.mark.packed(), findings.pack(), signatures))

"""What a loader's worker does."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter, process_time
from typing import Any

from .._backend import backend
from .._common.failure import Failure, name_of_batch
from .._common.pickling import dumps
from .._datasets.padding import PadCollator
from .._inspect import rng
from .._inspect.contents import Contents
from .._native import BatchWriter, NativeBatch, Stage, Stopped, WorkerHandle, staged
from .config import Launch, LoaderConfig, Round
from .duplicates import Signer
from .epoch_memory import recall
from .fetch import NO_SKIPS, BatchReport, Fetcher, SkipPlan
from .note import GUESSED, NOTE, PLAIN, REFUSED, SLOW, UNWATCHED
from .positions import ResumePoint
from .sample_seeds import Draws, backend_seeds
from .seeding import BatchSeeder, Roots
from .stream import Stream
from .witness import Witness

Answer = tuple[BatchWriter, bytes]
Direct = tuple[NativeBatch, list[Any], Callable[[tuple[float, int] | None], Answer]]
Work = Callable[[bytes], Answer | Direct]


class LoaderWorker:
    """The `WorkerProgram` of a loader: it turns each job into a batch and a note about it."""

    def __init__(self, load_launch: Callable[[], Launch]) -> None:
        self._load_launch = load_launch
        self._roots = Roots()

    def serve(self, handle: WorkerHandle, crash_stack: str | None) -> None:
        try:
            work: Work = staged(Stage.START, self._prepare, handle)
        except Stopped:
            return
        except Exception as error:
            refusal = _refusal(Failure(f"the start of worker {handle.number}", error))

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

        handle.serve_batches(guarded, crash_stack)

    def _prepare(self, handle: WorkerHandle) -> Work:
        try:
            launch = self._load_launch()
            config = launch.config
            # A worker that "auto" adds is a copy of one of the first.
            worker = handle.number % config.workers
            backend.enter_worker(worker, config.workers, launch.seeds.base, config.dataset)
            config.shard(worker)
            contents = config.contents()
            if not config.is_iterable:
                seeder = BatchSeeder(config, launch.seeds)
                seeder.start(handle, self._roots, contents)
                return _MapWork(config, handle, contents, seeder)
            if config.worker_init_fn:
                config.worker_init_fn(worker)
            return _StreamWork(config, handle, contents)
        finally:
            if handle.number == 0:
                # The other workers must not wait for one that has failed.
                self._roots.publish({})


def _apply(changes: bytes | None, contents: Contents) -> None:
    """Sets the attributes that the trainer has changed."""
    if changes:
        contents.set(pickle.loads(changes))


class _Collator:
    """Turns samples into a `BatchWriter`."""

    def __init__(self, config: LoaderConfig, handle: WorkerHandle) -> None:
        self._collate_fn, self._handle = config.collate_fn, handle
        self._is_default = backend.is_default(config.collate_fn)
        self.nothing = BatchWriter.of(None, dumps)

    def collate(self, samples: Any, report: BatchReport, place: Callable[[], str]) -> BatchWriter:
        if report.failure or report.is_empty:
            return self.nothing
        self._handle.begin(None)
        try:
            if self._is_default and type(samples) is list:
                return BatchWriter.collate(samples, backend.TENSOR, self._collate_fn, dumps)
            if type(self._collate_fn) is PadCollator:
                return self._collate_fn._writer(samples)
            return BatchWriter.of(staged(Stage.TRANSFORM, self._collate_fn, samples), dumps)
        except Exception as error:
            report.failure = Failure(place(), error)
            return self.nothing


def _refusal(failure: Failure) -> Answer:
    """An answer with `failure` in place of a note."""
    return BatchWriter.of(None, dumps), pickle.dumps(failure)


class _MapWork:
    """Answers each job with the batch of the job's indices."""

    def __init__(
        self, config: LoaderConfig, handle: WorkerHandle, contents: Contents, seeder: BatchSeeder
    ) -> None:
        self._config, self._contents, self._seeder = config, contents, seeder
        self._fetcher, self._collator = Fetcher(config, handle), _Collator(config, handle)
        self._round, self._is_first = Round(-1, None), True
        self._direct, self._handle, self._number = config.direct_reader(), handle, handle.number
        self._witness: Witness | None = None
        self._draws: Draws | None = None
        """The seeds of the current job's samples, if each has its own."""
        self._kind, self._started, self._cpu = PLAIN, 0.0, process_time()
        """The kind of the current job, when it began, and the processor's clock after the last slow one."""

    def __call__(self, job: bytes) -> Answer | Direct:
        this_round, number, index, plan, kind, self._draws = pickle.loads(job)
        if this_round != self._round:
            self._enter(Round(*this_round))
        if (kind or self._kind) and not self._start_watching(kind, index):
            return self._collator.nothing, NOTE.pack(0, -1, 0, 0, self._number, UNWATCHED) + REFUSED
        self._started, plan = perf_counter(), plan or NO_SKIPS
        if self._direct and not plan.avoid:
            if self._draws:
                seeds = partial(backend_seeds, self._draws, len(index))
                native_batch = self._direct.batch(index, None, self._handle, seeds)
            else:
                seed = partial(self._seeder.seed_backend, self._round.number, number, index)
                native_batch = self._direct.batch(index, seed, self._handle)
            if native_batch:
                return native_batch, list(index), partial(self._finish, native_batch, number, index, plan)
        if self._is_first:
            return self._first(number, index, plan)
        writer, report = self._one_by_one(number, index, plan)
        return self._answer(writer, report)

    def _enter(self, this_round: Round) -> None:
        """Around an epoch's end, the jobs of two rounds may take turns."""
        witness, before, self._round = self._witness, self._round, this_round
        if witness and witness.is_watching() and this_round.changes == before.changes:
            return
        _apply(this_round.changes, self._contents)
        if witness:
            witness.forget()

    def _start_watching(self, kind: int, index: Any) -> bool:
        """Returns false for a guess that must not be made."""
        self._kind, self._witness = kind, self._witness or Witness(self._config, self._seeder, self._contents)
        if kind == PLAIN:
            self._witness.forget()
            return True
        return self._witness.before(kind, index)

    def _answer(self, writer: BatchWriter, report: BatchReport, *, is_first: bool = False) -> Answer:
        seconds, cpu, mark, rest = perf_counter() - self._started, 0.0, UNWATCHED, report.trouble()
        if seconds > SLOW:
            before, self._cpu = self._cpu, process_time()
            cpu = self._cpu - before
        if self._kind and self._witness:
            if self._kind == GUESSED:
                files = self._witness.files()
                # Bad samples are dealt with by the real job, which knows what may stand in for them.
                rest = b"" if rest else files
            mark = self._witness.mark(is_first=is_first)
        slowest, position = report.slowest
        return writer, NOTE.pack(slowest, position, seconds, cpu, self._number, mark) + rest

    def _first(self, number: int, index: Any, plan: SkipPlan) -> Answer:
        """Makes the worker's first batch, in which many data sets set themselves up."""
        made = self._one_by_one(number, index, plan)
        try:
            should_repeat = self._seeder.look_again()
        except RuntimeError as error:
            return _refusal(Failure(f"batch {number}", error).final())
        self._is_first = False
        return self._answer(
            *(self._one_by_one(number, index, plan) if should_repeat else made), is_first=True
        )

    def _finish(
        self,
        native_batch: NativeBatch,
        number: int,
        index: Any,
        plan: SkipPlan,
        slowest: tuple[float, int] | None,
    ) -> Answer:
        """Answers for a batch that Rust has read. One with a bad sample is made again, to name or skip it."""
        if slowest is None:
            return self._answer(*self._one_by_one(number, index, plan))
        report = BatchReport()
        report.slowest = slowest
        return self._answer(native_batch.writer, report)

    def _one_by_one(self, number: int, index: Any, plan: SkipPlan) -> tuple[BatchWriter, BatchReport]:
        report = BatchReport()
        if self._draws:
            samples = self._fetcher.fetch_seeded(
                number, index, plan, report, self._seeder.for_samples(self._draws)
            )
        else:
            self._seeder.seed(self._round.number, number, index)
            samples = self._fetcher.fetch(number, index, plan, report)
        writer = self._collator.collate(
            samples,
            report,
            lambda: name_of_batch(number, list(index) if self._config.is_batched else [index], samples),
        )
        return writer, report


class _StreamWork:
    """Answers each job with the next batch. A job says only where a new worker has to catch up to."""

    def __init__(self, config: LoaderConfig, handle: WorkerHandle, contents: Contents) -> None:
        self._config, self._handle, self._collator = config, handle, _Collator(config, handle)
        self._contents, self._seeded = contents, rng.capture()
        self._round, self._attempt = -1, 0
        self._stream: Stream
        self._signer: Signer | None = None
        self._refusal: Answer | None = None
        """The answer to every job of this round, once the iterable cannot go on."""

    def __call__(self, job: bytes) -> Answer:
        number, changes, attempt, pipe_seed, packed = pickle.loads(job)
        try:
            if number != self._round or attempt > self._attempt:
                # A worker that has lived through the last round has the data set's memory already.
                has_memory = -1 != self._round != number
                self._round, self._attempt, self._refusal = number, attempt, None
                backend.seed_pipe(self._config.dataset, pipe_seed)
                self._begin(changes, ResumePoint.unpack(packed), has_memory=has_memory)
            return self._refusal or self._advance()
        except Exception as error:
            self._refusal = _refusal(Failure(f"worker {self._handle.number}", error))
            return self._refusal

    def _begin(self, changes: bytes | None, point: ResumePoint, *, has_memory: bool) -> None:
        config, is_new_epoch = self._config, not point.position.batches
        # A replacement could not reach a later round's random state without replaying the earlier ones.
        if self._round:
            rng.seed_round(self._seeded, self._round)
        _apply(changes, self._contents)
        if not has_memory:
            recall(config, point.memory, is_new_epoch=is_new_epoch)
            _apply(changes if is_new_epoch else None, self._contents)
        self._stream = Stream(config, self._handle, point)
        is_signed = is_new_epoch and config.workers > 1 and not config.options.allow_duplicates
        self._signer = Signer() if is_signed else None
        for samples in self._stream.replay(point):
            # A `collate_fn` may draw from the same generators as the iterable.
            if not backend.is_default(config.collate_fn):
                self._handle.begin(None)
                with suppress(Exception):
                    config.collate_fn(samples)

    def _advance(self) -> Answer:
        stream, report = self._stream, BatchReport()
        samples = stream.fill(report)
        before, point = stream.point.position.digest, stream.next_point()
        signatures = self._signer.signatures(stream.pending, point) if self._signer else []
        writer = self._collator.collate(samples, report, stream.place)
        if report.failure and report.failure.is_final:
            self._refusal = _refusal(report.failure)
            return self._refusal
        stream.advance(stream.with_snapshot(point) if stream.is_snapshot_due(point) else point)
        return writer, pickle.dumps((self._attempt, before, stream.point.packed(), report.pack(), signatures))

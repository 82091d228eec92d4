"""What a loader's worker does."""

import mmap
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from . import _random
from ._backend import backend
from ._failure import Failure, name_of_batch
from ._fetch import NO_CARE, Care, Fetcher, Findings
from ._native import Draft, Reading, Stage, Station, Stopped, staged
from ._pickling import dumps
from ._recipe import Launch, Mark, Recipe
from ._source import reading_of
from ._stream import Stream

Answer = tuple[Draft, bytes]
Direct = tuple[Reading, list[Any], Callable[[tuple[float, int] | None], Answer]]
Work = Callable[[bytes], Answer | Direct]


class Prefetching:
    def __init__(self, plan: Callable[[], Launch]) -> None:
        self._launch = plan
        # Shared: 0 until worker 0 has run `worker_init_fn`; then 1, or 2 + what that has seeded.
        self._root = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def serve(self, station: Station, last_words: str | None) -> None:
        try:
            work: Work = staged(Stage.START, self._prepare, station)
        except Stopped:
            return
        except Exception as error:
            work = _refusal(Failure(f"the start of worker {station.lane}", error))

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

    def _prepare(self, station: Station) -> Work:
        try:
            launch = self._launch()
            recipe, lane = launch.recipe, station.lane
            backend.enter_worker(lane, recipe.workers, launch.seeds.base, recipe.dataset)
            recipe.shard(lane)
            self._initialise(recipe, station)
        finally:
            if station.lane == 0 and not self._root[0]:
                self._root[0] = 1
        if recipe.is_iterable:
            return _StreamWork(launch, station)
        while recipe.worker_init_fn and not self._root[0]:
            station.begin(None)
            time.sleep(0.0005)
        return _MapWork(launch, station, self._root[0] - 2 if self._root[0] > 1 else None)

    def _initialise(self, recipe: Recipe, station: Station) -> None:
        """Runs `worker_init_fn`. What it seeds in worker 0 decides the draws of all workers."""
        if recipe.worker_init_fn:
            before = _random.capture()
            recipe.worker_init_fn(station.lane)
            seeded = [state for name, state in _random.capture().items() if state != before[name]]
            if seeded and station.lane == 0 and not self._root[0]:
                self._root[0] = 2 + _random.mix(seeded)


class _Drafter:
    def __init__(self, recipe: Recipe, station: Station) -> None:
        self._collate_fn, self._station = recipe.collate_fn, station
        self._is_default = backend.is_default(recipe.collate_fn)
        self.nothing = Draft.of(None, dumps)

    def draft(self, samples: Any, findings: Findings, place: Callable[[Exception], str]) -> Draft:
        if findings.failure or findings.is_empty:
            return self.nothing
        self._station.begin(None)
        try:
            if self._is_default and type(samples) is list:
                return Draft.collate(samples, backend.TENSOR, self._collate_fn, dumps)
            return Draft.of(staged(Stage.TRANSFORM, self._collate_fn, samples), dumps)
        except Exception as error:
            findings.failure = Failure(place(error), error)
            return self.nothing


def _refusal(failure: Failure) -> Callable[[bytes], Answer]:
    """Answers every job with `failure`, in place of a note."""
    answer = Draft.of(None, dumps), pickle.dumps(failure)
    return lambda _: answer


class _MapWork:
    def __init__(self, launch: Launch, station: Station, root: int | None) -> None:
        self._recipe, self._base, self._root = launch.recipe, launch.seeds.base, root
        self._fetcher, self._drafter = Fetcher(launch.recipe, station), _Drafter(launch.recipe, station)
        self._time, self._key = (), 0
        self._is_direct = launch.recipe.reads_directly()

    def __call__(self, job: bytes) -> Answer | Direct:
        when, number, index, care = pickle.loads(job)
        if when != self._time:
            round_number, epoch, echo = when
            # A `worker_init_fn` that seeds with constants gives the same root in every epoch.
            salt = epoch if echo is not None and echo == self._root else 0
            root = self._base if self._root is None else self._root
            self._time, self._key = when, _random.mix(root, round_number, salt, self._recipe.rank)
        care = care or NO_CARE
        if self._is_direct and not care.avoid:
            _random.seed_batch(self._key, number)
            if reading := reading_of(self._recipe.dataset, index):
                return reading, list(index), partial(self._finish, reading, number, index, care)
        return self._one_by_one(number, index, care)

    def _finish(
        self, reading: Reading, number: int, index: Any, care: Care, slowest: tuple[float, int] | None
    ) -> Answer:
        """A batch with a bad sample is made again in the ordinary way, which names or skips it."""
        if slowest is None:
            return self._one_by_one(number, index, care)
        findings = Findings()
        findings.slowest = slowest
        return reading.draft, pickle.dumps((findings.pack(), self._root))

    def _one_by_one(self, number: int, index: Any, care: Care) -> Answer:
        _random.seed_batch(self._key, number)
        findings = Findings()
        samples = self._fetcher.fetch(number, index, care, findings)
        draft = self._drafter.draft(
            samples,
            findings,
            lambda error: name_of_batch(number, list(index) if self._recipe.is_batched else [index], error),
        )
        return draft, pickle.dumps((findings.pack(), self._root))


class _StreamWork:
    """Answers each job with the next batch. A job says only where a new worker has to catch up to."""

    def __init__(self, launch: Launch, station: Station) -> None:
        self._launch, self._station, self._drafter = launch, station, _Drafter(launch.recipe, station)
        self._seeded = _random.capture()
        self._round = -1
        self._stream: Stream
        self._digest: int | None = 0

    def __call__(self, job: bytes) -> Answer:
        number, pipe_seed, *origin, delivered = pickle.loads(job)
        try:
            if number != self._round:
                # A worker that has lived through the last round has the data set's state already.
                self._begin(number, pipe_seed, Mark(*origin) if self._round < 0 else Mark())
            while self._stream.batches < delivered:
                self._advance(Findings())
            before, findings = self._digest, Findings()
            draft = self._advance(findings)
            return draft, pickle.dumps((before, self._stream.mark(self._digest), findings.pack()))
        except Exception as error:
            return _refusal(Failure(f"the iterable of worker {self._station.lane}", error))(job)

    def _begin(self, number: int, pipe_seed: int | None, origin: Mark) -> None:
        recipe = self._launch.recipe
        # A replacement could not reach a later round's random state without replaying the earlier ones.
        if number:
            _random.seed_round(self._seeded, number)
        backend.seed_pipe(recipe.dataset, pipe_seed)
        self._stream, self._digest = Stream(recipe, self._station, origin), origin.digest
        self._round = number

    def _advance(self, findings: Findings) -> Draft:
        draft = self._drafter.draft(self._stream.fill(findings), findings, lambda _: self._stream.place())
        self._stream.advance()
        self._digest = draft.digest(self._digest or 0)
        return draft

"""Fetches the samples of a map-style batch, in a worker or in the trainer."""

import pickle
import sys
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from .._backend import backend
from .._common.failure import Failure, name_of, name_of_batch
from .._compile.hooks import read_compiled
from .._compile.reading import current
from .._native import WorkerHandle, fetch, substitute_places
from .config import LoaderConfig
from .sample_seeds import BatchedReads, SampleSeeds, SeededReads

_HOLE = object()


class SkipPlan(NamedTuple):
    """What a job needs once samples may be bad."""

    spare: list[Any]
    """In a shuffled pass, an index of the batch before. It stands in when a whole batch is bad."""
    avoid: Sequence[int] = ()
    """The positions, in order, of samples that kill their worker. The spare follows the last."""
    is_probing: bool = False
    """Whether to try each sample alone, because `__getitems__` has crashed on the batch."""


NO_SKIPS = SkipPlan([])


class BatchReport:
    """What there is to say about a batch."""

    __slots__ = ("failure", "is_empty", "skipped", "slowest")

    def __init__(self) -> None:
        self.slowest = (0.0, -1)
        """Seconds, and the position in the batch or -1 for all of it."""
        self.skipped: list[Failure] = []
        self.failure: Failure | None = None
        self.is_empty = False

    def pack(self) -> tuple[Any, ...]:
        return self.slowest, self.skipped, self.failure, self.is_empty

    def trouble(self) -> bytes:
        """The pickled report, or nothing if all went well. Unpickling costs a fiftieth of a small batch."""
        return pickle.dumps(self.pack()) if self.skipped or self.failure or self.is_empty else b""


def _copy_of(index: Any) -> Any:
    """The data set may change a batch's indices, which are needed again for a retry."""
    if type(index) is int:
        return index
    if type(index) is list:
        return index[:]
    if isinstance(index, np.ndarray):
        return index.copy()
    if (torch := sys.modules.get("torch")) and isinstance(index, torch.Tensor):
        return index.clone()
    return index


class _OneByOne:
    """Reads single samples through a data set's `__getitems__`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])


class Fetcher:
    """Reads a batch's samples, and skips or replaces the bad ones."""

    def __init__(self, config: LoaderConfig, handle: WorkerHandle | None) -> None:
        self._dataset, self._is_batched, self._skips = config.dataset, config.is_batched, config.skips
        self._has_getitems = config.is_batched and backend.fetches_batches(config.dataset)
        self._handle, self._refills = handle, config.is_shuffled
        self._compiles, self._programs = config.compiles, dict[int, Any]()
        self._batched_reads = BatchedReads(config.dataset)
        self._seeds: SampleSeeds | None = None

    def fetch_seeded(
        self, number: int, index: Any, plan: SkipPlan, report: BatchReport, seeds: SampleSeeds
    ) -> Any:
        """Fetches with a seed for each sample, and leaves the generators seeded for `collate_fn`."""
        self._seeds = seeds
        try:
            return self.fetch(number, index, plan, report)
        finally:
            self._seeds = None
            seeds.seed_batch()

    def fetch(self, number: int, index: Any, plan: SkipPlan, report: BatchReport) -> Any:
        """Returns the argument of `collate_fn`, unless it leaves a failure or `is_empty` in `report`."""
        if self._compiles and current.reading is None:
            return read_compiled(self._programs, self.fetch, number, index, plan, report)
        if self._has_getitems:
            return self._fetch_together(number, index, plan, report)
        indices = list(index) if self._is_batched else [index]
        samples = self._fetch_each(self._dataset, indices, [], plan, report)
        if report.failure:
            return None
        if report.skipped or plan.avoid:
            substitutes = self._substitutes(self._dataset, indices, samples, plan, report)
            for position, substitute in substitutes.items():
                # Fetched anew, because a `collate_fn` may change the samples that it is given.
                again = self._fetch_each(self._dataset, [substitute], [], NO_SKIPS, report, position)
                samples[position] = again[0] if again else _HOLE
            samples = [sample for sample in samples if sample is not _HOLE]
            report.is_empty = not samples and not report.failure
        return samples if self._is_batched or not samples else samples[0]

    def _fetch_each(
        self,
        dataset: Any,
        indices: list[Any],
        samples: list[Any],
        plan: SkipPlan,
        report: BatchReport,
        first: int = 0,
    ) -> list[Any]:
        """Extends `samples` to the length of `indices`, with holes for the bad ones.

        `first` is the position in the batch that both start at.
        """
        if self._seeds:
            dataset = SeededReads(dataset, self._seeds, samples, first)
        while (position := len(samples)) < len(indices):
            if position in plan.avoid:
                samples.append(_HOLE)
                continue
            stop = next((bad for bad in plan.avoid if bad > position), None) if plan.avoid else None
            # Without batching, one index may stand for a whole batch.
            given = indices[:stop] if self._is_batched else list(map(_copy_of, indices[:stop]))
            try:
                report.slowest = max(report.slowest, fetch(dataset, given, samples, self._handle))
            except Exception as error:
                failure = Failure(name_of(indices[len(samples)]), error)
                if not self._skips or failure.is_final:
                    report.failure = failure
                    break
                report.skipped.append(failure)
                samples.append(_HOLE)
        return samples

    def _substitutes(
        self, dataset: Any, indices: list[Any], samples: list[Any], plan: SkipPlan, report: BatchReport
    ) -> dict[int, Any]:
        """For each hole, the next good index of the batch. Any other index could be a held-out one.

        A pass that is not shuffled gets none, because it may be for a score that counts each sample once.
        """
        if not self._refills:
            return {}
        is_good = [sample is not _HOLE for sample in samples]
        if any(is_good):
            return {hole: indices[good] for hole, good in substitute_places(is_good)}
        slowest = report.slowest
        tried = self._fetch_each(dataset, indices + plan.spare, list(samples), plan, report)
        report.slowest = slowest
        return (
            {} if report.failure or tried[-1] is _HOLE else dict.fromkeys(range(len(samples)), plan.spare[0])
        )

    def _fetch_together(self, number: int, index: Any, plan: SkipPlan, report: BatchReport) -> Any:
        if not (plan.is_probing or plan.avoid):
            samples = self._call_getitems(number, index, None, report)
            if not report.failure or report.failure.is_final:
                return samples
        indices, alone, failure = list(index), _OneByOne(self._dataset), report.failure
        report.failure = None
        samples = self._fetch_each(alone, indices, [], plan, report)
        if report.failure or (failure and not report.skipped):
            report.failure = report.failure or failure
            return None
        substitutes = self._substitutes(alone, indices, samples, plan, report)
        filled = [
            place for place in range(len(indices)) if place in substitutes or samples[place] is not _HOLE
        ]
        kept = [substitutes.get(position, indices[position]) for position in filled]
        report.is_empty = not kept and not report.failure
        return None if report.failure or not kept else self._call_getitems(number, kept, filled, report)

    def _call_getitems(
        self, number: int, index: Any, positions: list[int] | None, report: BatchReport
    ) -> Any:
        """`positions` has the samples' places in the batch, if some are left out."""
        if self._handle:
            self._handle.begin(None)
        started = perf_counter()
        try:
            if self._seeds:
                return self._batched_reads.read(index, self._seeds, positions or range(len(index)))
            return self._dataset.__getitems__(_copy_of(index))
        except Exception as error:
            report.failure = Failure(name_of_batch(number, list(index)), error)
            return None
        finally:
            report.slowest = (perf_counter() - started, -1)

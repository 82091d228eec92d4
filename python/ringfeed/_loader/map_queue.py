"""An epoch over a map-style data set: what its two queues share, and the queue without workers."""

from functools import cached_property, partial
from typing import Any

from .._backend import backend
from .._common.failure import name_of, name_of_batch
from .._common.warning import warn
from .._datasets.ahead import cached_sources, fetch_ahead, thrash_warning
from .._inspect import rng
from .batch_queue import END, OMITTED, QueueContext, Raise
from .config import Seeds
from .fetch import NO_SKIPS, BatchReport, Fetcher, SkipPlan
from .run import SamplerRun
from .sample_seeds import Draws, backend_seeds
from .seeding import BatchSeeder


class MapQueue:
    """What the two queues over a map-style data set share: the sampler's run and the samples' names."""

    def __init__(self, context: QueueContext, order: SamplerRun) -> None:
        self._context, self._order = context, order
        self._number = -1
        """The batch that `peek` last returned."""
        sources = list(cached_sources(context.config.dataset))
        self._is_cached = bool(sources)
        """Whether any samples are read through the cache."""
        may_warn = sources and not context.tracker.has_warned_of_cache
        if may_warn and (warning := thrash_warning(sources, order._samplers)):
            context.tracker.has_warned_of_cache = True
            warn(warning)

    def _indices(self, index: Any) -> list[Any]:
        return list(index) if self._context.config.is_batched else [index]

    def _fetch_ahead(self, index: Any) -> None:
        fetch_ahead(self._context.config.dataset, self._indices(index), len(self._order.cursor.waiting))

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


class LocalMapQueue(MapQueue):
    """The batches of a map-style data set that the trainer reads itself."""

    def __init__(self, context: QueueContext, order: SamplerRun) -> None:
        super().__init__(context, order)
        self._fetcher, self._direct = Fetcher(context.config, None), context.config.direct_reader()
        self._is_first = True
        self._earlier: rng.States = {}
        self._redrawn = 0
        """The batches that are still to draw from `_earlier`."""

    def draw_again(self, random: rng.States, batches: int) -> None:
        """Has the first `batches` draw from `random`, and not from the trainer's generators.

        A framework had read them ahead from there, before it saved the generators that it now restores.
        """
        self._earlier, self._redrawn = random, batches

    @cached_property
    def _seeder(self) -> BatchSeeder:
        seeder = BatchSeeder(self._context.config, Seeds(0, 0, 0))
        seeder.begin(self._context.config.contents(), {}, set())
        return seeder

    def peek(self) -> Any:
        if not self._redrawn:
            return self._read()
        with rng.borrowed(self._earlier):
            batch, self._earlier = self._read(), rng.capture()
        return batch

    def _read(self) -> Any:
        while not self._order.cursor.waiting:
            if not self._order.pull():
                return END
        self._number = number = next(iter(self._order.cursor.waiting))
        report, index = BatchReport(), self._order.cursor.waiting[number][0]
        draws = self._order.draws(number)
        if self._is_cached:
            self._fetch_ahead(index)
        native_batch = self._direct and self._direct.batch(
            index, None, None, partial(backend_seeds, draws, len(index)) if draws else None
        )
        if native_batch and (read := native_batch.read_here(backend.wrap)):
            batch, report.slowest = read
            backend.set_random_state(native_batch.torch_state())
            return self._context.replacement_for(report.pack(), self._name) or self._context.on_device(
                backend.pin(batch) if self._context.pins else batch
            )
        plan = SkipPlan(self._spare(number)) if self._context.config.skips else NO_SKIPS
        if draws:
            return self._seeded(index, plan, draws)
        return self._collated(self._fetcher.fetch(number, index, plan, report), report)

    def _seeded(self, index: Any, plan: SkipPlan, draws: Draws) -> Any:
        """Makes the batch as a worker would, and leaves the trainer's generators as they were."""
        seeds, report = self._seeder.for_samples(draws), BatchReport()
        rewind = seeds.rewinder()
        try:
            samples = self._fetcher.fetch_seeded(self._number, index, plan, report, seeds)
            # In its first batch, a data set may make generators that are yet to be seeded.
            should_repeat, self._is_first = self._is_first and self._seeder.look_again(), False
            if not should_repeat:
                return self._collated(samples, report)
        finally:
            rewind()
        return self._seeded(index, plan, draws)

    def _collated(self, samples: Any, report: BatchReport) -> Any:
        if replacement := self._context.replacement_for(report.pack(), self._name):
            return self._omission() if replacement is OMITTED else replacement
        return self._context.collate(samples, lambda: self._name(-1, samples))

    def commit(self) -> None:
        del self._order.cursor.waiting[self._number]
        if self._redrawn:
            self._redrawn -= 1

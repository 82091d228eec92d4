"""What `iter(loader)` returns. It begins epochs, new or resumed, with torch's draws at torch's moments."""

import os
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn, Self

from . import _random
from ._backend import backend
from ._feed import END, OMITTED, Feed, Raise, Terms
from ._ledger import Epoch, Pending
from ._map_feed import LocalMapFeed, WorkerMapFeed
from ._native import Desk
from ._order import Order, Samplers
from ._recipe import Launch, Mark, Recipe, Seeds
from ._stream_feed import LocalStreamFeed, Marks, WorkerStreamFeed
from ._workers import Workers


def _terms(loader: Any) -> Terms:
    if loader.num_workers == 0 and loader.timeout != 0:
        raise AssertionError("a loader with no workers requires timeout == 0")
    # As in torch, a loader that was made with no workers has none set.
    prefetch = 2 if loader.prefetch_factor is None else loader.prefetch_factor
    if prefetch <= 0:
        raise AssertionError("prefetch_factor must be greater than 0")
    rank, world = backend.rank_and_world() or (int(os.environ.get("RANK") or 0), 0)
    recipe = Recipe(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        workers=loader.num_workers,
        is_iterable=backend.is_iterable(loader.dataset),
        is_batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        skips=loader.on_error == "skip",
        rank=rank,
        world=world,
    )
    return Terms(
        recipe, loader._ledger, loader.max_skipped, prefetch, loader.in_order, backend.can_pin(loader)
    )


class BatchIterator(backend.Iterator):
    """It does not refer to its loader, so dropping it ends the workers at once."""

    def __init__(self, loader: Any) -> None:
        self._terms = _terms(loader)
        self._samplers = Samplers(loader._index_sampler, loader.generator)
        self._generator, self._context, self._timeout = (
            loader.generator,
            loader.multiprocessing_context,
            loader.timeout,
        )
        self._persists = bool(loader.persistent_workers and loader.num_workers)
        self._anchor: Callable[[Seeds], Seeds] | None = loader._anchor
        self._workers: Workers | None = None
        self._epoch: Epoch | None = None
        if not loader.num_workers:
            self._terms.recipe.shard(0)
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._feed: Feed | None = None
        self._is_new, self._num_yielded = True, 0
        self._promised = getattr(loader, "_IterableDataset_len_called", None)
        # A resume waits for the first `next`, because only then is the sampler's epoch certain.
        if self._terms.ledger.pending is None:
            self._begin(self._epoch.seeds if self._epoch else None)

    def is_usable(self) -> bool:
        return self._workers is None or self._workers.pool.is_usable()

    def _shutdown_workers(self) -> None:
        self._drop_workers()
        # A loaded state is still to be resumed.
        self._is_new = self._terms.ledger.pending is not None

    def _drop_workers(self) -> None:
        workers, self._workers, self._feed = self._workers, None, None
        self._desk = Desk(None)
        if workers:
            workers.close()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._samplers.sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled; save loader.state_dict() instead")

    def __next__(self) -> Any:
        asked = perf_counter()
        if self._is_new:
            self._settle()
        while feed := self._feed:
            batch = self._desk.attend(feed.peek, END)
            if batch is END:
                self._finish()
            elif batch is OMITTED:
                feed.commit()
            elif type(batch) is Raise:
                feed.commit()
                try:
                    raise batch.error
                finally:
                    # The traceback refers to this frame, and a cycle would keep the workers alive.
                    del batch
            else:
                self._num_yielded += 1
                if self._promised is not None and self._num_yielded > self._promised:
                    warnings.warn(
                        f"the iterable data set is longer than its len() of {self._promised}", stacklevel=2
                    )
                ledger = self._terms.ledger
                ledger.meter.record(asked, perf_counter())
                feed.commit()
                # Another iterator of the loader may have begun an epoch in between.
                ledger.epoch = self._epoch
                return batch
        raise StopIteration

    def _finish(self) -> None:
        assert self._epoch
        self._epoch.is_finished, self._feed, self._terms.ledger.epoch = True, None, self._epoch
        if not self._persists:
            self._drop_workers()

    def _settle(self) -> None:
        """Runs before an epoch's first batch."""
        ledger = self._terms.ledger
        if ledger.pending:
            self._resume(ledger.pending)
            ledger.pending = None
        elif self._feed is None or self._epoch is None:
            self._begin(self._epoch.seeds if self._epoch else None)
        elif self._samplers.epoch() != self._sampler_epoch and self._terms.recipe.workers:
            # Lightning calls `set_epoch` after `iter`, when the first batches have been asked for.
            epoch = max(self._epoch.seeds.epoch, self._samplers.epoch() or 0)
            self._run(self._epoch.seeds._replace(epoch=epoch), Order(self._samplers))
        ledger.meter.start_epoch()
        self._is_new = False

    def _begin(self, last: Seeds | None, marks: list[Mark] | None = None) -> None:
        """Begins a new epoch. `last` is of the one before, if its workers would still be there."""
        recipe, ledger, samplers = self._terms.recipe, self._terms.ledger, self._samplers
        epoch = max(ledger.next_epoch, samplers.epoch() or 0)
        pipe_seed = backend.draw_pipe_seed(recipe.dataset, self._generator)
        order = None if recipe.is_iterable else Order(samplers)
        if self._persists and last:
            seeds = Seeds(last.base, last.round + 1, epoch)
            if marks is None and self._epoch and isinstance(self._epoch.progress, Marks):
                marks = self._epoch.progress.carried_over()
        else:
            seeds = Seeds(backend.draw_seed(self._generator), 0, epoch)
            if ledger.first_seed in (None, seeds.base):
                # The program has set its seed back, so it wants the same draws again.
                ledger.first_seed, seeds = seeds.base, seeds._replace(epoch=samplers.epoch() or 0)
            elif not self._persists:
                seeds = seeds._replace(echo=ledger.first_root)
            if recipe.workers:
                # Torch does both a second time as it starts workers, and either may draw.
                backend.draw_pipe_seed(recipe.dataset, self._generator)
                order = order and Order(samplers)
        progress = order or Marks(marks or [Mark()] * max(1, recipe.workers), 0, pipe_seed)
        self._run(self._anchor(seeds) if self._anchor else seeds, progress)

    def _resume(self, pending: Pending) -> None:
        state, samplers, recipe = pending.state, self._samplers, self._terms.recipe
        self._drop_workers()
        self._epoch = None
        seeds = state["seeds"] and Seeds(**state["seeds"])
        self._terms.ledger.next_epoch = seeds.epoch + 1 if seeds else 0
        is_own_rank, asked_for = state["rank"] == recipe.rank, samplers.epoch()
        has_moved_on = None not in (asked_for, state["sampler_epoch"]) and asked_for > state["sampler_epoch"]
        progress: Order | Marks | None = None
        if recipe.is_iterable and state["progress"]:
            progress = Marks.load(state["progress"], is_own_rank=is_own_rank)
        elif state["progress"]:
            progress = Order(samplers, state=state["progress"] | ({} if is_own_rank else {"check": None}))
        if progress and not pending.is_spent and not has_moved_on:
            self._run(seeds, progress)
            return

        if has_moved_on:
            samplers.set_epoch(asked_for)
        lives_on = (self._persists or not recipe.workers) and state["shape"]["num_workers"] == recipe.workers
        marks = progress.carried_over() if isinstance(progress, Marks) and lives_on else None
        recorded = state["random"]
        if recorded:
            samplers.restore_own(recorded)
        # A generator that the trainer has set since the load is left alone. Others give the recorded draws.
        untouched = [name for name, now in _random.capture().items() if now == pending.random[name]]
        with _random.borrowed(
            {name: recorded["global"][name] for name in untouched if recorded and name in recorded["global"]}
        ):
            self._begin(seeds, marks)
            assert self._epoch
            if isinstance(order := self._epoch.progress, Order) and not order.cursor.pulled:
                order.pull()

    def _run(self, seeds: Seeds, progress: Order | Marks) -> None:
        terms, recipe = self._terms, self._terms.recipe
        feed: Feed
        if not recipe.workers:
            feed = (
                LocalMapFeed(terms, progress)
                if isinstance(progress, Order)
                else LocalStreamFeed(terms, progress)
            )
        elif isinstance(progress, Order):
            workers = self._hire(seeds, len(progress.cursor.waiting))
            feed = WorkerMapFeed(terms, progress, workers, seeds)
        else:
            feed = WorkerStreamFeed(terms, progress, self._hire(seeds, 0), seeds.round)
        self._desk, self._sampler_epoch = (
            Desk(self._workers.pool if self._workers else None),
            self._samplers.epoch(),
        )
        self._epoch = Epoch(seeds, progress, recipe.rank)
        self._feed, terms.ledger.epoch, terms.ledger.next_epoch = feed, self._epoch, seeds.epoch + 1

    def _hire(self, seeds: Seeds, backlog: int) -> Workers:
        if self._workers is None or self._workers.seeds.base != seeds.base:
            terms = self._terms
            window = max((terms.prefetch + 1) * terms.recipe.workers, backlog)
            launch = Launch(terms.recipe, seeds)
            self._workers = Workers(launch, self._context, window, self._timeout, terms.ledger.meter)
        return self._workers

"""What `iter(loader)` returns. It begins epochs, new or resumed, with torch's draws at torch's moments."""

import warnings
from collections.abc import Callable
from os import getpid
from threading import get_ident
from time import perf_counter, sleep
from typing import Any, NoReturn, Self

from .._backend import backend
from .._common.proxy import unwrapped
from .._compile.dataset import CompiledDataset
from .._inspect import rng
from .._inspect.ranks import own_rank, world_size
from .._inspect.samplers import Samplers
from .._native import LoaderMonitor
from . import resuming
from .batch_queue import END, OMITTED, BatchQueue, QueueContext, Raise
from .config import Launch, LoaderConfig, Round, Seeds
from .elastic import ElasticRun, begin_run, is_elastic
from .epoch_memory import forgetting
from .group import Workers
from .map_queue import LocalMapQueue
from .map_workers import MapWorkers
from .options import Options
from .positions import ResumePoint, State, StreamPositions
from .run import SamplerRun
from .sampler import pickled
from .seeding import kept_seed
from .state import Epoch, Pending, check_world_size, is_spent
from .stats import remedies
from .stream_queue import LocalStreamQueue, WorkerStreamQueue
from .updates import Updates
from .worker_map_queue import WorkerMapQueue


def _context_of(loader: Any, samplers: Samplers) -> QueueContext:
    if loader.num_workers == 0 and loader.timeout != 0:
        raise AssertionError("a loader with no workers requires timeout == 0")
    prefetch = 2 if loader.prefetch_factor is None else loader.prefetch_factor
    if prefetch <= 0:
        raise AssertionError("prefetch_factor must be greater than 0")
    config = LoaderConfig(
        dataset=unwrapped(loader.dataset),
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        workers=loader.num_workers,
        is_iterable=backend.is_iterable(loader.dataset),
        is_batched=loader.batch_sampler is not None,
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        options=Options.of(loader),
        is_shuffled=samplers.is_shuffled(),
        process_group=backend.rank_and_world(),
        compiles=type(loader.dataset) is CompiledDataset or getattr(loader, "_ringfeed_compiles", False),
    )
    engine = loader._ringfeed_engine
    device = getattr(loader, "_ringfeed_device", None)
    copier = None if device is None else backend.DeviceCopier(device)
    pins = backend.can_pin(loader) or bool(copier and copier.wants_pinned)
    return QueueContext(
        config,
        loader._tracker,
        prefetch,
        loader.in_order,
        pins,
        backend.slot_registry(getpid()) if pins and loader.pin_memory == "slots" else None,
        copier,
        grows_window="prefetch_factor" in loader._ringfeed_automatic,
        tunes_workers="num_workers" in loader._ringfeed_automatic and not engine,
        engine=engine,
    )


class BatchIterator(backend.Iterator):
    """A loader's iterator. It does not refer to the loader, so dropping it ends the workers at once."""

    def __init__(self, loader: Any) -> None:
        self._samplers = Samplers(loader._index_sampler, loader.generator)
        self._datasets = Samplers.of_dataset(loader.dataset)
        self._context = _context_of(loader, self._samplers)
        self._generator, self._timeout = loader.generator, loader.timeout
        self._start_context = loader.multiprocessing_context
        self._persists = bool(loader.persistent_workers and loader.num_workers)
        self._seed_override: Callable[[Seeds], Seeds] | None = loader._seed_override
        self._workers: Workers | None = None
        self._updates: Updates | None = None
        self._epoch: Epoch | None = None
        self._thread: int | None = None
        """The thread that is in `__next__`."""
        if not loader.num_workers:
            self._context.config.shard(0)
        self._reset(loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._queue: BatchQueue | None = None
        self._is_new, self._has_failed, self._num_yielded = True, False, 0
        self._promised = getattr(loader, "_IterableDataset_len_called", None)
        # Only workers read it anew: `Updates` sees the change, and has them started again.
        self._context.config.collate_fn = loader.collate_fn
        self._remedies = self._context.tracker.recorder.remedies = remedies(loader, self._context.config)
        # A resume waits for the first `next`, because only then is the sampler's epoch certain.
        if self._context.tracker.pending is None:
            self._begin(self._epoch.seeds if self._epoch else None)

    def _shutdown_workers(self) -> None:
        self._drop_workers()
        # A loaded state is still to be resumed.
        self._is_new, self._has_failed = self._context.tracker.pending is not None, False

    def _drop_workers(self) -> None:
        workers, self._workers, self._updates, self._queue = self._workers, None, None, None
        self._monitor = LoaderMonitor(None)
        if workers:
            workers.close()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._samplers.sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled; save loader.state_dict() instead")

    def __next__(self) -> Any:
        # Releasing a lock is a call, which would let an interrupt in between the commit and the return.
        # Threads, like signals, get their turn only at calls and at jumps back, so a plain flag is enough.
        thread = get_ident()
        while self._thread is not None:
            if self._thread == thread:
                raise RuntimeError("a loader's iterator was asked for a batch while it was making one")
            sleep(0.0002)
        self._thread = thread
        try:
            return self._next()
        finally:
            self._thread = None

    def _next(self) -> Any:
        asked = perf_counter()
        if self._is_new:
            self._settle()
        if self._has_failed and self._queue:
            # Until the program asks for more, a saved state still has the batch that failed.
            self._queue.commit()
            self._has_failed = False
        while (queue := self._queue) and (epoch := self._epoch):
            batch = self._monitor.with_timer(queue.peek, END)
            if batch is END:
                self._finish(epoch)
            elif batch is OMITTED:
                queue.commit()
            elif type(batch) is Raise:
                self._has_failed = not batch.is_owed
                try:
                    raise batch.error
                finally:
                    # The traceback refers to this frame, and a cycle would keep the workers alive.
                    del batch
            else:
                self._num_yielded += 1
                if self._promised is not None and self._num_yielded > self._promised:
                    warnings.warn(
                        f"the iterable data set is longer than its len() of {self._promised}", stacklevel=3
                    )
                tracker = self._context.tracker
                tracker.recorder.record(asked, perf_counter())
                queue.commit()
                epoch.delivered += 1
                # Another iterator of the loader may have begun an epoch in between.
                tracker.epoch = epoch
                return batch
        raise StopIteration

    def _finish(self, epoch: Epoch) -> None:
        epoch.is_finished, self._queue, self._context.tracker.epoch = True, None, epoch
        if not self._persists:
            self._drop_workers()

    def _settle(self) -> None:
        """Begins or resumes the epoch, as its first batch is asked for."""
        tracker, epoch = self._context.tracker, self._epoch
        if tracker.pending and tracker.pending.state.pop("waits_for_others", False):
            # Its epoch had ended before that of the loaders that a framework has combined it with.
            self._queue = None
        elif tracker.pending:
            self._resume(tracker.pending)
            tracker.pending = None
        elif self._queue is None or epoch is None:
            self._begin(epoch.seeds if epoch else None)
        elif (self._samplers.epoch(), self._datasets.epoch()) != self._epochs_begun:
            self._take_late_epoch(epoch)
        tracker.recorder.start_epoch()
        self._is_new = False

    def _take_late_epoch(self, epoch: Epoch) -> None:
        """Follows a `set_epoch` that came after `iter`, as Lightning's does."""
        config, progress = self._context.config, epoch.progress
        if not config.workers:
            epoch.sampler_epoch, epoch.dataset_epoch = self._samplers.epoch(), self._datasets.epoch()
            if isinstance(progress, SamplerRun) and not progress.cursor.pulled:
                progress.epoch = epoch.sampler_epoch
            return
        if self._datasets.epoch() != self._epochs_begun[1]:
            self._drop_workers()
        seeds = epoch.seeds._replace(epoch=max(epoch.seeds.epoch, self._samplers.epoch() or 0))
        self._run(
            seeds,
            progress if isinstance(progress, StreamPositions) else begin_run(self._samplers, config.options),
        )

    def _begin(
        self, last: Seeds | None, points: list[ResumePoint] | None = None, *, is_resumed: bool = False
    ) -> None:
        """Begins a new epoch. `last` has the seeds of the one before, if its workers would still be there."""
        config, tracker, samplers = self._context.config, self._context.tracker, self._samplers
        number = max(tracker.next_epoch, samplers.epoch() or 0)
        pipe_seed = backend.draw_pipe_seed(config.dataset, self._generator)
        order = None if config.is_iterable else begin_run(samplers, config.options, may_be_spent=is_resumed)
        if points is None and (self._persists or not config.workers) and not is_resumed:
            before = self._epoch if config.workers else tracker.epoch
            points = (
                before.progress.carried_over()
                if before and isinstance(before.progress, StreamPositions)
                else None
            )
        tracker.contents = contents = config.contents() if config.workers else None
        if contents and self._updates and not self._updates.follow(contents):
            changed = self._updates.changed_paths()
            points = points and [ResumePoint(memory=forgetting(point.memory, changed)) for point in points]
            self._drop_workers()
        if self._persists and last:
            seeds = last._replace(round=last.round + 1, epoch=number, offset=0)
        else:
            seeds = Seeds(
                backend.draw_seed(self._generator), 0, number, 0, kept_seed(contents) if contents else 0
            )
            if config.workers:
                # Torch does both a second time as it starts workers, and either may draw.
                backend.draw_pipe_seed(config.dataset, self._generator)
                order = order and begin_run(samplers, config.options, may_be_spent=is_resumed)
        progress = order or StreamPositions(points or [ResumePoint()] * max(1, config.workers), 0, pipe_seed)
        self._run(
            self._seed_override(seeds) if self._seed_override else seeds, progress, is_resumed=is_resumed
        )

    def _resume(self, pending: Pending) -> None:
        state, samplers, config = pending.state, self._samplers, self._context.config
        self._drop_workers()
        self._epoch = self._context.tracker.contents = None
        seeds = state["seeds"] and Seeds(**state["seeds"])
        self._context.tracker.next_epoch = seeds.epoch + 1 if seeds else 0
        is_own = state["rank"] in (None, own_rank())
        asked_for = samplers.epoch()
        is_over = is_spent(state) or self._has_moved_on(state)
        if not (is_over or is_elastic(state)):
            check_world_size(state, world_size(samplers) or 1)
            if not is_own:
                resuming.check_other_rank(state, config, samplers)
        if not is_over:
            resuming.check_epoch(
                pending.epoch, self._datasets.epoch() if config.is_iterable else asked_for, config
            )
            # Another rank may have a subset of its own, unless the sampler splits the data.
            if is_own or is_elastic(state):
                resuming.check_subsets(state, config)
        progress = resuming.progress_of(state, config, samplers, is_own=is_own, is_over=is_over)
        resuming.restore_generators(state, config, is_own=is_own)
        if is_over or progress is None:
            samplers.load(pickled(state["samplers"]))
            samplers.advance_to(asked_for)
            self._begin_after(pending, seeds, progress, is_own=is_own)
            return
        if state["random"]:
            samplers.restore_own(state["random"])
        if not is_own and not config.is_iterable:
            seeds = seeds._replace(kept=kept_seed(config.contents()))
        self._run(seeds, progress, is_resumed=True)
        assert self._epoch
        self._epoch.delivered = state["delivered"]
        if is_own and isinstance(self._queue, LocalMapQueue) and "read_ahead" in state:
            self._queue.draw_again(**state["read_ahead"])
        if not is_own and config.is_iterable:
            self._pass_over(state["delivered"])

    def _has_moved_on(self, state: State) -> bool:
        """Whether the program has set a later epoch since it loaded the state."""
        now, saved = self._samplers.epoch(), state["sampler_epoch"]
        if self._context.config.is_iterable:
            now, saved = self._datasets.epoch(), state["dataset_epoch"]
        return now is not None and saved is not None and now > saved

    def _pass_over(self, batches: int) -> None:
        """Drops `batches`. Only that count of another rank's progress through an iterable holds here."""
        assert self._queue
        while batches and (batch := self._queue.peek()) is not END:
            if type(batch) is Raise and batch.is_owed:
                raise batch.error
            batches -= batch is not OMITTED and type(batch) is not Raise
            self._queue.commit()

    def _begin_after(
        self,
        pending: Pending,
        seeds: Seeds | None,
        progress: SamplerRun | StreamPositions | None,
        *,
        is_own: bool,
    ) -> None:
        """Begins the epoch that follows a loaded state's."""
        state, config = pending.state, self._context.config
        lives_on = (self._persists or not config.workers) and state["shape"]["num_workers"] == config.workers
        points = progress.carried_over() if isinstance(progress, StreamPositions) and lives_on else None
        recorded = state["random"] if is_own or resuming.is_seeded_alike(state) else None
        if recorded:
            self._samplers.restore_own(recorded)
        # A generator that the trainer has set since the load is left alone. Others give the recorded draws.
        untouched = [name for name, now in rng.capture().items() if now == pending.random[name]]
        with rng.borrowed(
            {name: recorded["global"][name] for name in untouched if recorded and name in recorded["global"]}
        ):
            self._begin(seeds, points, is_resumed=True)
            assert self._epoch
            if isinstance(order := self._epoch.progress, SamplerRun) and not order.cursor.pulled:
                order.pull()

    def _run(self, seeds: Seeds, progress: SamplerRun | StreamPositions, *, is_resumed: bool = False) -> None:
        """Makes the queue that delivers the epoch from `progress` on."""
        context, config = self._context, self._context.config
        # The samplers may count their own epochs as they start.
        sampler_epoch = progress.epoch if isinstance(progress, SamplerRun) else None
        dataset_epoch = self._datasets.epoch()
        # One number describes every rank's progress only if all get their batches in order.
        context.in_order = context.in_order or isinstance(progress, ElasticRun)
        queue: BatchQueue
        if not config.workers:
            queue = (
                LocalMapQueue(context, progress)
                if isinstance(progress, SamplerRun)
                else LocalStreamQueue(context, progress, is_resumed=is_resumed)
            )
        elif isinstance(progress, SamplerRun):
            workers, this_round = self._ensure_workers(seeds, len(progress.cursor.waiting))
            assert isinstance(workers, MapWorkers)
            queue = WorkerMapQueue(context, progress, workers, seeds, this_round)
        else:
            queue = WorkerStreamQueue(context, progress, *self._ensure_workers(seeds, 0))
        self._monitor = (
            self._workers.monitor(self._remedies) if self._workers else LoaderMonitor(None, self._remedies)
        )
        self._epochs_begun = self._samplers.epoch(), self._datasets.epoch()
        world = world_size(self._samplers) or 1
        self._epoch = Epoch(seeds, progress, own_rank(), world, sampler_epoch, dataset_epoch)
        self._queue, context.tracker.epoch, context.tracker.next_epoch = queue, self._epoch, seeds.epoch + 1

    def _ensure_workers(self, seeds: Seeds, backlog: int) -> tuple[Workers, Round]:
        """Returns the persistent workers if they can go on, and otherwise starts new ones."""
        context, workers = self._context, self._workers
        if workers is None or workers.seeds.base != seeds.base or not workers.is_usable():
            self._drop_workers()
            if not context.engine:
                context.config.prepare()
            if self._persists:
                self._updates = Updates(context.config.contents(), is_iterable=context.config.is_iterable)
            window = max((context.prefetch + 1) * context.config.workers, backlog)
            launch = Launch(context.config, seeds)
            common = launch, self._start_context, window, self._timeout
            self._workers = workers = (
                Workers(*common, context.tracker)
                if context.config.is_iterable
                else MapWorkers(*common, context, self._samplers if self._persists else None)
            )
        return workers, Round(seeds.round, self._updates.changes if self._updates else None)

"""The workers of a map-style data set, with all that is decided about their jobs across epochs."""

from time import sleep
from typing import Any

from .._inspect.samplers import Samplers
from .batch_queue import QueueContext
from .config import Launch
from .group import Ready, Workers
from .guess import Guess, Guesser
from .placement import Placement
from .tuning import Tuner, most_workers
from .window import Window, largest_window

EPOCH_KEYS = 1 << 40
"""A job's key is its batch's number, plus this for each epoch of the workers."""


class MapWorkers(Workers):
    """Workers whose batches may move between them, whose window may grow and whose number may change."""

    def __init__(
        self,
        launch: Launch,
        start_context: Any,
        window: int,
        timeout: float,
        context: QueueContext,
        persistent_samplers: Samplers | None,
    ) -> None:
        config, pace, recorder = launch.config, context.tracker.pace, context.tracker.recorder
        count = most_workers(config.workers) if context.tunes_workers else config.workers
        most = max(window, largest_window(count))
        super().__init__(
            launch, start_context, window, timeout, context.tracker, (count, most), context.engine
        )
        if context.engine:
            # A guess is checked against the files on this machine.
            persistent_samplers = None
            pace.become_remote()
        self._count, self._pace = config.workers, pace
        is_eager = persistent_samplers is not None or context.tunes_workers
        self.placement = Placement(config, pace, in_order=context.in_order, is_eager=is_eager)
        grows = context.grows_window and context.in_order
        self.window = Window(self.group, pace, context.prefetch, config.workers, most, grows=grows)
        self.tuner = Tuner(pace, recorder, config.workers) if context.tunes_workers else None
        self.guesser = Guesser(persistent_samplers) if persistent_samplers is not None else None
        self.guess: Guess | None = None
        """The guess at the next epoch, once this one's sampler has ended."""
        self.ready: Ready = {}
        self.first_key = 0
        """The key of the current epoch's batch 0."""
        self.waiting: Any = ()
        """The batches of the current epoch that are still to be delivered."""
        self.has_grown = False
        self.first_jobs: dict[int, tuple[int, bytes]] = {}
        """The key and the job that each worker was given first."""
        recorder.window = self.window

    def follow_tuner(self) -> None:
        """Has as many workers take jobs as the tuner wants, if any worker may make any batch."""
        count = self._pace.workers if self.placement.free_homes == self._count else self._count
        if count != self.window.workers:
            self.has_grown |= count > self._count
            self.group.use_workers(count)
            self.window.workers = count

    def forget_jobs(self) -> None:
        self.guess = None
        self.group.clear()
        self.ready.clear()

    def renew(self, key: int) -> None:
        """Replaces every worker with one that is as the old one was before the job at `key`.

        No batch up to there has changed a worker, apart from its first, which is therefore made again.
        """
        while not self.group.renew_workers():
            sleep(0.001)
        done = {worker: job for worker, (first, job) in self.first_jobs.items() if first < key}
        for place, (worker, job) in enumerate(done.items()):
            self.group.submit(place, worker, job)
        while len(self.ready) < len(done):
            self.collect(self.ready, True)
        self.ready.clear()

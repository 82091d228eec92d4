"""Which worker makes which map-style batch.

As in torch, the workers take the batches in turn, so each batch has a *home* worker. That is what a data set
needs if it keeps a counter or a cache in each worker, or asks for the worker's number. Batches become *free*
to go to any worker once every home has shown that its data set holds the same things, and that a batch
changes none of them.

The watching goes on after that. Should a later batch show otherwise, then nothing had changed in any worker
before it. So new workers that take turns from that batch on give what the old ones would have given.
"""

import sys

from .config import LoaderConfig
from .note import DEPENDS, PLAIN, SLOW, UNWATCHED, WATCHED
from .pace import Pace


class Placement:
    """The evidence of one set of workers. A key is a job's place among all of their jobs."""

    def __init__(self, config: LoaderConfig, pace: Pace, *, in_order: bool, is_eager: bool) -> None:
        """If it `is_eager`, the first batches are watched before they are known to be slow."""
        self._config, self._pace, self._in_order, self._count = config, pace, in_order, config.workers
        self._is_native, self._changes = False, b""
        self.kind = WATCHED if is_eager or pace.is_slow else PLAIN
        """The kind of the next job."""
        if is_eager:
            pace.excess = max(pace.excess, 4 * config.workers * SLOW)
        self.is_spoilt = False
        """Whether the workers have to be replaced before they make another batch."""
        self._loose_before = 0
        """The jobs below this key may have been made away from home, or after one that was."""
        self._forget(0)

    def _forget(self, key: int) -> None:
        """Drops the evidence, and takes none from the jobs before `key`."""
        self.free_homes = 0
        """The batches of the workers below this number are free."""
        self._first_key, self._agreed, self._is_proven = key, 0, False
        self._heard: set[int] = set()
        self._homes_heard = 0

    def begin_epoch(self, key: int, changes: bytes | None) -> None:
        """`changes` are those that the trainer has made to the data set, and `key` is the epoch's first."""
        is_native = not self._config.may_depend_on_worker()
        if (changes or b"", is_native) != (self._changes, self._is_native):
            self._forget(key)
            self._changes, self._is_native = changes or b"", is_native
        if is_native:
            self.free_homes = self._count
        if is_native or self._pace.depends_on_worker:
            self.kind = PLAIN

    def worker_for(self, number: int) -> int | None:
        """The only worker that may make the batch `number`, or None if any may."""
        home = number % self._count
        return home if self._in_order and home >= self.free_homes else None

    def hear(self, key: int, worker: int, mark: int, next_key: int, batches: int) -> None:
        """Takes in the mark of a batch that is due. The epoch has `batches` at most."""
        pace = self._pace
        if self._is_native or pace.depends_on_worker:
            return
        is_evidence = mark != UNWATCHED and key >= self._first_key
        if mark == DEPENDS or (is_evidence and self._agreed not in (0, mark >> 1)):
            self.give_up(key)
        elif self.kind == PLAIN:
            if pace.is_slow:
                self._forget(next_key)
                self.kind = WATCHED
        elif not pace.excess:
            self._forget(next_key)
            self.kind, self._loose_before = PLAIN, min(self._loose_before, next_key)
        elif is_evidence:
            self._agreed, self._is_proven = mark >> 1, self._is_proven or bool(mark & 1)
            self._heard.add(worker)
            while self._homes_heard in self._heard:
                self._homes_heard += 1
            if pace.is_slow and self._is_proven and self._homes_heard >= min(self._count, batches):
                self._loose_before = sys.maxsize
                self.free_homes = min(self._homes_heard, self._count)

    def give_up(self, key: int) -> None:
        """Sends every batch to its home, from the one at `key` on."""
        self.is_spoilt = self._in_order and key < self._loose_before
        self._forget(key)
        self.kind, self._pace.depends_on_worker = PLAIN, True

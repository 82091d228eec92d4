"""Runs the user's sampler for one epoch, and runs it again to resume."""

import pickle
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from time import perf_counter
from typing import Any, NamedTuple

from .._datasets.shuffler import old_order
from .._inspect import rng
from .._inspect.digest import digest, is_checked
from .._inspect.known_samplers import has_listed_batch, settled_batches
from .._inspect.rng import States
from .._inspect.samplers import Samplers
from .._native import Stage, staged
from .options import Options
from .positions import State
from .run import Cursor, SamplerRun
from .shortcut import shortcut

_MISMATCH = (
    "the sampler was run again to find its place, and it gave other indices than before (a digest mismatch), "
    "so going on would repeat or lose samples. Load the state into a loader with the `shuffle` and the "
    "sampler that it was saved with. Use a seeded shuffle: make its order depend only on its epoch or on a "
    "generator among its attributes, or give it state_dict and load_state_dict. To go on inexactly, pass "
    'on_mismatch="skip"'
)
# A sampler whose state takes longer than this to copy is asked less often, so that it costs 2% of the time.
_SLOW_SNAPSHOT = 0.001


class _Start(NamedTuple):
    """A place from which the sampler can be run."""

    batches: int
    digest: int
    snapshot: bytes | None
    """The sampler's own state there."""


class _Cursor(Cursor):
    """One run through the sampler."""

    def __init__(self, sampler: Any, start: _Start) -> None:
        super().__init__(start.batches)
        # A `for` over the iterator itself would call its `__iter__` again, which restarts some. A call of
        # `next` would let a signal in before its result is stored.
        self.source = iter(sampler)
        self.iterator: Iterator[Any] | None = map(next, repeat(self.source))
        self.checks: dict[int, int] = {}
        """Some counts of batches, each with the digest there."""
        self._digested = start.batches, start.digest

    def pull(self) -> bool:
        # An interrupt may have come between the last batch and its digest.
        if self._digested[0] < self.pulled:
            self.digest()
        try:
            for index in self.iterator or ():
                # A sampler may go on to change the list that it gave.
                if index.__class__ is list:
                    index = index[:]
                elif isinstance(index, Iterator):
                    index = list(index)
                self.waiting[self.pulled], self.last = (index, self.last), index
                self.pulled += 1
                break
            else:
                self.has_ended = True
                return False
        except BaseException:
            # An error or an interrupt inside a generator ends it, which would cut the epoch short.
            self.iterator = None
            raise
        # The data set may change the indices that it is given, as by sorting them.
        self.digest()
        return True

    def digest(self) -> int:
        """The digest of all the batches that were pulled."""
        count, chain = self._digested
        if count < self.pulled:
            chain = digest(self.last, chain)
            if is_checked(self.pulled):
                self.checks[self.pulled] = chain
            self._digested = self.pulled, chain
        return chain

    def assume(self, pulled: int, chain: int) -> None:
        """Goes on as if so many batches had been pulled, and had this digest."""
        self.pulled, self._digested = pulled, (pulled, chain)


class ReplayedRun(SamplerRun):
    """A run of any sampler. It finds a saved place by running the sampler again."""

    cursor: _Cursor

    def __init__(
        self, samplers: Samplers, options: Options, *, state: State | None = None, may_be_spent: bool = False
    ) -> None:
        """Starts the sampler, or replays it to `state`.

        A sampler `may_be_spent` after loading a state from an epoch's end: some start there, once.
        """
        self._samplers, self._options, self._may_be_spent = samplers, options, may_be_spent
        self._recent: list[_Start] = []
        """Places in the epoch at which the sampler's own state was taken, oldest first."""
        self._snapshot_due = 0.0
        self._has_old_order = bool(state and state["has_old_order"])
        if state is None:
            self.epoch, self._opened = samplers.epoch(), samplers.capture()
            self._started: States | None = None
            self._first = _Start(0, 0, samplers.snapshot())
            self.cursor = _Cursor(samplers.sampler, self._first)
        else:
            self.epoch, self._opened, self._started = state["epoch"], state["opened"], state["started"]
            self._first = _Start(0, 0, pickled(state["first_snapshot"]))
            self._replay(state)

    def can_pull_early(self) -> bool:
        cursor = self.cursor
        if cursor.has_ended or cursor.iterator is None:
            return False
        return cursor.pulled < self.settled or has_listed_batch(self._samplers.sampler, cursor.source)

    @cached_property
    def settled(self) -> int:
        return settled_batches(self._samplers)

    def pull(self) -> bool:
        cursor = self.cursor
        if cursor.iterator is None:
            self._replay(self.state())
            return True
        if self._started is None:
            self._started = self._samplers.capture()
        start = self._first.snapshot and self._take_snapshot()
        if staged(Stage.SAMPLER, cursor.pull):
            if start:
                self._recent.append(start)
            return True
        if self._may_be_spent and not cursor.pulled:
            self.cursor, self._may_be_spent = _Cursor(self._samplers.sampler, self._first), False
            return self.pull()
        return False

    def _take_snapshot(self) -> _Start | None:
        cursor, interval, before = self.cursor, self._options.snapshot_every_n_steps, perf_counter()
        # The first is always taken, since the epoch's order may have been drawn with the first batch.
        is_due = interval and cursor.pulled % interval == 0 and before >= self._snapshot_due
        if not cursor.pulled or cursor.has_ended or not (is_due or cursor.pulled == 1):
            return None
        while len(self._recent) > 1 and self._recent[1].batches <= self.first_owed():
            del self._recent[0]
        start = _Start(cursor.pulled, cursor.digest(), self._samplers.snapshot())
        seconds = perf_counter() - before
        self._snapshot_due = before + 50 * seconds if seconds > _SLOW_SNAPSHOT else 0
        return start

    def state(self) -> State:
        """The saved form. `opened` and `started` are the random states at `iter` and at the first `next`."""
        if self._first.snapshot and not self.cursor.pulled and self.cursor.iterator:
            # Only a batch can show whether the sampler's own state from before the epoch still applies.
            self.pull()
        cursor = self.cursor
        chain = cursor.digest()
        start = next((start for start in self._recent[::-1] if start.batches <= self.first_owed()), None)
        latest = self._first.snapshot and self._samplers.snapshot()
        if latest and cursor.pulled == self.first_owed() == 1:
            start = _Start(1, chain, latest)
        return {
            "epoch": self.epoch,
            "opened": self._opened,
            "started": self._started or self._samplers.capture(),
            "pulled": cursor.pulled,
            "has_ended": cursor.has_ended,
            "waiting": list(cursor.waiting),
            "checks": list(map(list, (cursor.checks | {cursor.pulled: chain}).items())),
            "first_snapshot": unpickled(self._first.snapshot),
            "latest_snapshot": unpickled(latest),
            "has_old_order": self._has_old_order,
            "recent": start and [start.batches, start.digest, unpickled(start.snapshot)],
        }

    def _replay(self, state: State) -> None:
        """Repeats the sampler's draws from the recorded random states, leaving the trainer's as they are."""
        for start in self._starts(state):
            if cursor := self._run_again(state, start, should_check=True):
                cursor = self._catch_up(state, cursor, start)
                break
        else:
            is_untouched = len(state["waiting"]) == state["pulled"]
            if self._options.on_mismatch == "raise" and not is_untouched:
                raise RuntimeError(_MISMATCH)
            start = self._first
            cursor = self._run_again(state, start, should_check=False)
            assert cursor
        if not cursor.pulled:
            with rng.borrowed(state["started"]["global"]):
                cursor.pull()
        self.cursor, self._recent = cursor, [start] if start.batches else []

    def _catch_up(self, state: State, cursor: _Cursor, start: _Start) -> _Cursor:
        """Gives a replayed sampler what it had learnt besides its position, such as its samples' losses."""
        latest = pickled(state["latest_snapshot"])
        if not latest or digest(state["latest_snapshot"]) == digest(unpickled(self._samplers.snapshot())):
            return cursor
        if not start.batches or cursor.has_ended:
            self._samplers.load(latest)
            return cursor
        # Its state holds its position, and may take effect only in `__iter__`.
        again = self._run_again(state, _Start(cursor.pulled, cursor.digest(), latest), should_check=False)
        assert again
        again.waiting, again.last, again.checks = cursor.waiting, cursor.last, cursor.checks
        return again

    def _starts(self, state: State) -> list[_Start]:
        """The places to try. A sampler's own state may hold its position, its epoch, both or neither."""
        starts = [self._first]
        if self._first.snapshot:
            starts.append(self._first._replace(snapshot=None))
        if state["recent"]:
            batches, chain, snapshot = state["recent"]
            # A place with no batch after it cannot be checked, so it comes last.
            starts.insert(
                0 if batches < state["pulled"] else len(starts), _Start(batches, chain, pickled(snapshot))
            )
        return starts

    def _run_again(self, state: State, start: _Start, *, should_check: bool) -> _Cursor | None:
        """Returns None as soon as the sampler's batches are seen to differ from the recorded ones."""
        samplers, due = self._samplers, set(state["waiting"])
        checks = dict(state["checks"]) if should_check else {}
        with (
            rng.unobserved(),
            old_order(samplers, self._has_old_order),
            shortcut(samplers.sampler, state) as gap,
        ):
            samplers.load(start.snapshot)
            samplers.set_epoch(state["epoch"])
            samplers.restore(state["opened"])
            cursor = _Cursor(samplers.sampler, start)
            samplers.restore(state["started"])
            while cursor.pulled < state["pulled"] and cursor.pull():
                is_comparable = cursor.pulled in checks and not (gap and cursor.pulled > gap.start)
                if is_comparable and checks[cursor.pulled] != cursor.digest():
                    return None
                if cursor.pulled - 1 not in due:
                    del cursor.waiting[cursor.pulled - 1]
                if gap and cursor.pulled == gap.start:
                    cursor.assume(gap.stop, 0)
            if gap and cursor.pulled in checks:
                cursor.assume(cursor.pulled, checks[cursor.pulled])
                cursor.checks |= {count: chain for count, chain in checks.items() if is_checked(count)}
            if should_check and (cursor.pulled < state["pulled"] or not _has_same_last(state, cursor)):
                return None
            if state["has_ended"]:
                # A sampler may draw as it ends.
                cursor.pull()
        cursor.checks |= {count: chain for count, chain in checks.items() if count <= start.batches}
        return cursor


def _has_same_last(state: State, cursor: _Cursor) -> bool:
    """Compares the checksum of the last batch, which a state of version 1 has in place of digests."""
    return state.get("last_crc") in (None, zlib.crc32(repr(cursor.last).encode()))


def pickled(value: Any) -> bytes | None:
    return None if value is None else pickle.dumps(value)


def unpickled(snapshot: bytes | None) -> Any:
    """Opens a snapshot for a saved state, in which a pickle would get round `weights_only=True`."""
    return snapshot and pickle.loads(snapshot)

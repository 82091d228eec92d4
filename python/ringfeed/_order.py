"""Runs the user's sampler for one epoch, and runs it again to resume."""

import zlib
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from . import _random
from ._life import warn
from ._native import Stage, staged
from ._random import States


class Samplers:
    """A sampler, those that it wraps, and the generators that they and the loader own."""

    def __init__(self, sampler: Any, generator: Any) -> None:
        self.sampler, self._generator = sampler, generator

    def _chain(self) -> list[tuple[str, Any]]:
        chain = [("sampler", self.sampler)]
        for path, outer in chain:
            for name in ("batch_sampler", "sampler"):
                inner = getattr(outer, name, None)
                if inner is not None and all(inner is not known for _, known in chain):
                    chain.append((f"{path}.{name}", inner))
        return chain

    def _generators(self) -> dict[str, Any]:
        owned = {"generator": self._generator}
        for path, sampler in self._chain():
            owned |= {f"{path}.{name}": value for name, value in getattr(sampler, "__dict__", {}).items()}
        return {path: value for path, value in owned.items() if _random.is_generator(value)}

    def capture(self) -> States:
        return {"global": _random.capture(), "own": _random.capture(self._generators())}

    def restore_own(self, states: States) -> None:
        _random.restore(states["own"], self._generators())

    def restore(self, states: States) -> None:
        self.restore_own(states)
        _random.restore(states["global"])

    def epoch(self) -> int | None:
        """What `set_epoch` was last given."""
        for _, sampler in self._chain():
            epoch = getattr(sampler, "epoch", getattr(sampler, "_epoch", None))
            if hasattr(sampler, "set_epoch") and isinstance(epoch, int):
                return epoch
        return None

    def set_epoch(self, epoch: int | None) -> None:
        if epoch is not None and epoch != self.epoch():
            for _, sampler in self._chain():
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)


class _Cursor:
    """One run through the sampler."""

    def __init__(self, sampler: Any) -> None:
        # A `for` over the iterator itself would call its `__iter__` again, which restarts some. A call of
        # `next` would let a signal in before its result is stored.
        self.iterator: Iterator[Any] | None = map(next, repeat(iter(sampler)))
        self.waiting: dict[int, tuple[Any, Any]] = {}
        """By number: the indices of each undelivered batch, and those of the one before."""
        self.pulled, self.has_ended = 0, False
        self.last: Any = None

    def pull(self) -> bool:
        try:
            for index in self.iterator or ():
                # A sampler may go on to change the list that it gave.
                if index.__class__ is list:
                    index = index[:]
                elif isinstance(index, Iterator):
                    index = list(index)
                self.waiting[self.pulled], self.last = (index, self.last), index
                self.pulled += 1
                return True
        except Exception:
            raise
        except BaseException:
            # An interrupt inside a generator ends it, which would cut the epoch short.
            self.iterator = None
            raise
        self.has_ended = True
        return False

    def check(self) -> int:
        return zlib.crc32(repr(self.last).encode())


class Order:
    """The batches that the sampler has given, and which of them the trainer has yet to get."""

    def __init__(self, samplers: Samplers, *, state: dict[str, Any] | None = None) -> None:
        self._samplers = samplers
        if state is None:
            self.epoch, self._opened = samplers.epoch(), samplers.capture()
            self._started: States | None = None
            self.cursor = _Cursor(samplers.sampler)
        else:
            self.epoch, self._opened, self._started = state["epoch"], state["opened"], state["started"]
            self._replay(state)

    def pull(self) -> bool:
        """Gets further with the sampler, and may replace `cursor`. Returns false at its end."""
        if self.cursor.iterator is None:
            self._replay(self.state())
            return True
        if self._started is None:
            self._started = self._samplers.capture()
        return bool(staged(Stage.SAMPLER, self.cursor.pull))

    def state(self) -> dict[str, Any]:
        """`opened` and `started` are the random states at the sampler's `iter` and at its first `next`."""
        return {
            "epoch": self.epoch,
            "opened": self._opened,
            "started": self._started or self._samplers.capture(),
            "pulled": self.cursor.pulled,
            "has_ended": self.cursor.has_ended,
            "waiting": list(self.cursor.waiting),
            "check": self.cursor.check(),
        }

    def delivered(self) -> int:
        return self.cursor.pulled - len(self.cursor.waiting)

    def _replay(self, state: dict[str, Any]) -> None:
        """Repeats the sampler's draws from the recorded random states, leaving the trainer's as they are."""
        due = set(state["waiting"])
        self._samplers.set_epoch(state["epoch"])
        with _random.unobserved():
            self._samplers.restore(state["opened"])
            cursor = _Cursor(self._samplers.sampler)
            self._samplers.restore(state["started"])
            while cursor.pulled < state["pulled"] and cursor.pull():
                if cursor.pulled - 1 not in due:
                    del cursor.waiting[cursor.pulled - 1]
            is_same = cursor.pulled == state["pulled"] and state["check"] in (None, cursor.check())
            if state["has_ended"]:
                # A sampler may draw as it ends.
                cursor.pull()
        if not cursor.pulled:
            with _random.borrowed(state["started"]["global"]):
                cursor.pull()
        self.cursor = cursor
        if not is_same:
            warn(
                "the sampler gives other indices than before, so the rest of this epoch may repeat or miss "
                "samples; make its order depend only on its epoch, or on a generator among its attributes"
            )

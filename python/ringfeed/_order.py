"""Runs the user's sampler for one epoch, and runs it again to resume."""

import zlib
from collections.abc import Iterator
from typing import Any

from . import _random
from ._random import States
from ._workers import warn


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


class Order:
    """The batches that the sampler has given, and which of them the trainer has yet to get."""

    def __init__(self, samplers: Samplers, *, state: dict[str, Any] | None = None) -> None:
        self._samplers = samplers
        self.waiting: dict[int, tuple[Any, Any]] = {}
        """By number: the indices of the batch, and those of the one before."""
        self.pulled = 0
        self._last: Any = None
        self._iterator: Iterator[Any] | None = None
        if state is None:
            self.epoch, self._opened = samplers.epoch(), samplers.capture()
            self._started: States | None = None
            self._iterator = iter(samplers.sampler)
        else:
            self.epoch, self._opened, self._started = state["epoch"], state["opened"], state["started"]
            self._replay(state)

    def pull(self) -> bool:
        """Asks the sampler for one more batch. Returns whether there was one."""
        if self._iterator is None:
            self._replay(self.state())
        if self._started is None:
            self._started = self._samplers.capture()
        try:
            return self._pull()
        except Exception:
            raise
        except BaseException:
            # An interrupt inside a generator ends it, which would cut the epoch short.
            self._iterator = None
            raise

    def _pull(self) -> bool:
        for index in self._iterator or ():
            # A sampler may go on to change the list that it gave.
            index = index[:] if index.__class__ is list else index
            self.waiting[self.pulled], self._last = (index, self._last), index
            self.pulled += 1
            return True
        return False

    def state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "opened": self._opened,
            "started": self._started or self._samplers.capture(),
            "pulled": self.pulled,
            "waiting": list(self.waiting),
            "check": _check(self._last),
        }

    def delivered(self) -> int:
        return self.pulled - len(self.waiting)

    def _replay(self, state: dict[str, Any]) -> None:
        """Repeats the sampler's draws from the recorded random states, leaving the trainer's as they are."""
        twin = Order.__new__(Order)
        twin.waiting, twin.pulled, twin._last = {}, 0, None
        due, live = set(state["waiting"]), _random.capture()
        self._samplers.set_epoch(state["epoch"])
        with _random.unobserved():
            self._samplers.restore(state["opened"])
            twin._iterator = iter(self._samplers.sampler)
            self._samplers.restore(state["started"])
            while twin.pulled < state["pulled"] and twin._pull():
                if twin.pulled - 1 not in due:
                    del twin.waiting[twin.pulled - 1]
            is_same = twin.pulled == state["pulled"] and state["check"] in (None, _check(twin._last))
            # The first batch's draws were still to come. They are the trainer's own if it has its state back.
            if not state["pulled"] and live != state["started"]["global"]:
                twin._pull()
        self.waiting, self.pulled, self._last, self._iterator = (
            twin.waiting,
            twin.pulled,
            twin._last,
            twin._iterator,
        )
        if not is_same:
            warn(
                "the sampler gives other indices than before, so the rest of this epoch may repeat or miss "
                "samples; make its order depend only on its epoch, or on a generator among its attributes"
            )


def _check(index: Any) -> int:
    return zlib.crc32(repr(index).encode())

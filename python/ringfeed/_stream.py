"""Runs through an iterable data set, in a worker or in the trainer."""

import pickle
from collections import deque
from itertools import islice, repeat
from time import perf_counter
from types import GeneratorType
from typing import Any

from . import _random
from ._failure import Failure, name_of
from ._fetch import Findings
from ._native import Station
from ._recipe import Mark, Recipe

# An iterator that fails this often in a row is not moving on.
_MAX_FAILURES = 1000


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Stream:
    """`fill` gathers a batch's samples, and may be interrupted and repeated. `advance` moves past them."""

    def __init__(self, recipe: Recipe, station: Station | None, origin: Mark) -> None:
        """Starts at `origin`, which is a beginning or has a snapshot."""
        self._recipe, self._station = recipe, station
        self._where = f" of worker {station.lane}" if station else ""
        self.batches, self.samples, self.has_ended = origin.batches, origin.samples, origin.has_ended
        self.pending: list[Any] = []
        self._is_cut = False
        saved = pickle.loads(origin.snapshot) if origin.snapshot else {}
        if "dataset" in saved:
            recipe.dataset.load_state_dict(saved["dataset"])
        self._open()
        if "iterator" in saved:
            self._iterator.load_state_dict(saved["iterator"])
        if station and "random" in saved:
            _random.restore(saved["random"])
        # A state from the end of the last epoch makes some data sets start at their end, once.
        self._may_be_spent = bool(saved) and not origin.batches

    def _open(self) -> None:
        dataset = self._recipe.dataset
        self._iterator: Any = iter(dataset)
        # As in `_order`, this lets no signal in between getting a sample and keeping it.
        self._items = map(next, repeat(self._iterator))
        holders = {"dataset": dataset} | ({} if self._iterator is dataset else {"iterator": self._iterator})
        self._holders = {name: holder for name, holder in holders.items() if _is_stateful(holder)}

    def mark(self, digest: int | None) -> Mark:
        snapshot = None
        try:
            if saved := {name: holder.state_dict() for name, holder in self._holders.items()}:
                snapshot = pickle.dumps(saved | ({"random": _random.capture()} if self._station else {}))
        except Exception:
            # Some libraries' methods of this name take arguments. Their data sets are replayed instead.
            self._holders = {}
        return Mark(self.batches, digest, self.has_ended, self.samples, snapshot)

    def place(self) -> str:
        return f"batch {self.batches}{self._where}"

    def fill(self, findings: Findings) -> Any:
        """Returns the argument of `collate_fn`, unless it leaves a failure or `is_empty` in `findings`."""
        if self._is_cut:
            self._revive()
        recipe, samples = self._recipe, self.pending
        size, started = recipe.batch_size or 1, perf_counter()
        while len(samples) < size and not self.has_ended and not findings.failure:
            if self._station:
                self._station.begin(self.samples)
            self._take(findings)
            before, started = started, perf_counter()
            if started - before > findings.slowest[0] and not self.has_ended:
                findings.slowest = (started - before, self.samples - 1)
        findings.is_empty = not findings.failure and len(samples) < (size if recipe.drop_last else 1)
        return samples if recipe.is_batched or not samples else samples[0]

    def advance(self) -> None:
        self.batches, self.pending = self.batches + 1, []

    def _take(self, findings: Findings) -> None:
        try:
            for sample in self._items:
                self.pending += (sample,)
                self.samples += 1
                return
        except Exception as error:
            failure = Failure(name_of(self.samples) + self._where, error)
            self.samples += 1
            # A generator is over once it has raised, so skipping would lose the rest unnoticed.
            can_go_on = (
                not isinstance(self._iterator, GeneratorType) and len(findings.skipped) < _MAX_FAILURES
            )
            if self._recipe.skips and can_go_on:
                findings.skipped.append(failure)
            else:
                findings.failure = failure
            return
        except BaseException:
            self._is_cut = self._iterator.__class__ is GeneratorType
            raise
        if self._may_be_spent and not self.samples:
            self._may_be_spent = False
            self._open()
        else:
            self.has_ended = True

    def _revive(self) -> None:
        """Runs again a generator that an interrupt has ended."""
        if self._holders:
            raise RuntimeError(
                "an interrupt has ended the data set's generator in the middle of a sample, so the rest of "
                "this epoch cannot be had; with num_workers above 0, interrupts do not reach it"
            )
        self._open()
        deque(islice(self._items, self.samples), maxlen=0)
        self._is_cut = False

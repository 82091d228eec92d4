"""Runs through an iterable data set, in a worker or in the trainer."""

import pickle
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
    def __init__(self, recipe: Recipe, station: Station | None, origin: Mark) -> None:
        """Starts at `origin`, which is a beginning or has a snapshot."""
        self._recipe, self._station = recipe, station
        self._where = f" of worker {station.lane}" if station else ""
        self.batches, self.samples, self.has_ended = origin.batches, origin.samples, origin.has_ended
        saved = pickle.loads(origin.snapshot) if origin.snapshot else {}
        if "dataset" in saved:
            recipe.dataset.load_state_dict(saved["dataset"])
        self._iterator: Any = iter(recipe.dataset)
        if "iterator" in saved:
            self._iterator.load_state_dict(saved["iterator"])
        if station and "random" in saved:
            _random.restore(saved["random"])
        holders = {"dataset": recipe.dataset, "iterator": self._iterator}
        if self._iterator is recipe.dataset:
            del holders["iterator"]
        self._holders = {name: holder for name, holder in holders.items() if _is_stateful(holder)}

    def mark(self, digest: int | None) -> Mark:
        saved = {name: holder.state_dict() for name, holder in self._holders.items()}
        if saved and self._station:
            saved["random"] = _random.capture()
        return Mark(
            self.batches, digest, self.has_ended, self.samples, pickle.dumps(saved) if saved else None
        )

    def place(self) -> str:
        return f"batch {self.batches - 1}{self._where}"

    def fetch(self, findings: Findings) -> Any:
        """Returns the argument of `collate_fn`, unless it leaves a failure or `is_empty` in `findings`."""
        recipe, station = self._recipe, self._station
        samples: list[Any] = []
        size, started = recipe.batch_size or 1, perf_counter()
        while len(samples) < size and not self.has_ended and not findings.failure:
            if station:
                station.begin(self.samples)
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self.has_ended = True
                break
            except Exception as error:
                failure = Failure(name_of(self.samples) + self._where, error)
                # A generator is over once it has raised, so skipping would lose the rest unnoticed.
                can_go_on = (
                    not isinstance(self._iterator, GeneratorType) and len(findings.skipped) < _MAX_FAILURES
                )
                if recipe.skips and can_go_on:
                    findings.skipped.append(failure)
                else:
                    findings.failure = failure
            before, started = started, perf_counter()
            if started - before > findings.slowest[0]:
                findings.slowest = (started - before, self.samples)
            self.samples += 1
        self.batches += 1
        findings.is_empty = not findings.failure and len(samples) < (size if recipe.drop_last else 1)
        return samples if recipe.is_batched or not samples else samples[0]

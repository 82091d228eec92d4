"""What an iterable data set remembers from one epoch to the next.

A data set that lives on, in the trainer or in a persistent worker, may count its epochs or go on drawing
from a generator. A new copy gives the same epoch only if it is given that memory: the counts and lists that
iterating has changed, the generators' states, and the data set's own state at the last epoch's end.
"""

import pickle
from contextlib import suppress
from typing import Any

from .._inspect import rng
from .._inspect.samplers import Samplers
from .config import LoaderConfig
from .positions import State


def load_own_state(dataset: Any, state: Any) -> None:
    """Loads before `__iter__`, which a data set that is its own iterator may be unable to do."""
    with suppress(*[Exception] if hasattr(dataset, "__next__") else []):
        dataset.load_state_dict(state)


def recall(config: LoaderConfig, memory: bytes | None, *, is_new_epoch: bool) -> None:
    """Gives the data set its memory back."""
    if memory is None:
        return
    saved, epochs = pickle.loads(memory), Samplers.of_dataset(config.dataset)
    asked_for = epochs.epoch()
    if "dataset" in saved:
        load_own_state(config.dataset, saved["dataset"])
    contents = config.contents()
    contents.set(saved.get("attributes", {}))
    rng.restore(saved.get("generators", {}), contents.generators)
    if is_new_epoch:
        epochs.advance_to(asked_for)


def forgetting(memory: bytes | None, paths: set[str]) -> bytes | None:
    """The memory without these paths, which the trainer has set, and without the data set's own state."""
    saved = pickle.loads(memory) if memory else {}
    kept = {
        part: {path: value for path, value in saved[part].items() if path not in paths}
        for part in saved.keys() - {"dataset"}
    }
    return pickle.dumps(kept) if kept else None


def _is_memory(before: Any, after: Any, *, has_set_up: bool) -> bool:
    """Whether a change is a count or an order, and not a note that the data set has opened its files.

    A new copy must open them itself. It `has_set_up` if it has made new objects in this epoch.
    """
    if type(before) in (list, tuple):
        return bool(before)
    if type(before) not in (int, float) or type(after) not in (int, float):
        return False
    return bool(not has_set_up or before > 0 or after == before + 1)


class EpochMemory:
    """Follows a data set through one epoch."""

    def __init__(self, config: LoaderConfig, earlier: bytes | None) -> None:
        self._config, self.contents = config, config.contents()
        self._start: State = pickle.loads(earlier) if earlier else {}
        self._paths = set(self._start.get("attributes", ()))
        self._generators = rng.capture(self.contents.generators)

    def has_own_state(self) -> bool:
        return "dataset" in self._start

    def at_start(self) -> bytes | None:
        """The memory as the epoch began, for the attributes that are known to change."""
        return self._pickled(self._start, self.contents.plain, self._generators)

    def now(self, own_state: State) -> bytes | None:
        contents = self._config.contents()
        has_set_up = bool(contents.replaced_since(self.contents))
        for path, value in contents.changes_since(self.contents).items():
            if _is_memory(self.contents.plain.get(path), value, has_set_up=has_set_up):
                self._paths.add(path)
        return self._pickled(own_state, contents.plain, rng.capture(contents.generators))

    def _pickled(self, own_state: State, plain: State, generators: rng.States) -> bytes | None:
        memory = {"dataset": own_state["dataset"]} if "dataset" in own_state else {}
        if attributes := {path: plain[path] for path in self._paths & plain.keys()}:
            memory["attributes"] = attributes
        if generators:
            memory["generators"] = generators
        return pickle.dumps(memory) if memory else None

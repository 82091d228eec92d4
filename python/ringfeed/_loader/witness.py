"""A worker's evidence that any worker would have made the same batch, and at any time."""

import pickle
from contextlib import suppress
from typing import Any

from .._inspect.contents import Contents
from .._inspect.inputs import file_reads, mapped_files
from .._inspect.watch import Watch, watch_worker_info
from .config import LoaderConfig, roots_of
from .note import DEPENDS, GUESSED, mark_of
from .seeding import BatchSeeder


class Witness:
    """Watches the data set while the worker makes a batch."""

    def __init__(self, config: LoaderConfig, seeder: BatchSeeder, started: Contents) -> None:
        self._config, self._seeder, self._started = config, seeder, started
        self._watch: Watch | None = None
        self._mapped: list[str] | None = None
        self._depends = False
        self._asked = watch_worker_info()

    def forget(self) -> None:
        """Says that the data set may change before the next watched batch."""
        self._watch = self._mapped = None

    def is_watching(self) -> bool:
        """Whether the data set is known to be as it was when the watch began."""
        return self._watch is not None and not self._depends

    def _look(self) -> Watch | None:
        if not (self._watch or self._depends):
            with suppress(Exception):
                self._watch = Watch(roots_of(self._config), self._seeder.generators, self._started)
        return self._watch

    def before(self, kind: int, index: Any) -> bool:
        """Starts to watch a batch. Returns false for a guess that must not be made."""
        watch = self._look()
        try:
            if watch and not watch.is_blind:
                watch.begin_batch(list(index) if self._config.is_batched else [index])
        except Exception:
            self._depends = True
        self._asked.clear()
        if kind != GUESSED:
            return True
        if not watch or watch.is_blind or self._depends:
            return False
        if self._mapped is None:
            self._mapped = mapped_files(watch.contents)
        return self._mapped is not None and file_reads().start()

    def files(self) -> bytes:
        """What follows the note of a guessed batch."""
        assert self._watch and self._mapped is not None
        return pickle.dumps(file_reads().finish(self._watch.contents, self._mapped))

    def mark(self, *, is_first: bool) -> int:
        """The batch's mark. In a worker's first batch, a data set may open its files or load its tables."""
        watch, is_proven = self._watch, True
        try:
            if watch and not watch.is_blind and watch.has_changed():
                self.forget()
                watch, is_proven = self._look() if is_first else None, False
        except Exception:
            watch = None
        self._depends = self._depends or bool(self._asked)
        if self._depends or not watch or watch.is_blind:
            self._depends = True
            return DEPENDS
        return mark_of(watch.fingerprint, is_proven=is_proven)

"""Keeps persistent workers up with what the trainer changes in the data set between epochs."""

import pickle

from .._inspect import rng
from .._inspect.contents import Contents

# Every job carries the changes, so larger ones are cheaper to give by starting new workers.
_MOST_BYTES = 16_000


class Updates:
    """The changes to a data set since its persistent workers were started with `launched`."""

    def __init__(self, launched: Contents, *, is_iterable: bool) -> None:
        self._launched, self._outline = launched, launched.outline()
        # A map-style data set's generators are seeded for each batch, whatever their state.
        self._generators = rng.capture(launched.generators) if is_iterable else None
        self._paths: set[str] = set()
        self._reseeded: set[str] = set()
        self.changes: bytes | None = None
        """Each plain attribute that has ever changed, since a replacement starts from `launched` too."""

    def follow(self, now: Contents) -> bool:
        """Brings `changes` up to date. Returns false if more has changed than they can say."""
        launched = self._launched
        self._paths |= now.changes_since(launched).keys()
        if self._generators is not None:
            states = rng.capture(now.generators).items()
            self._reseeded = {path for path, state in states if state != self._generators.get(path)}
        if self._reseeded or not (launched.plain.keys() | self._paths) <= now.plain.keys():
            return False
        if now.outline() != self._outline or now.generators.keys() != launched.generators.keys():
            return False
        self.changes = pickle.dumps({path: now.plain[path] for path in self._paths}) if self._paths else None
        return all(map(launched.can_set, self._paths)) and len(self.changes or b"") <= _MOST_BYTES

    def changed_paths(self) -> set[str]:
        return self._paths | self._reseeded

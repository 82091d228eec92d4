"""Finds an iterable that gives every worker the same records."""

from typing import Any

from .._inspect.digest import digest
from .positions import ResumePoint

# Workers that agree on this many different records have not done so by chance.
_ENOUGH = 8
# A stream is taken for a synthetic one if it has fewer than that among so many records.
_MOST_READ = 10_000


class Signer:
    """Gives a worker's records signatures, which another worker has only if it has the same records."""

    def __init__(self) -> None:
        self._different: set[int] = set()
        self._is_open, self._read = True, 0

    def signatures(self, samples: list[Any], point: ResumePoint) -> list[tuple[int | None, ...]]:
        """A signature for the first few records in their order, and at the end one for all, in any order."""
        found: list[tuple[int | None, ...]] = []
        if self._is_open:
            self._different.update(map(digest, samples))
            self._read += len(samples)
            self._is_open = len(self._different) < _ENOUGH and self._read < _MOST_READ
            if len(self._different) >= _ENOUGH:
                found.append((point.position.digest,))
        # Workers may well have the same labels or bits in another order.
        different = len(self._different)
        is_varied = 2 * different > self._read if different >= _ENOUGH else 2 < different == self._read
        if point.has_ended and is_varied:
            found.append((point.position.samples, point.position.digest_sum))
        return found


def duplicated(first: int, second: int) -> RuntimeError:
    return RuntimeError(
        f"workers {first} and {second} get the same records from the iterable data set, so an epoch would "
        "have each record once for each worker. Split them in __iter__: with info = get_worker_info(), "
        "itertools.islice(records, info.id, None, info.num_workers) does that. Or use one worker. If this is "
        "meant, pass allow_duplicates=True"
    )

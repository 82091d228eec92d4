"""Keeps a job's arguments as they were when it was submitted, or notices that they have changed.

Copying everything at once would let a long queue of large arguments fill the memory, and would cost a large
array a second copy. So what is large stays where it is until its job is sent, and is then compared.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt

from ._errand import Call
from ._failure import Pickled
from ._pickling import Arrays

SMALL_BYTES = 1 << 10
"""A pickle of this size with no arrays takes less memory than its future, and needs no `Arguments`."""
_COPIED_BYTES = 1 << 20
"""A job's arrays are copied up to this many bytes."""
_SAMPLES = 509
"""About how many values are compared of an array that is not copied."""


@dataclass
class Budget:
    """The bytes that the waiting jobs of one pool may still take for copies."""

    left: int = 256 << 20


class Arguments:
    """A pickled call that waits to be sent."""

    _size = 0

    def __init__(self, call: Call, packed: Pickled, budget: Budget) -> None:
        self._call, self._budget = call, budget
        self._packed: Pickled | None = None
        data, arrays = packed
        self._checksum = None if len(data) <= budget.left else zlib.crc32(data)
        uncopied = sorted(range(len(arrays)), key=lambda place: -arrays[place].nbytes)
        if self._checksum is None:
            size, most = len(data), min(budget.left, len(data) + _COPIED_BYTES)
            while uncopied and size + arrays[uncopied[-1]].nbytes <= most:
                place = uncopied.pop()
                arrays[place] = arrays[place].copy()
                size += arrays[place].nbytes
            self._packed, self._size = packed, size
            budget.left -= size
        self._samples = {place: _sample(arrays[place]) for place in uncopied}

    def __del__(self) -> None:
        if self._size:
            self._budget.left += self._size

    def packed(self, pack: Callable[[Call], Pickled]) -> Pickled:
        """The pickle and the arrays to send. It raises if they are no longer what was submitted."""
        data, arrays = self._packed or pack(self._call)
        if self._checksum is not None and zlib.crc32(data) != self._checksum:
            raise _changed()
        self.check(arrays)
        return data, arrays

    def check(self, arrays: Arrays) -> None:
        """Raises if `arrays`, which `packed` returned, have changed since the call was submitted."""
        if any(_sample(arrays[place]) != sample for place, sample in self._samples.items()):
            raise _changed()


def _changed() -> Exception:
    return RuntimeError(
        "the job's arguments changed after it was submitted, and were too large for the pool to keep a copy; "
        "submit a copy of them, or leave them unchanged until the job is done"
    )


def _sample(array: npt.NDArray[Any]) -> int:
    """A checksum of values that are spread evenly over `array`."""
    # An odd step does not stay in one column of an array whose rows have an even length.
    return zlib.crc32(array.flat[:: array.size // _SAMPLES | 1].tobytes())

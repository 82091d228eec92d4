"""Keeps a job's arguments as they were when it was submitted, or notices that they have changed.

Copying everything would let a long queue of large arguments fill the memory. So jobs with the same unchanged
array share one copy, and what is over the pool's budget stays where it is, with a checksum of all its bytes.
"""

import ctypes
import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from .._common.failure import Pickled
from .packer import Call

SMALL_BYTES = 1 << 10
"""A pickle of this size with no arrays takes less memory than its future, and needs no `Arguments`."""
_SHARED_BYTES = 1 << 16
"""A smaller array is copied more quickly than an earlier copy is found."""

_serials = itertools.count()
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


@dataclass
class Budget:
    """What the waiting jobs of one pool have for copies."""

    left: int = 256 << 20
    """The bytes that they may still take."""
    copies: "WeakValueDictionary[object, _Copy]" = field(default_factory=WeakValueDictionary)
    """The latest copy of each large array, by the array's address and layout."""

    def copy(self, array: npt.NDArray[Any]) -> "_Copy | None":
        """A copy of `array` as it is now, if there is one already or there is room for one."""
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if (copy := self.copies.get(key)) and copy.equals(array):
            return copy
        if array.nbytes > self.left:
            return None
        copy = self.copies[key] = _Copy(array, self)
        return copy


class _Copy:
    """Takes from the budget for as long as any job holds it."""

    _size = 0

    def __init__(self, array: npt.NDArray[Any], budget: Budget) -> None:
        self.array, self._budget, self._size = array.copy(), budget, array.nbytes
        self.serial = next(_serials)
        budget.left -= self._size

    def __del__(self) -> None:
        if self._size:
            self._budget.left += self._size

    def equals(self, array: npt.NDArray[Any]) -> bool:
        """Compares bytes, since as numbers a NaN differs from itself and 0.0 equals -0.0."""
        array = np.ascontiguousarray(array)
        return not _memcmp(array.ctypes.data, self.array.ctypes.data, self._size)


class Arguments:
    """A pickled call that waits to be sent."""

    _size = 0

    def __init__(self, call: Call, packed: Pickled, budget: Budget) -> None:
        self._call, self._budget = call, budget
        self._copies: list[_Copy] = []
        # The checksum of each array that has no copy, by its place.
        self._checksums: dict[int, int] = {}
        data, arrays = packed
        self._packed = packed if self._take(len(data)) else None
        self._checksum = None if self._packed else zlib.crc32(data)
        for place, array in enumerate(arrays):
            if self._packed and array.nbytes < _SHARED_BYTES and self._take(array.nbytes):
                arrays[place] = array.copy()
            elif self._packed and (copy := budget.copy(array)):
                arrays[place] = copy.array
                self._copies.append(copy)
            else:
                self._checksums[place] = _checksum(array)
        self.serials = [copy.serial for copy in self._copies] if len(self._copies) == len(arrays) else []
        """What the arrays are, if all are copies that other jobs may share."""

    def _take(self, size: int) -> bool:
        if size > self._budget.left:
            return False
        self._budget.left -= size
        self._size += size
        return True

    def __del__(self) -> None:
        if self._size:
            self._budget.left += self._size

    def packed(self, pack: Callable[[Call], Pickled]) -> Pickled:
        """The pickle and the arrays to send. It raises if they are no longer what was submitted."""
        data, arrays = self._packed or pack(self._call)
        if self._checksum is not None and zlib.crc32(data) != self._checksum:
            raise _changed()
        if not self._checksums:
            return data, arrays
        # The copy is what is checked, since the program may write to the array at any moment.
        arrays = [array.copy() if place in self._checksums else array for place, array in enumerate(arrays)]
        if any(_checksum(arrays[place]) != checksum for place, checksum in self._checksums.items()):
            raise _changed()
        return data, arrays


def _changed() -> Exception:
    return RuntimeError(
        "the job's arguments changed after it was submitted, and were too large for the pool to keep a copy; "
        "submit a copy of them, or leave them unchanged until the job is done"
    )


def _checksum(array: npt.NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)

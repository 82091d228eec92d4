"""Copies of arrays and tensors for environments. A large one takes memory only where it is written to."""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from .._common.memory_file import memory_file

_LARGE_BYTES = 1 << 16
_MOST_BYTES = 1 << 30
"""Arrays beyond this in all are taken for a data set, of which even one more copy might not fit."""
_C_DATA = ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData


class ArrayCopies:
    """Keeps one copy of each large array in a file in memory, which each environment maps privately."""

    def __init__(self) -> None:
        self._size = 0
        # Each array's place in the file, by its address and size. Keeping the array keeps that address.
        self._offsets: dict[tuple[int, int], tuple[int, npt.NDArray[Any]]] = {}

    @cached_property
    def _file(self) -> int:
        file = memory_file("ringfeed-arrays")
        weakref.finalize(self, os.close, file)
        return file

    @cached_property
    def _shared_ranges(self) -> list[range]:
        with open("/proc/self/maps", "rb") as maps:
            spans = [span for span, mode, *_ in map(bytes.split, maps) if mode.endswith(b"s")]
        return [range(*(int(end, 16) for end in span.split(b"-"))) for span in spans]

    def _is_in_shared_memory(self, address: int) -> bool:
        return any(address in span for span in self._shared_ranges)

    def _has_room_for(self, array: npt.NDArray[Any]) -> bool:
        if array.nbytes < _LARGE_BYTES or (array.ctypes.data, array.nbytes) in self._offsets:
            return True
        return self._size + array.nbytes <= _MOST_BYTES

    def stays_shared(self, value: Any) -> bool:
        """Whether `value` is an array that is read-only, too large, or in memory that processes share."""
        kind, torch = type(value), sys.modules.get("torch")
        if issubclass(kind, np.ndarray):
            whole = _whole(value)
            if not whole.flags.writeable or not self._has_room_for(whole):
                return True
            return not whole.flags.owndata and self._is_in_shared_memory(whole.ctypes.data)
        if torch and issubclass(kind, torch.Tensor) and value.layout == torch.strided:
            return bool(value.is_shared())
        if kind is memoryview:
            return self.stays_shared(np.asarray(value))
        return issubclass(kind, _C_DATA) and self._is_in_shared_memory(ctypes.addressof(value))

    def reduce(self, value: Any) -> Any:
        """How to pickle an array or a tensor, or None. In the pickle, `self` must stand for an `opener`."""
        if (torch := sys.modules.get("torch")) and issubclass(type(value), torch.Tensor):
            from .._common.tensors import reduce_tensor

            return None if (reduced := reduce_tensor(value)) is NotImplemented else reduced
        if type(value) is not np.ndarray or value.dtype.hasobject:
            return None
        whole = _whole(value)
        if not whole.flags.forc or not value.size:
            return value.__reduce__()
        if whole is not value:
            # A view stays a view of the same array.
            offset = value.ctypes.data - whole.ctypes.data
            return _view, (whole, offset, value.shape, value.dtype, value.strides, value.flags.writeable)
        if value.nbytes < _LARGE_BYTES:
            return value.__reduce__()
        return _mapped, (self, self._store(value), value.shape, value.dtype, value.strides)

    def _store(self, array: npt.NDArray[Any]) -> int:
        if (key := (array.ctypes.data, array.nbytes)) not in self._offsets:
            self._offsets[key] = self._size, array
            with open(self._file, "wb", closefd=False) as file:
                file.seek(self._size)
                file.write(array.ravel("K").view(np.uint8).data)
            self._size += array.nbytes + -array.nbytes % 64
            os.ftruncate(self._file, self._size)
        return self._offsets[key][0]

    def opener(self) -> Callable[[], mmap.mmap]:
        """A function that returns one environment's mapping of the file."""
        return cache(lambda: mmap.mmap(self._file, self._size, access=mmap.ACCESS_COPY))


def _whole(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _view(
    memory: Any, offset: int, shape: Any, dtype: Any, strides: Any, is_writable: bool = True
) -> npt.NDArray[Any]:
    view = np.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable = is_writable
    return view


def _mapped(opener: Callable[[], mmap.mmap], *layout: Any) -> npt.NDArray[Any]:
    return _view(opener(), *layout)

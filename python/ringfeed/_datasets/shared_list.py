"""`SharedList`: a list that workers read without each getting a copy."""

import mmap
import os
import pickle
import weakref
from array import array
from collections.abc import Iterable, Sequence
from multiprocessing import context, reduction
from typing import Any, TypeVar, overload

from .._common.memory_file import memory_file
from .._common.public import public

T = TypeVar("T")


@public
class SharedList(Sequence[T]):
    """A read-only list that all workers share one copy of.

    Reading an item of an ordinary list changes its reference count, so each worker ends up with its own
    copy of the list. Here the items are pickled into one block of shared memory, and reading one returns
    a new object.

    Args:
        items: Any values that can be pickled.

    Example:
        >>> records = ringfeed.SharedList({"path": f"{number}.jpg"} for number in range(1000))
        >>> len(records), records[-1]
        (1000, {'path': '999.jpg'})
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        descriptor = memory_file("ringfeed-list")
        weakref.finalize(self, os.close, descriptor)
        bounds, end = array("Q", [0]), 0
        with open(descriptor, "wb", closefd=False) as file:
            for item in items:
                end += file.write(pickle.dumps(item))
                bounds.append(end)
            file.write(bytes(-end % bounds.itemsize))
            file.write(bounds)
        self._map(descriptor, len(bounds) - 1)

    def _map(self, descriptor: int, length: int) -> None:
        self._descriptor, self._places = descriptor, range(length)
        self._bytes = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
        self._bounds = self._bytes[-8 * (length + 1) :].cast("Q")

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in self._places[index]]
        try:
            place = self._places[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for a SharedList of {len(self)}") from None
        return pickle.loads(self._bytes[self._bounds[place] : self._bounds[place + 1]])

    def __repr__(self) -> str:
        return f"<SharedList of {len(self)} items in {self._bytes.nbytes} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen():
            return _attach, (reduction.DupFd(self._descriptor), len(self))
        return SharedList, (list(self),)


def _attach(handle: Any, length: int) -> SharedList[Any]:
    shared: SharedList[Any] = SharedList.__new__(SharedList)
    descriptor = handle.detach()
    weakref.finalize(shared, os.close, descriptor)
    shared._map(descriptor, length)
    return shared

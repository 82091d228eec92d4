"""Copies arrays out of Ray's object store, whose memory cannot be written to and must not be kept."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import numpy.typing as npt

# Smaller arrays come from the heap. Larger ones get new pages, whose faults cost as much as the copy.
_LARGE = 1 << 20
_MOST_SPARE = 8


class Copier:
    """Uses the memory of large copies again, once nothing refers to them."""

    def __init__(self) -> None:
        self._spare = deque[npt.NDArray[np.uint8]](maxlen=_MOST_SPARE)

    def copy(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        if array.nbytes < _LARGE:
            return array.copy()
        block = self._block(array.nbytes)
        # With a memoryview in between, every view of the copy refers to `whole`, and not to the block.
        whole = np.frombuffer(block.data, array.dtype, array.size)
        weakref.finalize(whole, self._spare.append, block).atexit = False
        np.copyto(copy := whole.reshape(array.shape), array)
        return copy

    def _block(self, size: int) -> npt.NDArray[np.uint8]:
        # Other threads only add to the spare ones.
        for _ in range(len(self._spare)):
            if size <= len(block := self._spare.popleft()) <= size * 5 // 4:
                return block
            self._spare.append(block)
        return np.empty(size, np.uint8)

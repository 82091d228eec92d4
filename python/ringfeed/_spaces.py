"""How a space's observations become rows of bytes, and rows become batches."""

from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import spaces

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
NO_ROW = np.empty(0, np.uint8)


def _parts(space: Any) -> list[Any]:
    return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)


def _record(space: Any) -> np.dtype[Any] | None:
    """The type of one observation, if it has a fixed size."""
    if isinstance(space, ARRAY_SPACES):
        return np.dtype((space.dtype, space.shape or ()))
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None
    records = [_record(part) for part in _parts(space)]
    is_fixed = all(record is not None for record in records)
    return np.dtype([("", record) for record in records]) if is_fixed else None


class Codec:
    """With a `size` of 0, observations are pickled instead."""

    def __init__(self, space: Any, is_shared: bool) -> None:
        record = _record(space) if is_shared else None
        self.size = 0 if record is None else record.itemsize
        self._space, self._record = space, record
        self._is_array = isinstance(space, ARRAY_SPACES)
        self.plain = (space.dtype, space.shape) if self.size and self._is_array else None
        """The type and shape of an array that is a row as it is."""

    def row(self, observation: Any) -> npt.NDArray[Any]:
        if self._is_array:
            return _checked(self._space, observation)
        return np.array(self._fields(self._space, observation), self._record)

    def _fields(self, space: Any, value: Any) -> Any:
        if isinstance(space, ARRAY_SPACES):
            return _checked(space, value)
        keys = space.spaces if isinstance(space, spaces.Dict) else range(len(space))
        return tuple(self._fields(space[key], value[key]) for key in keys)

    def empty(self, count: int) -> npt.NDArray[Any]:
        return np.empty(count, self._record)

    def batch(self, rows: npt.NDArray[Any]) -> Any:
        return rows if self._is_array else self._nest(self._space, rows, slice(None))

    def single(self, rows: npt.NDArray[Any]) -> Any:
        return self._nest(self._space, rows, 0)

    def _nest(self, space: Any, rows: Any, index: int | slice) -> Any:
        if isinstance(space, ARRAY_SPACES):
            return np.ascontiguousarray(rows)[index]
        parts = [self._nest(part, rows[f"f{place}"], index) for place, part in enumerate(_parts(space))]
        return dict(zip(space.spaces, parts, strict=True)) if isinstance(space, spaces.Dict) else tuple(parts)


def _checked(space: Any, value: Any) -> npt.NDArray[Any]:
    array = np.asarray(value, space.dtype)
    if array.shape != space.shape:
        raise ValueError(f"an observation has shape {array.shape}, but its space has {space.shape}")
    return array

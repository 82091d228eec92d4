"""How a space's observations become rows of bytes, and rows become batches."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class MisfitError(ValueError):
    """An observation does not fit its space, or an environment its use. No restart would help."""


def _parts(space: Any) -> list[Any]:
    return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)


def _keys(space: Any) -> Any:
    return space.spaces if isinstance(space, spaces.Dict) else range(len(space))


def _join(space: Any, parts: list[Any]) -> Any:
    return dict(zip(space.spaces, parts, strict=True)) if isinstance(space, spaces.Dict) else tuple(parts)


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
    """Turns a space's observations into rows of `size` bytes. With a `size` of 0, they are pickled.

    With `converts`, batches have the types and shapes of the space, as Gymnasium's do. Otherwise they have
    those of the observations, as Stable-Baselines3's do.
    """

    def __init__(self, space: Any, *, is_shared: bool, converts: bool) -> None:
        record = _record(space) if is_shared else None
        self.size = 0 if record is None else record.itemsize
        self._space, self._record, self._converts = space, record, converts
        self._is_array = isinstance(space, ARRAY_SPACES)

    def plain(self) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
        """The type and shape of an array that is a row as it is."""
        if not (self.size and self._is_array):
            return None
        # An unpickled type is a copy of NumPy's own, and slower to compare.
        return np.dtype(self._space.dtype.str), self._space.shape

    def encode(self, observation: Any) -> tuple[npt.NDArray[Any] | None, Any]:
        """Returns the observation's row, or else None and what to pickle in its place."""
        if not self.size:
            return None, fit(self._space, observation) if self._converts else observation
        if self._converts:
            return self._row(observation, _fit_array), None
        try:
            return self._row(observation, _exact_array), None
        except MisfitError:
            return None, observation

    def _row(self, observation: Any, to_array: Callable[[Any, Any], npt.NDArray[Any]]) -> npt.NDArray[Any]:
        if self._is_array:
            return to_array(self._space, observation)
        return np.array(_fields(self._space, observation, to_array), self._record)

    def rows_of(self, batch: Any, count: int) -> Any:
        """A vector environment's batch as an array of rows or, with a `size` of 0, as a list."""
        if not self.size:
            return [fit(self._space, one) for one in iterate(batch_space(self._space, count), batch)]
        if self._is_array:
            return _fit_batch(self._space, batch, count)
        _fill(self._space, rows := self.empty(count), batch)
        return rows

    def single_of(self, rows: Any, row: int) -> Any:
        """One observation from what `rows_of` has returned."""
        return self.single(rows[row : row + 1]) if self.size else rows[row]

    def empty(self, count: int) -> npt.NDArray[Any]:
        return np.empty(count, self._record)

    def batch(self, rows: npt.NDArray[Any]) -> Any:
        return rows if self._is_array else _nest(self._space, rows, slice(None))

    def single(self, rows: npt.NDArray[Any]) -> Any:
        return _nest(self._space, rows, 0)

    def stack(self, observations: Sequence[Any]) -> Any:
        """A batch that shares nothing with `observations`."""
        return _stack(self._space, observations)


def _fields(space: Any, value: Any, to_array: Callable[[Any, Any], npt.NDArray[Any]]) -> Any:
    if isinstance(space, ARRAY_SPACES):
        return to_array(space, value)
    return tuple(_fields(space[key], value[key], to_array) for key in _keys(space))


def _fill(space: Any, rows: Any, batch: Any) -> None:
    if isinstance(space, ARRAY_SPACES):
        rows[...] = _fit_batch(space, batch, len(rows))
        return
    for place, key in enumerate(_keys(space)):
        _fill(space[key], rows[f"f{place}"], batch[key])


def _fit_batch(space: Any, batch: Any, count: int) -> npt.NDArray[Any]:
    array = np.asarray(batch)
    if array.shape != (count, *space.shape):
        raise MisfitError(
            f"{count} observations have shape {array.shape}, but the space of one has {space.shape}"
        )
    return array if array.dtype == space.dtype else _cast(array, space.dtype)


def _nest(space: Any, rows: Any, index: int | slice) -> Any:
    if isinstance(space, ARRAY_SPACES):
        return np.ascontiguousarray(rows)[index]
    return _join(space, [_nest(part, rows[f"f{place}"], index) for place, part in enumerate(_parts(space))])


def _stack(space: Any, values: Sequence[Any]) -> Any:
    if isinstance(space, ARRAY_SPACES):
        return np.stack(values)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _join(space, [_stack(space[key], [value[key] for value in values]) for key in _keys(space)])
    return batch_of(space, deepcopy(values))


def batch_of(space: Any, values: Sequence[Any]) -> Any:
    """Gymnasium's batch of some elements of `space`."""
    empty: Any = create_empty_array(space, len(values))
    return concatenate(space, values, empty)


def fit(space: Any, value: Any) -> Any:
    """The observation with the types and shapes of its space. Raises if that would change a value."""
    if isinstance(space, ARRAY_SPACES):
        return _fit_array(space, value)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _join(space, [fit(space[key], value[key]) for key in _keys(space)])
    return value


def _exact_array(space: Any, value: Any) -> npt.NDArray[Any]:
    array = np.asarray(value)
    if array.dtype != space.dtype or array.shape != space.shape:
        raise MisfitError
    return array


def _fit_array(space: Any, value: Any) -> npt.NDArray[Any]:
    array = np.asarray(value)
    if array.dtype != space.dtype:
        array = _cast(array, space.dtype)
    return array if array.shape == space.shape else _reshape(array, space.shape)


def _cast(array: npt.NDArray[Any], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind == dtype.kind == "f":
        # The space states the precision that is meant, so only overflow is a loss.
        with suppress(FloatingPointError), np.errstate(over="raise", under="ignore"):
            return array.astype(dtype)
    elif array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
            # Comparing in a common type misses rounded integers, and the way back misses wrapped ones.
            if ((cast == array) & (cast.astype(array.dtype) == array)).all():
                return cast
    shown = np.array2string(array, threshold=8)
    raise MisfitError(
        f"its observation space has the type {dtype}, which cannot hold the {array.dtype} observation "
        f"{shown}; give the space a type that can, or convert the observation in the environment"
    )


def _reshape(array: npt.NDArray[Any], shape: tuple[int, ...]) -> npt.NDArray[Any]:
    if array.size == 1:
        return np.full(shape, array.reshape(()))
    own, wanted = ([length for length in lengths if length != 1] for lengths in (array.shape, shape))
    # Reshaping would scramble an image whose channels are on the other side.
    is_transposed = own != wanted and sorted(own) == sorted(wanted)
    if array.size != prod(shape) or is_transposed:
        raise MisfitError(
            f"an observation has shape {array.shape}, but its space has {shape}; make the two agree"
        )
    return array.reshape(shape)


def to_reward(reward: Any) -> float | npt.NDArray[np.float64]:
    """A float if the reward is one number, in whatever shape, and otherwise a new array."""
    if isinstance(reward, np.ndarray | list | tuple) or prod(getattr(reward, "shape", ())) != 1:
        array = np.asarray(reward)
        return float(array.item()) if array.size == 1 else array.astype(np.float64, casting="same_kind")
    return float(reward)

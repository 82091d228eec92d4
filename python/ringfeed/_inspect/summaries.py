"""Summaries of a data set's large and opaque parts, which show a change or a difference between workers."""

import array
import gc
import io
import pickle
import zlib
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, repeat
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .._backend import backend
from .digest import digest
from .sketch import SCALARS, is_table, sketch, spaced

# Of an array or a pickle beyond this size, only a part is compared.
_MOST_BYTES = 4 << 20
# A container up to this length has every item looked into. A longer one has those that the batch names.
_MOST_ITEMS = 4096


def own_numbers(value: Any) -> Any:
    """The numbers of an array or a tensor that only this process has, without a copy. Otherwise None."""
    kind = type(value)
    with suppress(Exception):
        if backend.TENSOR and issubclass(kind, backend.TENSOR):
            return None if value.is_shared() else value.detach().numpy()
        if kind is bytearray or kind is array.array:
            return np.frombuffer(value, np.uint8)
        if kind is np.ndarray and (value.base is None or type(value.base) is np.ndarray):
            return value
    return None


def _label(item: Any) -> Any:
    return item if type(item) in SCALARS else type(item).__name__


def _of_numbers(values: Any) -> int:
    if values.nbytes <= _MOST_BYTES and not values.dtype.hasobject:
        return digest(values)
    return digest((values.shape, list(map(_label, values.flat[spaced(values.size)].tolist()))))


def summary(value: Any) -> Any:
    """What stands for the contents of an array, a table or a long container, or None. It has no addresses."""
    if (values := own_numbers(value)) is not None:
        return _of_numbers(values)
    kind = type(value)
    if is_table(kind):
        return len(value), sketch(value)[1]
    if kind is list:
        items = value[spaced(len(value))]
        # A cache starts as a list of placeholders, and one batch fills few of them.
        distinct = {id(item): item for item in items}
        placeholder = [None] if id(None) in distinct else items[:1] if len(distinct) == 1 else []
        return (
            len(value),
            [sum(map(is_, value, repeat(one))) for one in placeholder],
            list(map(_label, items)),
        )
    if issubclass(kind, dict):
        return dict.__len__(value), _label(next(reversed(dict.keys(value)), None))
    if kind is deque or kind is set:
        return len(value), list(map(_label, islice(value, _MOST_ITEMS)))
    return None


class _Checksum(io.RawIOBase):
    """A file that keeps only a checksum of the first bytes that it is given."""

    size = checksum = 0

    def write(self, data: Any) -> int:
        part = memoryview(data).cast("B")
        self.size, self.checksum = self.size + len(part), zlib.crc32(part[:_MOST_BYTES], self.checksum)
        if self.size > _MOST_BYTES:
            raise EOFError
        return len(part)


def description(value: Any) -> Any:
    """What tells an object that a worker has made from the one that another has made in its place."""
    kind = type(value)
    if kind is FunctionType:
        return value.__qualname__, value.__code__.co_firstlineno
    if issubclass(kind, type | ModuleType):
        return value.__name__
    if issubclass(kind, np.ndarray):
        root = value
        while isinstance(root.base, np.ndarray):
            root = root.base
        place = (
            str(getattr(root, "filename", "")),
            getattr(root, "offset", 0),
            value.ctypes.data - root.ctypes.data,
        )
        return place, value.shape, value.strides, list(map(_label, value.flat[:16].tolist()))
    if backend.TENSOR and issubclass(kind, backend.TENSOR):
        return value.storage_offset(), tuple(value.shape), value.stride()
    file = _Checksum()
    # A handle on a file cannot be pickled. The worker's open files tell those apart.
    with suppress(Exception):
        pickle.dump(value, file, 5)
    return file.checksum


def rows_behind(indices: list[Any], parts: Iterable[Any]) -> list[int]:
    """The rows that these indices may stand for, inside the `Subset`s and `ConcatDataset`s among `parts`."""
    rows = [int(index) for index in indices if isinstance(index, int | np.integer)]
    for part in parts:
        if subset := backend.subset_of(part):
            rows += [int(subset[1][row]) for row in rows if 0 <= row < len(subset[1])]
        elif type(part).__name__ == "ConcatDataset":
            rows += [
                row - max(end for end in (0, *part.cumulative_sizes) if end <= row)
                for row in rows
                if row >= 0
            ]
        rows = list(dict.fromkeys(rows))[:_MOST_ITEMS]
    return rows


def _items_at(value: Any, rows: list[int]) -> list[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return [dict.get(value, row) for row in rows]
    if kind not in (list, tuple):
        return []
    return [value[row] for row in rows if 0 <= row < len(value)]


def look_inside(values: Iterable[Any], rows: list[int]) -> tuple[list[Any], list[Any]]:
    """What large parts hold at `rows`, or anywhere unless they are long: objects, and digests of numbers."""
    objects: list[Any] = []
    digests: list[Any] = []
    for value in values:
        kind, numbers = type(value), own_numbers(value)
        if is_table(kind):
            digests.append(sketch(value.iloc[[row for row in rows if 0 <= row < len(value)]])[1:])
        elif numbers is not None and numbers.ndim and not numbers.dtype.hasobject:
            digests += [_of_numbers(numbers[row, ...]) for row in rows if 0 <= row < len(numbers)]
        elif issubclass(kind, list | tuple | dict):
            named = _items_at(value, rows)
            named += _fields_of(named)
            digests += [_of_numbers(item) for item in map(own_numbers, named) if item is not None]
            base: Any = next(base for base in (list, tuple, dict) if issubclass(kind, base))
            every = gc.get_referents(value) if base.__len__(value) <= _MOST_ITEMS else []
            objects += named + _fields_of(named) + every + _fields_of(every)
    return objects, digests


def _fields_of(records: list[Any]) -> list[Any]:
    """The values in those of `records` that are lists, dicts or objects with attributes."""
    holders = [
        record if isinstance(record, list | tuple | dict) else _attributes(record) for record in records
    ]
    return gc.get_referents(*holders)


def _attributes(record: Any) -> Any:
    has_own = type(record).__dictoffset__ and not isinstance(record, type | ModuleType)
    return object.__getattribute__(record, "__dict__") if has_own else None

"""A cheap summary of an object, which differs once the object is replaced or changed in place."""

import sys
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from .._backend import backend
from .digest import digest

SCALARS = frozenset([type(None), bool, int, float, str, bytes])
# About this many evenly spaced items of a large container are looked at.
_SAMPLED = 256
_MOST_FIELDS = 32


def is_table(kind: type) -> bool:
    """Whether `kind` is pandas' `DataFrame` or `Series`."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(kind, pandas.DataFrame | pandas.Series)


def sketch(value: Any) -> Any:
    kind = type(value)
    with suppress(Exception):
        if issubclass(kind, list | tuple):
            base: Any = list if issubclass(kind, list) else tuple
            length = base.__len__(value)
            return length, list(map(_fields, base.__getitem__(value, spaced(length))))
        if issubclass(kind, dict | deque | set):
            items = dict.values(value) if issubclass(kind, dict) else value
            return len(items), list(map(_fields, islice(items, 0, None, _step(len(items)))))
        # An array over a file or over shared memory is the same for all processes anyway.
        if kind is np.ndarray and (value.base is None or type(value.base) is np.ndarray):
            return id(value), _of_array(value)
        if is_table(kind):
            return id(value), _of_array(value.iloc[:: _step(len(value))].to_numpy().ravel(), 1)
        if backend.TENSOR and issubclass(kind, backend.TENSOR):
            return id(value), backend.version_of(value)
    return id(value)


def _step(length: int) -> int:
    return length // _SAMPLED + 1


def spaced(length: int) -> slice:
    """Some evenly spaced items of a sequence."""
    return slice(None, None, _step(length))


def _of_array(array: Any, step: int | None = None) -> Any:
    if not array.size:
        return None
    places = np.arange(0, array.size, step or _step(array.size))
    sample = array[np.unravel_index(places, array.shape)] if array.ndim else array[None]
    if sample.dtype.hasobject:
        return digest([item if type(item) in SCALARS else type(item).__name__ for item in sample.tolist()])
    return digest(sample)


def _fields(item: Any) -> Any:
    """A record's own values, one level deep."""
    kind = type(item)
    if kind in (list, tuple):
        fields = item
    elif issubclass(kind, dict):
        fields = dict.values(item)
    elif kind.__dictoffset__ and not issubclass(kind, type):
        fields = object.__getattribute__(item, "__dict__").values()
    else:
        return _identity(item)
    return id(item), list(map(_identity, islice(fields, _MOST_FIELDS)))


def _identity(item: Any) -> Any:
    return (item,) if type(item) in SCALARS else id(item)

"""Finds out in a worker whether a data set keeps anything from one batch to the next.

Workers whose data sets hold the same things, which no batch changes, can stand in for each other. Where that
cannot be seen, the data set counts as one that keeps something.
"""

import array
import gc
import io
import os
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import repeat
from operator import call, is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from .._backend import backend
from .contents import is_entered, is_framework
from .digest import digest
from .sketch import SCALARS, spaced
from .wide_contents import WideContents

# Beyond this, looking at the parts after each batch would slow the worker down.
_MOST_PARTS = 5000
# Arrays and containers up to these sizes are compared after each batch, and larger ones after the first.
_SMALL_BYTES = 4096
_SHORT = 1024
# Of an array beyond this size, only evenly spaced items are compared.
_MOST_BYTES = 4 << 20
_CONTAINERS = (list, tuple, dict, deque, set)
# Reading from the compiled objects of these packages changes nothing that a later read could see.
_READERS = {"PIL", "h5py", "lmdb", "pandas", "pyarrow", "regex", "safetensors", "scipy", "tokenizers"}

_NATIVE_METHODS = ("method_descriptor", "wrapper_descriptor", "instancemethod", "nb_method")


class Watch:
    """What a data set holds now, in a form that shows a change."""

    def __init__(self, roots: Mapping[str, Any], seeded: Collection[Any]) -> None:
        """Searches `roots`. The generators in `seeded` get a seed for each batch, so they keep nothing."""
        self.contents = contents = WideContents(roots)
        parts = contents.parts()
        self.is_blind = (
            len(parts) > _MOST_PARTS
            or "current_process" in contents.names
            or not set(map(id, contents.generators.values())) <= set(map(id, seeded))
            or any(map(_may_hide_state, parts.values()))
        )
        """Whether the data set has something whose changes cannot be seen."""
        if self.is_blind:
            return
        self._holders: list[Any] = []
        self._sized: list[Any] = list(contents.namespaces)
        self._small: list[Any] = []
        for path, value in parts.items():
            if path not in contents.generators:
                self._add(value)
        self._getters = [get for get, _ in contents.variables]
        self._names = [name for _, name in contents.variables]
        self._objects, self._figures = self._look()
        self._bulk = {
            path: value
            for path, value in parts.items()
            if path not in contents.plain and not contents.is_whole(path)
        }
        self._summaries: int | None = self._summarise()
        kinds = [type(value).__name__ for value in parts.values()]
        self.fingerprint = digest((list(parts), kinds, contents.plain, self._summaries, dict(os.environ)))
        """A number that is the same in workers whose data sets hold the same things."""

    def _add(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            # A subclass may be a data set, whose `len` means something else.
            base: Any = next(base for base in _CONTAINERS if issubclass(kind, base))
            if base.__len__(value) <= _SHORT:
                self._holders.append(value)
            elif kind.__len__ is base.__len__:
                self._sized.append(value)
        elif (values := _as_array(value)) is not None and values.nbytes <= _SMALL_BYTES:
            self._small.append(values if isinstance(value, backend.TENSOR or ()) else value)
        if kind is FunctionType:
            self._holders += value.__closure__ or ()
        elif kind is MethodType:
            self._holders.append(getattr(value.__self__, "__dict__", None))
        elif kind not in SCALARS and is_entered(value):
            with suppress(AttributeError):
                self._holders.append(object.__getattribute__(value, "__dict__"))
            # The standard library's objects fill their slots with caches.
            if not is_framework(kind.__module__):
                self._holders.append(value)

    def _look(self) -> tuple[list[Any], list[Any]]:
        """The objects that the parts refer to, and the lengths and bytes of others."""
        objects = gc.get_referents(*self._holders)
        objects += map(call, self._getters, self._names)
        return objects, [len(objects), *map(len, self._sized), *map(_bytes_of, self._small)]

    def _summarise(self) -> int:
        return digest([_summary(value) for value in self._bulk.values()])

    def has_changed(self) -> bool:
        """Whether anything was replaced or changed. Only the first call looks inside what is large."""
        objects, figures = self._look()
        if figures != self._figures or not all(map(is_, objects, self._objects)):
            return True
        before, self._summaries = self._summaries, None
        return before is not None and before != self._summarise()


def watch_worker_info() -> list[str]:
    """A list that gets an entry whenever this worker is asked which one it is."""
    info, asked = backend.worker_info(), list[str]()

    def get(self: Any, name: str) -> Any:
        if name in ("id", "seed") and not asked:
            asked.append(name)
        return object.__getattribute__(self, name)

    def reduce(self: Any, protocol: int) -> Any:
        return partial(
            kind, **{name: getattr(self, name) for name in ("id", "num_workers", "seed", "dataset")}
        ), ()

    kind: Any = type(info)
    members = {
        "__slots__": (),
        "__getattribute__": get,
        "__reduce_ex__": reduce,
        "__module__": kind.__module__,
    }
    object.__setattr__(info, "__class__", type(kind.__name__, (kind,), members))
    return asked


def _bytes_of(value: Any) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else bytes(value)


def _as_array(value: Any) -> Any:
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


def _summary(value: Any) -> Any:
    """What stands for the contents of a part that was not searched whole. It has no addresses."""
    if (values := _as_array(value)) is not None:
        is_read_whole = values.nbytes <= _MOST_BYTES and not values.dtype.hasobject
        return digest(
            values if is_read_whole else list(map(_label, values.flat[spaced(values.size)].tolist()))
        )
    kind = type(value)
    if kind is list:
        items = value[spaced(len(value))]
        # A cache starts as a list of placeholders, and one batch fills few of them.
        distinct = {id(item): item for item in items}
        has_placeholders = id(None) in distinct or len(distinct) == 1
        left = (
            sum(map(is_, value, repeat(None if id(None) in distinct else items[0])))
            if has_placeholders
            else 0
        )
        return len(value), left, list(map(_label, items))
    if issubclass(kind, dict):
        return dict.__len__(value), _label(next(reversed(dict.keys(value)), None))
    if kind is deque or kind is set:
        return len(value), list(map(_label, value)) if len(value) <= _SHORT else None
    return None


def _label(item: Any) -> Any:
    return item if type(item) in SCALARS else type(item).__name__


def _may_hide_state(value: Any) -> bool:
    """Whether `value` is an iterator, a worker's own description, or an unknown compiled object."""
    kind = type(value)
    if issubclass(kind, io.IOBase):
        with suppress(Exception):
            return bool(value.readable())
        return False
    if issubclass(kind, Iterator) or value is backend.worker_info():
        return True
    return not issubclass(kind, type) and _is_compiled(kind)  # type: ignore[arg-type]


@cache
def _is_compiled(kind: type) -> bool:
    """Whether `kind` or one of its bases comes from an extension module that is not known to keep nothing."""
    for base in kind.__mro__:
        module = base.__module__
        if is_framework(module) or module.partition(".")[0] in _READERS:
            continue
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        # An extension's classes often go by the name of its package.
        is_native = any(type(member).__name__ in _NATIVE_METHODS for member in vars(base).values())
        if is_native or file.endswith(tuple(EXTENSION_SUFFIXES)):
            return True
    return False

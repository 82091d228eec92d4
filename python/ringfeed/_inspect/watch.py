"""Finds out in a worker whether a data set keeps anything from one batch to the next.

Workers whose data sets hold the same things, which no batch changes, can stand in for each other. Where that
cannot be seen, the data set counts as one that keeps something.
"""

import gc
import io
import os
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import accumulate
from operator import attrgetter, call, is_
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from .._backend import backend
from .._common.packages import package_of
from .contents import Contents, is_entered, is_framework
from .digest import digest, is_checked
from .inputs import open_files
from .sketch import SCALARS
from .summaries import description, look_inside, own_numbers, rows_behind, summary
from .wide_contents import WideContents

# Beyond this, looking at the parts after each batch would slow the worker down.
_MOST_PARTS = 5000
# Arrays up to this size in all, and containers up to this length, are compared after every batch.
_SMALL_BYTES = 256 << 10
_SHORT = 1024
# A look inside the large parts follows this many of a batch's samples.
_SAMPLES_FOLLOWED = 4
_CONTAINERS = (list, tuple, dict, deque, set)
# Reading from the compiled objects of these packages changes nothing that a later read could see.
_STATELESS_READERS = {
    "PIL",
    "h5py",
    "lmdb",
    "pandas",
    "pyarrow",
    "regex",
    "safetensors",
    "scipy",
    "tokenizers",
}

_NATIVE_METHODS = ("method_descriptor", "wrapper_descriptor", "instancemethod", "nb_method")


_left_out: set[str] = set()


def _surroundings() -> set[str]:
    """The process's open files and environment, in which a `worker_init_fn` may have left its mark."""
    return {*open_files(), *(f"{name}={value}" for name, value in os.environ.items())}


def leave_out_surroundings() -> None:
    """Makes only later changes to the surroundings count. Those of two machines never start alike."""
    _left_out.update(_surroundings())


class _Seen(NamedTuple):
    """What one look has found."""

    objects: list[Any]
    """They are kept, so that no other object can get the address of one."""
    figures: list[Any]

    def differs(self, other: "_Seen") -> bool:
        is_equal = self.figures == other.figures and len(self.objects) == len(other.objects)
        return not (is_equal and all(map(is_, self.objects, other.objects)))


class Watch:
    """What a data set holds now, in a form that shows a change."""

    def __init__(self, roots: Mapping[str, Any], seeded: Collection[Any], started: Contents) -> None:
        """Searches `roots`. All workers have `started` with the same contents.

        The generators in `seeded` get a seed for each batch, so they keep nothing.
        """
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
        others = {
            path: value
            for path, value in parts.items()
            if path not in contents.plain and path not in contents.generators
        }
        for path, value in parts.items():
            if path not in contents.generators:
                self._add(value)
        arrays = [numbers for numbers in map(own_numbers, others.values()) if numbers is not None]
        arrays.sort(key=attrgetter("nbytes"))
        self._small = arrays[: bisect_right(list(accumulate(array.nbytes for array in arrays)), _SMALL_BYTES)]
        self._getters = [get for get, _ in contents.variables]
        self._names = [name for _, name in contents.variables]
        self._parts = list(others.values())
        self._large = [value for path, value in others.items() if not contents.is_whole(path)]
        self.fingerprint = self._fingerprint(others, started)
        """A number that is the same in workers whose data sets hold the same things."""
        self._seen = self._look()
        self._batches = 0
        self._rows: list[int] = []
        self._seen_inside: _Seen | None = None

    def _fingerprint(self, others: dict[str, Any], started: Contents) -> int:
        inherited, first_paths = started.paths_by_id(), dict[int, str]()
        marks = [
            (path, type(value).__name__, first_paths.setdefault(id(value), path), inherited.get(id(value)))
            for path, value in others.items()
        ]
        made = [
            description(value)
            for path, value in others.items()
            if id(value) not in inherited
            and (
                type(value) is FunctionType
                or not (self.contents.is_whole(path) or type(value) in _CONTAINERS)
            )
        ]
        summaries = list(map(summary, self._large))
        return digest((marks, self.contents.plain, made, summaries, sorted(_surroundings() ^ _left_out)))

    def _add(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            # A subclass may be a data set, whose `len` means something else.
            base: Any = next(base for base in _CONTAINERS if issubclass(kind, base))
            if base.__len__(value) <= _SHORT:
                self._holders.append(value)
            elif kind.__len__ is base.__len__:
                self._sized.append(value)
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

    def _look(self) -> _Seen:
        objects = gc.get_referents(*self._holders)
        objects += map(call, self._getters, self._names)
        return _Seen(objects, [*map(len, self._sized), *map(np.ndarray.tobytes, self._small)])

    def _look_inside(self) -> _Seen:
        objects, digests = look_inside(self._large, self._rows)
        return _Seen(objects, [digests, digest(list(map(summary, self._large)))])

    def begin_batch(self, indices: list[Any]) -> None:
        """Looking inside the large parts is slow, so it is done for batch 1, 2, 4, 8 and so on."""
        self._batches += 1
        if is_checked(self._batches):
            self._rows = rows_behind(indices[:_SAMPLES_FOLLOWED], self._parts)
            self._seen_inside = self._look_inside()

    def has_changed(self) -> bool:
        """Whether anything was replaced or changed."""
        inside, self._seen_inside = self._seen_inside, None
        return self._seen.differs(self._look()) or bool(inside and inside.differs(self._look_inside()))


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
        if is_framework(module) or package_of(module) in _STATELESS_READERS:
            continue
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        # An extension's classes often go by the name of its package.
        is_native = any(type(member).__name__ in _NATIVE_METHODS for member in vars(base).values())
        if is_native or file.endswith(tuple(EXTENSION_SUFFIXES)):
            return True
    return False

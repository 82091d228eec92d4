"""Pickles what a worker sends, leaving arrays and tensors out so that they go through the slot."""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt

Arrays = list[npt.NDArray[Any]]

# The types that `Number::of` accepts in the Rust code.
_NUMBERS = frozenset(np.dtype(code) for code in "?bBhHiIlLefdFD")
# Marks an array's place in the pickle. Loading puts the next of its `buffers` there.
_PLACE = pickle.PickleBuffer(bytearray())


def reduce_array(value: Any, arrays: Arrays) -> Any:
    """A pickler's `reducer_override`, which moves arrays and tensors to `arrays`."""
    if type(value) is np.ndarray:
        if value.dtype not in _NUMBERS or value.dtype.char == "Q":
            # Protocol 5 would keep a read-only array so.
            return value.__reduce__()
        if not value.flags.c_contiguous:
            # A layout such as channels-last is kept.
            axes = np.argsort(value.strides)[::-1]
            if (stored := value.transpose(axes)).flags.c_contiguous:
                return np.transpose, (stored, np.argsort(axes).tolist())
        arrays.append(value)
        return np.asarray, (_PLACE,)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        from .tensors import reduce_tensor

        return reduce_tensor(value)
    return NotImplemented


class _Pickler(pickle.Pickler):
    """Leaves arrays and tensors out, and refers to a class that cannot be imported by its address."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5, buffer_callback=is_in_band)
        self.arrays: Arrays = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and not _is_importable(value):
            return reduce_visitor(value) or (_find_class, (value.__module__, value.__qualname__, id(value)))
        return reduce_array(value, self.arrays)


_INTERPRETER = os.urandom(16).hex()
_origins = WeakKeyDictionary[type, tuple[str, str, int]]()
"""The module, the name and the address that each *visitor* has at home. It is a class that came by value."""


def _process() -> str:
    return f"{_INTERPRETER} {os.getpid()}"


def home_of(kind: type) -> tuple[str, str, str, int]:
    return _process(), kind.__module__, kind.__qualname__, id(kind)


def set_visitor_state(
    original: Callable[[type, Any], Any], home: tuple[str, str, str, int], kind: type, state: Any
) -> None:
    """Finishes unpickling a class with cloudpickle's `original`, and notes where it came from."""
    if home[0] != _process():
        original(kind, state)
        _origins[kind] = home[1:]


def reduce_visitor(kind: type) -> Any:
    """Pickles a visitor as the class at its home. By value, it would replace that class's methods there."""
    return (_find_class, _origins[kind]) if kind in _origins else None


def is_in_band(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _PLACE


@cache
def _is_importable(kind: type) -> bool:
    try:
        pickle.dumps(kind)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _classes() -> Iterator[type]:
    seen, found = set[int](), [object]
    for kind in found:
        if id(kind) not in seen:
            seen.add(id(kind))
            found += type.__subclasses__(kind)
            yield kind


@cache
def _find_class(module: str, name: str, address: int) -> type:
    """Finds a class that was defined in a function. A forked worker has it at the same address."""
    for kind in _classes():
        if id(kind) == address and (kind.__module__, kind.__qualname__) == (module, name):
            return kind
    # A job that was sent the class may have workers of its own.
    for kind, origin in _origins.items():
        if origin == (module, name, address):
            return kind
    raise pickle.UnpicklingError(
        f"the class {module}.{name} exists in only one of the processes; define it in a module"
    )


def dumps(value: Any) -> tuple[bytes, Arrays]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.arrays


def loads(data: bytes, arrays: Arrays) -> Any:
    return pickle.loads(data, buffers=arrays)


class NestedPickle:
    """Stands for `value` inside a plain pickle, and has it pickled by this module's `dumps`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, dumps(self._value)

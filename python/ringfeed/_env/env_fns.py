"""Gives each environment its own copy of what its function refers to, as a process of its own would.

The trainer pickles each function before it forks, and a worker unpickles it for each environment. What a
fork would leave shared, and what cannot change, stays out of the pickle, since the worker has it already.
"""

import copyreg
import ctypes
import io
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from .._common.packages import package_of
from .._common.used_globals import Namespace, globals_in, names_reached
from .array_copies import ArrayCopies

Maker = Callable[[], Any]

_MOST_OBJECTS = 2_000_000
"""Copying more than this for all environments together takes longer than forking a worker for each."""
_OBJECT_BYTES = 128
"""So many bytes of plain data count as one object."""
_LONG = 256
_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])
_FIXED = (type, ModuleType, CodeType, MappingProxyType, np.dtype, ctypes.CDLL, ctypes._CFuncPtr)  # type: ignore[attr-defined]
_SHARED_PACKAGES = frozenset(
    "_io _queue _socket _thread concurrent logging mmap multiprocessing os queue ringfeed tempfile threading".split()  # noqa: E501, SIM905
)
"""The packages whose objects are there to be shared, or stand for something outside the process."""


def separate(makers: Sequence[Maker]) -> list[Maker] | None:
    """Functions that share nothing with each other. It is None if only a fork can copy what they share."""
    uses, arrays, modules = Counter(map(id, makers)), ArrayCopies(), _ModuleState()
    picklers: dict[int, _Pickler] = {}
    holders, left = Counter[int](), _MOST_OBJECTS
    try:
        for key, maker in {id(maker): maker for maker in makers}.items():
            pickler = picklers[key] = _Pickler(arrays, modules, left // uses[key])
            pickler.dump(maker)
            left -= (pickler.count + pickler.file.tell() // _OBJECT_BYTES) * uses[key]
            holders.update(dict.fromkeys(pickler.changeable, uses[key]))
        uncopyable = (address for pickler in picklers.values() for address in pickler.uncopyable)
        if left < 0 or any(holders[address] > 1 for address in uncopyable):
            return None
        copies = {
            key: _Copier(pickler.file.getvalue(), pickler.kept, arrays)
            for key, pickler in picklers.items()
            if any(holders[address] > 1 for address in pickler.changeable)
        }
        for copier in copies.values():
            # Some objects can be pickled, but not unpickled.
            copier.copy()
    except Exception:
        return None
    return [copies.get(id(maker), maker) for maker in makers]


class _Copier:
    """Calls a new copy of a function each time."""

    def __init__(self, data: bytes, kept: list[tuple[Any, bool]], arrays: ArrayCopies) -> None:
        self._data, self._kept, self._arrays = data, kept, arrays

    def copy(self) -> Any:
        objects = [copy(value) if is_copied else value for value, is_copied in self._kept]
        return _Unpickler(self._data, [self._arrays.opener(), *objects]).load()

    def __call__(self) -> Any:
        return self.copy()()


class _Unpickler(pickle.Unpickler):
    """Puts back the objects that `_Pickler` has kept out of the pickle."""

    def __init__(self, data: bytes, objects: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._objects = objects

    def persistent_load(self, place: int) -> Any:
        return self._objects[place]


class _Pickler(pickle.Pickler):
    """Pickles a function with all that it refers to, and notes which of those objects can change."""

    def __init__(self, arrays: ArrayCopies, modules: "_ModuleState", most: int) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, 5)
        self._arrays, self._modules, self._most = arrays, modules, most
        self.count = 0
        # What stays out of the pickle, each with whether it gets a shallow copy.
        self.kept: list[tuple[Any, bool]] = []
        self._places = {id(arrays): 0}
        self.changeable: dict[int, Any] = {}
        self.uncopyable: list[int] = []

    def _keep(self, value: Any, is_copied: bool = False) -> int:
        self.kept.append((value, is_copied))
        return self._places.setdefault(id(value), len(self.kept))

    def persistent_id(self, value: Any) -> int | None:
        self.count += 1
        if self.count > self._most:
            raise pickle.PicklingError("there is too much to copy")
        kind = type(value)
        if id(value) in self._places:
            return self._places[id(value)]
        if kind in _ATOMS:
            return self._keep(value) if kind in (str, bytes) and len(value) > _LONG else None
        if _stays_shared(value) or self._arrays.stays_shared(value):
            return self._keep(value)
        if kind not in (tuple, frozenset, FunctionType):
            self.changeable[id(value)] = value
        if kind in (list, tuple, set, frozenset, dict) and len(value) > _LONG and _is_flat(value):
            self.count += 0 if kind in (tuple, frozenset) else 8 * len(value) // _OBJECT_BYTES
            return self._keep(value, is_copied=True)
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._reduce_function(value)
        if kind is CellType:
            return _cell, (), _contents(value), None, None, _fill_cell
        try:
            # EzPickle forgets all but a constructor's arguments, and `__del__` would free a resource twice.
            if issubclass(kind, EzPickle) or hasattr(kind, "__del__"):
                raise pickle.PicklingError
            reduce: Any = copyreg.dispatch_table.get(kind)
            reduced = self._arrays.reduce(value) or (reduce(value) if reduce else value.__reduce_ex__(5))
            if not isinstance(reduced, str):
                return reduced
            del self.changeable[id(value)]
        except Exception:
            self.uncopyable.append(id(value))
        self._keep(value)
        return _same, (value,)

    def _reduce_function(self, function: FunctionType) -> Any:
        namespace = function.__globals__
        if id(namespace) not in self._places:
            self._keep(namespace)
        own = self._modules.own_globals(function)
        names = "__defaults__", "__kwdefaults__", "__dict__", "__name__", "__qualname__", "__module__"
        state = own, {name: value for name in names if (value := getattr(function, name))}
        arguments = function.__code__, namespace, bool(own), function.__closure__
        return _function, arguments, state, None, None, _fill_function


def _stays_shared(value: Any) -> bool:
    if type(value) is FunctionType:
        # One that can be imported belongs to its module, as under spawn.
        return value.__module__ != "__main__" and "<" not in value.__qualname__
    torch = sys.modules.get("torch")
    # Each environment has its own states of these already.
    if (
        value is random._inst
        or value is np.random.mtrand._rand
        or (torch and value is torch.default_generator)
    ):
        return True
    return _is_shared_kind(type(value))  # type: ignore[arg-type]


@cache
def _is_shared_kind(kind: type) -> bool:
    if kind is object or issubclass(kind, _FIXED):
        return True
    if issubclass(kind, io.BytesIO | io.StringIO):
        return False
    return any(package_of(base.__module__) in _SHARED_PACKAGES for base in kind.__mro__)


def _is_flat(items: Any) -> bool:
    values = items.values() if type(items) is dict else ()
    return _ATOMS.issuperset(map(type, items)) and _ATOMS.issuperset(map(type, values))


class _ModuleState:
    """Tells a function's own globals from those that it has in common with code that is not copied."""

    def __init__(self) -> None:
        self._common: dict[int, set[str]] = {}
        self._own: dict[tuple[CodeType, int], Namespace] = {}

    def own_globals(self, function: FunctionType) -> Namespace:
        namespace, (names, assigns) = function.__globals__, globals_in(function.__code__)
        if (key := (function.__code__, id(namespace))) not in self._own:
            self._own[key] = {name: namespace[name] for name in names if self._is_own(name, namespace)}
        return {} if assigns else self._own[key].copy()

    def _is_own(self, name: str, namespace: Namespace) -> bool:
        value = namespace.get(name)
        if type(value) in _ATOMS or _stays_shared(value):
            return False
        if hasattr(type(value), "step") and hasattr(type(value), "reset"):
            return True
        if id(namespace) not in self._common:
            self._common[id(namespace)] = names_reached(filter(_is_not_copied, namespace.values()), namespace)
        modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
        is_imported = any(other is not namespace and other.get(name) is value for other in modules)
        return not is_imported and name not in self._common[id(namespace)]


def _is_not_copied(value: Any) -> bool:
    if type(value) is FunctionType:
        return _stays_shared(value) or globals_in(value.__code__)[1]
    return issubclass(type(value), type)


class _Globals(dict[str, Any]):
    """A function's own globals, in front of its module's."""

    def __init__(self, module: Namespace) -> None:
        super().__init__((name, value) for name, value in module.items() if name.startswith("__"))
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def _function(code: CodeType, module: Namespace, has_own: bool, closure: Any) -> FunctionType:
    return FunctionType(code, _Globals(module) if has_own else module, closure=closure)


def _fill_function(function: FunctionType, state: tuple[Namespace, dict[str, Any]]) -> None:
    function.__globals__.update(state[0])
    for name, value in state[1].items():
        setattr(function, name, value)


def _cell() -> CellType:
    return CellType()


def _contents(cell: CellType) -> tuple[Any] | None:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return None


def _fill_cell(cell: CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _same(value: Any) -> Any:
    return value

"""Looks inside a data set for what the loader has to know: its generators, attributes and files.

The search follows attributes, containers, closures, and the global names that the methods use. It runs
no property of the user's. A long container is searched only if its first item is a data set, a callable
or a generator, so a list of a million samples costs nothing.
"""

import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cache, partial
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from . import _random
from ._backend import backend

_SCALARS = frozenset([type(None), bool, int, float, str, bytes])
_LONGEST_PLAIN = 1024
_LONGEST_SEARCHED = 64
_MOST_PARTS = 50_000
# These lead to the whole program.
_NOT_ENTERED = (ModuleType, type, logging.Logger, threading.Thread, backend.Loader, np.ndarray)

Attributes = dict[str, Any]
"""Plain values, by their paths."""


class Part(NamedTuple):
    value: Any
    owner: Any = None
    """The dict or list in which it can be replaced, if there is one."""
    key: Any = None


def is_plain(value: Any) -> bool:
    """Whether it is a number, a string, None, or a short list or tuple of those."""
    kind = type(value)
    if kind is list or kind is tuple:
        return len(value) <= _LONGEST_PLAIN and _SCALARS.issuperset(map(type, value))
    return kind in _SCALARS


def _is_hugging_face_stream(kind: type) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and issubclass(kind, module.IterableDataset)


class Contents:
    """All that can be reached from `roots` now, each part under a path such as `dataset.transform.rng`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._parts: dict[str, Part] = {}
        self._entered: set[str] = set()
        self._by_type: dict[type, list[Any]] = {}
        self._namespaces: dict[str, dict[str, Any]] = {}
        """The `__dict__` of each object, where a new attribute goes."""
        self.plain: Attributes = {}
        """A copy of each plain value."""
        self.generators: dict[str, Any] = {}
        """The random generators, except for the global ones."""
        seen = set(_random.GLOBAL_IDS)
        queue = deque((name, Part(root)) for name, root in roots.items())
        while queue and len(self._parts) < _MOST_PARTS:
            path, part = queue.popleft()
            self._parts[path], value = part, part.value
            if is_plain(value):
                self.plain[path] = copy(value) if type(value) is list else value
            elif id(value) not in seen:
                seen.add(id(value))
                self._by_type.setdefault(type(value), []).append(value)
                if _random.is_generator(value):
                    self.generators[path] = value
                elif children := [(f"{path}.{name}", child) for name, child in self._children(path, value)]:
                    self._entered.add(path)
                    queue += children

    def _children(self, path: str, value: Any) -> Iterator[tuple[Any, Part]]:
        kind = type(value)
        if issubclass(kind, _NOT_ENTERED) or _is_hugging_face_stream(kind):
            return
        if issubclass(kind, FunctionType | MethodType | BuiltinFunctionType | partial):
            yield from _of_callable(value)
            return
        if issubclass(kind, list | tuple | dict):
            yield from _of_container(value)
        if kind.__dictoffset__ and not (backend.TENSOR and issubclass(kind, backend.TENSOR)):
            self._namespaces[path] = namespace = object.__getattribute__(value, "__dict__")
            yield from ((name, Part(item, namespace, name)) for name, item in list(namespace.items()))
        yield from _of_class(value)

    def instances(self, kind: type) -> list[Any]:
        return [value for own, values in self._by_type.items() if issubclass(own, kind) for value in values]

    def has_hugging_face_stream(self) -> bool:
        return any(map(_is_hugging_face_stream, self._by_type))

    def changes_since(self, earlier: "Contents") -> Attributes:
        """The plain values that are new or different."""
        before = earlier.plain
        return {
            path: value
            for path, value in self.plain.items()
            if path not in before or (type(value), value) != (type(before[path]), before[path])
        }

    def can_set(self, path: str) -> bool:
        if path in self._parts:
            return self._parts[path].owner is not None
        return path.rpartition(".")[0] in self._namespaces

    def set(self, attributes: Attributes) -> None:
        """Puts plain values in their places. It passes over those whose place is not there."""
        for path in filter(self.can_set, attributes):
            parent, _, name = path.rpartition(".")
            _, owner, key = self._parts.get(path) or Part(None, self._namespaces[parent], name)
            owner[key] = copy(attributes[path])

    def outline(self) -> dict[str, Any]:
        """All but the plain values, in a form that shows when one of them is replaced or changed."""
        return {
            path: type(part.value) if path in self._entered else _sketch(part.value)
            for path, part in self._parts.items()
            if path not in self.plain and path not in self.generators
        } | {
            path: part.value.__code__
            for path, part in self._parts.items()
            if type(part.value) is FunctionType
        }


def _sketch(value: Any) -> Any:
    """Its identity and, if it is large, a sample of what it holds."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        return len(value), [_identity(item) for item in value[:: len(value) // 256 + 1]]
    if issubclass(kind, dict):
        return len(value), [_identity(item) for item in islice(value.values(), 256)]
    if issubclass(kind, set):
        return id(value), len(value)
    if kind is np.ndarray and (value.base is None or type(value.base) is np.ndarray):
        return id(value), value.flat[:: value.size // 256 + 1].tobytes()
    if backend.TENSOR and issubclass(kind, backend.TENSOR):
        return id(value), backend.version_of(value)
    return id(value)


def _identity(item: Any) -> Any:
    return (item,) if type(item) in _SCALARS else id(item)


def _of_container(container: Any) -> Iterator[tuple[Any, Part]]:
    is_dict = isinstance(container, dict)
    if len(container) > _LONGEST_SEARCHED:
        first = next(iter(container.values() if is_dict else container))
        is_dataset = isinstance(first, backend.Dataset) or (
            hasattr(type(first), "__getitem__") and hasattr(first, "__dict__") and not hasattr(first, "shape")
        )
        if isinstance(first, Mapping) or not (is_dataset or callable(first) or _random.is_generator(first)):
            return
    owner = None if isinstance(container, tuple) else container
    for place, (key, item) in enumerate(list(container.items() if is_dict else enumerate(container))):
        yield key if type(key) in _SCALARS else place, Part(item, owner, key)


def _of_callable(value: Any) -> Iterator[tuple[str, Part]]:
    if isinstance(value, partial):
        yield from ((name, Part(getattr(value, name))) for name in ("func", "args", "keywords"))
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield name, Part(cell.cell_contents)
            except ValueError:
                continue
        yield "__defaults__", Part(value.__defaults__)
        yield from _globals_of(value.__globals__, _names_in(value.__code__))
    elif isinstance(value, MethodType) and not _random.is_generator(value.__self__):
        # Its object may be a whole training module, so only what the method uses is followed.
        namespace, names = getattr(value.__self__, "__dict__", {}), _names_used(value)
        yield from ((name, Part(namespace[name], namespace, name)) for name in names if name in namespace)
        yield "__func__", Part(value.__func__)
    elif _random.is_generator(value.__self__):
        yield "__self__", Part(value.__self__)


def _names_used(method: MethodType) -> list[str]:
    """The names in a method, and in those of its object's methods that it calls."""
    names = set[str]()
    functions: list[Any] = [method.__func__]
    for function in functions:
        new = _names_in(function.__code__) - names if isinstance(function, FunctionType) else frozenset()
        names |= new
        functions += [getattr(type(method.__self__), name, None) for name in new]
    return sorted(names)


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _globals_of(namespace: dict[str, Any], names: frozenset[str]) -> Iterator[tuple[str, Part]]:
    """The generators, transforms and helper functions among these global names."""
    for name in sorted(namespace.keys() & names):
        value = namespace[name]
        if isinstance(value, FunctionType):
            is_followed = value.__globals__ is namespace and not _is_framework(value.__module__)
        else:
            is_followed = _random.is_generator(value) or (callable(value) and hasattr(value, "__dict__"))
        if is_followed and not isinstance(value, type):
            yield f"<{name}>", Part(value)


def _is_framework(module: str | None) -> bool:
    """Whether code of this module is known to keep no generator in a global name."""
    package = (module or "").partition(".")[0]
    return (
        package in ("datasets", "numpy", "ringfeed", "torch", "torchvision")
        or package in sys.stdlib_module_names
    )


def _of_class(value: Any) -> Iterator[tuple[str, Part]]:
    """What an object has in slots, in its classes, and in the global names that its methods use."""
    for kind in type(value).__mro__:
        if _is_framework(kind.__module__):
            continue
        used: dict[int, tuple[dict[str, Any], frozenset[str]]] = {}
        for name, member in list(vars(kind).items()):
            if isinstance(member, MemberDescriptorType):
                try:
                    yield name, Part(member.__get__(value))
                except AttributeError:
                    continue
            elif isinstance(member, FunctionType) and name != "__init__":
                _, names = used.get(id(member.__globals__), (None, frozenset[str]()))
                used[id(member.__globals__)] = member.__globals__, names | _names_in(member.__code__)
            elif _random.is_generator(member) or (is_plain(member) and not name.startswith("__")):
                yield f"<{kind.__name__}>{name}", Part(member)
        for namespace, names in used.values():
            yield from _globals_of(namespace, names)

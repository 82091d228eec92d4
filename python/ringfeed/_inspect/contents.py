"""Looks inside a data set for what the loader has to know: its generators, attributes and files.

The search follows attributes, containers, closures, and the global names that the methods use. It runs
no property of the user's, and what cannot be looked into counts as opaque. Of a long container it searches
the first and the last item, and the others only if those two have generators or files of their own. So a
list of a million samples costs nothing.
"""

import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._backend import backend
from .._common.packages import package_of
from .._common.proxy import Proxy, unwrapped
from . import rng
from .sketch import SCALARS, is_table, sketch

_LONGEST_PLAIN = 1024
_LONGEST_SEARCHED = 64
# Plain data inside another container is searched whole only if it is this short.
_LONGEST_NESTED = 8
_MOST_PARTS = 200_000
_MOST_PROBED = 500
# These lead to the whole program.
_NOT_ENTERED = (ModuleType, type, logging.Logger, threading.Thread, backend.Loader, np.ndarray)
# Their code is known to keep no generator in a global name.
_FRAMEWORKS = {"datasets", "numpy", "ringfeed", "torch", "torchvision", *sys.stdlib_module_names}

PlainValues = dict[str, Any]
"""Plain values, by their paths."""


class Part(NamedTuple):
    """A value that the search has reached, and where it stands."""

    value: Any
    owner: Any = None
    """The dict or list in which the value can be replaced, if there is one."""
    key: Any = None
    is_item: bool = False
    """Whether the value is in a container, and not an attribute."""


Children = Iterator[tuple[Any, Part]]


def _is_plain(value: Any) -> bool:
    """Whether `value` is a number, a string, None, or a short list or tuple of those."""
    kind = type(value)
    if kind is list or kind is tuple:
        return len(value) <= _LONGEST_PLAIN and SCALARS.issuperset(map(type, value))
    return kind in SCALARS


def _is_hugging_face_stream(kind: type) -> bool:
    module = sys.modules.get("datasets.iterable_dataset")
    return module is not None and issubclass(kind, module.IterableDataset)


def is_entered(value: Any) -> bool:
    """Whether the search looks inside `value`."""
    kind = type(value)
    if issubclass(kind, _NOT_ENTERED) or _is_hugging_face_stream(kind) or is_table(kind):
        return False
    return not backend.is_opaque(value)


class Contents:
    """All that can be reached from `roots` now, each part under a path such as `dataset.transform.rng`."""

    def __init__(self, roots: Mapping[str, Any], *, is_probe: bool = False) -> None:
        """Searches `roots`. A probe is a short look at one item of a long container."""
        self._is_probe = is_probe
        self._parts: dict[str, Part] = {}
        self._whole: set[str] = set()
        """The paths of the parts whose every child is a part too."""
        self._by_type: dict[type, list[Any]] = {}
        self._slots: dict[type, list[Any]] = {}
        """The classes that have been searched, each with the descriptors of its slots."""
        self._namespaces: dict[str, dict[str, Any]] = {}
        """The `__dict__` of each object, where a new attribute goes."""
        self.plain: PlainValues = {}
        """A copy of each plain value."""
        self.generators: dict[str, Any] = {}
        """The random generators, except for the global ones."""
        seen = set(rng.GLOBAL_IDS)
        queue = deque((name, Part(root)) for name, root in roots.items())
        while queue and len(self._parts) < (_MOST_PROBED if is_probe else _MOST_PARTS):
            path, part = queue.popleft()
            if issubclass(type(part.value), Proxy):
                part = part._replace(value=unwrapped(part.value))
            self._parts[path], value = part, part.value
            if _is_plain(value):
                self.plain[path] = value[:] if type(value) is list else value
            elif id(value) not in seen:
                seen.add(id(value))
                self._by_type.setdefault(type(value), []).append(value)
                if rng.is_generator(value):
                    self.generators[path] = value
                    continue
                with suppress(Exception):
                    queue += [(f"{path}.{name}", child) for name, child in self._children(path, part)]

    def _children(self, path: str, part: Part) -> Children:
        value = part.value
        kind = type(value)
        if not is_entered(value):
            return
        if issubclass(kind, FunctionType | MethodType | BuiltinFunctionType | partial):
            if kind is not BuiltinFunctionType:
                self._whole.add(path)
            yield from _of_callable(value)
            return
        if issubclass(kind, list | tuple | dict):
            yield from self._of_container(path, part)
        if kind.__dictoffset__:
            self._namespaces[path] = namespace = object.__getattribute__(value, "__dict__")
            if not issubclass(kind, list | tuple | dict | deque | set):
                self._whole.add(path)
            yield from ((name, Part(item, namespace, name)) for name, item in list(namespace.items()))
        yield from self._of_class(value)

    def _of_container(self, path: str, part: Part) -> Children:
        container = part.value
        # A subclass may be a data set, whose own methods read samples.
        base: Any = next(base for base in (dict, list, tuple) if isinstance(container, base))
        length = base.__len__(container)
        if base is dict:
            items = dict.items(container)
            ends = [next(iter(items)), next(reversed(items))] if length else []
        else:
            ends = [(place, base.__getitem__(container, place)) for place in (0, length - 1) if length]
        is_nested_data = part.is_item and all(type(item) in (*SCALARS, dict, list, tuple) for _, item in ends)
        if length <= (_LONGEST_NESTED if is_nested_data else _LONGEST_SEARCHED) or self._are_apart(ends):
            self._whole.add(path)
            ends = list(items if base is dict else enumerate(base.__iter__(container)))
        owner = None if base is tuple else container
        for place, (key, item) in enumerate(ends):
            yield key if type(key) in SCALARS else place, Part(item, owner, key, True)

    def _are_apart(self, ends: list[tuple[Any, Any]]) -> bool:
        """Whether a container's first and last item do not share their generators or files."""
        if self._is_probe or all(type(item) in SCALARS for _, item in ends):
            return False
        probes = [Contents({"item": item}, is_probe=True) for _, item in ends]
        first, last = (
            {*map(id, [*one.generators.values(), *one.instances(_native.Source)])} for one in probes
        )
        return first != last

    def _of_class(self, value: Any) -> Children:
        """What an object has in slots and, for the first object of a class, what that class has."""
        for kind in type(value).__mro__:
            if kind not in self._slots:
                members = {} if is_framework(kind.__module__) else dict(vars(kind))
                self._slots[kind] = [slot for slot in members.values() if type(slot) is MemberDescriptorType]
                yield from _of_members(kind, members)
            for slot in self._slots[kind]:
                with suppress(AttributeError):
                    yield slot.__name__, Part(slot.__get__(value))

    def paths_by_id(self) -> dict[int, str]:
        """For the `id` of each part, the first path that leads to it."""
        return {id(part.value): path for path, part in reversed(self._parts.items())}

    def types(self) -> list[type]:
        """The types of all parts but the plain ones."""
        return list(self._by_type)

    def instances(self, kind: type | tuple[type, ...]) -> list[Any]:
        return [value for own, values in self._by_type.items() if issubclass(own, kind) for value in values]

    def has_hugging_face_stream(self) -> bool:
        return any(map(_is_hugging_face_stream, self._by_type))

    def changes_since(self, earlier: "Contents") -> PlainValues:
        """The plain values that are new or different."""
        before = earlier.plain
        return {
            path: value
            for path, value in self.plain.items()
            if path not in before or (type(value), value) != (type(before[path]), before[path])
        }

    def replaced_since(self, earlier: "Contents") -> dict[str, Any]:
        """The objects that are new, or that stand where another one stood."""
        absent = Part(None)
        return {
            path: part.value
            for path, part in self._parts.items()
            if path not in self.plain and part.value is not earlier._parts.get(path, absent).value
        }

    def can_set(self, path: str) -> bool:
        if path in self._parts:
            return self._parts[path].owner is not None
        return path.rpartition(".")[0] in self._namespaces

    def set(self, attributes: PlainValues) -> None:
        """Puts plain values in their places. It passes over those whose place is not there."""
        for path in filter(self.can_set, attributes):
            parent, _, name = path.rpartition(".")
            part = self._parts.get(path) or Part(None, self._namespaces[parent], name)
            base: Any = dict if isinstance(part.owner, dict) else list
            base.__setitem__(part.owner, part.key, copy(attributes[path]))

    def outline(self) -> dict[str, Any]:
        """All but the plain values, in a form that shows when one of them is replaced or changed."""
        return {
            path: self._outline_of(path, part.value)
            for path, part in self._parts.items()
            if path not in self.plain and path not in self.generators
        }

    def _outline_of(self, path: str, value: Any) -> Any:
        if type(value) is FunctionType:
            return value.__code__
        return type(value) if path in self._whole else sketch(value)


def _of_callable(value: Any) -> Children:
    if isinstance(value, partial):
        yield from ((name, Part(getattr(value, name))) for name in ("func", "args", "keywords"))
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield name, Part(cell.cell_contents)
        yield "__defaults__", Part(value.__defaults__)
        yield from _globals_of(value.__globals__, names_in(value.__code__))
    elif isinstance(value, MethodType) and not rng.is_generator(value.__self__):
        # Its object may be a whole training module, so only what the method uses is followed.
        namespace, names = getattr(value.__self__, "__dict__", {}), _names_used(value)
        owner = namespace if isinstance(namespace, dict) else None
        yield from ((name, Part(namespace[name], owner, name)) for name in names if name in namespace)
        yield "__func__", Part(value.__func__)
    elif rng.is_generator(value.__self__):
        yield "__self__", Part(value.__self__)


def _names_used(method: MethodType) -> list[str]:
    """The names in a method, and in those of its object's methods that it calls."""
    names = set[str]()
    functions: list[Any] = [method.__func__]
    for function in functions:
        new = names_in(function.__code__) - names if isinstance(function, FunctionType) else frozenset()
        names |= new
        functions += [getattr(type(method.__self__), name, None) for name in new]
    return sorted(names)


@cache
def names_in(code: CodeType) -> frozenset[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(code.co_names).union(*inner)


def _globals_of(namespace: dict[str, Any], names: frozenset[str] | set[str]) -> Children:
    """The generators, transforms and helper functions among these global names."""
    for name in sorted(namespace.keys() & names):
        value = namespace[name]
        if type(value) is FunctionType:
            is_followed = value.__globals__ is namespace and not is_framework(value.__module__)
        else:
            is_followed = rng.is_generator(value) or (callable(value) and bool(type(value).__dictoffset__))
        if is_followed and not issubclass(type(value), type):
            yield f"<{name}>", Part(value)


def is_framework(module: Any) -> bool:
    return not isinstance(module, str) or package_of(module) in _FRAMEWORKS


def _of_members(kind: type, members: dict[str, Any]) -> Children:
    """A class's plain attributes and generators, and the global names that its methods use."""
    used: dict[int, tuple[dict[str, Any], set[str]]] = {}
    for name, member in members.items():
        if type(member) is FunctionType and name != "__init__":
            _, names = used.setdefault(id(member.__globals__), (member.__globals__, set()))
            names |= names_in(member.__code__)
        elif rng.is_generator(member) or (_is_plain(member) and not name.startswith("__")):
            yield f"<{kind.__name__}>{name}", Part(member)
    for namespace, names in used.values():
        yield from _globals_of(namespace, names)

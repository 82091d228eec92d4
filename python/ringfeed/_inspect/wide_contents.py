"""Looks further than `Contents` does: into all the globals and classes that the program's own code names."""

import gc
import sys
import threading
from collections.abc import Callable, Mapping
from dis import opmap
from functools import cache, cached_property
from types import FunctionType, ModuleType
from typing import Any

from .._backend import backend
from .._common.packages import package_of
from .contents import Children, Contents, Part, is_framework, names_in

_CACHED = type(cache(int))
_INSTALLED = ("/site-packages/", "/dist-packages/")


class WideContents(Contents):
    """The program's own code is whatever is not installed, and the packages of its data sets."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.names: set[str] = set()
        """Every name that the code uses, their packages, and the names of the functions that were found."""
        self.variables: list[tuple[Callable[[str], Any], str]] = []
        """Each global and class attribute that it uses, as a function that looks up a name, and the name."""
        self.namespaces: list[Mapping[str, Any]] = []
        """The attributes of its classes."""
        self._packages: set[str] = set()
        super().__init__(roots)

    def parts(self) -> dict[str, Any]:
        return {path: part.value for path, part in self._parts.items()}

    def is_whole(self, path: str) -> bool:
        """Whether every child of this part is a part too."""
        return path in self._whole

    def _is_own(self, module: Any) -> bool:
        if is_framework(module):
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return package_of(module) in self._packages or not any(part in file for part in _INSTALLED)

    def _children(self, path: str, part: Part) -> Children:
        value, kind = part.value, type(part.value)
        if issubclass(kind, backend.Dataset):
            self._packages.add(package_of(kind.__module__))
        yield from super()._children(path, part)
        if issubclass(kind, threading.local):
            yield "<local>", Part(vars(value))
        elif kind is _CACHED:
            tables = [table for table in gc.get_referents(value) if type(table) is dict]
            yield from ((f"<table {place}>", Part(table)) for place, table in enumerate(tables))
        if kind is FunctionType:
            self.names.add(value.__name__)
            if self._is_own(value.__globals__.get("__name__", "__main__")):
                yield from self._of_function(value)
        elif issubclass(kind, type):
            yield from self._of_own_class(value)
        elif not backend.is_opaque(value):
            yield "<class>", Part(kind)

    def _of_function(self, function: FunctionType) -> Children:
        namespace, names = function.__globals__, names_in(function.__code__)
        self.names |= names
        # A library may have been imported under another name, or only in part.
        self.names |= {_package_of(namespace[name]) for name in names & namespace.keys()}
        if opmap["STORE_GLOBAL"] in function.__code__.co_code[::2]:
            self.variables += [(namespace.get, name) for name in names - namespace.keys()]
        yield from self._of_namespace(namespace, names, "")
        # A module may also be imported inside the function.
        for name in sorted(names):
            module = namespace.get(name, sys.modules.get(name))
            if type(module) is ModuleType and self._is_own(module.__name__):
                yield from self._of_namespace(vars(module), names, name)

    def _of_namespace(self, namespace: Mapping[str, Any], names: Any, prefix: str) -> Children:
        for name in sorted(namespace.keys() & names):
            self.variables.append((namespace.get, name))
            yield f"<{prefix}:{name}>", Part(namespace[name])

    def _of_own_class(self, kind: type) -> Children:
        yield from ((f"<base {place}>", Part(base)) for place, base in enumerate(kind.__bases__))
        if not self._is_own(kind.__module__):
            return
        members = vars(kind)
        self.namespaces.append(members)
        for name, member in members.items():
            if (function := _function_of(member)) is not None:
                if name != "__init__":
                    yield name, Part(function)
            elif not name.startswith(("__", "_abc_")):
                yield from self._of_namespace(members, {name}, "")


def _package_of(value: Any) -> str:
    if type(value) is ModuleType:
        return package_of(value.__name__)
    return package_of(value.__module__) if isinstance(value, type | FunctionType) else ""


def _function_of(member: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member if type(member) is FunctionType else None

"""Finds which globals of a module some code uses."""

import dis
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

Namespace = dict[str, Any]


@lru_cache(4096)
def globals_in(code: CodeType) -> tuple[frozenset[str], bool]:
    """The globals that `code` and the code inside it name, and whether it assigns to any."""
    uses = [each for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    names, assigns = {use.argval for use in uses}, any(use.opname != "LOAD_GLOBAL" for use in uses)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_names, inner_assigns = globals_in(constant)
            names, assigns = names | inner_names, assigns or inner_assigns
    return frozenset(names), assigns


def names_reached(values: Iterable[Any], namespace: Namespace) -> set[str]:
    """The globals that the functions and methods of `values` name, also through those that they call."""
    names, seen, waiting = set[str](), set[int](), list(values)
    # The list grows on the way, and keeps each address in use.
    for value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        waiting += _code_of(value, namespace)
        if type(value) is FunctionType and value.__globals__ is namespace:
            own, _ = globals_in(value.__code__)
            names |= own
            waiting += [namespace[name] for name in own if name in namespace]
    return names


def _code_of(value: Any, namespace: Namespace) -> Iterator[Any]:
    kind = type(value)
    if kind is FunctionType:
        yield vars(value).get("__wrapped__")
    elif kind is property:
        yield from (value.fget, value.fset)
    elif kind in (staticmethod, classmethod):
        yield value.__func__
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif not issubclass(kind, type):
        yield kind
    elif value.__module__ == namespace.get("__name__"):
        yield from (*vars(value).values(), *value.__bases__)

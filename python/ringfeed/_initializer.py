"""Lets a function that is sent by value see the globals that a pool's initializer has set in the worker.

Such a function brings a copy of its globals from the program, where the initializer never ran.
"""

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

_COMPARED_ITEMS = 1000
"""A dict, list or set with more items counts as changed only if its length has."""

_Contents = tuple[int, list[Any]]

_initialized: dict[str, tuple[dict[str, Any], list[str]]] = {}
"""By the name of the initializer's module: its globals, and the names that the initializer set or filled."""


def initialize(initializer: Callable[[], object]) -> None:
    """Runs `initializer`, and notes what it does to the globals of its own module."""
    function = inspect.unwrap(getattr(initializer, "func", initializer))
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    # In a spawned process, the main module has only a copy of its functions' globals.
    namespace = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    before = {name: _contents(value) for name, value in list(namespace.items())}
    initializer()
    changed = [name for name, value in list(namespace.items()) if not _is_same(value, before.get(name))]
    module_name = namespace.get("__name__", "")
    _initialized["__main__" if module_name == "__mp_main__" else module_name] = namespace, changed


def _contents(value: Any) -> _Contents:
    """The length of `value`, and `value` itself followed by its items."""
    if not issubclass(type(value), dict | list | set):
        return 0, [value]
    if len(value) > _COMPARED_ITEMS:
        return len(value), [value]
    return len(value), [value, *(value.values() if isinstance(value, dict) else value)]


def _is_same(value: Any, before: _Contents | None) -> bool:
    length, objects = _contents(value)
    if before is None or length != before[0]:
        return False
    return all(new is old for new, old in zip(objects, before[1], strict=False))


def set_state(original: Callable[[FunctionType, Any], None], function: FunctionType, state: Any) -> None:
    """Finishes unpickling `function` with cloudpickle's `original`, and adds the initializer's globals."""
    original(function, state)
    namespace, names = _initialized.get(function.__globals__.get("__name__", ""), ({}, []))
    function.__globals__.update((name, namespace[name]) for name in names if name in namespace)

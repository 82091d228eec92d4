"""Lets a function that is sent by value see the globals that a pool's initializer has set in the worker.

Such a function brings a copy of its globals from the program, where the initializer never ran.
"""

import inspect
import sys
import zlib
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from .._common.used_globals import names_reached

_initialized: dict[str, tuple[dict[str, Any], list[str]]] = {}
"""The globals of the initializer's module, and the names that it set or changed, by the module's name."""


def initialize(initializer: Callable[[], object]) -> None:
    """Runs `initializer`, and notes what it does to the globals of its own module."""
    function = inspect.unwrap(getattr(initializer, "func", initializer))
    module = sys.modules.get(getattr(function, "__module__", None) or "__main__")
    # In a spawned process, the main module has only a copy of its functions' globals.
    namespace = getattr(function, "__globals__", None) or getattr(module, "__dict__", {})
    given = [function, *getattr(initializer, "args", ()), getattr(function, "__self__", None)]
    before, named, addresses = namespace.copy(), names_reached(given, namespace), set(map(id, given))
    # What it only reads is still the program's to change for later jobs.
    states = {
        name: _state(value) for name, value in before.items() if name in named or id(value) in addresses
    }
    initializer()
    changed = [
        name
        for name, value in list(namespace.items())
        if name not in before
        or value is not before[name]
        or (name in states and _state(value) != states[name])
    ]
    module_name = namespace.get("__name__", "")
    _initialized["__main__" if module_name == "__mp_main__" else module_name] = namespace, changed


class _Checksum:
    """A file that keeps only a checksum of what is written to it."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data.raw() if hasattr(data, "raw") else data, self.value)


def _state(value: Any) -> object:
    """Is equal for as long as nothing in `value` changes. It never is if `value` cannot be pickled."""
    if issubclass(type(value), FunctionType | ModuleType | type):
        return None
    checksum = _Checksum()
    try:
        cloudpickle.dump(value, checksum, 5)
    except Exception:
        return object()
    return checksum.value


def set_state(original: Callable[[FunctionType, Any], None], function: FunctionType, state: Any) -> None:
    """Finishes unpickling `function` with cloudpickle's `original`, and adds the initializer's globals."""
    original(function, state)
    namespace, names = _initialized.get(function.__globals__.get("__name__", ""), ({}, []))
    function.__globals__.update((name, namespace[name]) for name in names if name in namespace)

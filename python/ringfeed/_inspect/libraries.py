"""Tells other libraries' own classes and functions from changed ones. No library is imported for that."""

import sys
from collections.abc import Iterable
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from .._common.packages import package_of

VERSION_1, VERSION_2 = "torchvision.transforms", "torchvision.transforms.v2"
_LIBRARIES = frozenset(["PIL", "datasets", "timm", "torch", "torchvision"])

HOOKED: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""For each of ringfeed's hooks, the function whose place it has taken."""


def exported(module: str, path: str) -> Any:
    """What `path`, such as `MNIST.__getitem__`, names in `module`. It is None unless that is imported."""
    name, _, member = path.partition(".")
    value = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return getattr(value, member, None) if member and value is not None else value


def is_original(function: Any) -> bool:
    """Whether a library wrote `function`. A wrapper can take on a function's name, but not its globals."""
    if type(function) is not FunctionType:
        return False
    if function in HOOKED:
        return is_original(HOOKED[function])
    return package_of(function.__globals__.get("__name__")) in _LIBRARIES


def has_original_methods(value: Any, names: Iterable[str]) -> bool:
    """Whether each of these methods that `value` has is a library's."""
    kind, own = type(value), getattr(value, "__dict__", ())
    return not any(
        name in own or (hasattr(kind, name) and not is_original(getattr(kind, name))) for name in names
    )

"""Finds environments that are made of the same objects, as those of `[lambda: env] * 4` are."""

import gc
import os
from collections.abc import Iterable, Iterator
from typing import Any

EnvParts = set[tuple[int, int]]
"""Objects, each as its process and its address."""


def _attributes(env: Any) -> Iterator[Any]:
    """Asking for `__dict__` would make every later use of an attribute slower."""
    for value in gc.get_referents(env):
        # An object that has a `__dict__` already refers only to that.
        yield from list(value.values()) if type(value) is dict else [value]


def _held_by(env: Any) -> Iterator[Any]:
    for value in _attributes(env):
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        # A long list of data has few types.
        kinds = {kind for kind in set(map(type, items)) if hasattr(kind, "step") and hasattr(kind, "reset")}
        if kinds:
            yield from (item for item in items if type(item) in kinds)


def parts_of(env: Any) -> EnvParts:
    """The environment, and all that it wraps or holds which has `reset` and `step` too."""
    found, waiting = set[int](), [env]
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found.add(id(part))
            waiting += _held_by(part)
    return {(os.getpid(), address) for address in found}


def overlap(envs: Iterable[EnvParts]) -> bool:
    """Whether any two have a part in common."""
    seen: EnvParts = set()
    for parts in envs:
        if not seen.isdisjoint(parts):
            return True
        seen |= parts
    return False

"""Gives public classes the names under which they are documented."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def public(kind: _Class) -> _Class:
    """Makes pickles, tracebacks and `help()` say `ringfeed.X`, whichever private module defines `X`."""
    kind.__module__ = "ringfeed"
    return kind

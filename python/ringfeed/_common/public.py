"""Gives public classes and functions the names under which they are documented."""

from collections.abc import Callable
from typing import Any, TypeVar

_Named = TypeVar("_Named", bound=Callable[..., Any])


def public(named: _Named) -> _Named:
    """Makes pickles, tracebacks and `help()` say `ringfeed.X`, whichever private module defines `X`."""
    named.__module__ = "ringfeed"
    return named

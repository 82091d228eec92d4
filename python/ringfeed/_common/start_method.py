"""How workers start, unless their loader, pool or environments say: by a fork, or as the program has chosen.

Python's default is `forkserver` from 3.14 on, and anything that makes a lock, such as a progress bar, fixes
the default as if it had been chosen. So the default is replaced by a copy, which no choice by name can give.
"""

import copy
from multiprocessing import context
from typing import Any

_settings: Any = context._default_context
_unchosen = _settings._default_context = copy.copy(_settings._default_context)


def start_method(given: Any = None) -> str:
    """The method of the `given` context, or else the program's."""
    chosen = given or _settings
    if getattr(chosen, "_actual_context", None) is _unchosen:
        return "fork"
    return chosen.get_start_method(allow_none=True) or "fork"

"""Files that lie in memory and have no path."""

import ctypes
import os

# Conda builds Python against a C library so old that its `os` has no `memfd_create`.
_memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """The descriptor of a new, empty file. `name` only shows in /proc."""
    descriptor: int = _memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor

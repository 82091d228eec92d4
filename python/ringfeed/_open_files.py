"""Files that are open for reading and writing, and look like logs.

Workers share the offset of such a file, so that they do not overwrite each other. A worker that seeks in one
shows that it is no log, and gets its own offset then. All other readable files have theirs from the start.
"""

import gc
import io
import os
import weakref
from contextlib import suppress

from ._native import readable_logs, take_own_offset

# Finding a descriptor's file object means looking at every object, so what was found is remembered.
_found: list[weakref.ref[io.FileIO]] = []
_looked_for = set[tuple[int, int, int]]()


def possible_logs() -> list[io.FileIO]:
    """The file objects of this process whose offset a worker would share although it could read them."""
    numbers = set(readable_logs())
    missing = set()
    for number in numbers - {file.fileno() for file in _still_open()}:
        with suppress(OSError):
            stat = os.fstat(number)
            missing.add((number, stat.st_ino, stat.st_ctime_ns))
    if not missing <= _looked_for:
        _found[:] = [weakref.ref(thing) for thing in gc.get_objects() if type(thing) is io.FileIO]
    _looked_for.clear()
    _looked_for.update(missing)
    return [file for file in _still_open() if file.fileno() in numbers]


def _still_open() -> list[io.FileIO]:
    return [file for reference in _found if (file := reference()) and not file.closed]


def part_at_first_seek(file: io.FileIO) -> None:
    """In a worker. The buffered and text files on top of `file` call its `seek` too."""

    def seek(offset: int, whence: int = os.SEEK_SET, /) -> int:
        # Writers use the others to flush, and to find the end.
        if whence == os.SEEK_SET or (whence == os.SEEK_END and offset):
            take_own_offset(file.fileno())
            vars(file).pop("seek", None)
        return io.FileIO.seek(file, offset, whence)

    vars(file)["seek"] = seek

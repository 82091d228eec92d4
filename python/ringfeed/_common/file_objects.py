"""Finds the file objects of descriptors, and remembers them, since that can mean looking at every object."""

import gc
import io
import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

# Python itself freezes a few hundred objects.
_FROZEN_BY_PYTHON = 1000
_found: list[weakref.ref[Any]] = []
# The descriptors for which a look at every object has found none, such as a C library's.
_bare = set[tuple[int, int, int]]()


def descriptor_of(file: Any) -> int:
    """The file's descriptor, or -1 if it has none."""
    try:
        return int(file.fileno())
    except (OSError, ValueError, AttributeError):
        return -1


def file_objects(numbers: set[int]) -> list[Any]:
    """The raw files of the descriptors, and the writable files on top of those."""
    if _found and _missing(numbers):
        # A file that was opened since the last search is most likely among the young objects.
        _search(gc.get_objects(0) + gc.get_objects(1))
    if _missing(numbers) - _bare:
        _search(gc.get_objects())
    if _missing(numbers) - _bare and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        gc.unfreeze()
        _search(gc.get_objects())
        gc.freeze()
    _bare.clear()
    _bare.update(_missing(numbers))
    return [file for file in _known() if descriptor_of(file) in numbers]


def _known() -> list[Any]:
    return [file for reference in _found if (file := reference()) is not None]


def _missing(numbers: set[int]) -> set[tuple[int, int, int]]:
    """The number, device and inode of each of these descriptors that has no known file object."""
    missing = set()
    for number in numbers - {descriptor_of(file) for file in _known() if isinstance(file, io.FileIO)}:
        with suppress(OSError):
            stat = os.fstat(number)
            missing.add((number, stat.st_dev, stat.st_ino))
    return missing


def _search(things: list[Any]) -> None:
    kinds = {io.FileIO, *io.FileIO.__subclasses__(), io.BufferedRandom, io.BufferedWriter, io.TextIOWrapper}
    kinds.add(tempfile._TemporaryFileWrapper)
    files = _known() + [thing for thing in things if type(thing) in kinds]
    _found[:] = map(weakref.ref, {id(file): file for file in files}.values())

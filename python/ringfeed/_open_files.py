"""Files that are open for reading and writing, and are at their ends when the workers start.

Workers share the offset of such a file, so that they and the trainer can write to it in turn. A worker that
seeks gets its own offset, and shares again when it writes after a seek to the end. In all other readable
files, a worker has its own offset from the start.
"""

import gc
import io
import os
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from ._native import readable_logs, take_own_offset

# Python itself freezes a few hundred objects.
_FROZEN_BY_PYTHON = 1000
# Finding a descriptor's file objects means looking at every object, so what was found is remembered.
_found: list[weakref.ref[Any]] = []
_looked_for = set[tuple[int, int, int]]()


class SharedFiles:
    """Made in the trainer, just before the fork."""

    def __init__(self) -> None:
        self._numbers = set(readable_logs())
        self._files = _file_objects(self._numbers) if self._numbers else []
        # Otherwise each worker would write what is buffered again.
        for file in self._files:
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()
        if self._files:
            # A file whose reader had read ahead is no longer at its end.
            self._numbers &= set(readable_logs())

    def follow_seeks(self) -> None:
        """In a worker."""
        offsets = {}
        for number in self._numbers:
            with suppress(OSError):
                offsets[number] = _Offset(number)
        if offsets:
            _follow_os(offsets)
        for file in self._files:
            if isinstance(file, io.FileIO) and (offset := offsets.get(_number(file))):
                _follow_file(file, offset)
            elif isinstance(file, tempfile._TemporaryFileWrapper):
                # It keeps the methods that the trainer has used.
                for name in ("seek", "write", "fileno"):
                    vars(file).pop(name, None)


def _number(file: Any) -> int:
    try:
        return int(file.fileno())
    except (OSError, ValueError, AttributeError):
        return -1


def _known(numbers: set[int]) -> list[Any]:
    return [file for reference in _found if (file := reference()) is not None and _number(file) in numbers]


def _file_objects(numbers: set[int]) -> list[Any]:
    missing = set()
    for number in numbers - set(map(_number, _known(numbers))):
        with suppress(OSError):
            stat = os.fstat(number)
            missing.add((number, stat.st_ino, stat.st_ctime_ns))
    if not missing <= _looked_for:
        _search()
        if numbers - set(map(_number, _known(numbers))) and gc.get_freeze_count() > _FROZEN_BY_PYTHON:
            gc.unfreeze()
            _search()
            gc.freeze()
    _looked_for.clear()
    _looked_for.update(missing)
    return _known(numbers)


def _search() -> None:
    kinds = {io.FileIO, *io.FileIO.__subclasses__(), io.BufferedRandom, io.BufferedWriter, io.TextIOWrapper}
    kinds.add(tempfile._TemporaryFileWrapper)
    known = {id(file): file for reference in _found if (file := reference()) is not None}
    known |= {id(thing): thing for thing in gc.get_objects() if type(thing) in kinds}
    _found[:] = map(weakref.ref, known.values())


class _Offset:
    """Switches one of a worker's descriptors between the shared offset and one of its own."""

    def __init__(self, number: int) -> None:
        self._number, self._stat = number, os.fstat(number)
        # The shared descriptor, while the worker has its own.
        self._shared: int | None = None
        self._has_sought_end = False
        # The file's size when the shared descriptor was first asked for, since the last seek.
        self._size_when_lent: int | None = None

    def _size(self) -> int | None:
        """None if the number has come to mean another file."""
        stat = os.fstat(self._number)
        return stat.st_size if os.path.samestat(stat, self._stat) else None

    def before_seek(self, offset: int, whence: int) -> None:
        if (offset, whence) == (0, os.SEEK_CUR):
            return
        self._has_sought_end = (offset, whence) == (0, os.SEEK_END)
        lent, self._size_when_lent = self._size_when_lent, None
        if self._shared is not None or (size := self._size()) is None:
            return
        # NumPy writes through a copy of the descriptor, and then seeks past what it has written.
        if whence == os.SEEK_SET and lent is not None and lent < offset == size:
            return
        self._shared = os.dup(self._number)
        take_own_offset(self._number)

    def before_write(self) -> None:
        if self._has_sought_end and self._shared is not None and self._size() is not None:
            os.dup2(self._shared, self._number, os.get_inheritable(self._number))
            os.close(self._shared)
            self._shared = None
            _lseek(self._number, 0, os.SEEK_END)

    def before_lending(self) -> None:
        self.before_write()
        if self._shared is None and self._size_when_lent is None:
            self._size_when_lent = self._size()


_lseek = os.lseek


def _follow_file(file: io.FileIO, offset: _Offset) -> None:
    """The buffered and text files on top of `file` call these methods too."""
    plain_seek, plain_write, plain_fileno = file.seek, file.write, file.fileno

    def seek(position: int, whence: int = os.SEEK_SET, /) -> int:
        if not file.closed:
            offset.before_seek(position, whence)
        return plain_seek(position, whence)

    def write(data: Any, /) -> int:
        if not file.closed:
            offset.before_write()
        return plain_write(data)

    def fileno() -> int:
        number = plain_fileno()
        offset.before_lending()
        return number

    vars(file).update(seek=seek, write=write, fileno=fileno)


def _follow_os(offsets: dict[int, _Offset]) -> None:
    plain_lseek, plain_write = os.lseek, os.write

    def lseek(fd: int, position: int, whence: int, /) -> int:
        if fd in offsets:
            offsets[fd].before_seek(position, whence)
        return plain_lseek(fd, position, whence)

    def write(fd: int, data: Any, /) -> int:
        if fd in offsets:
            offsets[fd].before_write()
        return plain_write(fd, data)

    os.lseek, os.write = lseek, write

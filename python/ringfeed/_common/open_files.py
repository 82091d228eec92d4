"""Readable files whose offset the workers start by sharing: writable ones, locked ones and forbidden ones.

The workers and the trainer can thus write to such a file in turn. A worker that reads or seeks gets its own
offset, and shares again when it writes where it has found the end. In all other readable files, a worker has
its own offset from the start.
"""

import builtins
import fcntl
import io
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from .._native import has_record_lock, shared_offsets, take_own_offset
from .file_objects import descriptor_of, file_objects

_lseek, _dup = os.lseek, os.dup
# The shared memory of ringfeed, torch and multiprocessing is only ever mapped, so it has no file objects.
_SHARED_MEMORY = (
    "/memfd:ringfeed-",
    *(f"/dev/shm/{name}" for name in ("ringfeed.", "torch_", "pym-", "psm_")),
)


class SharedFiles:
    """The files whose offset the workers will share. It is made in the trainer, just before the fork."""

    def __init__(self, workers: int) -> None:
        numbers = set(filter(is_users, shared_offsets()))
        self._files = file_objects(numbers) if numbers else []
        # Otherwise each worker would write what is buffered again.
        for file in self._files:
            with suppress(OSError, ValueError, RuntimeError):
                file.flush()
        self._offsets = {}
        for number in numbers:
            with suppress(OSError):
                self._offsets[number] = _Offset(number, is_alone=workers == 1)

    def follow(self) -> None:
        """Makes this worker's reads, writes and seeks on those files go through their `_Offset`."""
        if self._offsets:
            _follow_functions(self._offsets)
        for file in self._files:
            if isinstance(file, io.FileIO) and (offset := self._offsets.get(descriptor_of(file))):
                _follow_file(file, offset)
            elif isinstance(file, tempfile._TemporaryFileWrapper):
                # It keeps the methods that the trainer has used.
                for name in _STEPS:
                    vars(file).pop(name, None)


def is_users(number: int) -> bool:
    """Whether this descriptor is open, and is not a library's shared memory."""
    try:
        return not os.readlink(f"/proc/self/fd/{number}").startswith(_SHARED_MEMORY)
    except OSError:
        return False


def _tell(number: int) -> int:
    return _lseek(number, 0, os.SEEK_CUR)


class _Offset:
    """Switches one of a worker's descriptors between the shared offset and one of its own."""

    def __init__(self, number: int, is_alone: bool) -> None:
        self._number, self._stat, self._is_alone = number, os.fstat(number), is_alone
        # A copy of the shared descriptor, while the worker has its own.
        self._copy: int | None = None
        # Whether the worker's own offset is where it has found the end.
        self._is_at_end = False
        # Where its own would start. None is wherever the writers have got to.
        position = _tell(number)
        self._start = position if position < self._stat.st_size else None
        # Whether the shared descriptor has been copied since the last seek.
        self._was_copied = False

    def _size(self) -> int | None:
        """The file's size, or None if the descriptor no longer means this file."""
        try:
            stat = os.fstat(self._number)
        except OSError:
            return None
        return stat.st_size if os.path.samestat(stat, self._stat) else None

    def shared(self) -> int:
        return self._number if self._copy is None or self._size() is None else self._copy

    def _leave(self) -> None:
        if self._copy is not None or self._size() is None or has_record_lock(self._number):
            return
        copy = _dup(self._number)
        try:
            take_own_offset(self._number)
        except OSError:
            os.close(copy)
            if self._is_alone:
                return
            raise
        self._copy = copy
        if self._start is not None:
            _lseek(self._number, self._start, os.SEEK_SET)

    def _rejoin(self, start: int | None) -> None:
        if self._copy is not None and not has_record_lock(self._number):
            os.dup2(self._copy, self._number, os.get_inheritable(self._number))
            os.close(self._copy)
            self._copy = None
        self._start = start

    def seek(self, plain: Callable[..., int], position: int, whence: int = os.SEEK_SET) -> int:
        if (position, whence) == (0, os.SEEK_CUR) or (size := self._size()) is None:
            return plain(position, whence)
        was_copied, self._was_copied = self._was_copied, False
        self._is_at_end = (position, whence) == (0, os.SEEK_END)
        writers = _tell(self.shared())
        # A worker may return to where the writers are. NumPy seeks past what it has written through a copy.
        if whence == os.SEEK_SET and (position == writers == size or (was_copied and position > writers)):
            self._rejoin(position)
        else:
            self._leave()
        return plain(position, whence)

    def read(self, plain: Callable[..., Any], *arguments: Any) -> Any:
        self._leave()
        return self.look_for_end(plain, *arguments)

    def look_for_end(self, plain: Callable[..., Any], *arguments: Any) -> Any:
        size = self._size()
        result = plain(*arguments)
        if size is not None:
            # Other workers may have added to the file meanwhile, and this call may have cut it short.
            self._is_at_end = _tell(self._number) >= min(size, self._size() or 0)
        return result

    def write(self, plain: Callable[..., Any], *arguments: Any) -> Any:
        self._start = None
        if self._copy is None or not self._is_at_end or self._size() is None:
            return plain(*arguments)
        if _tell(self._copy) != self._size():
            _lseek(self._copy, 0, os.SEEK_END)
        self._rejoin(None)
        if self._copy is None:
            return plain(*arguments)
        # A record lock keeps the descriptors apart, and the other writers away.
        _lseek(self._number, 0, os.SEEK_END)
        result = plain(*arguments)
        _lseek(self._copy, 0, os.SEEK_END)
        return result

    def lend(self, plain: Callable[[], int]) -> int:
        """Stands for `fileno`. Whoever asks for the descriptor may write to it unseen."""
        if self._copy is not None and self._is_at_end and _tell(self._copy) == self._size():
            self._rejoin(_tell(self._number))
        return plain()

    def duplicate(self, plain: Callable[[], int]) -> int:
        self._was_copied = self._copy is None
        return plain()


# What takes the place of each method of a raw file. Buffered and text files call these too.
_STEPS = dict[str, Callable[..., Any]](
    seek=_Offset.seek,
    read=_Offset.read,
    readall=_Offset.read,
    readinto=_Offset.read,
    truncate=_Offset.look_for_end,
    write=_Offset.write,
    fileno=_Offset.lend,
)


def _follow_file(file: io.FileIO, offset: _Offset) -> None:
    for name, step in _STEPS.items():
        if name != "fileno" or file.writable():
            vars(file)[name] = partial(step, offset, getattr(file, name))


def _follow_functions(offsets: dict[int, _Offset]) -> None:
    plain_open, plain_flock = io.open, fcntl.flock

    def following(plain: Callable[..., Any], step: Callable[..., Any]) -> Callable[..., Any]:
        def function(number: int, /, *arguments: Any) -> Any:
            if offset := offsets.get(number):
                return step(offset, partial(plain, number), *arguments)
            return plain(number, *arguments)

        return function

    def open_file(file: Any, *arguments: Any, **options: Any) -> Any:
        opened = plain_open(file, *arguments, **options)
        if isinstance(file, int) and file in offsets:
            buffered = getattr(opened, "buffer", opened)
            _follow_file(getattr(buffered, "raw", buffered), offsets[file])
        return opened

    def flock(file: Any, operation: int, /) -> None:
        offset = offsets.get(file if isinstance(file, int) else descriptor_of(file))
        plain_flock(offset.shared() if offset else file, operation)

    for module, name, function in [
        (os, "lseek", following(os.lseek, _Offset.seek)),
        (os, "read", following(os.read, _Offset.read)),
        (os, "readv", following(os.readv, _Offset.read)),
        (os, "write", following(os.write, _Offset.write)),
        (os, "writev", following(os.writev, _Offset.write)),
        (os, "dup", following(os.dup, _Offset.duplicate)),
        (fcntl, "flock", flock),
        (io, "open", open_file),
    ]:
        # Like a built-in function, a static method is not bound when a class has it as an attribute.
        setattr(module, name, staticmethod(wraps(getattr(module, name))(function)))
    if builtins.open is plain_open:
        builtins.open = io.open

"""What a batch is made from besides the data set's own memory: shared memory, other processes and files.

A batch that is made ahead of its epoch is right only if none of those changes before the epoch begins.
"""

import ctypes
import fcntl
import io
import mmap
import os
import socket
import stat
import sys
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._backend import backend
from .._common.open_files import is_users
from .._common.packages import package_of
from .._native import record_opened_files
from .wide_contents import WideContents

# A file's times come from a clock that may be this many nanoseconds behind.
_CLOCK_TICK = 20_000_000
# Buffered reading may go over a part of a file more than once.
_REREAD_BYTES = 2 * io.DEFAULT_BUFFER_SIZE
# The objects of these packages read from files that they keep open.
_KEEP_FILES_OPEN = {"h5py", "lmdb", "pyarrow", "ringfeed", "sqlite3"}
# These functions open files in compiled code, and may map them, which no count of bytes would show.
_HIDDEN_READS = {
    *("read_file", "read_image", "decode_image", "imread"),
    *("from_file", "load_file", "safe_open", "memory_map"),
}
_LISTINGS = {"os.listdir", "os.scandir"}
_CONTACTS = {
    *("socket.connect", "socket.sendto", "sqlite3.connect"),
    *("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"),
}
# These of `os` tell whether a file is there, and raise no audit event.
_PROBES = ("stat", "lstat", "access")
_FOREIGN_MEMORY = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, socket.socket)

Stamps = dict[str, tuple[int, int, int] | None]
"""By a file's path: its inode, its size and the time of its last change, or None if there is no such file."""


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def are_unchanged(stamps: Stamps, unsure: set[int]) -> bool:
    """Whether the files are as they were. Those with the `unsure` inodes may have changed unseen."""
    return all(_stamp(path) == stamp and not (stamp and stamp[0] in unsure) for path, stamp in stamps.items())


class _Mapping(NamedTuple):
    start: int
    end: int
    is_written: bool
    inode: int
    path: str


def _mappings() -> list[_Mapping]:
    """The process's mappings of files and of shared memory."""
    found = []
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        bounds, access, _, _, inode, *path = line.split(maxsplit=5)
        if inode != "0":
            start, end = bounds.split("-")
            found.append(
                _Mapping(
                    int(start, 16), int(end, 16), access[1] + access[3] == "ws", int(inode), "".join(path)
                )
            )
    return found


def inodes_written_in_memory() -> set[int]:
    """The files that this process can write to through a mapping, which need not change their times."""
    return {one.inode for one in _mappings() if one.is_written}


def _packages(contents: WideContents) -> set[str]:
    return {package_of(kind.__module__) for kind in contents.types()}


def mapped_files(contents: WideContents) -> list[str] | None:
    """The files that the data set's arrays lie in, or None if what it reads can change unseen."""
    # A reader that is named and not held is opened for each sample.
    if contents.names & (_HIDDEN_READS | (_KEEP_FILES_OPEN - {"ringfeed"} - _packages(contents))):
        return None
    if any(part is getattr(os, name) for part in contents.instances(type(os.stat)) for name in _PROBES):
        return None
    if "multiprocessing" in _packages(contents) or any(
        issubclass(kind, _FOREIGN_MEMORY) for kind in contents.types()
    ):
        return None
    buffers = contents.instances(mmap.mmap) + contents.instances(memoryview)
    try:
        arrays = contents.instances(np.ndarray) + [np.asarray(memoryview(buffer)) for buffer in buffers]
        addresses = [array.ctypes.data for array in arrays] + backend.tensor_addresses(contents.instances)
    except Exception:
        return None
    mappings = _mappings() if addresses else []
    used = [one for one in mappings if any(one.start <= address < one.end for address in addresses)]
    written = {one.inode for one in mappings if one.is_written}
    return None if any(one.inode in written for one in used) else [one.path for one in used]


def open_files() -> list[str]:
    """The regular files that the program has open for reading."""
    paths = []
    for number in filter(is_users, map(int, os.listdir("/proc/self/fd"))):
        with suppress(OSError):
            found, flags = os.fstat(number), fcntl.fcntl(number, fcntl.F_GETFL)
            if stat.S_ISREG(found.st_mode) and found.st_nlink and flags & os.O_ACCMODE != os.O_WRONLY:
                paths.append(os.readlink(f"/proc/self/fd/{number}"))
    return paths


def _bytes_read() -> tuple[int, int]:
    """What this process has read from files and pipes, before and after this look."""
    text = Path("/proc/self/io").read_text()
    return (count := int(text.split()[1])), count + len(text)


class _FileReads:
    """Records the files that one batch after another is read from."""

    def __init__(self) -> None:
        self._opened: list[Any] | None = None
        self._probed: list[Any] = []
        self._probes = {name: getattr(os, name) for name in _PROBES}
        self._has_contacts, self._started, self._read = False, 0, 0
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._opened is None:
            return
        if event in _LISTINGS or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY):
            self._opened.append(arguments[0])
        elif event in _CONTACTS:
            self._has_contacts = True

    def _probe(self, name: str, path: Any, *arguments: Any, **options: Any) -> Any:
        self._probed.append(path)
        return self._probes[name](path, *arguments, **options)

    def start(self) -> bool:
        """Returns false if the system does not say how much a process reads."""
        self._opened = None
        try:
            self._read = _bytes_read()[1]
        except OSError:
            return False
        self._opened, self._has_contacts, self._started = [], False, time.time_ns()
        self._probed = []
        vars(os).update({name: partial(self._probe, name) for name in _PROBES})
        record_opened_files(True)
        return True

    def finish(self, contents: WideContents, mapped: list[str]) -> Stamps | None:
        """The files that were read since `start`, or None if more was read than they can account for."""
        vars(os).update(self._probes)
        opened, self._opened = [*(self._opened or ()), *record_opened_files(False)], None
        read = _bytes_read()[0] - self._read
        paths = [os.path.abspath(os.fsdecode(path or ".")) for path in opened if not isinstance(path, int)]
        probed = [os.path.abspath(os.fsdecode(path)) for path in self._probed if not isinstance(path, int)]
        held = open_files() if _KEEP_FILES_OPEN & _packages(contents) else []
        stamps = {path: _stamp(path) for path in {*paths, *probed, *held, *mapped}}
        sizes = {path: stamp[1] + min(stamp[1], _REREAD_BYTES) for path, stamp in stamps.items() if stamp}
        # A reader may go over its file several times in one batch.
        if self._has_contacts or read > sum(sizes.get(path, 0) for path in paths + 4 * held):
            return None
        # A file that has changed since the start may have been read before or after that.
        is_recent = {
            path for path, stamp in stamps.items() if stamp and stamp[2] > self._started - _CLOCK_TICK
        }
        return stamps | dict.fromkeys(is_recent, (0, 0, 0))


file_reads = cache(_FileReads)
"""The process's one recorder, since an audit hook cannot be removed."""

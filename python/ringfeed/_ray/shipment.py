"""A loader's data set on its way to the nodes."""

import mmap
import os
import pickle
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import ray

from .._backend import backend
from .._common.failure import Pickled
from .._common.pickling import loads
from .._inspect.digest import digest
from .._loader.config import LoaderConfig
from .._pool.packer import Packer
from .reservations import connection


class _DatasetPacker(Packer):
    """Sends an array that is mapped from a file as that file's name, and notes the shared tensors."""

    def __init__(self) -> None:
        super().__init__(None)
        self.shared_tensors: list[Any] = []
        self.mapped_files: list[tuple[int, int]] = []
        """The inode and the time of each, which tell a file from one that has replaced it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and (reduced := _reduce_mapped(value)):
            _, (_, (path, *_), _) = reduced
            with suppress(OSError):
                status = os.stat(path)
                self.mapped_files.append((status.st_ino, status.st_mtime_ns))
            return reduced
        if backend.TENSOR and isinstance(value, backend.TENSOR) and backend.is_shared(value):
            self.shared_tensors.append(value)
        return super().reducer_override(value)


def _reduce_mapped(array: Any) -> Any:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # A private mapping may differ from its file.
    if not (
        type(whole) is np.memmap
        and isinstance(whole.base, mmap.mmap)
        and whole.filename
        and whole.mode != "c"
    ):
        return None
    if type(array) not in (np.ndarray, np.memmap):
        return None
    file = str(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    layout = array.shape, array.dtype, array.ctypes.data - whole.ctypes.data, array.strides
    return _mapped, (type(array), file, layout)


def _mapped(kind: type, file: tuple[Any, ...], layout: tuple[Any, ...]) -> Any:
    (path, mode, offset, size), (shape, dtype, start, strides) = file, layout
    # Opening it to read comes first, since NumPy would lengthen a short file that it may write to.
    whole = np.memmap(path, np.uint8, "r", offset, size)
    whole = whole if mode == "r" else np.memmap(path, np.uint8, mode, offset, size)
    return np.ndarray(shape, dtype, whole, start, strides).view(kind)


def fetched(reference: Any) -> Pickled:
    data, arrays = ray.get(reference)
    # The object store's memory cannot be written to.
    return data, [array.copy() for array in arrays]


class _Stored(NamedTuple):
    """A pickle in Ray's object store."""

    digest: int
    reference: Any


class Shipment:
    """A loader's configuration in Ray's object store, where it stays for as long as this does."""

    def __init__(self, stored: _Stored, packer: _DatasetPacker) -> None:
        # The packer keeps the classes alive whose instances may come back in batches.
        self.stored, self._packer = stored, packer
        self._shared = digest(packer.shared_tensors)

    def is_current(self) -> bool:
        """Whether the shared tensors are unchanged. Local workers would see a change at once."""
        return digest(self._packer.shared_tensors) == self._shared

    def pickled(self, value: Any) -> bytes:
        """A plain pickle of `value`, which may be of a class that the nodes cannot import."""
        return pickle.dumps(_Packed(self._packer.pack(value)))


class _Packed:
    def __init__(self, packed: Any) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, self._packed


def ship(config: LoaderConfig, last: Shipment | None) -> Shipment:
    """Puts `config` into the object store, unless it is the same as in the loader's `last` shipment.

    Another loader's does not count: unpickling may read files, which may have changed since.
    """
    packer = _DatasetPacker()
    try:
        packed = packer.pack(config)
    except Exception as cause:
        parts = {
            "data set": config.dataset,
            "collate_fn": config.collate_fn,
            "worker_init_fn": config.worker_init_fn,
        }
        culprit = next((name for name, part in parts.items() if not packer.can_pack(part)), "data set")
        raise pickle.PicklingError(
            f'engine="ray" sends the {culprit} to other machines, and it cannot be pickled: {cause}; '
            "open files and connections in the worker, and keep no lock or shared value"
        ) from cause
    own = digest((connection(), packed, packer.mapped_files))
    stored = last.stored if last and last.stored.digest == own else _Stored(own, ray.put(packed))
    return Shipment(stored, packer)

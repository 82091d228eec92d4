"""Hashes of samples and indices, by which a replay is compared with what was delivered."""

import ctypes
import os
from collections.abc import Mapping, MutableSequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from .._backend import backend
from .._native import Digester


def _simplify(value: Any, depth: int) -> Any:
    """Containers, arrays and numbers that stand for `value`, which lies inside `depth` unknown objects."""
    kind = type(value)
    try:
        if isinstance(value, np.generic) and value.dtype.kind in "biu":
            return int(value)
        if isinstance(value, np.ndarray | np.generic):
            return _of_array(np.asarray(value))
        if backend.TENSOR and isinstance(value, backend.TENSOR):
            return backend.dense_tensors(value)
        if isinstance(value, int):
            return hex(value)
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, MutableSequence | ctypes.Array):
            return list(value)
        if isinstance(value, ctypes.Structure):
            return [getattr(value, name) for name, *_ in value._fields_]
        if is_dataclass(value):
            return [getattr(value, field.name) for field in fields(value)]
        if hasattr(kind, "__array_interface__"):
            return np.asarray(value)
        # An object inside another is often shared and large, as a tokenizer is.
        if depth == 0 and not callable(value):
            return value.__reduce_ex__(4)[1:3]
    except Exception:
        # An open file has no value to read, and a damaged image is for `collate_fn` to find.
        pass
    return kind.__name__


def _of_array(array: Any) -> Any:
    """Leaves out the padding of records and of long doubles."""
    dtype = array.dtype
    if dtype.names:
        return {name: array[name] for name in dtype.names}
    if dtype.char in "gG":
        return array.astype(np.complex128)
    if dtype.kind in "OTV":
        return array.tolist()
    return array.astype(dtype.newbyteorder("="), copy=False)


_digester = Digester(backend.TENSOR, _simplify)
digest, digest_each = _digester.digest, _digester.digest_each


def is_checked(count: int) -> bool:
    """Whether the digest after `count` batches is kept for a replay to compare with.

    Those after 1, 2, 4, 8 and so on are, so a replay that goes astray stops before it has read twice as far.
    """
    return count & (count - 1) == 0

"""Turns the infos of single environments into Gymnasium's dict of arrays and masks, and back."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt


def batch_infos(infos: Iterable[tuple[int, dict[Any, Any]]], count: int) -> dict[str, Any]:
    """Takes pairs of an environment and an info.

    The result is that of Gymnasium's `_add_info`, except where that would cast a value with loss to the
    type of the key's first one, or fail.
    """
    columns: dict[Any, dict[int, Any]] = {}
    for env, info in infos:
        for key, value in info.items():
            columns.setdefault(key, {})[env] = value
    batch: dict[str, Any] = {}
    for key, column in columns.items():
        if key == "final_obs":
            batch[key] = _filled(np.full(count, None), column)
        elif all(isinstance(value, dict) for value in column.values()):
            batch[key] = batch_infos(column.items(), count)
        else:
            batch[key] = _array(column, count)
        batch[f"_{key}"] = mask = np.zeros(count, np.bool_)
        mask[list(column)] = True
    return batch


def single_info(infos: dict[str, Any], row: int) -> dict[str, Any]:
    """One environment's part of a vector environment's infos. What has no rows is every environment's."""
    info: dict[str, Any] = {}
    for key, column in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or not (f"_{key}" not in infos or infos[f"_{key}"][row]):
            continue
        if isinstance(column, dict):
            info[key] = single_info(column, row)
        elif isinstance(column, np.ndarray) and column.ndim:
            # `batch_infos` would make an array of objects of NumPy's own booleans, as Gymnasium does.
            info[key] = bool(column[row]) if column.dtype == np.bool_ and column.ndim == 1 else column[row]
        else:
            info[key] = column
    return info


def _filled(array: npt.NDArray[Any], column: dict[int, Any]) -> npt.NDArray[Any]:
    for env, value in column.items():
        array[env] = value
    return array


def _array(column: dict[int, Any], count: int) -> npt.NDArray[Any]:
    first = next(iter(column.values()))
    is_number = type(first) in (int, float, bool) or isinstance(first, np.number)
    if is_number and all(type(value) is type(first) for value in column.values()):
        with suppress(OverflowError):
            return _filled(np.zeros(count, type(first)), column)
    elif is_number or isinstance(first, np.ndarray):
        with suppress(TypeError, ValueError):
            return _common_array(column, count)
    return _filled(np.full(count, None), column)


def _common_array(column: dict[int, Any], count: int) -> npt.NDArray[Any]:
    """Has the first value's type if that holds them all, or else a wider one. Raises if there is none."""
    arrays = [np.asarray(value) for value in column.values()]
    dtype, shape = arrays[0].dtype, arrays[0].shape
    if any(array.shape != shape for array in arrays):
        raise ValueError("the shapes differ")
    if not all(_holds(dtype, array) for array in arrays):
        dtype = np.result_type(*{array.dtype for array in arrays})
        if not all(_holds(dtype, array) for array in arrays):
            raise TypeError("no type holds them all")
    return _filled(np.zeros((count, *shape), dtype), column)


def _holds(dtype: np.dtype[Any], array: npt.NDArray[Any]) -> bool:
    if array.dtype == dtype or array.dtype.kind == dtype.kind == "U":
        return array.itemsize <= dtype.itemsize
    if array.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        is_kept = (cast == array) & (cast.astype(array.dtype) == array)
        return bool((is_kept | (np.isnan(cast) & np.isnan(array))).all())

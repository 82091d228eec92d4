"""Dicts of numeric arrays as bytes. Pickling and joining small arrays takes far longer."""

from typing import Any

import numpy as np

Packed = tuple[list[tuple[Any, ...]], list[bytes]]
"""The keys that lead to each array, with its type and the shape of a row, and each array's bytes."""


def packed(columns: dict[Any, Any], rows: int) -> Packed | None:
    """It is None unless every value is an array of numbers with so many `rows`, or another such dict."""
    layout, parts = result = list[tuple[Any, ...]](), list[bytes]()
    dicts: list[tuple[tuple[Any, ...], dict[Any, Any]]] = [((), columns)]
    for path, own in dicts:
        for key, column in own.items():
            if (
                type(column) is np.ndarray
                and column.dtype.kind in "biuf"
                and column.size
                and column.shape[:1] == (rows,)
            ):
                layout.append((path, key, column.dtype.str, column.shape[1:]))
                parts.append(column.tobytes())
            elif type(column) is dict:
                layout.append((path, key, None, None))
                parts.append(b"")
                dicts.append(((*path, key), column))
            else:
                return None
    return result


def joined(each: list[Packed]) -> dict[Any, Any] | None:
    """One dict with the rows of all, or None if their layouts differ."""
    layout = each[0][0]
    for other, _ in each:
        if other != layout:
            return None
    dicts: dict[tuple[Any, ...], dict[Any, Any]] = {(): {}}
    for (path, key, dtype, shape), parts in zip(
        layout, zip(*[own for _, own in each], strict=True), strict=True
    ):
        if dtype is None:
            dicts[path][key] = dicts[*path, key] = {}
        else:
            column = np.frombuffer(bytearray().join(parts), dtype)
            dicts[path][key] = column.reshape(-1, *shape) if shape else column
    return dicts[()]

"""The tables of Hugging Face's `datasets`, in torch or NumPy format, read where Arrow keeps them."""

from typing import Any

import numpy as np
import pyarrow as pa

from .._inspect.libraries import exported, has_original_methods
from .._native import Column, Part
from .lowering import Unrecognised
from .parts import Located, Way
from .watch import Watch

_SETTINGS = (
    "_data",
    "_indices",
    "_info",
    "_format_type",
    "_format_columns",
    "_format_kwargs",
    "_output_all_columns",
)


def _is_plain(feature: Any) -> bool:
    """Whether a feature's values are given as they are stored, and not decoded as images or sounds are."""
    while isinstance(feature, list) or hasattr(feature, "feature"):
        feature = feature[0] if isinstance(feature, list) else feature.feature
    arrays = [f"Array{rank}D" for rank in range(2, 6)]
    return type(feature) in [exported("datasets.features", name) for name in ("Value", "ClassLabel", *arrays)]


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _dense(values: Any) -> Any:
    """An Arrow array's numbers or lists of numbers for NumPy, unless they have gaps or are ragged."""
    values, shape = getattr(values, "storage", values), [len(values)]
    while _is_list(values.type):
        if values.null_count or not len(values):
            return None
        lengths = values.value_lengths().to_numpy()
        if lengths.min() != lengths.max() or not lengths[0]:
            return None
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    # Arrow keeps booleans as bits. Unpacking lists of them would copy much of the table into each worker.
    if pa.types.is_boolean(values.type) and len(shape) > 1:
        return None
    is_number = (
        pa.types.is_integer(values.type)
        or pa.types.is_floating(values.type)
        or pa.types.is_boolean(values.type)
    )
    return (
        values.to_numpy(zero_copy_only=False).reshape(shape) if is_number and not values.null_count else None
    )


class _Strings:
    def __init__(self, values: Any) -> None:
        self._values = values

    def __getitem__(self, row: int) -> Any:
        text = self._values[row].as_py()
        if text.endswith("\0"):
            raise ValueError("NumPy, which the table's own code uses, drops this character")
        return text


class ArrowLayout:
    """Each record batch of the table is a part, which is made when one of its rows is first asked for."""

    is_random = False
    is_in_memory = True
    failure = "a column has nulls, lists of different lengths, or a type that Rust does not read"

    def __init__(self, dataset: Any, watch: Watch, way: Way) -> None:
        table, indices, info, kind, columns, options, has_all_columns = (
            watch.attribute(dataset, name) for name in _SETTINGS
        )
        if kind not in ("torch", "numpy") or options or has_all_columns:
            raise Unrecognised("its format is not plainly torch or NumPy")
        if not has_original_methods(dataset, ("__getitems__", "_getitem")):
            raise Unrecognised("one of its methods has been replaced")
        self._keys = [name for name in table.column_names if columns is None or name in columns]
        if not all(_is_plain(info.features[key]) for key in self._keys):
            raise Unrecognised("it has a column that is decoded or nested")
        self._is_torch, self._batches, self._starts = kind == "torch", table._batches, table._offsets
        self._indices = None if indices is None else indices.column(0).to_numpy()
        self._keeps_scalars = way.is_single and not self._is_torch
        self._length = len(dataset)
        self._parts: dict[int, Part | None] = {}

    def locate(self, rows: list[Any]) -> Located | None:
        if not all(type(row) is int or isinstance(row, np.integer) for row in rows):
            return None
        if not 0 <= min(rows) <= max(rows) < self._length:
            return None
        places = np.array(rows, np.int64)
        if self._indices is not None:
            places = self._indices[places].astype(np.int64)
        numbers = self._starts.searchsorted(places, "right") - 1
        parts = []
        for number in numbers.tolist():
            if number not in self._parts:
                self._parts[number] = self._part(self._batches[number])
            if (part := self._parts[number]) is None:
                return None
            parts.append(part)
        return parts, (places - self._starts[numbers]).tolist()

    def _part(self, batch: Any) -> Part | None:
        columns = [self._column(batch.column(key)) for key in self._keys]
        return Part(columns, self._keys) if all(columns) else None  # type: ignore[arg-type]

    def _column(self, values: Any) -> Column | None:
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            return Column.of_items(_Strings(values)) if self._is_torch and not values.null_count else None
        if (array := _dense(values)) is None:
            return None
        # Both formats widen integers and give floats 32 bits. NumPy's leaves a single row's numbers alone.
        dtype = {"i": np.int64, "u": np.int64, "f": np.float32}.get(array.dtype.kind, array.dtype)
        if self._keeps_scalars and array.ndim == 1:
            dtype = array.dtype
        try:
            return Column.of_rows(array, np.dtype(dtype))
        except ValueError:
            return None

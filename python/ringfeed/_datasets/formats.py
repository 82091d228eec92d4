"""The data sets of tar shards, Parquet, safetensors and tokens."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from .._common.public import public
from .source import Layout, Paths, Source


class _Columns(Source):
    """A format whose samples are dicts of columns, some of which may be images."""

    def __init__(
        self,
        paths: Paths,
        transform: Any = None,
        *,
        columns: Sequence[str] | None = None,
        split: str | None = None,
        list_length: int | Mapping[str, int] | None = None,
        pad_values: Mapping[str, float] | None = None,
        roles: Mapping[str, str] | None = None,
        layout: Layout = "CHW",
        exif_rotate: bool | None = None,
        cache_bytes: float = 0,
    ) -> None:
        super().__init__(
            paths,
            split=split,
            columns=columns,
            list_length=list_length,
            pad_values=pad_values,
            roles=roles,
            transform=transform,
            layout=layout,
            exif_rotate=exif_rotate,
            cache_bytes=cache_bytes,
        )


@public
class TarShards(_Columns):
    """Tar shards in the WebDataset convention. A sample is a dict: `image`, `label`, `__key__` and so on.

    - `paths` are files, folders or patterns such as `"train-{000..127}.tar"`.
    - `split` chooses among a folder's files, and `columns` among a sample's members.
    - `list_length` cuts or pads flat arrays to one length, or the columns of a dict each to its own.
      `pad_values` gives a column's padding, which is otherwise zero.
    - `roles` says what the transform does to a column: "image", "mask", "boxes", "boxes:xywh",
      "boxes:cxcywh", "boxes:yolo" or "plain".

    The other arguments are `ImageFolder`'s.
    """

    _format = "shards"


@public
class Parquet(_Columns):
    """Parquet files. A sample is a dict of its row's columns. The arguments are those of `TarShards`."""

    _format = "parquet"


@public
class Safetensors(Source):
    """Safetensors files. A sample is a dict with one row of each tensor, or of those in `columns`."""

    _format = "safetensors"

    def __init__(
        self, paths: Paths, *, columns: Sequence[str] | None = None, split: str | None = None
    ) -> None:
        super().__init__(paths, split=split, columns=columns)


@public
class TokenFile(Source):
    """Flat files of tokens. A sample is a window of `length` of them, as int64.

    A window starts every `stride` tokens, by default where the last one ends. `dtype` is needed for a
    file that does not state its type.
    """

    _format, _form = "tokens", "value"

    def __init__(
        self,
        paths: Paths,
        length: int,
        *,
        stride: int | None = None,
        dtype: npt.DTypeLike | None = None,
        split: str | None = None,
    ) -> None:
        sizes = [max(0, operator.index(size)) for size in (length, length if stride is None else stride)]
        name = None if dtype is None else np.dtype(dtype).str.lstrip("<|")
        super().__init__(paths, split=split, windows=(name, sizes[0], sizes[1]))

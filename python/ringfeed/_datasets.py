"""The data sets that Rust reads. `docs/sources.md` describes the formats."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from ._source import Path, Paths, Source

Layout = Literal["CHW", "HWC"]


class ImageFolder(Source):
    """A folder with a subfolder of images for each class. A sample is `(image, label)`.

    - `transform` is a list of `ringfeed.transforms`. Any other callable works too, more slowly: it is
      given what the steps before it make, by default uint8 RGB of shape (3, height, width).
    - `layout="HWC"` puts the channels last.
    - `exif_rotate=True` turns images upright as their EXIF tag says.
    - `cache_bytes` keeps that much of the decoded images in shared memory, for later epochs.
    """

    _format, _form = "images", "tuple"

    def __init__(
        self,
        root: Path,
        transform: Any = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        layout: Layout = "CHW",
        exif_rotate: bool = False,
        cache_bytes: float = 0,
    ) -> None:
        super().__init__(
            root, transform=transform, layout=layout, exif_rotate=exif_rotate, cache_bytes=cache_bytes
        )
        if not self.classes:
            raise FileNotFoundError(f"{root} has no folder of images for any class")
        self.root, self.target_transform = root, target_transform

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @cached_property
    def _targets(self) -> list[int]:
        return self._native.labels(1)

    @cached_property
    def _samples(self) -> tuple[tuple[str, int], ...]:
        paths = map(self._native.describe, range(len(self._native)))
        return tuple(zip(paths, self._native.labels(1), strict=True))

    @property
    def targets(self) -> list[int]:
        """Each sample's label. To change the labels, set `target_transform`."""
        return self._targets

    @property
    def samples(self) -> tuple[tuple[str, int], ...]:
        """Each sample's path and label, made when first asked for. To use fewer, take a `Subset`."""
        return self._samples

    imgs = samples

    def _label(self, label: int) -> Any:
        return self.target_transform(label) if self.target_transform else label

    def _is_all_native(self) -> bool:
        return super()._is_all_native() and self.target_transform is None


class _Columns(Source):
    def __init__(
        self,
        paths: Paths,
        transform: Any = None,
        *,
        columns: Sequence[str] | None = None,
        split: str | None = None,
        list_length: int | None = None,
        layout: Layout = "CHW",
        exif_rotate: bool = False,
        cache_bytes: float = 0,
    ) -> None:
        super().__init__(
            paths,
            split=split,
            columns=columns,
            list_length=list_length,
            transform=transform,
            layout=layout,
            exif_rotate=exif_rotate,
            cache_bytes=cache_bytes,
        )


class TarShards(_Columns):
    """Tar shards in the WebDataset convention. A sample is a dict: `image`, `label`, `__key__` and so on.

    `paths` are files, folders or patterns such as `"train-{000..127}.tar"`. `split` chooses among a
    folder's files, `columns` among a sample's members, and `list_length` cuts flat arrays to one length
    or pads them with zeros. The other arguments are `ImageFolder`'s.
    """

    _format = "shards"


class Parquet(_Columns):
    """Parquet files. A sample is a dict of its row's columns. The arguments are those of `TarShards`."""

    _format = "parquet"


class Safetensors(Source):
    """Safetensors files. A sample is a dict with one row of each tensor, or of those in `columns`."""

    _format = "safetensors"

    def __init__(
        self, paths: Paths, *, columns: Sequence[str] | None = None, split: str | None = None
    ) -> None:
        super().__init__(paths, split=split, columns=columns)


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

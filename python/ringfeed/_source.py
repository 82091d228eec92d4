"""What the data sets that Rust reads have in common."""

import copy
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from . import _native
from ._backend import backend
from ._life import warn
from ._pickling import dumps
from ._pipeline import Pipeline
from ._shuffler import Shuffler

Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
# The types whose single numbers `default_collate` gives back from Python's own.
_PLAIN = frozenset(map(np.dtype, (np.int64, np.float64, np.bool_)))


def _say(line: str) -> None:
    print(f"ringfeed: {line}", file=sys.stderr, flush=True)


def _absolute(path: Path) -> str:
    """An address is left as it is, for its refusal."""
    return (
        os.fspath(path) if "://" in os.fspath(path) else os.path.join(os.getcwd(), os.path.expanduser(path))
    )


class Source(backend.Dataset[Any]):
    """A map-style data set whose index is held once, by Rust."""

    _format: str
    _form = "dict"
    """What a sample is: a dict, a tuple of image and label, or its only field."""

    def __init__(
        self,
        paths: Paths,
        *,
        split: str | None = None,
        columns: Sequence[str] | None = None,
        list_length: int | None = None,
        windows: tuple[str | None, int, int] | None = None,
        transform: Any = None,
        layout: str = "CHW",
        exif_rotate: bool = False,
        cache_bytes: float = 0,
    ) -> None:
        if cache_bytes < 0:
            raise ValueError(f"cache_bytes should not be negative, but got {cache_bytes}")
        Pipeline(transform, layout)
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        columns = [columns] if isinstance(columns, str) else columns
        choice = (split, None if columns is None else list(columns), list_length)
        self._origin = (
            self._format,
            list(map(_absolute, paths)),
            choice,
            windows,
        )
        self._layout, self._exif_rotate, self._cache_bytes = layout, bool(exif_rotate), int(cache_bytes)
        self._native = _native.Source(*self._origin, _say)
        self._fields = self._native.fields()
        for doubt in self._native.doubts():
            warn(doubt)
        self.transform = transform

    @property
    def transform(self) -> Any:
        """What is done to each image. Setting it starts a new cache."""
        return self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        pipeline = Pipeline(transform, self._layout)
        if transform is not None and not any(is_image for _, is_image, _ in self._fields):
            raise ValueError("a transform is for images, and no column holds any")
        self._native = self._native.with_images(pipeline.recipe.text(), self._exif_rotate, self._cache_bytes)
        self._transform, self._pipeline = transform, pipeline

    @property
    def classes(self) -> list[str]:
        """The names of the classes in the order of their numbers, if the data has them."""
        return next((classes for _, _, classes in self._fields if classes), [])

    def describe(self, index: int) -> str:
        """Where a sample is stored."""
        return self._native.describe(self._row(index))

    def sampler(self, seed: int | None = None) -> Shuffler:
        """A shuffle that is fast on data of any size, and gives each rank its share.

        With no seed and one rank, it draws as `shuffle=True` does. Otherwise call its `set_epoch`.
        """
        return Shuffler(self, seed, splits=True)

    def __len__(self) -> int:
        return len(self._native)

    def _row(self, index: Any) -> int:
        row, rows = operator.index(index), len(self._native)
        if not -rows <= row < rows:
            raise IndexError(f"there is no sample {row} among {rows}")
        return row % rows

    def __getitem__(self, index: Any) -> Any:
        row, values = self._row(index), []
        seed = backend.draw_seeds(1)[0] if self._pipeline.is_random else 0
        for field, (_, is_image, _) in enumerate(self._fields):
            value = self._native.value(row, field, seed)
            if isinstance(value, np.ndarray) and not value.ndim and value.dtype in _PLAIN:
                value = value.item()
            elif isinstance(value, np.ndarray) and backend.wrap:
                value = backend.wrap(value)
            values.append(self._pipeline.finish(value) if is_image else value)
        if self._form == "dict":
            return {name: value for (name, _, _), value in zip(self._fields, values, strict=True)}
        return (values[0], self._label(values[1])) if self._form == "tuple" else values[0]

    def _label(self, label: int) -> Any:
        return label

    def _is_all_native(self) -> bool:
        return not self._pipeline.rest

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The index and the cache never change, so they are shared."""
        memo[id(self)] = twin = object.__new__(type(self))
        memo[id(self._native)] = self._native
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": (len(self._native), self._native.fingerprint())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It lists the files again. It has no cache, since each spawned worker would get one of its own."""
        vars(self).update(state, _cache_bytes=0)
        self._native = _native.Source(*self._origin, _say)
        if (len(self._native), self._native.fingerprint()) != state["_native"]:
            raise ValueError(f"the data in {self._origin[1][0]} has changed since the data set was made")
        self.transform = self._transform

    def __repr__(self) -> str:
        names = ", ".join(name for name, _, _ in self._fields)
        return f"<{type(self).__name__} of {len(self._native)} samples ({names}) in {self._origin[1][0]}>"


def own_sampler(dataset: Any, generator: Any) -> Shuffler | None:
    """What takes the place of `shuffle=True`, if that would decode a block of rows for every sample."""
    has_blocks = isinstance(dataset, Source) and dataset._native.has_blocks()
    return Shuffler(dataset, None, generator, splits=False) if has_blocks else None


def reading_of(dataset: Any, indices: Any) -> _native.Reading | None:
    """The default batch of these samples, if Rust can make it alone."""
    try:
        while subset := backend.subset_of(dataset):
            dataset, indices = subset[0], list(map(subset[1].__getitem__, indices))
        is_own = getattr(type(dataset), "__getitem__", None) is Source.__getitem__ and not hasattr(
            dataset, "__getitems__"
        )
        if not (is_own and dataset._is_all_native()):
            return None
        seeds = backend.draw_seeds(len(indices)) if dataset._pipeline.is_random else []
        return _native.Reading.of(dataset._native, indices, seeds, dataset._form, dumps)
    except (IndexError, OverflowError, TypeError):
        # Read one by one, a strange index gets its proper error.
        return None


def is_source(dataset: Any) -> bool:
    while subset := backend.subset_of(dataset):
        dataset = subset[0]
    return isinstance(dataset, Source)

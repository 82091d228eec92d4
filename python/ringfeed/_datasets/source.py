"""What the data sets that Rust reads have in common."""

import copy
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from .. import _native
from .._backend import backend
from .._common.pickling import dumps
from .._common.proxy import unwrapped
from .._common.warning import warn
from .._inspect import rng
from .fields import Field, Row
from .mix import Mix, is_plain_mix, located_in_parts
from .order import has_native_length
from .paired import Paired, ValueRef, image_places
from .shuffler import Shuffler
from .storage import Storage, checked
from .transform_split import TransformSplit, for_tensors

Layout = Literal["CHW", "HWC"]
Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
# The types whose single numbers `default_collate` gives back from Python's own.
_PLAIN = frozenset(map(np.dtype, (np.int64, np.float64, np.bool_)))
# Torch's `shuffle=True` lists every index, at about 48 bytes each.
_MOST_LISTED = 1 << 24


def _say(line: str) -> None:
    print(f"ringfeed: {line}", file=sys.stderr, flush=True)


def is_url(path: Path | bytes) -> bool:
    scheme, separator, _ = os.fsdecode(path).partition("://")
    return bool(separator) and "/" not in scheme


def absolute(path: Path) -> str:
    """The absolute path, or a URL as it is."""
    return os.fspath(path) if is_url(path) else os.path.join(os.getcwd(), os.path.expanduser(path))


def _pairs(argument: str, settings: Mapping[str, Any] | None) -> list[tuple[str, Any]]:
    if not isinstance(settings, Mapping | None):
        raise TypeError(f"{argument} should be a dict from columns' names, not {settings!r}")
    return list((settings or {}).items())


class Source(backend.Dataset[Any]):
    """A map-style data set whose index is held once, by Rust."""

    _format: str
    _form = "dict"
    """What a sample is: a dict, a tuple of image and label, or its only field."""
    _token_windows: tuple[str | None, int, int] | None = None
    """The stored type, the length and the stride of windows of tokens."""
    _storage: Storage | None = None
    _mixed_shards = 0
    """The most shards that a `ShardSampler` mixes at a time. A copy has to prepare for that too."""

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
        storage: Storage | None = None,
    ) -> None:
        self._storage = checked(storage)
        if cache_bytes < 0:
            raise ValueError(f"cache_bytes should not be negative, but got {cache_bytes}")
        TransformSplit(transform, layout)
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        columns = [columns] if isinstance(columns, str) else columns
        length, lengths = (None, list_length) if isinstance(list_length, Mapping) else (list_length, {})
        choice = (split, None if columns is None else list(columns), length)
        self._origin = (self._format, list(map(absolute, paths)), choice, self._token_windows)
        self._settings = (
            _pairs("list_length", lengths),
            _pairs("pad_values", pad_values),
            _pairs("roles", roles),
        )
        self._layout, self._cache_bytes = layout, int(cache_bytes)
        self._exif_rotate = None if exif_rotate is None else bool(exif_rotate)
        self._start()
        for warning in self._warnings():
            warn(warning)
        self.transform = transform

    def _open(self) -> _native.Source:
        return _native.Source(*self._origin, self._storage, _say)

    def _start(self) -> None:
        self._native = self._open()
        if any(self._settings):
            self._native = self._native.with_options(
                TransformSplit(None, "CHW").recipe.text(), None, 0, self._settings
            )
        self._fields = [Field(*field) for field in self._native.fields()]
        self._has_lists = any(field.is_nested or field.is_optional for field in self._fields)

    def _warnings(self) -> list[str]:
        return self._native.warnings(False)

    @property
    def transform(self) -> Any:
        """What is done to each image. Setting it starts a new cache."""
        return self._transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        if transform is not None and not any(field.is_file or field.is_nested for field in self._fields):
            raise ValueError("a transform is for images, and no column holds any")
        split = TransformSplit(transform, self._layout, is_alone=self._form != "dict")
        paired = Paired(split, self._fields)
        recipe = split.recipe.text()
        self._native = self._native.with_options(recipe, self._exif_rotate, self._cache_bytes, self._settings)
        self._transform, self._transform_split, self._paired = transform, split, paired

    @cached_property
    def classes(self) -> list[str]:
        """The names of the classes in the order of their numbers, if the data has them."""
        return next((field.classes for field in self._fields if field.classes), [])

    def describe(self, index: int) -> str:
        """Says where the sample at `index` is stored, such as in which file."""
        return self._native.describe(self._row(index))

    def sampler(self, seed: int | None = None) -> Shuffler:
        """A shuffling sampler that is fast on data of any size, and gives each rank its share.

        Args:
            seed: With a seed, or with several ranks, the order depends on the sampler's `set_epoch`, which is
                to be called before each epoch. Otherwise it is drawn as for `shuffle=True`.
        """
        if not has_native_length(self):
            raise ValueError(
                f"this {type(self).__name__} has another length than its files; shuffle it with shuffle=True "
                "or ringfeed.DistributedSampler"
            )
        return Shuffler(self, seed, splits=True)

    def _own_order(self) -> _native.Order:
        return _native.Order.of_source(self._native)

    def _shards(self, count: int) -> _native.Shards | None:
        self._mixed_shards = max(self._mixed_shards, count)
        return _native.Shards.of_source(self._native, count)

    def __len__(self) -> int:
        return len(self._native)

    def _row(self, index: Any) -> int:
        row, rows = operator.index(index), len(self._native)
        if not -rows <= row < rows:
            raise IndexError(f"there is no sample {row} among {rows}")
        return row % rows

    def __getitem__(self, index: Any) -> Any:
        return self._sample(self._row(index))

    def _seed(self) -> int:
        return backend.draw_seeds(1)[0] if self._transform_split.is_random else 0

    def _value(self, row: int, field: int, seed: int) -> Any:
        value = self._native.value(row, field, seed)
        if not isinstance(value, np.ndarray):
            return value
        if not value.ndim and value.dtype in _PLAIN:
            return value.item()
        return backend.as_tensor(value)

    def _sample(self, row: int) -> Any:
        if self._form == "value":
            return self._value(row, 0, 0)
        seed, listed = self._seed(), []
        images: list[ValueRef] = []
        masks: list[ValueRef] = []
        sample: dict[str, Any] = Row() if self._has_lists else {}
        for place, field in enumerate(self._fields):
            sample[field.name] = value = self._value(row, place, seed)
            if field.is_nested:
                for holder, key in list(image_places(sample, field.name)):
                    holder[key] = backend.as_tensor(holder[key])
                    (masks if field.has_mask_files else images).append((holder, key))
            elif field.role == "image" and value is not None:
                images.append((sample, field.name))
            if field.is_nested or field.is_optional:
                listed.append(field.name)
        if isinstance(sample, Row):
            sample.listed = frozenset(listed)
        if self._transform_split.rest:
            self._paired.finish(sample, images, masks)
        return sample

    def _is_all_native(self) -> bool:
        """Whether Rust makes each sample whole, with no step left to Python."""
        # Images within lists have no fixed place in a batch.
        may_have_inner_images = any(field.is_nested and field.role != "plain" for field in self._fields)
        return not (self._transform_split.rest or may_have_inner_images)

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
        # These are made again from the files, and would tie the pickle to private classes.
        derived = ("_fields", "_paired", "_transform_split")
        state = {name: value for name, value in vars(self).items() if name not in derived}
        return state | {"_native": self._identity()}

    def _identity(self) -> tuple[int, ...]:
        """What a copy has to find again. Spawned workers must not mix two versions of a remote file."""
        versions = self._native.remote_versions()
        return len(self._native), self._native.fingerprint(), *(() if versions is None else (versions,))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Lists the files again. The copy has no cache, since each spawned worker would get its own."""
        vars(self).update(state if "_settings" in state else _from_version_1(state), _cache_bytes=0)
        self._start()
        if self._identity() != state["_native"]:
            raise ValueError(f"the data in {self._place()} has changed since the data set was made")
        self.transform = self._transform
        if self._mixed_shards:
            self._shards(self._mixed_shards)

    def _place(self) -> str:
        return _native.without_secrets(self._origin[1][0])

    def __repr__(self) -> str:
        names = ", ".join(field.name for field in self._fields)
        return f"<{type(self).__name__} of {len(self._native)} samples ({names}) in {self._place()}>"


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a pickle so that its samples stay: the same columns, no masks, and tensors for its steps."""
    kind, paths, (split, columns, length), windows = state["_origin"]
    if kind in ("parquet", "shards"):
        columns = [name for name, _, _ in state["_fields"]]
    roles = [(name, "image" if is_image else "plain") for name, is_image, _ in state["_fields"]]
    return {name: value for name, value in state.items() if name != "_pipeline"} | {
        "_origin": (kind, paths, (split, columns, length), windows),
        "_settings": ([], [], roles),
        "_transform": for_tensors(state["_transform"]),
    }


def own_sampler(dataset: Any, generator: Any) -> Shuffler | None:
    """What takes the place of `shuffle=True`, where torch's sampler will not do.

    That would decode a block for each sample, spoil a mix, or list a great many indices.
    """
    if not isinstance(dataset, Source | Mix) or not has_native_length(dataset):
        return None
    if isinstance(dataset, Mix) or dataset._native.has_blocks(False) or len(dataset) > _MOST_LISTED:
        return Shuffler(dataset, None, generator, splits=False)
    return None


def native_batch_of(
    dataset: Any, indices: Any, sample_seeds: Callable[[], list[int]] | None = None
) -> _native.NativeBatch | None:
    """The default batch of these samples, if Rust can make it alone.

    `sample_seeds` gives what the backend's generator is to be seeded with before each sample.
    """
    try:
        if not ((located := _locate(dataset, indices)) and located[0]):
            return None
        (sources, rows), form, is_random = located, located[0][0]._form, False
        for source in sources:
            if source._form != form:
                return None
            is_random = is_random or source._transform_split.is_random
        seeds = _seeds(sources * (len(rows) // len(sources)), sample_seeds) if is_random else []
        return _native.source_batch([source._native for source in sources], rows, seeds, form, dumps)
    except (IndexError, OverflowError, TypeError):
        # Read one by one, a strange index gets its proper error.
        return None


def _locate(dataset: Any, indices: Any) -> tuple[list[Source], Any] | None:
    """Each sample's source or the one source of all, and each sample's row there."""
    while subset := backend.subset_of(dataset := unwrapped(dataset)):
        dataset, indices = subset[0], list(map(subset[1].__getitem__, indices))
    if _is_read_by_rust(dataset):
        return [dataset], indices
    if not is_plain_mix(dataset):
        return None
    numbers, rows = dataset._native.locate_all(indices)
    if all(_is_read_by_rust(dataset.datasets[number]) for number in set(numbers)):
        return list(map(dataset.datasets.__getitem__, numbers)), rows
    return located_in_parts(numbers, rows, lambda number, own: _locate(dataset.datasets[number], own))


def _seeds(sources: list[Source], sample_seeds: Callable[[], list[int]] | None) -> list[int]:
    """What `_seed` would give for a sample of each of `sources` in turn."""
    if sample_seeds:
        generator = backend.new_generator()
        seed, drawn = rng.seeder(generator), []
        for sample_seed in sample_seeds():
            seed(sample_seed)
            drawn += backend.draw_seeds(1, generator)
        return drawn
    are_random = [source._transform_split.is_random for source in sources]
    in_turn = iter(backend.draw_seeds(sum(are_random)))
    return [next(in_turn) if is_random else 0 for is_random in are_random]


def _is_read_by_rust(dataset: Any) -> bool:
    is_own = getattr(type(dataset), "__getitem__", None) is Source.__getitem__
    return is_own and not hasattr(dataset, "__getitems__") and dataset._is_all_native()


def _members(dataset: Any) -> list[Any]:
    """The data sets that hold the samples of `dataset`, behind each `Subset` and `Mix`."""
    while subset := backend.subset_of(dataset := unwrapped(dataset)):
        dataset = subset[0]
    if is_plain_mix(dataset):
        return [member for source in dataset.datasets for member in _members(source)]
    return [dataset]


def is_source(dataset: Any) -> bool:
    """Whether `dataset` is a `Source`, or a `Subset` or a `Mix` of such data sets."""
    return all(isinstance(member, Source) for member in _members(dataset))


def runs_no_user_code(dataset: Any) -> bool:
    """Whether Rust alone reads the samples of `dataset`, also if it is a `Subset` or a `Mix`."""
    return all(map(_is_read_by_rust, _members(dataset)))

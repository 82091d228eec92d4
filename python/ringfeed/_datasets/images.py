"""The data sets of image files: a folder for each class, or a list of paths."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .. import _native
from .._common.public import public
from .source import Layout, Path, Source, absolute, is_url
from .storage import Storage

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def open_with_pillow(path: Path) -> Any:
    """Opens the image at `path` as torchvision's data sets do."""
    from PIL import Image

    with Image.open(path) as image:
        return image.convert("RGB")


def _numbered(labels: Any, classes: Sequence[Any] | None) -> tuple[Any, list[str]]:
    """Labels as an array of numbers, and the names of their classes if they have any."""
    values = np.asarray(labels)
    if values.dtype == object and len(values) and not isinstance(values[0], str):
        values = np.array(values.tolist())
    if values.ndim == 0:
        raise TypeError(f"labels should have a value for each image, but got {labels!r}")
    # NumPy has made text of a NaN among texts.
    items = (values.tolist() if hasattr(labels, "dtype") else list(labels)) if values.ndim == 1 else []
    for row, label in enumerate(items):
        if label is None or not isinstance(label == label, bool | np.bool_) or label != label:
            raise ValueError(f"the label in row {row} is missing")
    if values.dtype.kind in "biuf" and (classes is None or values.ndim > 1):
        values = values.astype(np.int64) if values.dtype.kind in "iu" and values.ndim == 1 else values
        return values.astype(values.dtype.newbyteorder("=")), list(map(str, classes or ()))
    if values.ndim > 1:
        raise TypeError("labels should be numbers, arrays of numbers, or one class name for each image")
    items = values.tolist()
    names = sorted(set(items), key=str) if classes is None else list(classes)
    numbers = {name: number for number, name in enumerate(names)}
    if values.dtype.kind in "iu" and all(isinstance(name, str) for name in names):
        numbers = {number: number for number in range(len(names))}
    for row, label in enumerate(items):
        if label not in numbers:
            raise ValueError(f"the label {label!r} in row {row} is not among the classes")
    return np.array([numbers[label] for label in items], np.int64), list(map(str, names))


class _ImageFiles(Source):
    """A data set with one file for each image."""

    _format, _form = "images", "tuple"
    _listing: tuple[bytes, Any, list[str]] | None = None
    """The paths with a zero byte after each, the labels and the classes, unless Rust lists the folder."""
    target_transform: Callable[[Any], Any] | None = None
    loader: Callable[[str], Any] = staticmethod(open_with_pillow)
    """Rust decodes the files, unless this is replaced."""

    def _list(self, paths: Iterable[Path], root: Path, labels: Any, classes: list[str]) -> None:
        listed, folder = bytearray(), os.fsencode(absolute(root))
        for row, path in enumerate(paths):
            if not isinstance(path, str | bytes | os.PathLike):
                raise TypeError(f"row {row} has {path!r} for its path")
            name = os.fsencode(os.path.expanduser(path))
            if b"\0" in name or not name:
                raise ValueError(f"row {row} has {path!r}, which is no path of a file")
            listed += (name if is_url(name) else os.path.join(folder, name)) + b"\0"
        self._listing = (bytes(listed), labels, classes)

    def _open(self) -> _native.Source:
        if self._listing is None:
            return super()._open()
        paths, labels, classes = self._listing
        stored = None if labels is None else (labels.dtype.str.lstrip("<|"), labels.shape, labels.tobytes())
        return _native.Source.listed(paths, stored, classes, self._storage)

    @cached_property
    def class_to_idx(self) -> dict[str, int]:
        """Each class's label, by the class's name."""
        return {name: label for label, name in enumerate(self.classes)}

    def _labels(self) -> list[Any]:
        if self._listing is None:
            return self._native.labels(1)
        return [None] * len(self._native) if self._listing[1] is None else list(self._listing[1].tolist())

    @cached_property
    def _targets(self) -> list[Any]:
        return self._labels()

    @cached_property
    def _samples(self) -> tuple[tuple[str, Any], ...]:
        return tuple(zip(map(self._native.file, range(len(self._native))), self._labels(), strict=True))

    @property
    def targets(self) -> list[Any]:
        """Each sample's label. To change the labels, set `target_transform`."""
        return self._targets

    @property
    def samples(self) -> tuple[tuple[str, Any], ...]:
        """Each sample's path and label, made when first asked for. To use fewer, take a `Subset`."""
        return self._samples

    imgs = samples

    def _sample(self, row: int) -> Any:
        if self.loader is open_with_pillow:
            image = self._transform_split.finish(self._value(row, 0, self._seed()))
        else:
            image = self._transform_split.run_all(self.loader(self._native.file(row)))
        if self._form == "value":
            return image
        label = self._value(row, 1, 0)
        return image, self.target_transform(label) if self.target_transform else label

    def _is_all_native(self) -> bool:
        return super()._is_all_native() and self.target_transform is None and self.loader is open_with_pillow


@public
class ImageFolder(_ImageFiles):
    """A folder with a subfolder of images for each class. A sample is `(image, label)`.

    It takes the arguments of torchvision's, and a subclass may override `find_classes` or `make_dataset`.

    Args:
        root: The folder, or its URL.
        transform: A list of `ringfeed.transforms`, which run in Rust. Other callables work too, more slowly.
            Torchvision's and timm's pipelines get a Pillow image, and others a uint8 tensor of shape
            (3, height, width).
        target_transform: Is applied to each label.
        loader: Opens an image from its path, in place of the built-in decoders.
        is_valid_file: Says whether a path is a sample, in place of its extension.
        allow_empty: Whether a class with no images is meant.
        layout: "CHW", or "HWC" to put the channels last.
        exif_rotate: Whether to turn images upright as their EXIF tag says.
        cache_bytes: How much of the decoded images to keep in shared memory, for later epochs.
        storage: How URLs are reached, and where the cache is.

    Example:
        With the files `photos/cat/0.png` and `photos/dog/0.png`:

        >>> from ringfeed.transforms import CenterCrop, Normalize
        >>> photos = ringfeed.ImageFolder("photos", [CenterCrop(24), Normalize(0.5, 0.25)])
        >>> image, label = photos[1]
        >>> image.shape, photos.classes[label]
        (torch.Size([3, 24, 24]), 'dog')
    """

    extensions: tuple[str, ...] | None = _EXTENSIONS

    def __init__(
        self,
        root: Path,
        transform: Any = None,
        target_transform: Callable[[int], Any] | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        layout: Layout = "CHW",
        exif_rotate: bool = False,
        cache_bytes: float = 0,
        storage: Storage | None = None,
    ) -> None:
        self.root, self.target_transform, self._allows_empty = root, target_transform, allow_empty
        if loader is not None:
            if exif_rotate or cache_bytes:
                raise ValueError(
                    "exif_rotate and cache_bytes are for the built-in decoders, not for a loader"
                )
            if is_url(root):
                raise ValueError("a loader opens files on this machine; leave it out for a remote folder")
            self.loader = loader
        hooks = ("find_classes", "make_dataset", "extensions")
        if is_valid_file or any(
            getattr(type(self), name) is not getattr(ImageFolder, name) for name in hooks
        ):
            if is_url(root):
                raise ValueError("a remote folder cannot be listed in Python; give `Images` the files' URLs")
            self._list_in_python(is_valid_file)
        super().__init__(
            root, transform, layout=layout, exif_rotate=exif_rotate, cache_bytes=cache_bytes, storage=storage
        )
        if not self.classes:
            raise FileNotFoundError(
                f"{_native.without_secrets(os.fspath(root))} has no folder of images for any class"
            )

    def _list_in_python(self, is_valid_file: Callable[[str], bool] | None) -> None:
        root = os.path.expanduser(self.root) if isinstance(self.root, str) else self.root
        self.extensions = None if is_valid_file else self.extensions
        self.classes, self.class_to_idx = self.find_classes(root)
        samples = self.make_dataset(
            root,
            class_to_idx=self.class_to_idx,
            extensions=self.extensions,
            is_valid_file=is_valid_file,
            allow_empty=self._allows_empty,
        )
        labels = np.asarray([label for _, label in samples])
        if labels.dtype.kind not in "biuf":
            raise TypeError("the labels should be numbers or arrays; make others of them in target_transform")
        self._list((path for path, _ in samples), "", labels, [])

    def find_classes(self, directory: Path) -> tuple[list[str], dict[str, int]]:
        """Returns the names of the classes in `directory`, and a dict of their labels.

        A class's images are in the folder of its name.
        """
        with os.scandir(directory) as entries:
            names = sorted(
                entry.name for entry in entries if entry.is_dir() and not _native.is_junk(entry.name)
            )
        return names, {name: label for label, name in enumerate(names)}

    @staticmethod
    def make_dataset(
        directory: Path,
        class_to_idx: Mapping[str, int],
        extensions: tuple[str, ...] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """Returns each sample's path and label.

        Args:
            directory: The data set's root.
            class_to_idx: The label of each folder that is to be listed.
            extensions: The endings of the files that are samples, in lower case.
            is_valid_file: Says whether a path is a sample, in place of `extensions`.
            allow_empty: Whether a class may have no samples. Otherwise that is a `FileNotFoundError`.
        """
        is_valid = is_valid_file or (lambda path: path.lower().endswith(tuple(extensions or ())))
        samples = []
        for name in sorted(class_to_idx):
            folder = os.path.join(os.path.expanduser(directory), name)
            paths = list(filter(is_valid, _files_below(folder))) if os.path.isdir(folder) else []
            if not paths and not allow_empty:
                raise FileNotFoundError(f"{folder} has no valid file; pass allow_empty=True if that is meant")
            samples += [(path, class_to_idx[name]) for path in paths]
        return samples

    def _warnings(self) -> list[str]:
        return self._native.warnings(bool(self._allows_empty))


def _files_below(folder: str) -> Iterator[str]:
    """The files in torchvision's order, without junk. A folder that cannot be listed is an error."""

    def refuse(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _native.is_junk(name) and not _is_loop(parent, name)]
        found.append((parent, sorted(name for name in files if not _native.is_junk(name))))
    return (os.path.join(parent, name) for parent, names in sorted(found) for name in names)


def _is_loop(parent: str, name: str) -> bool:
    path = os.path.join(parent, name)
    return os.path.islink(path) and (os.path.realpath(parent) + os.sep).startswith(
        os.path.realpath(path) + os.sep
    )


@public
class Images(_ImageFiles):
    """Image files that a table lists. A sample is `(image, label)`, or the image if there are no labels.

    Args:
        paths: The files or their URLs, as a list, an array or a table's column.
        labels: A label for each file. Numbers and arrays stay as they are, and texts are numbered.
        transform: What is done to each image, as in `ImageFolder`.
        target_transform: Is applied to each label.
        root: The folder from which relative paths start.
        classes: The texts in the order of their numbers, by default sorted. Give the training set's
            `classes` to a validation set.
        layout: "CHW", or "HWC" to put the channels last.
        exif_rotate: Whether to turn images upright as their EXIF tag says.
        cache_bytes: How much of the decoded images to keep in shared memory, for later epochs.
        storage: How URLs are reached, and where the cache is.

    Example:
        >>> photos = ringfeed.Images(["dog/0.png", "cat/0.png"], ["dog", "cat"], root="photos")
        >>> photos.classes, photos.targets
        (['cat', 'dog'], [1, 0])
    """

    def __init__(
        self,
        paths: Iterable[Path],
        labels: Any = None,
        transform: Any = None,
        target_transform: Callable[[Any], Any] | None = None,
        *,
        root: Path = "",
        classes: Sequence[Any] | None = None,
        layout: Layout = "CHW",
        exif_rotate: bool = False,
        cache_bytes: float = 0,
        storage: Storage | None = None,
    ) -> None:
        if isinstance(paths, str | bytes | os.PathLike):
            raise TypeError("paths should be a list of image files; for a folder, use ImageFolder")
        paths, labels = (getattr(column, "to_pylist", lambda c=column: c)() for column in (paths, labels))
        self._list(paths, root, *((None, []) if labels is None else _numbered(labels, classes)))
        self.root, self.target_transform = root, target_transform
        self._form = "value" if labels is None else "tuple"
        super().__init__(
            root, transform, layout=layout, exif_rotate=exif_rotate, cache_bytes=cache_bytes, storage=storage
        )

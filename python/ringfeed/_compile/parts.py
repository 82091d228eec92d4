"""The data sets whose whole batches Rust can make: `TensorDataset`, and torchvision's of arrays and files."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from .._inspect.libraries import exported, is_original
from .._native import Column, Held, Part, Picture, Step
from .lowering import Unrecognised
from .program import Program
from .watch import Watch

Located = tuple[list[Part], list[Any]]
"""The part of each sample, or the one part of all, and each sample's row in its part."""

MAY_ROUND = "its pixels may differ by rounding, so it needs ringfeed.compile"


class Way(NamedTuple):
    """How a data set is read."""

    is_compiled: bool
    is_single: bool = False
    """Whether it is asked for one sample at a time even if it has `__getitems__`, as in a `ConcatDataset`."""


class Layout(Protocol):
    """Where the samples of a recognised data set are."""

    is_random: bool
    is_in_memory: bool
    """Whether reading a sample is safe in the trainer: it opens no file, and runs no decoder."""
    failure: str
    """The likely reason if Rust can make no batch."""

    def locate(self, rows: list[Any]) -> Located | None: ...


class _OnePart:
    def __init__(self, columns: list[Column], steps: list[Step], *, is_in_memory: bool = True) -> None:
        self._parts, self.is_in_memory = [Part(columns)], is_in_memory
        self.is_random = any(step.is_random for step in steps)
        self.failure = "Rust cannot promise these steps' result, or not without ringfeed.compile"

    def locate(self, rows: list[Any]) -> Located:
        return self._parts, rows


class _Reader:
    """Reads a data set's attributes as its `__getitem__` would, and watches each."""

    def __init__(self, dataset: Any, watch: Watch, *, is_exact: bool) -> None:
        self._dataset, self.watch, self.is_exact = dataset, watch, is_exact

    def attribute(self, name: str) -> Any:
        value = self.watch.attribute(self._dataset, name)
        if hasattr(type(getattr(type(self._dataset), name, None)), "__set__") or name not in vars(
            self._dataset
        ):
            raise Unrecognised(f"its `{name}` is no plain attribute")
        return value

    def array(self, value: Any) -> Any:
        """A NumPy view of an array or a tensor."""
        if type(value) is np.ndarray:
            self.watch.result_of(lambda: (value.shape, value.dtype))
            return value.view()
        if type(value) is not torch.Tensor:
            raise Unrecognised(f"it holds a {type(value).__name__} in place of an array")
        # The view would dangle if the tensor moved its memory. `numpy()` would forbid that for good.
        self.watch.result_of(lambda: (value.data_ptr(), value.shape, value.stride(), value.requires_grad))
        if value.is_neg():
            raise Unrecognised("it holds a negated view of a tensor")
        return np.from_dlpack(value)

    def steps(self) -> list[Step]:
        if self.attribute("target_transform") is not None:
            raise Unrecognised("it has a target_transform")
        if (transform := self.attribute("transform")) is None:
            raise Unrecognised("it has no transform")
        entries = Program(transform, self.watch).entries
        described = [entry.described for entry in entries if entry.described]
        if self.is_exact and len(described) == len(entries) and not all(one.is_exact for one in described):
            raise Unrecognised(MAY_ROUND)
        # Where every bit must be the same, the check of whole samples is stricter than that of each step.
        if len(described) < len(entries) or not (self.is_exact or all(entry.lowered for entry in entries)):
            raise Unrecognised("a step of its transform runs in Python")
        return [one.native for one in described]

    def labels(self, name: str, *, are_ints: bool) -> Column:
        """`are_ints` says that the data set calls `int` on each."""
        labels = self.attribute(name)
        if type(labels) is list:
            return Column.of_ints(labels) if are_ints else Column.of_items(labels)
        array = self.array(labels)
        if are_ints and array.ndim != 1:
            raise Unrecognised("its labels have more than one dimension")
        return Column.of_rows(array, np.dtype(np.int64) if are_ints else array.dtype)


def _of_tensors(reader: _Reader) -> Layout:
    tensors = reader.attribute("tensors")
    reader.watch.result_of(lambda: list(map(id, tensors)))
    return _OnePart([Column.of_rows(array, array.dtype) for array in map(reader.array, tensors)], [])


def _of_images(reader: _Reader, *, labels: str, are_ints: bool, is_planar: bool) -> Layout:
    steps = reader.steps()
    pixels = reader.array(reader.attribute("data"))
    # CIFAR's array has its channels last, but its memory has them first.
    if pixels.ndim == 4 and not is_planar and pixels.strides[3] > pixels.strides[1]:
        pixels, is_planar = pixels.transpose(0, 3, 1, 2), True
    images = Column.of_images(pixels, is_planar, steps, reader.is_exact)
    return _OnePart([images, reader.labels(labels, are_ints=are_ints)], steps)


def _of_qmnist(reader: _Reader) -> Layout:
    steps, labels = reader.steps(), reader.array(reader.attribute("targets"))
    images = Column.of_images(reader.array(reader.attribute("data")), False, steps, reader.is_exact)
    if reader.attribute("compat"):
        return _OnePart([images, Column.of_rows(labels[:, 0], np.dtype(np.int64))], steps)
    return _OnePart([images, Column.of_rows(labels, labels.dtype)], steps)


def _try_out(steps: list[Step]) -> None:
    """Draws `steps` for a large photograph. They must end in a tensor, unless chance is against it."""
    from .pictures import after

    picture, reasons = Picture.blank((3000, 4000), 3, Held.PILLOW, False), []
    assert picture
    for seed in range(4):
        result, _, refusal = after(picture, steps, torch.Generator().manual_seed(seed))
        if refusal or result.held == Held.PILLOW:
            reasons.append("a step of its transform runs in Python" if refusal else "it gives Pillow images")
    if len(reasons) > 1:
        raise Unrecognised(reasons[0])


def _of_folder(reader: _Reader) -> Layout:
    import torchvision
    from PIL import Image

    from .lazy_image import loaded_picture

    folder = vars(torchvision.datasets.folder)
    loader, samples = reader.attribute("loader"), reader.attribute("samples")

    def used() -> tuple[Any, ...]:
        return folder["pil_loader"], Image.open, Image.MAX_IMAGE_PIXELS, torchvision.get_image_backend()

    reader.watch.result_of(used)
    is_pillows = loader in (folder["default_loader"], folder["pil_loader"]) and used()[-1] == "PIL"
    if not (is_pillows and all(map(is_original, [loader, *used()[:2]]))):
        raise Unrecognised("it has a loader of its own")
    if reader.is_exact:
        raise Unrecognised(MAY_ROUND)
    if type(samples) not in (list, tuple):
        raise Unrecognised("its samples are not in a list")
    steps = reader.steps()
    _try_out(steps)
    images = Column.of_files(samples, loaded_picture, int(min(Image.MAX_IMAGE_PIXELS or 2**62, 2**62)), steps)
    return _OnePart([images, Column.of_seconds(samples)], steps, is_in_memory=False)


_SETS = "torchvision.datasets"
_LAYOUTS: list[tuple[str, str, Callable[[_Reader], Layout]]] = [
    ("torch.utils.data", "TensorDataset", _of_tensors),
    (_SETS, "MNIST", partial(_of_images, labels="targets", are_ints=True, is_planar=False)),
    (_SETS, "QMNIST", _of_qmnist),
    (_SETS, "USPS", partial(_of_images, labels="targets", are_ints=True, is_planar=False)),
    (_SETS, "CIFAR10", partial(_of_images, labels="targets", are_ints=False, is_planar=False)),
    (_SETS, "SVHN", partial(_of_images, labels="labels", are_ints=True, is_planar=True)),
    (_SETS, "STL10", partial(_of_images, labels="labels", are_ints=True, is_planar=True)),
    (_SETS, "DatasetFolder", _of_folder),
]


def layout_maker(kind: type) -> Callable[..., Layout] | None:
    """What finds the layout of a data set of this class, if a known, unchanged method reads its samples."""
    method = getattr(kind, "__getitem__", None)
    if not is_original(method) or kind.__getattribute__ is not object.__getattribute__:  # type: ignore[comparison-overlap]
        return None
    if method is exported("datasets.arrow_dataset", "Dataset.__getitem__"):
        from .arrow import ArrowLayout

        return ArrowLayout
    for module, name, make in _LAYOUTS:
        if method is exported(module, f"{name}.__getitem__"):
            return partial(_with_reader, make)
    return None


def _with_reader(make: Callable[[_Reader], Layout], dataset: Any, watch: Watch, way: Way) -> Layout:
    if getattr(dataset, "__getitems__", None):
        raise Unrecognised("it has a `__getitems__` of its own")
    return make(_Reader(dataset, watch, is_exact=not way.is_compiled))

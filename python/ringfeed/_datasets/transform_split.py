"""Divides a data set's transform into the steps that Rust runs and those that are left to Python."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._backend import backend
from .._native import Stage, staged
from ..transforms import Compose, Normalize, ToTensor, _Recipe, _Transform
from .foreign import is_compose, is_to_tensor, pillow_steps

Step = Callable[[Any], Any]


def _steps(transform: Any) -> Iterator[Any]:
    if type(transform) is Compose or is_compose(transform):
        transform = transform.transforms
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _steps(step)
    elif callable(transform) and not isinstance(transform, type):
        yield transform
    elif transform is not None:
        raise TypeError(f"a transform should be a callable object or a list of them, not {transform!r}")


def for_tensors(transform: Any) -> Any:
    """Puts ringfeed's `ToTensor` in place of torchvision's, so that the steps before it get a tensor."""
    steps = list(_steps(transform))
    if not any(map(is_to_tensor, steps)):
        return transform
    return Compose([ToTensor() if is_to_tensor(step) else step for step in steps])


def is_native(step: Any) -> bool:
    return isinstance(step, _Transform) and type(step).__call__ is _Transform.__call__


class Conversion:
    """A step that changes how an image is held, and leaves its pixels where they are."""


class _ToPillow(Conversion):
    """Turns a uint8 tensor into a Pillow image."""

    def __call__(self, image: Any) -> Any:
        from PIL import Image

        pixels = np.asarray(image)
        if pixels.dtype != np.uint8:
            return image
        return Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))


class _FromPillow(Conversion):
    """Turns a Pillow image into a uint8 tensor."""

    def __call__(self, image: Any) -> Any:
        if not hasattr(image, "getbands"):
            return image
        pixels = np.array(np.atleast_3d(image).transpose(2, 0, 1), order="C")
        return backend.as_tensor(pixels)


class _AnyToTensor(Conversion):
    """Torchvision's `ToTensor`, also for the tensors that ringfeed's steps give."""

    def __init__(self, theirs: Step) -> None:
        self._theirs, self._ours = theirs, ToTensor()

    def __call__(self, image: Any) -> Any:
        return (self._ours if isinstance(image, backend.TENSOR or ()) else self._theirs)(image)


def _for_any_image(step: Step) -> Step:
    return _AnyToTensor(step) if is_to_tensor(step) else step


def _with_conversions(steps: list[Any]) -> list[Step]:
    """The steps for a uint8 tensor, which becomes a Pillow image for those that were written for one."""
    scaled = next((place for place, step in enumerate(steps) if isinstance(step, Normalize)), len(steps))
    count = pillow_steps(steps[:scaled])
    result: list[Step] = []
    for place, step in enumerate(steps):
        if place < count and not is_native(step) and (place == 0 or is_native(steps[place - 1])):
            result.append(_ToPillow())
        result.append(_for_any_image(step))
        if place == count - 1:
            result.append(_FromPillow())
    return result


class TransformSplit:
    """A transform as a `recipe` of first steps for Rust, and the `rest` for Python.

    `is_alone` says that a sample has one image and nothing that follows it.
    """

    def __init__(self, transform: Any, layout: str, *, is_alone: bool = True) -> None:
        if layout not in ("CHW", "HWC"):
            raise ValueError(f'layout should be "CHW" or "HWC", not {layout!r}')
        self._steps, self.recipe = list(_steps(transform)), _Recipe()
        rest = list(self._steps)
        while rest:
            step = ToTensor() if is_to_tensor(rest[0]) else rest[0]
            if not (is_native(step) and step._add_to(self.recipe)):
                break
            del rest[0]
        self.rest = list(map(_for_any_image, rest)) if self.recipe.normal else _with_conversions(rest)
        self.is_random = self.recipe.is_random
        self.ends_channels_last = layout == "HWC"
        # Pillow keeps the channels last, so Rust's result is then used as it is.
        self._starts_channels_last = is_alone and bool(rest) and isinstance(self.rest[0], _ToPillow)
        self.recipe.is_channels_last = self._starts_channels_last if rest else self.ends_channels_last

    def finish(self, image: Any) -> Any:
        """Runs the steps that are left to Python on what Rust has made."""
        if self._starts_channels_last:
            image = np.moveaxis(np.asarray(image), -1, 0)
        return self._run(self.rest, image) if self.rest else image

    def run_all(self, image: Any) -> Any:
        """Runs every step on an image that Rust has not decoded."""
        return self._run(list(map(_for_any_image, self._steps)), image)

    def _run(self, steps: list[Step], image: Any) -> Any:
        for step in steps:
            image = staged(Stage.TRANSFORM, step, image)
        return _channels_last(image) if self.ends_channels_last and hasattr(image, "ndim") else image


def _channels_last(image: Any) -> Any:
    return np.moveaxis(image, 0, -1) if isinstance(image, np.ndarray) else image.movedim(0, -1)

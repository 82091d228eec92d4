"""Divides a data set's transform into the steps that Rust runs and those that are left to Python."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._backend import backend
from .._native import Stage, staged
from ..transforms import Compose, Normalize, ToTensor
from ..transforms._base import _Recipe, from_pillow, is_native, to_pillow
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


def _check_order(steps: list[Any]) -> None:
    """Raises if a step that takes only bytes is sure to get floats."""
    gets_floats = False
    for step in steps:
        if not is_native(step):
            gets_floats = is_to_tensor(step)
        elif gets_floats:
            step._check_floats()
        else:
            gets_floats = isinstance(step, Normalize)


class Conversion:
    """A step that changes how an image is held, and leaves its pixels where they are."""


class _ToPillow(Conversion):
    """Turns a uint8 tensor into a Pillow image."""

    def __call__(self, image: Any) -> Any:
        return to_pillow(image)


class _FromPillow(Conversion):
    """Turns a Pillow image into a uint8 tensor."""

    def __call__(self, image: Any) -> Any:
        return from_pillow(image)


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
        _check_order(self._steps)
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

"""Divides a data set's transform into the steps that Rust runs and those that are left to Python."""

from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from ._native import Stage, staged
from .transforms import Compose, ToTensor, _Recipe, _Transform


def _steps(transform: Any) -> Iterator[Any]:
    kind = type(transform)
    name = kind.__name__ if kind.__module__.startswith("torchvision.transforms") else None
    if kind is Compose or name == "Compose":
        transform = transform.transforms
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _steps(step)
    elif name == "ToTensor":
        # Torchvision's takes only Pillow's images.
        yield ToTensor()
    elif callable(transform) and not isinstance(transform, type):
        yield transform
    elif transform is not None:
        raise TypeError(f"a transform should be a callable object or a list of them, not {transform!r}")


def _is_native(step: Any) -> bool:
    return isinstance(step, _Transform) and type(step).__call__ is _Transform.__call__


class Pipeline:
    def __init__(self, transform: Any, layout: str) -> None:
        if layout not in ("CHW", "HWC"):
            raise ValueError(f'layout should be "CHW" or "HWC", not {layout!r}')
        steps = list(_steps(transform))
        native = list(takewhile(_is_native, steps))
        self.rest: list[Callable[[Any], Any]] = steps[len(native) :]
        self.recipe = _Recipe(*native, layout="CHW" if self.rest else layout)
        self.is_random = self.recipe.is_random()
        if self.rest and layout == "HWC":
            self.rest.append(_channels_last)

    def finish(self, image: Any) -> Any:
        for step in self.rest:
            image = staged(Stage.TRANSFORM, step, image)
        return image


def _channels_last(image: Any) -> Any:
    return np.moveaxis(image, 0, -1) if isinstance(image, np.ndarray) else image.movedim(0, -1)

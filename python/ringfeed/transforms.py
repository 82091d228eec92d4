"""Image transforms with torchvision's names and arguments. A data set of ringfeed runs them in Rust.

Called on its own, each takes a Pillow image, or an array or a tensor of shape (channels, height, width).
"""

import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from . import _native
from ._backend import backend

__all__ = [
    "CenterCrop",
    "Compose",
    "Grayscale",
    "ImagesOnly",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "ToTensor",
]

_Size = int | Sequence[int]
# Pillow's numbers for them.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)


def _numbers(value: Any, name: str, *lengths: int, kind: Callable[[Any], Any] = operator.index) -> list[Any]:
    numbers = [kind(number) for number in np.atleast_1d(np.asarray(value)).tolist()]
    if len(numbers) not in lengths or (kind is operator.index and min(numbers) < 0):
        raise ValueError(f"{name} should be {' or '.join(map(str, lengths))} number(s) from 0, not {value!r}")
    return numbers


def _size(size: _Size) -> dict[str, int]:
    sides = _numbers(size, "size", 1, 2)
    return {"height": sides[0], "width": sides[-1]}


def _filter(interpolation: Any, antialias: bool | None) -> str:
    """The name of a filter, given as a name or as torchvision's or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    name = _FILTERS.get(value, str(value).lower().removesuffix("-exact"))
    if name not in _FILTERS.values():
        raise ValueError(
            f"interpolation should be one of {', '.join(_FILTERS.values())}, not {interpolation!r}"
        )
    if antialias is False:
        raise ValueError("resizing is always antialiased, as in Pillow")
    return name


class _Recipe:
    """Steps that run in one call of Rust. Scaling comes last, whatever its place."""

    def __init__(self, *transforms: "_Transform") -> None:
        self.steps: list[dict[str, Any]] = []
        self.normal: Any = None
        self.is_channels_last = self.is_random = False
        for transform in transforms:
            transform._add_to(self)

    def text(self) -> str:
        normal = self.normal and [values.tolist() for values in self.normal]
        return json.dumps({"steps": self.steps, "normal": normal, "is_channels_last": self.is_channels_last})


class _Transform:
    """A step that Rust can run. `_step` is its description in a recipe."""

    _step: dict[str, Any]
    _moves_pixels = True
    _is_random = False

    def _add_to(self, recipe: _Recipe) -> bool:
        """Adds the step, unless it would give other values before the recipe's scaling than after it."""
        if recipe.normal and not self._commutes_with(*recipe.normal):
            return False
        recipe.steps.append(self._step)
        recipe.is_random |= self._is_random
        return True

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        return True

    def _on_floats(self, image: Any, seed: int) -> Any:
        plan = _native.TransformPlan(_Recipe(self).text(), image.shape[1], image.shape[2], seed)
        planes = [plan.floats(plane.astype(np.float32).ravel(), place) for place, plane in enumerate(image)]
        return np.stack(planes).reshape(-1, *plan.size)

    def _pixels_of(self, picture: Any) -> Any:
        is_kept = picture.mode in ("L", "RGB", "YCbCr", "HSV", "LAB") and self._moves_pixels
        return picture if is_kept or picture.mode == "L" else picture.convert("RGB")

    def __call__(self, image: Any) -> Any:
        return self._run(image, backend.draw_seeds(1)[0] if self._is_random else 0)

    def _run(self, image: Any, seed: int) -> Any:
        if hasattr(image, "getbands"):
            image = np.atleast_3d(self._pixels_of(image)).transpose(2, 0, 1)
        pixels = np.asarray(image)
        if pixels.ndim != 3 or (pixels.dtype == np.uint8 and len(pixels) not in (1, 3)):
            raise ValueError(f"an image should have the shape (1 or 3, height, width), not {pixels.shape}")
        if pixels.dtype == np.uint8:
            recipe = _Recipe(*[Grayscale()] * (len(pixels) == 1), self)
            plan = _native.TransformPlan(recipe.text(), pixels.shape[1], pixels.shape[2], seed)
            rgb = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
            pixels = plan.pixels(np.ascontiguousarray(rgb))
        elif pixels.dtype.kind == "f":
            pixels = self._on_floats(pixels, seed)
        else:
            raise TypeError(f"{type(self).__name__} takes an image of uint8 or floats, not of {pixels.dtype}")
        return backend.as_tensor(pixels)

    def __repr__(self) -> str:
        (options,) = self._step.values()
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"


class Resize(_Transform):
    """Scales an image.

    Args:
        size: The length of the shorter side, or `(height, width)`.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos", or torchvision's or Pillow's constant.
        max_size: A limit on the longer side, if `size` is the shorter one.
        antialias: Must not be False. Scaling is always antialiased, as in Pillow.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.Resize(15)(image).shape
        torch.Size([3, 15, 20])
    """

    def __init__(
        self,
        size: _Size,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        sides, options = _numbers(size, "size", 1, 2), {"filter": _filter(interpolation, antialias)}
        if len(sides) == 1:
            self._step = {"Scale": {"side": sides[0], "limit": max_size, **options}}
        elif max_size is None:
            self._step = {"Resize": {"size": _size(size), **options}}
        else:
            raise ValueError("max_size goes only with the size of the shorter side")


class CenterCrop(_Transform):
    """Keeps the middle of an image. A smaller image is padded with black.

    Args:
        size: The result's `(height, width)`, or one number for a square.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.CenterCrop(24)(image).shape
        torch.Size([3, 24, 24])
    """

    def __init__(self, size: _Size) -> None:
        self._step = {"CenterCrop": {"size": _size(size)}}

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        return not mean.any()


class RandomResizedCrop(_Transform):
    """Scales a random part of an image to one size.

    Args:
        size: The result's `(height, width)`, or one number for a square.
        scale: The bounds of the part's share of the area.
        ratio: The bounds of the part's width divided by its height.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos", or torchvision's or Pillow's constant.
        antialias: Must not be False. Scaling is always antialiased, as in Pillow.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandomResizedCrop(24, scale=(0.5, 1))(image).shape
        torch.Size([3, 24, 24])
    """

    _is_random = True

    def __init__(
        self,
        size: _Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        bounds = {
            "scale": _numbers(scale, "scale", 2, kind=float),
            "ratio": _numbers(ratio, "ratio", 2, kind=float),
        }
        self._step = {
            "RandomResizedCrop": {"size": _size(size), **bounds, "filter": _filter(interpolation, antialias)}
        }


class RandomCrop(_Transform):
    """Pads an image, and keeps a random part.

    Args:
        size: The result's `(height, width)`, or one number for a square.
        padding: One number for all sides, two for the left and right and for the top and bottom, or four for
            the left, top, right and bottom.
        pad_if_needed: Whether to pad an image that is still smaller than `size`.
        fill: The grey or the RGB colour of constant padding.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandomCrop(32, padding=4)(image).shape
        torch.Size([3, 32, 32])
    """

    _is_random = True

    def __init__(
        self,
        size: _Size,
        padding: _Size | None = None,
        pad_if_needed: bool = False,
        fill: int | Sequence[int] = 0,
        padding_mode: str = "constant",
    ) -> None:
        sides = (_numbers(0 if padding is None else padding, "padding", 1, 2, 4) * 4)[:4]
        border = (
            {"constant": (_numbers(fill, "fill", 1, 3) * 3)[:3]}
            if padding_mode == "constant"
            else padding_mode
        )
        options = {"padding": sides, "pads_if_needed": bool(pad_if_needed), "border": border}
        self._step = {"RandomCrop": {"size": _size(size), **options}}

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        options = self._step["RandomCrop"]
        if isinstance(options["border"], str) or not (any(options["padding"]) or options["pads_if_needed"]):
            return True
        return not mean.any() and not any(options["border"]["constant"])


class RandomHorizontalFlip(_Transform):
    """Swaps left and right at random.

    Args:
        p: The probability of a swap.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomHorizontalFlip(p=1)(image).tolist()
        [[[2, 1], [4, 3]]]
    """

    _is_random = True

    def __init__(self, p: float = 0.5) -> None:
        self._step = {"HorizontalFlip": {"probability": float(p)}}


class RandomVerticalFlip(_Transform):
    """Swaps top and bottom at random.

    Args:
        p: The probability of a swap.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomVerticalFlip(p=1)(image).tolist()
        [[[3, 4], [1, 2]]]
    """

    _is_random = True

    def __init__(self, p: float = 0.5) -> None:
        self._step = {"VerticalFlip": {"probability": float(p)}}


class Grayscale(_Transform):
    """Turns an image grey.

    Args:
        num_output_channels: 1, or 3 for three equal channels.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.Grayscale()(image).shape
        torch.Size([1, 30, 40])
    """

    _moves_pixels = False

    def __init__(self, num_output_channels: int = 1) -> None:
        self._step = {"Grayscale": {"channels": operator.index(num_output_channels)}}

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        return not mean.any() and bool((std == 1).all())

    def _on_floats(self, image: Any, seed: int) -> Any:
        grey = np.tensordot(_LUMA, image, 1) if len(image) == 3 else image[0]
        return np.stack([grey] * self._step["Grayscale"]["channels"])


class Normalize(_Transform):
    """Gives `(value - mean) / std` as float32, where uint8 values are first divided by 255.

    Args:
        mean, std: One number, or one for each of three channels.
        inplace: Has no effect.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[0, 255]]], dtype=torch.uint8)
        >>> ringfeed.transforms.Normalize(0.5, 0.25)(image)
        tensor([[[-2.,  2.]]])
    """

    _moves_pixels = False

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
    ) -> None:
        self.mean, self.std = _numbers(mean, "mean", 1, 3, kind=float), _numbers(std, "std", 1, 3, kind=float)
        self._step = {"Normalize": {"mean": self.mean, "std": self.std}}

    def _add_to(self, recipe: _Recipe) -> bool:
        mean, std = recipe.normal or (np.zeros(3), np.ones(3))
        recipe.normal = (mean + std * self.mean, std * self.std)
        return True

    def _pixels_of(self, picture: Any) -> Any:
        """A picture's own bands as floats, as torchvision's `ToTensor` gives them."""
        pixels = np.asarray(picture)
        return pixels.astype(np.float32) / np.float32(255 if pixels.dtype == np.uint8 else 1)

    def _on_floats(self, image: Any, seed: int) -> Any:
        mean, std = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (self.mean, self.std))
        return np.ascontiguousarray((image - mean) / std)


class ToTensor(Normalize):
    """Gives float32 from 0 to 1. `Normalize` needs none before it.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[0, 255]]], dtype=torch.uint8)
        >>> ringfeed.transforms.ToTensor()(image)
        tensor([[[0., 1.]]])
    """

    def __init__(self) -> None:
        super().__init__(0, 1)


class ImagesOnly:
    """Marks a step of your own that leaves the pixels where they are, so masks and boxes can pass it by.

    Args:
        step: A function from an image to an image.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[0, 255]]], dtype=torch.uint8)
        >>> ringfeed.transforms.ImagesOnly(lambda image: 255 - image)(image).tolist()
        [[[255, 0]]]
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self.step = step

    def __call__(self, image: Any) -> Any:
        return self.step(image)

    def __repr__(self) -> str:
        return f"ImagesOnly({self.step!r})"


class Compose:
    """Runs steps in turn. A data set takes a plain list as well.

    Args:
        transforms: The steps, which are ringfeed's or any other callables.

    Example:
        >>> import torch
        >>> from ringfeed.transforms import CenterCrop, Compose, Resize
        >>> Compose([Resize(20), CenterCrop(16)])(torch.zeros(3, 30, 40, dtype=torch.uint8)).shape
        torch.Size([3, 16, 16])
    """

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = list(transforms)

    def __call__(self, image: Any) -> Any:
        for transform in self.transforms:
            image = transform(image)
        return image

    def __repr__(self) -> str:
        return f"Compose({self.transforms})"

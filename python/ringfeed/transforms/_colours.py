"""The steps that change values, and leave each pixel where it is."""

import operator
from typing import Any

import numpy as np

from ._arguments import _bounds, _count, _counts, _float, _floats, _Range, _Size
from ._base import _CheckedTransform, _Transform

_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)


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


class RandomGrayscale(_CheckedTransform):
    """Turns an image grey at random, and keeps its number of channels.

    Args:
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[255]], [[0]], [[0]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomGrayscale(p=1)(image).tolist()
        [[[76]], [[76]], [[76]]]
    """

    _moves_pixels = False

    def __init__(self, p: float = 0.1) -> None:
        self._describe_by_chance("Desaturate", {}, p=p)

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        return not mean.any() and bool((std == 1).all())


class GaussianBlur(_CheckedTransform):
    """Blurs an image by a random amount. Each of its sides must be longer than half of the kernel's.

    Args:
        kernel_size: The kernel's `(width, height)`, or one number for a square. The sides are odd.
        sigma: The bounds of the standard deviation in pixels, or one number for a fixed one.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[0, 0, 100, 0, 0]]], dtype=torch.uint8)
        >>> ringfeed.transforms.GaussianBlur((3, 1), sigma=1)(image).tolist()
        [[[0, 27, 45, 27, 0]]]
    """

    _moves_pixels = False

    def __init__(self, kernel_size: _Size, sigma: _Range = (0.1, 2.0)) -> None:
        sides, bounds = _counts(kernel_size, "kernel_size", 1, 2), _floats(sigma, "sigma", 1, 2)
        options = {"kernel": {"height": sides[-1], "width": sides[0]}, "sigma": [bounds[0], bounds[-1]]}
        self._describe("GaussianBlur", options, kernel_size=kernel_size, sigma=sigma)


class _ColourChange(_CheckedTransform):
    """A step whose result depends on the scale of the values, so that it takes only bytes."""

    _moves_pixels = _takes_floats = False


def _jitter_bounds(value: _Range | None, name: str) -> list[float] | None:
    """The bounds of a factor or of the hue's turn, or None if they change nothing."""
    if value is None:
        return None
    neutral = 0 if name == "hue" else 1
    bounds = _bounds(value, name, neutral)
    if name != "hue" and np.size(value) == 1:
        bounds[0] = max(bounds[0], 0)
    return None if bounds == [neutral, neutral] else bounds


class ColorJitter(_ColourChange):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Args:
        brightness, contrast, saturation: The bounds of a factor, or one number for its distance from 1.
        hue: The bounds of the turn as a share of the circle, from -0.5 to 0.5, or one number for either way.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[10, 200]]], dtype=torch.uint8)
        >>> ringfeed.transforms.ColorJitter(brightness=(2, 2))(image).tolist()
        [[[20, 255]]]
    """

    def __init__(
        self,
        brightness: _Range | None = 0,
        contrast: _Range | None = 0,
        saturation: _Range | None = 0,
        hue: _Range | None = 0,
    ) -> None:
        given = {"brightness": brightness, "contrast": contrast, "saturation": saturation, "hue": hue}
        options = {name: _jitter_bounds(value, name) for name, value in given.items()}
        self._describe("ColorJitter", options, **given)


class RandomAdjustSharpness(_ColourChange):
    """Sharpens or softens an image at random.

    Args:
        sharpness_factor: 0 softens, 1 changes nothing, and 2 sharpens.
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandomAdjustSharpness(2)(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        options = {"factor": _float(sharpness_factor, "sharpness_factor")}
        self._describe_by_chance("Sharpness", options, sharpness_factor=sharpness_factor, p=p)


class RandomSolarize(_ColourChange):
    """Inverts the bright values at random.

    Args:
        threshold: The lowest value that is inverted, on the scale of 0 to 255.
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[100, 200]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomSolarize(128, p=1)(image).tolist()
        [[[100, 55]]]
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        options = {"threshold": _float(threshold, "threshold")}
        self._describe_by_chance("Solarize", options, threshold=threshold, p=p)


class RandomPosterize(_ColourChange):
    """Clears the lower bits of each value at random.

    Args:
        bits: The number of bits that are kept, from 1 to 8.
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[100, 200]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomPosterize(2, p=1)(image).tolist()
        [[[64, 192]]]
    """

    def __init__(self, bits: int, p: float = 0.5) -> None:
        if _count(bits, "bits") not in range(1, 9):
            raise ValueError(f"bits should be 1 to 8, not {bits!r}")
        self._describe_by_chance("Posterize", {"bits": _count(bits, "bits")}, bits=bits, p=p)


class RandomEqualize(_ColourChange):
    """Flattens each channel's histogram at random.

    Args:
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandomEqualize()(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(self, p: float = 0.5) -> None:
        self._describe_by_chance("Equalize", {}, p=p)


class RandomAutocontrast(_ColourChange):
    """Stretches each channel to the whole range at random.

    Args:
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[100, 110, 151]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomAutocontrast(p=1)(image).tolist()
        [[[0, 50, 255]]]
    """

    def __init__(self, p: float = 0.5) -> None:
        self._describe_by_chance("Autocontrast", {}, p=p)


class RandomInvert(_ColourChange):
    """Inverts every value at random.

    Args:
        p: The probability of a change.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[0, 200]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomInvert(p=1)(image).tolist()
        [[[255, 55]]]
    """

    def __init__(self, p: float = 0.5) -> None:
        self._describe_by_chance("Invert", {}, p=p)

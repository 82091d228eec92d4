"""The steps that scale, crop, pad and flip."""

from collections.abc import Sequence
from typing import Any

from ._arguments import _border, _counts, _Fill, _filter, _numbers, _Size, _size
from ._base import _CheckedTransform, _Transform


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
        options = {
            "padding": sides,
            "pads_if_needed": bool(pad_if_needed),
            "border": _border(fill, padding_mode),
        }
        self._step = {"RandomCrop": {"size": _size(size), **options}}

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        options = self._step["RandomCrop"]
        if isinstance(options["border"], str) or not (any(options["padding"]) or options["pads_if_needed"]):
            return True
        return not mean.any() and not any(options["border"]["constant"])


class Pad(_CheckedTransform):
    """Adds pixels around an image.

    Args:
        padding: One number for all sides, two for the left and right and for the top and bottom, or four for
            the left, top, right and bottom.
        fill: The grey or the RGB colour of constant padding.
        padding_mode: "constant", "edge", "reflect" or "symmetric".

    Example:
        >>> import torch
        >>> image = torch.tensor([[[1, 2]]], dtype=torch.uint8)
        >>> ringfeed.transforms.Pad((1, 0), fill=9)(image).tolist()
        [[[9, 1, 2, 9]]]
    """

    _is_random = False

    def __init__(self, padding: _Size, fill: _Fill = 0, padding_mode: str = "constant") -> None:
        sides = (_counts(padding, "padding", 1, 2, 4) * 4)[:4]
        options = {"padding": sides, "border": _border(fill, padding_mode)}
        self._describe("Pad", options, padding=padding, fill=fill, padding_mode=padding_mode)

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        border = self._step["Pad"]["border"]
        return isinstance(border, str) or not (mean.any() or any(border["constant"]))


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

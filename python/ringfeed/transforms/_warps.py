"""The steps that turn, shear and distort."""

from collections.abc import Sequence
from typing import Any

from ._arguments import _bounds, _Fill, _float, _floats, _Range, _sampling
from ._base import _CheckedTransform


def _pair(value: Sequence[float] | None, name: str) -> list[float] | None:
    return None if value is None else _floats(value, name, 2)


def _shears(shear: _Range | None) -> list[list[float]]:
    """The bounds for none, one or both of the axes."""
    if shear is None:
        return []
    numbers = _floats(shear, "shear", 1, 2, 4)
    return [numbers[:2], numbers[2:]] if len(numbers) == 4 else [_bounds(shear, "shear")]


class _Warp(_CheckedTransform):
    """A step that fills the parts of its result that show nothing of the image."""

    _sampling: dict[str, Any]

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        # Bicubic interpolation overshoots, which floats keep and bytes clip.
        is_black = not any(self._sampling["fill"] or ())
        return is_black and not mean.any() and self._sampling["filter"] != "bicubic"


class RandomRotation(_Warp):
    """Turns an image against the clock by a random angle.

    Args:
        degrees: The angle's bounds, or one number for that many degrees either way.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        expand: Whether the result grows to hold the whole image. A batch then needs a crop or a resize.
        center: The point `(x, y)` that stays, in pixels from the top left. The default is the middle.
        fill: The grey or the RGB colour outside the image.

    Example:
        >>> import torch
        >>> image = torch.tensor([[[1, 2], [3, 4]]], dtype=torch.uint8)
        >>> ringfeed.transforms.RandomRotation((90, 90))(image).tolist()
        [[[2, 4], [1, 3]]]
    """

    def __init__(
        self,
        degrees: _Range,
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: _Fill = 0,
    ) -> None:
        self._sampling = _sampling(interpolation, fill)
        options = {
            "degrees": _bounds(degrees, "degrees"),
            "expands": bool(expand),
            "center": _pair(center, "center"),
            "sampling": self._sampling,
        }
        self._describe("Rotation", options, degrees=degrees, expand=expand, center=center, **self._sampling)


class RandomAffine(_Warp):
    """Turns, shifts, scales and shears an image at random, and keeps its size.

    Args:
        degrees: The bounds of the turn with the clock, or one number for that many degrees either way.
        translate: The largest shifts across and down, as shares of the width and of the height.
        scale: The bounds of the factor by which the image grows.
        shear: The degrees of a shear across, as one number for either way or as two bounds. Two further
            bounds add a shear down.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: The grey or the RGB colour outside the image.
        center: The centre `(x, y)` of the turn, in pixels from the top left. The default is the middle.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1))(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(
        self,
        degrees: _Range,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: _Range | None = None,
        interpolation: Any = "nearest",
        fill: _Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self._sampling = _sampling(interpolation, fill)
        options = {
            "degrees": _bounds(degrees, "degrees"),
            "translate": _pair(translate, "translate"),
            "scale": _pair(scale, "scale"),
            "shear": _shears(shear),
            "center": _pair(center, "center"),
        }
        self._describe("Affine", {**options, "sampling": self._sampling}, **options, **self._sampling)


class RandomPerspective(_Warp):
    """Shows an image from a random point of view, and keeps its size.

    Args:
        distortion_scale: How far each corner may move, as a share of the way to the middle.
        p: The probability of a change.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: The grey or the RGB colour outside the image.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandomPerspective(0.3, p=1)(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(
        self, distortion_scale: float = 0.5, p: float = 0.5, interpolation: Any = "bilinear", fill: _Fill = 0
    ) -> None:
        self._sampling = _sampling(interpolation, fill)
        options = {"distortion": _float(distortion_scale, "distortion_scale"), "sampling": self._sampling}
        self._describe_by_chance(
            "Perspective", options, distortion_scale=distortion_scale, p=p, **self._sampling
        )

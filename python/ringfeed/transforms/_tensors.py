"""The steps that set the final tensor's values: scaling and erasing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import _floats, _numbers
from ._base import _CheckedTransform, _Recipe, _Transform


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
        if recipe.erases:
            return False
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


class RandomErasing(_CheckedTransform):
    """Overwrites a random rectangle. It is quickest as the last step, after `Normalize`.

    Args:
        p: The probability of a change.
        scale: The bounds of the rectangle's share of the area.
        ratio: The bounds of the rectangle's height divided by its width.
        value: One number, one for each of three channels, or "random" for standard normal noise. An image of
            uint8 takes only whole numbers from 0 to 255.
        inplace: Has no effect.

    Example:
        >>> import torch
        >>> erase = ringfeed.transforms.RandomErasing(p=1, scale=(0.25, 0.25), ratio=(1, 1))
        >>> erase(torch.ones(1, 8, 8)).sum()
        tensor(48.)
    """

    _moves_pixels = False
    _erases = _may_follow_erasing = True

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        if isinstance(value, str) and value != "random":
            raise ValueError(f'value should be 1 or 3 numbers or "random", not {value!r}')
        values = None if isinstance(value, str) else (_floats(value, "value", 1, 3) * 3)[:3]
        shares = _floats(scale, "scale", 2)
        if max(shares) > 1:
            raise ValueError(f"scale should be two shares from 0 to 1, not {scale!r}")
        options = {"scale": shares, "ratio": _floats(ratio, "ratio", 2), "values": values}
        self._describe_by_chance("Erase", options, p=p, scale=scale, ratio=ratio, value=value)

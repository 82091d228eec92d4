"""The steps that choose among changes of geometry and colour."""

import json
from typing import Any

from .. import _native
from ._arguments import _count, _Fill, _float, _sampling
from ._base import _CheckedTransform


class _Policy(_CheckedTransform):
    """A step that may move pixels and may change colours."""

    _takes_floats = False

    def _describe_policy(self, policy: dict[str, Any], sampling: dict[str, Any], /, **arguments: Any) -> None:
        self._describe("Augment", {"policy": policy, "sampling": sampling}, **arguments, **sampling)


class AutoAugment(_Policy):
    """Makes one of the pairs of changes that AutoAugment (Cubuk and others, 2019) has learnt for a data set.

    Args:
        policy: "imagenet", "cifar10" or "svhn", or torchvision's constant.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: The grey or the RGB colour outside the image.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.AutoAugment("cifar10")(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(self, policy: Any = "imagenet", interpolation: Any = "nearest", fill: _Fill = None) -> None:
        name = str(getattr(policy, "value", policy)).lower()
        if (pairs := _native.auto_augment_pairs(name)) is None:
            raise ValueError(f"policy should be one of imagenet, cifar10, svhn, not {policy!r}")
        self._describe_policy(
            {"Auto": {"pairs": json.loads(pairs)}}, _sampling(interpolation, fill), policy=name
        )


class RandAugment(_Policy):
    """Makes several random changes of one magnitude.

    Args:
        num_ops: The number of changes.
        magnitude: Their strength, from 0 to below `num_magnitude_bins`.
        num_magnitude_bins: The number of magnitudes.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: The grey or the RGB colour outside the image.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.RandAugment(num_ops=2, magnitude=9)(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: _Fill = None,
    ) -> None:
        given = {"num_ops": num_ops, "magnitude": magnitude, "num_magnitude_bins": num_magnitude_bins}
        count, strength, bins = (_count(value, name) for name, value in given.items())
        policy = {"Rand": {"count": count, "strength": strength, "bins": bins}}
        self._describe_policy(policy, _sampling(interpolation, fill), **given)


class TrivialAugmentWide(_Policy):
    """Makes one random change of a random magnitude.

    Args:
        num_magnitude_bins: The number of magnitudes.
        interpolation: "nearest", "bilinear" or "bicubic", or torchvision's or Pillow's constant.
        fill: The grey or the RGB colour outside the image.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.TrivialAugmentWide()(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: _Fill = None
    ) -> None:
        policy = {"TrivialWide": {"bins": _count(num_magnitude_bins, "num_magnitude_bins")}}
        self._describe_policy(policy, _sampling(interpolation, fill), num_magnitude_bins=num_magnitude_bins)


class AugMix(_Policy):
    """Blends an image with the results of several chains of random changes. Masks and boxes cannot follow it.

    Args:
        severity: The strength of the changes, from 1 to 10.
        mixture_width: The number of chains.
        chain_depth: The number of changes in a chain, or -1 for one to three.
        alpha: The parameter of the Dirichlet distributions from which the blend's weights are drawn.
        all_ops: Whether brightness, saturation, contrast and sharpness are among the changes.
        interpolation: "nearest" or "bilinear", or torchvision's or Pillow's constant.
        fill: The grey or the RGB colour outside the image.

    Example:
        >>> import torch
        >>> image = torch.zeros(3, 30, 40, dtype=torch.uint8)
        >>> ringfeed.transforms.AugMix(severity=5)(image).shape
        torch.Size([3, 30, 40])
    """

    def __init__(
        self,
        severity: int = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: float = 1.0,
        all_ops: bool = True,
        interpolation: Any = "bilinear",
        fill: _Fill = None,
    ) -> None:
        options = {
            "severity": _count(severity, "severity"),
            "width": _count(mixture_width, "mixture_width"),
            "depth": _count(chain_depth, "chain_depth") if _float(chain_depth, "chain_depth") > 0 else None,
            "alpha": _float(alpha, "alpha"),
            "has_all_changes": bool(all_ops),
        }
        chains = {
            "mixture_width": mixture_width,
            "chain_depth": chain_depth,
            "alpha": alpha,
            "all_ops": all_ops,
        }
        self._describe_policy({"Mix": options}, _sampling(interpolation, fill), severity=severity, **chains)

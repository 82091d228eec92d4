"""Image transforms with torchvision's names and arguments. A data set of ringfeed runs them in Rust.

Called on its own, each takes a Pillow image, or an array or a tensor of shape (channels, height, width).
"""

from ._base import _Recipe as _Recipe  # The first release's pickles name it here.
from ._colours import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from ._containers import Compose, ImagesOnly, RandomApply, RandomChoice, RandomOrder
from ._crops import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from ._policies import AugMix, AutoAugment, RandAugment, TrivialAugmentWide
from ._tensors import Normalize, RandomErasing, ToTensor
from ._warps import RandomAffine, RandomPerspective, RandomRotation

__all__ = [
    "AugMix",
    "AutoAugment",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "GaussianBlur",
    "Grayscale",
    "ImagesOnly",
    "Normalize",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomOrder",
    "RandomPerspective",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToTensor",
    "TrivialAugmentWide",
]

# Pickles, tracebacks and `help()` name this package, whichever of its files defines a step.
for _name in __all__:
    globals()[_name].__module__ = __name__

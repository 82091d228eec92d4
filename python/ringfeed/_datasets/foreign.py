"""What is known about torchvision's and timm's transforms. Neither is imported unless it is used."""

import inspect
from types import FunctionType, ModuleType
from typing import Any

from .._inspect.contents import Contents, names_in

_TO_TENSOR = {"MaybePILToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToNumpy", "ToTensor"}
# A function that uses one of these names turns a Pillow image into a tensor, or a tensor into one.
_FROM_PILLOW = {"PILToTensor", "ToTensor", "pil_to_tensor", "to_tensor"}
_TO_PILLOW = {"ToPILImage", "to_pil_image"}
# The transforms that come with torchvision's weights end with a tensor too.
_PRESETS = {"ImageClassification", "ObjectDetection", "SemanticSegmentation"}
_FOR_COLOURS = _TO_TENSOR | {
    *("ColorJitter", "ConvertImageDtype", "GaussianBlur", "GaussianNoise", "Grayscale", "JPEG", "Normalize"),
    *("LinearTransformation", "RGB", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize"),
    *("RandomChannelPermutation", "RandomErasing", "RandomGrayscale", "RandomInvert", "RandomPosterize"),
    *("RandomPhotometricDistort", "RandomSolarize", "ToPILImage", "ToPureTensor"),
}
_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
# These of torchvision's take no masks or boxes, or do to them what they do to an image.
_UNFIT = {"AugMix", "AutoAugment", "FiveCrop", "Lambda", "RandAugment", "TenCrop", "TrivialAugmentWide"}


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def name_in_torchvision(step: Any) -> str | None:
    return type(step).__name__ if _library(type(step)) == "torchvision" else None


def _classes_within(contents: Contents) -> set[tuple[str, str]]:
    """The library and the name of each class of timm's or torchvision's."""
    kinds = {base for kind in contents.types() for base in kind.__mro__}
    return {(_library(kind), kind.__name__) for kind in kinds if _library(kind) in ("timm", "torchvision")}


def _is_torchvisions(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] == "torchvision"


def _names_used(contents: Contents) -> set[str]:
    """The names of torchvision's functions, and those in the user's own code that calls torchvision."""
    methods = [getattr(kind, name, None) for kind in contents.types() for name in ("__call__", "forward")]
    found = set[str]()
    for function in [*contents.instances(FunctionType), *methods]:
        if not isinstance(function, FunctionType):
            continue
        names = names_in(function.__code__)
        if _is_torchvisions(function):
            found.add(function.__name__)
        elif any(_is_torchvisions(function.__globals__.get(name)) for name in names):
            found |= names
    return found


def pillow_steps(steps: list[Any]) -> int:
    """How many of the first steps were written for a Pillow image, up to the one that makes a tensor."""
    count = 0
    for place, step in enumerate(steps):
        contents = Contents({"step": step})
        found, used = _classes_within(contents), _names_used(contents)
        names = {name for _, name in found}
        if "ToPILImage" in names or (used & _TO_PILLOW and not names & _TO_TENSOR):
            break
        if names & (_TO_TENSOR | _PRESETS) or used & _FROM_PILLOW:
            return place + 1
        if any(library == "timm" and name != "RandomErasing" for library, name in found):
            count = place + 1
    return count


def changes_only_colours(step: Any) -> bool:
    name = type(step).__name__ if _library(type(step)) in ("timm", "torchvision") else None
    if name == "ToDtype":
        # A dict can give masks and boxes a type too.
        return not isinstance(step.dtype, dict)
    return all(map(changes_only_colours, step.transforms)) if name in _CONTAINERS else name in _FOR_COLOURS


def joint_transform(step: Any) -> Any:
    """The transform of torchvision's second version that does what `step` does, or None if there is none.

    It takes an image together with its masks and boxes.
    """
    if not any(_library(base) == "torchvision" for base in type(step).__mro__):
        return None
    from torchvision.transforms import v2
    from torchvision.tv_tensors import Mask

    name = name_in_torchvision(step)
    if name in _UNFIT:
        return None
    if isinstance(step, v2.Transform) and name not in _CONTAINERS:
        return step
    if name is None or not hasattr(v2, name):
        return None
    twin = getattr(v2, name)
    arguments = {key: getattr(step, key) for key in inspect.signature(twin).parameters if hasattr(step, key)}
    if name in _CONTAINERS:
        arguments["transforms"] = [joint_transform(inner) for inner in step.transforms]
        if None in arguments["transforms"]:
            return None
    if "fill" in arguments:
        arguments["fill"] = {Mask: 0, "others": arguments["fill"]}
    return twin(**arguments)

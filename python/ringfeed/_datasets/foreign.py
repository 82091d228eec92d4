"""What is known about torchvision's and timm's transforms. Neither is imported unless it is used."""

import inspect
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from .._common.packages import package_of
from .._inspect.contents import Contents, names_in
from .._inspect.libraries import VERSION_1, VERSION_2, exported

_Code = type | FunctionType | ModuleType

_MODULES = (
    *(
        VERSION_1,
        VERSION_2,
        f"{VERSION_1}.functional",
        f"{VERSION_2}.functional",
        f"{VERSION_1}._presets",
    ),
    *("timm.data.transforms", "timm.data.random_erasing"),
)
# Each set below has names of what those modules export. `_exported` turns them into the objects.
_TO_TENSOR = {"MaybePILToTensor", "MaybeToTensor", "PILToTensor", "ToImage", "ToNumpy", "ToTensor"}
# A function that uses one of these turns a Pillow image into a tensor, or a tensor into one.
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


def _exported(names: Iterable[str], modules: Iterable[str] = _MODULES) -> set[Any]:
    """The classes and functions that have these names in those of `modules` that are imported."""
    return {exported(module, name) for module in modules for name in names} - {None}


def is_compose(step: Any) -> bool:
    """Whether `step` is torchvision's `Compose`."""
    return type(step) in _exported(["Compose"], (VERSION_1, VERSION_2))


def is_to_tensor(step: Any) -> bool:
    """Whether `step` is torchvision's `ToTensor`."""
    return type(step) in _exported(["ToTensor"], (VERSION_1, VERSION_2))


def _library(value: _Code) -> str:
    """The package that defines `value`."""
    return package_of(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _torchvision_used(contents: Contents) -> set[Any]:
    """Torchvision's functions in `contents`, and what the user's code there names of torchvision."""
    methods = [getattr(kind, name, None) for kind in contents.types() for name in ("__call__", "forward")]
    found = set[Any]()
    for function in [*contents.instances(FunctionType), *methods]:
        if not isinstance(function, FunctionType):
            continue
        if _library(function) == "torchvision":
            found.add(function)
        else:
            found |= _named_by(function)
    return found


def _named_by(function: FunctionType) -> set[Any]:
    """What `function` names of torchvision, also through modules, as in `transforms.functional.to_tensor`."""
    names, found, namespaces = names_in(function.__code__), set[Any](), [function.__globals__]
    for namespace in namespaces:
        values = [value for value in map(namespace.get, names) if isinstance(value, _Code)]
        new = {value for value in values if _library(value) == "torchvision"} - found
        found |= new
        namespaces += [vars(value) for value in new if isinstance(value, ModuleType)]
    return found


def pillow_steps(steps: list[Any]) -> int:
    """How many of the first steps were written for a Pillow image, up to the one that makes a tensor."""
    count, to_tensor, to_pillow = 0, _exported(_TO_TENSOR), _exported(_TO_PILLOW)
    for place, step in enumerate(steps):
        contents = Contents({"step": step})
        held, used = {base for kind in contents.types() for base in kind.__mro__}, _torchvision_used(contents)
        if held & to_pillow or (used & to_pillow and not held & to_tensor):
            break
        if held & (to_tensor | _exported(_PRESETS)) or used & _exported(_FROM_PILLOW):
            return place + 1
        if any(_library(kind) == "timm" for kind in held - _exported(["RandomErasing"])):
            count = place + 1
    return count


def changes_only_colours(step: Any) -> bool:
    """Whether `step` is one of torchvision's or timm's that leave every pixel where it is."""
    if type(step) in _exported(["ToDtype"]):
        # A dict can give masks and boxes a type too.
        return not isinstance(step.dtype, dict)
    if type(step) in _exported(_CONTAINERS):
        return all(map(changes_only_colours, step.transforms))
    return type(step) in _exported(_FOR_COLOURS)


def joint_transform(step: Any) -> Any:
    """The transform of torchvision's second version that does what `step` does, or None if there is none.

    That transform takes an image together with its masks and boxes.
    """
    kind = type(step)
    if not any(_library(base) == "torchvision" for base in kind.__mro__):
        return None
    from torchvision import transforms
    from torchvision.transforms import v2
    from torchvision.tv_tensors import Mask

    is_container = kind in _exported(_CONTAINERS)
    if kind in _exported(_UNFIT):
        return None
    if isinstance(step, v2.Transform) and not is_container:
        return step
    twins = (twin for name, twin in vars(v2).items() if kind is twin or kind is vars(transforms).get(name))
    if (twin := next(twins, None)) is None:
        return None
    arguments = {key: getattr(step, key) for key in inspect.signature(twin).parameters if hasattr(step, key)}
    if is_container:
        arguments["transforms"] = [joint_transform(inner) for inner in step.transforms]
        if None in arguments["transforms"]:
            return None
    if "fill" in arguments:
        arguments["fill"] = {Mask: 0, "others": arguments["fill"]}
    return twin(**arguments)

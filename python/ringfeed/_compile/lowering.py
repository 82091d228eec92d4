"""Describes the steps of torchvision and timm as the `Step` of the Rust code."""

import json
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .. import _native
from .._inspect.libraries import VERSION_1, VERSION_2, exported, has_original_methods
from ..transforms import _arguments
from .watch import Watch

Description = dict[str, Any]

TIMM, PRESETS = "timm.data.transforms", "torchvision.transforms._presets"
_METHODS = ("__call__", "forward", "get_params", "make_params", "transform")


class Unrecognised(Exception):
    """Rust cannot do this. The message says why, in words that follow "because"."""


@dataclass(frozen=True)
class Lowered:
    """A step that Rust can do."""

    native: _native.Step
    text: str
    is_exact: bool
    """Whether Rust may give every bit as the library does."""
    is_joint: bool
    """Whether it takes a whole sample, and finds the image in it."""
    spares_companions: bool
    """Whether it leaves a sample's masks, boxes and other tensors as they are."""


def _read(reader: Callable[[Any], Any], value: Any, name: str) -> Any:
    """Reads one of a library's arguments as ringfeed's own steps read theirs."""
    try:
        return reader(value)
    except (TypeError, ValueError):
        raise Unrecognised(f"its {name} is {value!r}") from None


def _size(size: Any) -> Description:
    description: Description = _read(_arguments._size, size, "size")
    return description


def _filter(step: Any) -> str:
    return str(
        _read(_arguments._filter, getattr(step.interpolation, "value", step.interpolation), "interpolation")
    )


def _fill(step: Any) -> list[int] | None:
    fill = getattr(step, "_fill", step.fill)
    if isinstance(fill, dict):
        others = [exported("torchvision.tv_tensors", name) for name in ("Mask", "BoundingBoxes")]
        if fill.keys() - others != {"others"}:
            raise Unrecognised("its fill depends on the image's type")
        fill = fill["others"]
    return None if fill is None else list(_read(_arguments._colour, fill, "fill"))


def _border(step: Any) -> Any:
    return {"constant": _fill(step) or [0] * 3} if step.padding_mode == "constant" else step.padding_mode


def _padding(padding: Any) -> list[int]:
    sides: list[int] = np.atleast_1d(0 if padding is None else padding).tolist()
    if len(sides) not in (1, 2, 4):
        raise Unrecognised(f"its padding is {padding!r}")
    return (sides * 4)[:4]


def _sampling(step: Any) -> Description:
    return {"filter": _filter(step), "fill": _fill(step)}


def _channel_values(values: Any) -> list[float]:
    array = np.asarray(values, np.float32)
    if array.shape not in ((), (1,), (3,), (1, 1, 1), (3, 1, 1)):
        raise Unrecognised(f"it has values of the shape {array.shape} for the channels")
    return array.ravel().tolist()


def _ratio(step: Any) -> Any:
    # The second version keeps the logarithms, and ignores a later change of the ratio.
    if not np.allclose(np.exp(np.asarray(getattr(step, "_log_ratio", np.log(step.ratio)))), step.ratio):
        raise Unrecognised("its ratio was changed after it was made")
    return step.ratio


def _is_second(step: Any) -> bool:
    return isinstance(step, exported(VERSION_2, "Transform") or ())


def _by_chance(step: Any, *inner: Description) -> Description:
    return {"Apply": {"probability": step.p, "steps": inner}}


def _scaling(step: Any, description: Description) -> Description:
    """Torch scales a tensor as Pillow would only with antialiasing, and by these two filters."""
    is_alike = step.antialias and _filter(step) in ("bilinear", "bicubic")
    return description if is_alike else {"OnPillow": {"step": description}}


def _resize(step: Any, size: Any, limit: int | None) -> Description:
    if size is None or (np.size(size) == 2 and limit is not None):
        raise Unrecognised("it has a max_size, and no size for the shorter side")
    if np.size(size) == 1:
        return _scaling(
            step, {"Scale": {"side": _size(size)["height"], "limit": limit, "filter": _filter(step)}}
        )
    return _scaling(step, {"Resize": {"size": _size(size), "filter": _filter(step)}})


def _random_resized_crop(step: Any) -> Description:
    options = {"size": _size(step.size), "scale": step.scale, "ratio": _ratio(step), "filter": _filter(step)}
    return _scaling(step, {"RandomResizedCrop": options})


def _random_crop(step: Any) -> Description:
    padding = _padding(step.padding)
    if _is_second(step):
        left, right, top, bottom = padding
        padding = [left, top, right, bottom]
    options = {"padding": padding, "pads_if_needed": bool(step.pad_if_needed), "border": _border(step)}
    return {"RandomCrop": {"size": _size(step.size), **options}}


def _rotation(step: Any) -> Description:
    options = {"degrees": step.degrees, "expands": bool(step.expand), "center": step.center or None}
    rotation = {"Rotation": {**options, "sampling": _sampling(step)}}
    return {"OnPillow": {"step": rotation}} if step.expand else rotation


def _affine(step: Any) -> Description:
    shear = np.reshape([] if step.shear is None else step.shear, (-1, 2))
    options = {"degrees": step.degrees, "translate": step.translate, "scale": step.scale, "shear": shear}
    return {"Affine": {**options, "center": step.center, "sampling": _sampling(step)}}


def _perspective(step: Any) -> Description:
    return _by_chance(
        step, {"Perspective": {"distortion": step.distortion_scale, "sampling": _sampling(step)}}
    )


def _jitter(step: Any) -> Description:
    return {
        "ColorJitter": {name: getattr(step, name) for name in ("brightness", "contrast", "saturation", "hue")}
    }


def _erasing(step: Any) -> Description:
    if step.inplace:
        raise Unrecognised("it changes its input in place")
    is_noise = step.value is None or isinstance(step.value, str)
    values = None if is_noise else (_channel_values(step.value) * 3)[:3]
    return _by_chance(step, {"Erase": {"scale": step.scale, "ratio": _ratio(step), "values": values}})


def _augment(step: Any, name: str, **options: Any) -> Description:
    return {"Augment": {"policy": {name: options}, "sampling": _sampling(step)}}


def _augmix(step: Any) -> Description:
    chains = {"width": step.mixture_width, "depth": step.chain_depth if step.chain_depth > 0 else None}
    return _augment(
        step, "Mix", severity=step.severity, alpha=step.alpha, has_all_changes=bool(step.all_ops), **chains
    )


def _convert(name: str, **options: Any) -> Description:
    return {"Convert": {name: options}}


def _from_pillow(*, divides: bool, passes_tensors: bool) -> Description:
    return _convert("FromPillow", divides=divides, passes_tensors=passes_tensors)


def _to_dtype(dtype: Any, *, scales: bool) -> Description:
    import torch

    if dtype not in (torch.float32, torch.uint8):
        raise Unrecognised(f"its dtype is {dtype}")
    return _convert("ToFloats", scales=scales) if dtype == torch.float32 else _convert("ToBytes")


def _normalize(step: Any) -> Description:
    mean, std = _channel_values(step.mean), _channel_values(step.std)
    return _convert("Normalize", mean=(mean * 3)[:3], std=(std * 3)[:3])


def _classification_preset(step: Any) -> Description:
    geometry = [_resize(step, step.resize_size, None), {"CenterCrop": {"size": _size(step.crop_size)}}]
    to_floats = [_from_pillow(divides=False, passes_tensors=True), _convert("ToFloats", scales=True)]
    return {"Compose": {"steps": [*geometry, *to_floats, _normalize(step)]}}


_Describers = dict[str, Callable[[Any], Description]]
# The tables go by the names that the libraries export. Rust can give every bit for the first two.
_EXACT: _Describers = {
    "Resize": lambda step: _resize(step, step.size, step.max_size),
    "CenterCrop": lambda step: {"CenterCrop": {"size": _size(step.size)}},
    "RandomResizedCrop": _random_resized_crop,
    "RandomCrop": _random_crop,
    "Pad": lambda step: {"Pad": {"padding": _padding(step.padding), "border": _border(step)}},
    "RandomHorizontalFlip": lambda step: {"HorizontalFlip": {"probability": step.p}},
    "RandomVerticalFlip": lambda step: {"VerticalFlip": {"probability": step.p}},
    "RandomErasing": _erasing,
    "ToTensor": lambda step: _from_pillow(divides=True, passes_tensors=_is_second(step)),
    "PILToTensor": lambda step: _from_pillow(divides=False, passes_tensors=_is_second(step)),
    "MaybeToTensor": lambda _: _from_pillow(divides=True, passes_tensors=True),
    "MaybePILToTensor": lambda _: _from_pillow(divides=False, passes_tensors=True),
    "ToNumpy": lambda _: _convert("ToArray"),
    "ToPureTensor": lambda _: _convert("ToPureTensor"),
    "ImageClassification": _classification_preset,
}
_EXACT_FOR_VALUES: _Describers = {
    "Identity": lambda _: {"Compose": {"steps": []}},
    "Grayscale": lambda step: {"Grayscale": {"channels": step.num_output_channels}},
    "RandomGrayscale": lambda step: _by_chance(step, {"Desaturate": {}}),
    "RGB": lambda _: _convert("ToRgb"),
    "ToImage": lambda _: _convert("ToImage"),
    "ToDtype": lambda step: _to_dtype(step.dtype, scales=bool(step.scale)),
    "ConvertImageDtype": lambda step: _to_dtype(step.dtype, scales=True),
    "Normalize": _normalize,
}
_CLOSE_FOR_VALUES: _Describers = {
    "ColorJitter": _jitter,
    "GaussianBlur": lambda step: {
        "GaussianBlur": {"kernel": _size(step.kernel_size[::-1]), "sigma": step.sigma}
    },
    "RandomAdjustSharpness": lambda step: _by_chance(step, {"Sharpness": {"factor": step.sharpness_factor}}),
    "RandomSolarize": lambda step: _by_chance(step, {"Solarize": {"threshold": step.threshold}}),
    "RandomPosterize": lambda step: _by_chance(step, {"Posterize": {"bits": step.bits}}),
    "RandomEqualize": lambda step: _by_chance(step, {"Equalize": {}}),
    "RandomAutocontrast": lambda step: _by_chance(step, {"Autocontrast": {}}),
    "RandomInvert": lambda step: _by_chance(step, {"Invert": {}}),
}
_CLOSE: _Describers = {
    "RandomRotation": _rotation,
    "RandomAffine": _affine,
    "RandomPerspective": _perspective,
    "AutoAugment": lambda step: _augment(
        step, "Auto", pairs=step._policies if _is_second(step) else step.policies
    ),
    "RandAugment": lambda step: _augment(
        step, "Rand", count=step.num_ops, strength=step.magnitude, bins=step.num_magnitude_bins
    ),
    "TrivialAugmentWide": lambda step: _augment(step, "TrivialWide", bins=step.num_magnitude_bins),
    "AugMix": _augmix,
}
_DESCRIBERS = _EXACT | _EXACT_FOR_VALUES | _CLOSE_FOR_VALUES | _CLOSE
_CONTAINERS = ("Compose", "RandomApply", "RandomOrder")
STEP_NAMES = frozenset(_DESCRIBERS)
NAMES = (*_DESCRIBERS, *_CONTAINERS)
"""The names of the classes that Rust may be able to stand in for."""


def name_of(kind: type) -> str | None:
    """The name under which torchvision or timm exports a class, if one does."""
    is_exported = any(
        exported(module, kind.__name__) is kind for module in (VERSION_1, VERSION_2, TIMM, PRESETS)
    )
    return kind.__name__ if is_exported else None


def is_unchanged(step: Any) -> bool:
    """Whether calling `step` runs nothing but its library's code."""
    has_hooks = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    return not has_hooks and has_original_methods(step, _METHODS)


def inner_steps(container: Any, watch: Watch) -> list[Any]:
    steps = container.transforms
    if isinstance(steps, exported("torch.nn", "ModuleList") or ()):
        watch.settings_of(steps)
    elif type(steps) not in (list, tuple):
        raise Unrecognised("its steps are not in a list")
    return list(steps)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else operator.index(value)


def lower(step: Any, watch: Watch) -> Lowered:
    """Describes `step`, and has `watch` follow what that depends on. Raises `Unrecognised`."""
    name = name_of(type(step))
    if name not in NAMES:
        raise Unrecognised("Rust has no such step")
    watch.settings_of(step)
    if not is_unchanged(step):
        raise Unrecognised("one of its methods has been replaced or hooked")
    if (dtype := exported("torch", "get_default_dtype")()) != exported("torch", "float32"):
        raise Unrecognised(f"torch's default dtype is {dtype}")
    is_joint = _is_second(step)
    try:
        if name in _CONTAINERS:
            inner = [lower(one, watch) for one in inner_steps(step, watch)]
            description = _container(step, name, [json.loads(one.text) for one in inner])
            is_exact, spares = all(one.is_exact for one in inner), all(one.spares_companions for one in inner)
        else:
            description, inner = _guarded(step, _DESCRIBERS[name](step)), []
            is_exact = name in _EXACT or name in _EXACT_FOR_VALUES
            spares = name in _EXACT_FOR_VALUES or name in _CLOSE_FOR_VALUES
        foreign = {
            "library": "TorchvisionV2" if is_joint else "TorchvisionV1",
            "interleaves_resized_crops": is_joint and _interleaves_resized_crops(),
            "step": description,
        }
        text = json.dumps({"Foreign": foreign}, default=_plain)
        return Lowered(
            _native.Step(text), text, is_exact, is_joint and all(one.is_joint for one in inner), spares
        )
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise Unrecognised(f"Rust does not take its arguments ({error})") from None


@cache
def _interleaves_resized_crops() -> bool:
    """Whether torchvision keeps the channels last in memory when it resizes a crop of bytes."""
    import torch
    from torchvision.transforms.v2.functional import resize_image

    image = torch.zeros(8, 8, 3, dtype=torch.uint8, device="cpu").permute(2, 0, 1)
    return bool(resize_image(image[:, :5, :5], [4, 4]).stride(0) == 1)


def _guarded(step: Any, description: Description) -> Description:
    """Leaves a step that has a value for each of three channels to its library wherever that would raise."""
    fill = getattr(step, "_fill", {}).get("others", getattr(step, "fill", None))
    values: list[Any] = [fill, *map(vars(step).get, ("value", "mean", "std"))]
    if not any(np.shape(value)[:1] == (3,) for value in values):
        return description
    if hasattr(step, "padding") and not _is_second(step):
        description = {"OnPillow": {"step": description}}
    return {"Compose": {"steps": [_convert("InColour"), description]}}


def _container(step: Any, name: str, steps: list[Description]) -> Description:
    if name == "RandomApply":
        return _by_chance(step, *steps)
    if name == "RandomOrder" and not _is_second(step):
        raise Unrecognised("it draws from Python's generator")
    return {"Compose" if name == "Compose" else "Order": {"steps": steps}}

"""Runs the steps that are left to Python on a sample with several images, or with masks or boxes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _random
from ._backend import backend
from ._contents import Contents
from ._fields import Field
from ._foreign import changes_only_colours, joint_transform
from ._native import Plan, Stage, staged
from ._pipeline import Conversion, Pipeline, Step, _channels_last, is_native
from .transforms import ImagesOnly, _Recipe, _Transform

_FORMATS = {"boxes": "XYXY", "boxes:xywh": "XYWH", "boxes:cxcywh": "CXCYWH", "boxes:yolo": "CXCYWH"}


def _may_move_pixels(step: Any) -> bool:
    if is_native(step):
        return bool(step._moves_pixels)
    return not (isinstance(step, Conversion | ImagesOnly) or changes_only_colours(step))


def _size_of(image: Any) -> tuple[int, int]:
    return (image.height, image.width) if hasattr(image, "getbands") else tuple(image.shape[-2:])


def _wrapped(array: Any) -> Any:
    return backend.wrap(array) if backend.wrap else array


def image_places(holder: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    """The container and the key of each image in a nested value, where no other arrays are."""
    value = holder[key]
    if isinstance(value, np.ndarray):
        yield holder, key
    elif isinstance(value, list | dict):
        for inner in range(len(value)) if isinstance(value, list) else value:
            yield from image_places(value, inner)


class Paired:
    """Every image gets the same random choices, and masks and boxes follow the first."""

    def __init__(self, pipeline: Pipeline, fields: list[Field]) -> None:
        self._pipeline = pipeline
        self._roles = {field.name: field.role for field in fields if field.role not in ("image", "plain")}
        self._mask_files = [field.name for field in fields if field.role == "mask" and field.is_file]
        self._joint: dict[int, Any] = {}
        """For each of torchvision's steps that moves pixels, the transform that takes the whole sample."""
        for place, step in enumerate(pipeline.rest):
            if _may_move_pixels(step):
                self._prepare(place, step, fields)

    def _prepare(self, place: int, step: Any, fields: list[Field]) -> None:
        for field in fields:
            if field.objection:
                raise ValueError(field.objection)
            if field.role in _FORMATS and (field.is_nested or field.is_padded):
                raise ValueError(
                    f"the boxes in column `{field.name}` are padded or within structs, so they follow only "
                    f"the steps of ringfeed.transforms that come first, and not {step!r}"
                )
        if not self._roles or is_native(step):
            return
        self._joint[place] = joint_transform(step)
        if self._joint[place] is None:
            raise ValueError(
                f"it is not known what {step!r} should do to column `{next(iter(self._roles))}`. If it "
                "leaves the pixels where they are, wrap it in ringfeed.transforms.ImagesOnly; otherwise use "
                "a step of ringfeed's or torchvision's, or a subclass of torchvision's v2.Transform"
            )

    def finish(self, sample: dict[str, Any], places: list[tuple[Any, Any]]) -> None:
        """Changes `sample`. `places` are the container and the key of each of its images."""
        images = [holder[key] for holder, key in places]
        followers = {name: role for name, role in self._roles.items() if sample[name] is not None}
        turned = [name for name in followers if images and self._has_channels_last(name, sample, images[0])]
        sample.update({name: _wrapped(np.moveaxis(np.asarray(sample[name]), -1, 0)) for name in turned})
        generators = Contents({"steps": self._pipeline.rest}).generators if len(images) > 1 else {}
        for place, step in enumerate(self._pipeline.rest):
            if is_native(step) and _may_move_pixels(step):
                images = _run_native(step, images, sample, followers)
                continue
            rewind = _random.rewinder(generators) if len(images) > 1 else None
            before = dict(sample)
            for number, image in enumerate(images or [None] * (place in self._joint)):
                if rewind and number:
                    rewind()
                if place in self._joint:
                    image, moved = _run_joint(self._joint[place], image, before, followers)
                    sample.update({} if number else moved)
                else:
                    image = staged(Stage.TRANSFORM, step, image)
                images[number : number + 1] = [] if image is None else [image]
        if self._pipeline.ends_channels_last:
            images = list(map(_channels_last, images))
            turned += [name for name in self._mask_files if name in followers]
        sample.update({name: _channels_last(sample[name]) for name in turned})
        for (holder, key), image in zip(places, images, strict=True):
            holder[key] = image

    def _has_channels_last(self, name: str, sample: dict[str, Any], image: Any) -> bool:
        """Whether it is a mask that is stored as an array with its height and width first."""
        if self._roles[name] != "mask" or name in self._mask_files:
            return False
        shape = tuple(sample[name].shape)
        return len(shape) == 3 and shape[:2] == _size_of(image) != shape[1:]


def _canvas(image: Any, sample: dict[str, Any], followers: dict[str, str]) -> tuple[int, int]:
    masks = (sample[name] for name, role in followers.items() if role == "mask")
    return _size_of(next(masks) if image is None else image)


def _run_native(step: Any, images: list[Any], sample: dict[str, Any], followers: dict[str, str]) -> list[Any]:
    own: _Transform = step
    seed = backend.draw_seeds(1)[0]
    if followers:
        plan = Plan(_Recipe(own).text(), *_canvas(next(iter(images), None), sample, followers), seed)
    for name, role in followers.items():
        array = np.asarray(sample[name])
        if role == "mask":
            sample[name] = _wrapped(_follow_mask(plan, array))
        else:
            moved = plan.boxes(array.reshape(-1, 4).tolist(), role)
            sample[name] = _wrapped(np.array(moved, array.dtype).reshape(array.shape))
    return [own._run(image, seed) for image in images]


def _follow_mask(plan: Plan, mask: Any) -> Any:
    height, width = mask.shape[-2:]
    planes, size = plan.mask(
        np.ascontiguousarray(mask).reshape(-1).view(np.uint8), height, width, mask.itemsize
    )
    return planes.view(mask.dtype).reshape(*mask.shape[:-2], *size)


def _run_joint(
    transform: Step, image: Any, sample: dict[str, Any], followers: dict[str, str]
) -> tuple[Any, dict[str, Any]]:
    """The image, and the other tensors of the sample, after a transform of torchvision's second version."""
    import torch
    from torchvision import tv_tensors

    height, width = size = _canvas(image, sample, followers)
    # A transform that drops boxes drops their labels too, so it gets those as well.
    given = {name: value for name, value in sample.items() if name == "labels" and torch.is_tensor(value)}
    for name, role in followers.items():
        value = sample[name]
        if role == "mask":
            if _size_of(value) != size:
                scale = _Recipe()
                scale.steps.append(
                    {"Resize": {"size": {"height": height, "width": width}, "filter": "nearest"}}
                )
                value = torch.from_numpy(_follow_mask(Plan(scale.text(), *size, 0), value.numpy()))
            # Torch has few operations for uint16.
            given[name] = tv_tensors.Mask(value.int() if value.dtype == torch.uint16 else value)
        else:
            pixels = value * value.new_tensor([width, height] * 2) if role == "boxes:yolo" else value
            given[name] = tv_tensors.BoundingBoxes(
                pixels.reshape(-1, 4), format=_FORMATS[role], canvas_size=size
            )
    if image is not None:
        given[""] = tv_tensors.Image(image) if torch.is_tensor(image) else image
    moved = staged(Stage.TRANSFORM, transform, given)
    image = moved.pop("", None)
    for name, role in followers.items():
        value, before = moved[name].as_subclass(torch.Tensor), sample[name]
        if role == "boxes:yolo":
            value = value / value.new_tensor([*reversed(_canvas(image, moved, followers))] * 2)
        if role != "mask" and before.ndim == 1:
            value = value.reshape(-1)
        moved[name] = value.to(before.dtype) if before.dtype == torch.uint16 else value
    return image.as_subclass(torch.Tensor) if torch.is_tensor(image) else image, moved

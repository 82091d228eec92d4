"""Runs the steps that are left to Python on a sample with several images, or with masks or boxes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backend import backend
from .._inspect import rng
from .._inspect.contents import Contents
from .._native import Stage, TransformPlan, staged
from ..transforms import AugMix, ImagesOnly, RandomHorizontalFlip, RandomVerticalFlip, Resize
from ..transforms._base import _Recipe, _Transform, is_native
from ..transforms._containers import is_container
from .fields import Field
from .foreign import changes_only_colours, joint_transform
from .transform_split import Conversion, Step, TransformSplit, _channels_last

ValueRef = tuple[Any, Any]
"""A container, and a key in it."""
_FORMATS = {"boxes": "XYXY", "boxes:xywh": "XYWH", "boxes:cxcywh": "CXCYWH", "boxes:yolo": "CXCYWH"}


def _may_move_pixels(step: Any) -> bool:
    if is_native(step):
        return bool(step._moves_pixels)
    return not (isinstance(step, Conversion | ImagesOnly) or changes_only_colours(step))


def _may_do_more_than_flip(step: Any) -> bool:
    return _may_move_pixels(step) and not isinstance(step, RandomHorizontalFlip | RandomVerticalFlip)


def _opened(steps: list[Any]) -> Iterator[Any]:
    """`steps`, with those that ringfeed's containers hold in place of the containers."""
    for step in steps:
        yield from _opened(step._held()) if is_container(step) else [step]


def _size_of(image: Any) -> tuple[int, int]:
    return (image.height, image.width) if hasattr(image, "getbands") else tuple(image.shape[-2:])


def image_places(holder: Any, key: Any) -> Iterator[ValueRef]:
    """The container and the key of each image in a nested value, where no other arrays are."""
    value = holder[key]
    if isinstance(value, np.ndarray):
        yield holder, key
    elif isinstance(value, list | dict):
        for inner in range(len(value)) if isinstance(value, list) else value:
            yield from image_places(value, inner)


class Paired:
    """Transforms a sample. Every image gets the same random choices, and masks and boxes follow the first."""

    def __init__(self, split: TransformSplit, fields: list[Field]) -> None:
        self._transform_split = split
        following = [field for field in fields if field.role not in ("image", "plain")]
        self._roles = {field.name: field.role for field in following if not field.is_nested}
        self._first_follower = following[0].name if following else None
        self._mask_files = [field.name for field in fields if field.role == "mask" and field.is_file]
        self._plain = [field.name for field in fields if field.role == "plain"]
        self._joint: dict[int, Any] = {}
        """The transform that takes the whole sample, by the id of torchvision's step that moves pixels."""
        for step in _opened(split.rest):
            if _may_move_pixels(step):
                self._prepare(step, fields)

    def _prepare(self, step: Any, fields: list[Field]) -> None:
        """Raises unless the masks and boxes can follow `step`, which may move pixels."""
        for field in fields:
            if field.objection:
                raise ValueError(field.objection)
            if field.role in _FORMATS and (field.is_nested or field.is_padded):
                cause, remedy = (
                    ("are within structs", f"name their field in `columns`, as in `{field.name}.bbox`")
                    if field.is_nested
                    else ("are padded", "pad them in a collate_fn")
                )
                raise ValueError(
                    f"the boxes in column `{field.name}` {cause}, so they follow only the steps of "
                    f"ringfeed.transforms that come first; for {step!r}, {remedy}"
                )
        if self._first_follower is not None and isinstance(step, AugMix):
            raise ValueError(
                f"column `{self._first_follower}`: masks and boxes cannot follow AugMix, which blends images "
                "that it has moved in different ways; use RandAugment or TrivialAugmentWide"
            )
        if self._first_follower is None or is_native(step):
            return
        self._joint[id(step)] = joint_transform(step)
        if self._joint[id(step)] is None:
            raise ValueError(
                f"it is not known what {step!r} should do to column `{self._first_follower}`. If it "
                "leaves the pixels where they are, wrap it in ringfeed.transforms.ImagesOnly; otherwise use "
                "a step of ringfeed's or torchvision's, or a subclass of torchvision's v2.Transform"
            )

    def finish(self, sample: dict[str, Any], places: list[ValueRef], inner_masks: list[ValueRef]) -> None:
        """Changes `sample`. `places` are those of its images, and `inner_masks` lie in its nested values."""
        images = [holder[key] for holder, key in places]
        followers = {name: role for name, role in self._roles.items() if sample[name] is not None}
        turned = [name for name in followers if images and self._has_channels_last(name, sample, images[0])]
        sample.update(
            {name: backend.as_tensor(np.moveaxis(np.asarray(sample[name]), -1, 0)) for name in turned}
        )
        # While the steps run, each of these masks is a column of its own.
        lifted = {f"mask {number} of a list": place for number, place in enumerate(inner_masks)}
        sample.update({name: holder[key] for name, (holder, key) in lifted.items()})
        followers |= dict.fromkeys(lifted, "mask")
        images = self._run(images, sample, followers)
        if self._transform_split.ends_channels_last:
            images = list(map(_channels_last, images))
            turned += [name for name in (*self._mask_files, *lifted) if name in followers]
        sample.update({name: _channels_last(sample[name]) for name in turned})
        results = [*images, *map(sample.pop, lifted)]
        for (holder, key), result in zip([*places, *inner_masks], results, strict=True):
            holder[key] = result

    def _run(self, images: list[Any], sample: dict[str, Any], followers: dict[str, str]) -> list[Any]:
        """Returns the images after the steps. It changes the others in `sample`, and their roles."""
        generators = Contents({"steps": self._transform_split.rest}).generators if len(images) > 1 else {}
        for step in self._transform_split.rest:
            images = self._run_step(step, images, sample, followers, generators)
        return images

    def _run_step(
        self, step: Any, images: list[Any], sample: dict[str, Any], followers: dict[str, str], generators: Any
    ) -> list[Any]:
        """Returns the images after one step. `generators` are those that the steps keep."""
        if is_container(step):
            images = list(map(step._first_input, images))
            if images and any(map(_may_do_more_than_flip, _opened([step]))):
                # A mask's size must not depend on which of the steps run.
                for name in (name for name, role in followers.items() if role == "mask"):
                    sample[name] = _scaled_mask(sample[name], _size_of(images[0]))
            for inner in step._chosen(backend.draw_seeds(1)[0]):
                results = self._run_step(inner, images, sample, followers, generators)
                images = [step._next_input(inner, *pair) for pair in zip(images, results, strict=True)]
            return images
        if is_native(step) and _may_move_pixels(step):
            return _run_native(step, images, sample, followers)
        rewind, joint = rng.rewinder(generators) if len(images) > 1 else None, self._joint.get(id(step))
        before, roles = {name: sample[name] for name in (*self._plain, *followers)}, dict(followers)
        results = []
        for number, image in enumerate(images or [None] * (joint is not None and bool(followers))):
            if rewind and number:
                rewind()
            if joint is not None:
                image, moved, new_roles = _run_joint(joint, image, before, roles)
                if number == 0:
                    sample.update(moved)
                    followers.update(new_roles)
            else:
                image = staged(Stage.TRANSFORM, step, image)
            if image is not None:
                results.append(image)
        return results

    def _has_channels_last(self, name: str, sample: dict[str, Any], image: Any) -> bool:
        """Whether column `name` is a mask that is stored as an array with its height and width first."""
        if self._roles[name] != "mask" or name in self._mask_files:
            return False
        shape = tuple(sample[name].shape)
        return len(shape) == 3 and shape[:2] == _size_of(image) != shape[1:]


def _canvas(image: Any, sample: dict[str, Any], followers: dict[str, str]) -> tuple[int, int]:
    """The height and width of the image or, in a sample with none, of the first mask."""
    masks = (sample[name] for name, role in followers.items() if role == "mask")
    return _size_of(next(masks) if image is None else image)


def _run_native(step: Any, images: list[Any], sample: dict[str, Any], followers: dict[str, str]) -> list[Any]:
    own: _Transform = step
    seed = backend.draw_seeds(1)[0]
    if followers:
        plan = TransformPlan(_Recipe(own).text(), *_canvas(next(iter(images), None), sample, followers), seed)
    for name, role in followers.items():
        array = np.asarray(sample[name])
        if role == "mask":
            sample[name] = backend.as_tensor(_follow_mask(plan, array))
        else:
            moved = plan.boxes(array.reshape(-1, 4).tolist(), role)
            sample[name] = backend.as_tensor(np.array(moved, array.dtype).reshape(array.shape))
    return [own._run(image, seed) for image in images]


def _follow_mask(plan: TransformPlan, mask: Any) -> Any:
    height, width = mask.shape[-2:]
    planes, size = plan.mask(
        np.ascontiguousarray(mask).reshape(-1).view(np.uint8), height, width, mask.itemsize
    )
    return planes.view(mask.dtype).reshape(*mask.shape[:-2], *size)


def _scaled_mask(mask: Any, size: tuple[int, int]) -> Any:
    if _size_of(mask) == size:
        return mask
    plan = TransformPlan(_Recipe(Resize(size, "nearest")).text(), *size, 0)
    return backend.as_tensor(_follow_mask(plan, np.asarray(mask)))


def _run_joint(
    transform: Step, image: Any, sample: dict[str, Any], followers: dict[str, str]
) -> tuple[Any, dict[str, Any], dict[str, str]]:
    """The image, the sample's other tensors and their roles, after a transform of torchvision's version 2."""
    import torch
    from torchvision import tv_tensors

    height, width = size = _canvas(image, sample, followers)
    # A transform that drops boxes drops their labels too, so it gets those as well. With no image, it would
    # take one of them for the image.
    given = {name: value for name, value in sample.items() if torch.is_tensor(value) and image is not None}
    for name, role in followers.items():
        value = sample[name]
        if role == "mask":
            value = _scaled_mask(value, size)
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
    image, roles = moved.pop("", None), dict(followers)
    for name, role in followers.items():
        value, before = moved[name].as_subclass(torch.Tensor), sample[name]
        if role != "mask" and (found := moved[name].format.name) != _FORMATS[role]:
            roles[name] = next(other for other, known in _FORMATS.items() if known == found)
        if roles[name] == "boxes:yolo":
            value = value / value.new_tensor([*reversed(_canvas(image, moved, followers))] * 2)
        if role != "mask" and before.ndim == 1:
            value = value.reshape(-1)
        moved[name] = value.to(before.dtype) if before.dtype == torch.uint16 else value
    return image.as_subclass(torch.Tensor) if torch.is_tensor(image) else image, moved, roles

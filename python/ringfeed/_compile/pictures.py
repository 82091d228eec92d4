"""Between Rust's `Picture` and the Pillow images and tensors that steps take and give."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from .._native import Held, Picture, Step
from .lazy_image import filled, lazy_image, picture_of_image, pixels_of

_HELD = {torch.Tensor: Held.TENSOR, tv_tensors.Image: Held.IMAGE_TENSOR}


def picture_of(value: Any) -> Picture | None:
    """The picture of a grey or RGB image of bytes, which may be blank until `with_pixels`."""
    if isinstance(value, Image.Image):
        return picture_of_image(value)
    if type(value) not in _HELD:
        return None
    tensor = value.as_subclass(torch.Tensor)
    if tensor.dtype != torch.uint8 or tensor.ndim != 3 or not tensor.is_cpu:
        return None
    (channels, height, width), (between, _, across) = tensor.shape, tensor.stride()
    return Picture.blank((height, width), channels, _HELD[type(value)], between < across)


def with_pixels(picture: Picture, source: Any) -> Picture:
    """Gives a blank picture the pixels that it needs of the `source` that it was made of."""
    if isinstance(source, Image.Image):
        return filled(picture, source)
    if (box := picture.needed_box()) is None:
        return picture
    left, top, right, bottom = box
    return picture.filled(np.from_dlpack(source.as_subclass(torch.Tensor))[:, top:bottom, left:right])


def value_of(picture: Picture, source: Any) -> Any:
    """What the libraries would have made of `source`. Only a Pillow image can stay lazy."""
    picture, held = with_pixels(picture, source), picture.held
    if held == Held.PILLOW:
        return lazy_image(picture, source.info)
    array = pixels_of(picture).transpose(2, 0, 1) if picture.has_channels_last else pixels_of(picture)
    if held == Held.ARRAY:
        return array
    tensor = torch.from_numpy(array)
    return tensor if held == Held.TENSOR else tensor.as_subclass(tv_tensors.Image)


def after(
    picture: Picture, steps: list[Step], generator: torch.Generator | None
) -> tuple[Picture, int, str | None]:
    """As `Picture.after`, with draws from `generator`. Steps that draw nothing need none."""
    if generator is None:
        return picture.after(steps, None)
    state = generator.get_state()
    result = picture.after(steps, state.numpy())
    generator.set_state(state)
    return result

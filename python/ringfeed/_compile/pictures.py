"""Between Rust's `Picture` and the Pillow images and tensors that steps take and give."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from .._native import Held, Picture, Step
from .lazy_image import lazy_image, picture_of_image, pixels_of

_HELD = {torch.Tensor: Held.TENSOR, tv_tensors.Image: Held.IMAGE_TENSOR}


def picture_of(value: Any) -> Picture | None:
    """The picture of a grey or RGB image of bytes. It is None for any other value."""
    if isinstance(value, Image.Image):
        return picture_of_image(value)
    if type(value) not in _HELD:
        return None
    tensor = value.as_subclass(torch.Tensor)
    is_image = tensor.dtype == torch.uint8 and tensor.ndim == 3 and len(tensor) in (1, 3) and tensor.numel()
    return (
        Picture.of_array(np.from_dlpack(tensor), _HELD[type(value)]) if is_image and tensor.is_cpu else None
    )


def value_of(picture: Picture, source: Any) -> Any:
    """What the libraries would have made of `source`. Only a Pillow image can stay lazy."""
    held = picture.held
    if held == Held.PILLOW:
        return lazy_image(picture, source.info)
    if held == Held.ARRAY:
        return pixels_of(picture)
    tensor = torch.from_numpy(pixels_of(picture))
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

"""What all steps share: their place in a recipe, and how they run on their own."""

import json
from typing import Any

import numpy as np

from .. import _native
from .._backend import backend
from ._arguments import _float


class _Recipe:
    """Steps that run in one call of Rust. Scaling and then erasing come last, whatever their places."""

    def __init__(self, *transforms: "_Transform") -> None:
        self.steps: list[dict[str, Any]] = []
        self.normal: Any = None
        self.is_channels_last = self.is_random = self.erases = False
        for transform in transforms:
            transform._add_to(self)

    @staticmethod
    def of(transform: "_Transform", channels: int, *, are_floats: bool) -> "_Recipe":
        """The recipe of one step, for an image that is decoded already."""
        recipe = _Recipe()
        if channels == 1:
            recipe.steps.append({"Grayscale": {"channels": 1}})
        transform._add_to(recipe)
        if are_floats:
            recipe.normal = (np.zeros(3), np.ones(3))
        return recipe

    def text(self) -> str:
        normal = self.normal and [values.tolist() for values in self.normal]
        return json.dumps({"steps": self.steps, "normal": normal, "is_channels_last": self.is_channels_last})


class _Transform:
    """A step that Rust can run. `_step` is its description in a recipe."""

    _step: dict[str, Any]
    _moves_pixels = True
    _is_random = False
    _is_own = True
    """Whether it holds no foreign callable."""
    _takes_floats = True
    _erases = False
    """Whether it may write into the final tensor."""
    _may_follow_erasing = False

    def _add_to(self, recipe: _Recipe) -> bool:
        """Adds the step, unless it would give other values before the recipe's scaling or erasing."""
        if recipe.normal and not self._commutes_with(*recipe.normal):
            return False
        if recipe.erases and not self._may_follow_erasing:
            return False
        recipe.steps.append(self._step)
        recipe.is_random |= self._is_random
        recipe.erases |= self._erases
        return True

    def _commutes_with(self, mean: Any, std: Any) -> bool:
        return self._takes_floats

    def _check_floats(self) -> None:
        """Raises if the step cannot be given floats."""
        if not self._takes_floats:
            raise TypeError(f"{self!r} takes an image of uint8; put it before ToTensor and Normalize")

    def _on_floats(self, image: Any, seed: int) -> Any:
        self._check_floats()
        recipe = _Recipe.of(self, len(image), are_floats=True)
        plan = _native.TransformPlan(recipe.text(), image.shape[1], image.shape[2], seed)
        return plan.floats(np.ascontiguousarray(image, np.float32).ravel()).reshape(-1, *plan.size)

    def _pixels_of(self, picture: Any) -> Any:
        only_moves = self._moves_pixels and self._takes_floats
        is_kept = picture.mode in ("L", "RGB", "YCbCr", "HSV", "LAB") and only_moves
        return picture if is_kept or picture.mode == "L" else picture.convert("RGB")

    def __call__(self, image: Any) -> Any:
        return self._run(image, backend.draw_seeds(1)[0] if self._is_random else 0)

    def _run(self, image: Any, seed: int) -> Any:
        if hasattr(image, "getbands"):
            image = np.atleast_3d(self._pixels_of(image)).transpose(2, 0, 1)
        pixels = np.asarray(image)
        if pixels.ndim != 3 or (pixels.dtype == np.uint8 and len(pixels) not in (1, 3)):
            raise ValueError(f"an image should have the shape (1 or 3, height, width), not {pixels.shape}")
        if pixels.dtype == np.uint8:
            recipe = _Recipe.of(self, len(pixels), are_floats=False)
            plan = _native.TransformPlan(recipe.text(), pixels.shape[1], pixels.shape[2], seed)
            rgb = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
            pixels = plan.pixels(np.ascontiguousarray(rgb))
        elif pixels.dtype.kind == "f":
            pixels = self._on_floats(pixels, seed)
        else:
            raise TypeError(f"{type(self).__name__} takes an image of uint8 or floats, not of {pixels.dtype}")
        return backend.as_tensor(pixels)

    def __repr__(self) -> str:
        (options,) = self._step.values()
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"


class _CheckedTransform(_Transform):
    """A step whose arguments Rust checks when it is made."""

    _is_random = True

    def _describe(self, name: str, options: dict[str, Any], **arguments: Any) -> None:
        """Makes this the step that Rust has under `name`. Its `repr` shows `arguments`."""
        self._define({name: options}, arguments)

    def _describe_by_chance(self, name: str, options: dict[str, Any], *, p: float, **arguments: Any) -> None:
        """Makes this the step that Rust has under `name`, done with the probability `p`."""
        step = {"Apply": {"probability": _float(p, "p"), "steps": [{name: options}]}}
        self._define(step, arguments | {"p": p})

    def _define(self, step: dict[str, Any], arguments: dict[str, Any]) -> None:
        self._step, self._shown = step, ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        if problem := _native.recipe_problem(_Recipe.of(self, 3, are_floats=True).text()):
            raise ValueError(f"{self!r}: {problem}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"


def is_native(step: Any) -> bool:
    """Whether `step` runs nothing but ringfeed's code."""
    return isinstance(step, _Transform) and type(step).__call__ is _Transform.__call__ and step._is_own


def to_pillow(image: Any) -> Any:
    """A tensor of uint8 as a Pillow image. Any other tensor stays as it is."""
    from PIL import Image

    pixels = np.asarray(image)
    if pixels.dtype != np.uint8:
        return image
    return Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))


def from_pillow(image: Any) -> Any:
    """A Pillow image as a tensor. Anything else stays as it is."""
    if not hasattr(image, "getbands"):
        return image
    return backend.as_tensor(np.array(np.atleast_3d(image).transpose(2, 0, 1), order="C"))

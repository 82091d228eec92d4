"""Runs a transform on one sample: each run of recognised steps in Rust, and the others as they are."""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors

from .._inspect.libraries import exported
from .._native import Picture, Step
from .lazy_image import LazyImage
from .observer import NOT_COMPILED, Observer
from .pictures import after, picture_of, value_of, with_pixels
from .program import Entry, is_librarys, program_of
from .reading import Reading, current

_IMAGES = (Image.Image, tv_tensors.Image, tv_tensors.Video, np.ndarray)


class _Sample:
    """What a step is given: an image, or for torchvision's second version a structure that holds one."""

    def __init__(self, value: Any) -> None:
        self.is_nested = isinstance(value, tuple | list | dict)
        self.image, self._has_companions = value, False
        if self.is_nested:
            self.leaves, self._structure = tree_flatten(value)
            places = [place for place, leaf in enumerate(self.leaves) if isinstance(leaf, _IMAGES)]
            tensors = [place for place, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
            places = places or tensors
            self._has_companions = bool({*tensors} - {*places})
            self._place = places[0] if len(places) == 1 else None
            self.image = None if self._place is None else self.leaves[self._place]

    def native_steps(self, entries: list[Entry]) -> list[Step]:
        """Rust's steps for as many of the first `entries` as change nothing in the sample but its image."""
        steps = []
        for entry in entries:
            lowered = entry.lowered
            if lowered is None or (self.is_nested and not lowered.is_joint):
                break
            if self._has_companions and not lowered.spares_companions:
                break
            steps.append(lowered.native)
        return steps

    def with_image(self, image: Any) -> Any:
        if not self.is_nested:
            return image
        leaves = [image if place == self._place else leaf for place, leaf in enumerate(self.leaves)]
        return tree_unflatten(leaves, self._structure)


def call_step(plain: Callable[..., Any], step: Any, *inputs: Any, **options: Any) -> Any:
    """The hook of a step's `__call__`."""
    reading = current.reading
    assert reading
    is_joint = isinstance(step, exported("torchvision.transforms.v2", "Transform") or ())
    if reading.bypassed is step or options or not (len(inputs) == 1 or (inputs and is_joint)):
        reading.bypassed = None
        return plain(step, *inputs, **options)
    entries, is_spread = program_of(step, reading.programs).entries, len(inputs) > 1
    value = inputs if is_spread else inputs[0]
    if entries and entries[0].step is step:
        # A subclass may have called this from its own `__call__`.
        call_own: Callable[..., Any] = plain
    else:
        call_own = partial(_call_past_hook, reading)
    while entries:
        value = tuple(value) if is_spread else value
        value, count = _advance(reading.observer, entries, value, call_own, is_spread=is_spread)
        entries = entries[count:]
    return value


def _advance(
    observer: Observer | None,
    entries: list[Entry],
    value: Any,
    call_own: Callable[..., Any],
    *,
    is_spread: bool,
) -> tuple[Any, int]:
    """Does one or more of the first `entries`. Returns the result and their number."""
    sample, entry = _Sample(value), entries[0]
    reason: str | None = "it also changes other values of the sample" if entry.lowered else entry.reason
    if observer and not observer.uses_rust:
        reason = NOT_COMPILED if entry.lowered else reason
    elif steps := sample.native_steps(entries):
        if observer:
            reason = f"it gets {_described(sample.image)}, and Rust takes a grey or RGB image of bytes"
        if picture := picture_of(sample.image):
            in_rust = partial(_in_rust_observed, observer, entries) if observer else _in_rust
            image, count, reason = in_rust(picture, steps, sample.image)
            if count:
                return sample.with_image(image), count
    if not entry.takes_lazy_images:
        for leaf in sample.leaves if sample.is_nested else [value]:
            if type(leaf) is LazyImage:
                leaf.load()
    call = partial(call_own, entry.step, *(value if is_spread else [value]))
    if observer:
        return observer.in_python(entry.step, call, reason, is_librarys=is_librarys(type(entry.step))), 1
    return call(), 1


def _described(value: Any) -> str:
    if isinstance(value, Image.Image):
        return f"an image of the mode {value.mode}"
    return f"a tensor of {value.dtype}" if isinstance(value, torch.Tensor) else "another kind of value"


def _in_rust(picture: Picture, steps: list[Step], source: Any) -> tuple[Any, int, str | None]:
    """The image after as many of `steps` as Rust can do, their number, and why it cannot do the next."""
    draws = any(step.is_random for step in steps)
    picture, count, reason = after(picture, steps, torch.default_generator if draws else None)
    return count and value_of(picture, source), count, reason


def _in_rust_observed(
    observer: Observer, entries: list[Entry], picture: Picture, steps: list[Step], source: Any
) -> tuple[Any, int, str | None]:
    picture, count, reason = observer.settled(with_pixels(picture, source)), 0, None
    for entry, step in zip(entries, steps, strict=False):
        result, is_done, reason = after(picture, [step], torch.default_generator)
        if not is_done:
            break
        picture, count = observer.in_rust(entry.step, result), count + 1
    return (
        count and observer.timed(entries[count - 1].step, partial(value_of, picture, source))[0],
        count,
        reason,
    )


def _call_past_hook(reading: Reading, step: Any, *inputs: Any) -> Any:
    reading.bypassed = step
    try:
        return step(*inputs)
    finally:
        reading.bypassed = None


def _recording(
    plain: Callable[..., Any], record: Callable[..., Picture | None], image: Any, *level: Any, **options: Any
) -> Any:
    picture = picture_of(image) if isinstance(image, Image.Image) else None
    picture = picture and record(picture, *level)
    return value_of(picture, image) if picture else plain(image, *level, **options)


@cache
def _timm_functions() -> dict[Any, Callable[..., Any]]:
    """Stand-ins for those of timm's functions that would look at a lazy image's pixels."""
    records: dict[str, Callable[..., Picture | None]] = {
        quality: lambda picture, factor, quality=quality: picture.enhanced(quality, factor)
        for quality in ("brightness", "color", "contrast", "sharpness")
    }
    records["desaturate"] = lambda picture, share: picture.enhanced("color", min(1.0, max(0.0, 1.0 - share)))
    for name, text in [("auto_contrast", '{"Autocontrast": {}}'), ("equalize", '{"Equalize": {}}')]:
        records[name] = lambda picture, step=Step(text): picture.after([step], None)[0]  # noqa: B008
    functions = {exported("timm.data.auto_augment", name): record for name, record in records.items()}
    return {plain: partial(_recording, plain, record) for plain, record in functions.items() if plain}


def call_timm_change(plain: Callable[..., Any], change: Any, image: Any) -> Any:
    """The hook of timm's `AugmentOp`. Its own code draws, and then calls a stand-in."""
    observer = current.reading and current.reading.observer
    if (not observer or observer.uses_rust) and (stand_in := _timm_functions().get(change.aug_fn)):
        change = copy.copy(change)
        change.aug_fn = stand_in
    return plain(change, image)

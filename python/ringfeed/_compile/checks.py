"""Checks Rust against the libraries before it is trusted, since a new release of theirs may differ."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .._inspect import rng
from .._native import Step
from .lowering import Lowered
from .reading import current

_SEEDS = 4
# A program may make a step with new arguments for every sample.
_MOST_CHECKS_OF_A_CLASS = 8
_TO_FLOATS = Step('{"Convert": {"FromPillow": {"divides": true, "passes_tensors": false}}}')
_TO_BYTES = Step('{"Convert": {"FromPillow": {"divides": false, "passes_tensors": false}}}')

_verdicts: dict[str, bool] = {}
_checks = Counter[type]()
_failed_classes = set[type]()


@contextmanager
def unnoticed() -> Iterator[None]:
    """Runs the libraries' own code, with no warnings and no lasting effect on the generators."""
    reading, current.reading = current.reading, None
    try:
        with rng.unobserved(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        current.reading = reading


def agree(ours: Any, theirs: Any, *, is_exact: bool) -> bool:
    """Whether two samples or batches are the same, or else differ by under 2 levels of 255 on average."""
    if isinstance(theirs, dict):
        return list(ours) == list(theirs) and agree([*ours.values()], [*theirs.values()], is_exact=is_exact)
    if isinstance(theirs, list | tuple):
        is_alike = type(ours) is type(theirs) and len(ours) == len(theirs)
        return is_alike and all(agree(*pair, is_exact=is_exact) for pair in zip(ours, theirs, strict=True))
    # A lazy image is of a subclass.
    if type(ours) is not type(theirs) and not (
        hasattr(theirs, "getbands") and isinstance(ours, type(theirs))
    ):
        return False
    mine, other = np.asarray(ours), np.asarray(theirs)
    if (mine.dtype, mine.shape) != (other.dtype, other.shape):
        return False
    if is_exact or other.ndim < 2 or not other.size:
        return mine.tobytes() == other.tobytes()
    span = 255 if other.dtype == np.uint8 else max(1.0, float(np.ptp(other)))
    return bool(np.abs(mine.astype(np.float32) - other).mean() < 2 / 255 * span)


def is_trusted(step: Any, lowered: Lowered) -> bool:
    """Whether Rust does what `step` does, on a test image and under a few seeds."""
    kind = type(step)
    if lowered.text not in _verdicts:
        if _checks[kind] >= _MOST_CHECKS_OF_A_CLASS:
            return kind not in _failed_classes
        with unnoticed():
            image = _test_image(step)
            _verdicts[lowered.text] = all(
                _agrees(step, lowered.native, image, seed) for seed in range(_SEEDS)
            )
        _checks[kind] += 1
        if not _verdicts[lowered.text]:
            _failed_classes.add(kind)
    return _verdicts[lowered.text]


def _test_image(step: Any) -> Any:
    """Waves of colour, large enough for the step's crop or kernel."""
    from PIL import Image

    sides = np.atleast_1d(
        getattr(step, "kernel_size", getattr(step, "size", 0) if hasattr(step, "padding") else 0)
    )
    rows, columns = np.ogrid[: 40 + max(sides), : 52 + max(sides)]
    waves = [np.sin(rows / (3 + channel) + columns / (7 - 2 * channel)) for channel in range(3)]
    return Image.fromarray((128 + 110 * np.stack(waves, -1)).astype(np.uint8))


def _agrees(step: Any, native: Step, image: Any, seed: int) -> bool:
    """Compares on the first form of the image that Rust takes: Pillow's, floats or bytes."""
    from .pictures import after, picture_of, value_of

    for conversions in ([], [_TO_FLOATS], [_TO_BYTES]):
        picture = picture_of(image)
        assert picture
        picture, generator = picture.after(conversions, None)[0], torch.Generator().manual_seed(seed)
        result, count, _ = after(picture, [native], generator)
        if count:
            torch.default_generator.manual_seed(seed)
            try:
                theirs = step(value_of(picture, image) if conversions else image.copy())
            except Exception:
                return False
            has_same_draws = torch.equal(generator.get_state(), torch.default_generator.get_state())
            return has_same_draws and agree(value_of(result, image), theirs, is_exact=False)
    return True

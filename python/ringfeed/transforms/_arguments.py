"""Reads torchvision's arguments into the forms that a recipe has."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_Size = int | Sequence[int]
_Range = float | Sequence[float]
_Fill = int | Sequence[int] | None
# Pillow's numbers for them.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_BORDERS = ("constant", "edge", "reflect", "symmetric")


def _numbers(value: Any, name: str, *lengths: int, kind: Callable[[Any], Any] = operator.index) -> list[Any]:
    numbers = [kind(number) for number in np.atleast_1d(np.asarray(value)).tolist()]
    if len(numbers) not in lengths or (kind is operator.index and min(numbers) < 0):
        raise ValueError(f"{name} should be {' or '.join(map(str, lengths))} number(s) from 0, not {value!r}")
    return numbers


def _floats(value: Any, name: str, *lengths: int) -> list[float]:
    numbers = np.atleast_1d(np.asarray(value))
    if numbers.dtype.kind not in "biuf" or numbers.shape not in [(length,) for length in lengths]:
        raise ValueError(f"{name} should be {' or '.join(map(str, lengths))} number(s), not {value!r}")
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} should be finite, not {value!r}")
    return [float(number) for number in numbers]


def _float(value: Any, name: str) -> float:
    return _floats(value, name, 1)[0]


def _counts(value: Any, name: str, *lengths: int) -> list[int]:
    numbers = _floats(value, name, *lengths)
    if not all(number.is_integer() and 0 <= number < 2**32 for number in numbers):
        raise ValueError(f"{name} should be whole and from 0, not {value!r}")
    return [int(number) for number in numbers]


def _count(value: Any, name: str) -> int:
    return _counts(value, name, 1)[0]


def _bounds(value: _Range, name: str, middle: float = 0) -> list[float]:
    """The lowest and the highest value, given as those or as their distance from `middle`."""
    numbers = _floats(value, name, 1, 2)
    if len(numbers) == 2:
        return numbers
    if numbers[0] < 0:
        raise ValueError(f"{name} should not be negative if it is one number, but it is {value!r}")
    return [middle - numbers[0], middle + numbers[0]]


def _size(size: _Size) -> dict[str, int]:
    sides = _numbers(size, "size", 1, 2)
    return {"height": sides[0], "width": sides[-1]}


def _filter(interpolation: Any, antialias: bool | None = True) -> str:
    """The name of a filter, given as a name or as torchvision's or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    name = _FILTERS.get(value, str(value).lower().removesuffix("-exact"))
    if name not in _FILTERS.values():
        raise ValueError(
            f"interpolation should be one of {', '.join(_FILTERS.values())}, not {interpolation!r}"
        )
    if antialias is False:
        raise ValueError("resizing is always antialiased, as in Pillow")
    return name


def _colour(fill: _Fill) -> list[int]:
    values = _floats(0 if fill is None else fill, "fill", 1, 3)
    if not all(value in range(256) for value in values):
        raise ValueError(f"fill should be 1 or 3 whole numbers from 0 to 255, not {fill!r}")
    return [int(value) for value in values * 3][:3]


def _border(fill: _Fill, padding_mode: str) -> Any:
    if padding_mode not in _BORDERS:
        raise ValueError(f"padding_mode should be one of {', '.join(_BORDERS)}, not {padding_mode!r}")
    return {"constant": _colour(fill)} if padding_mode == "constant" else padding_mode


def _sampling(interpolation: Any, fill: _Fill) -> dict[str, Any]:
    return {"filter": _filter(interpolation), "fill": None if fill is None else _colour(fill)}

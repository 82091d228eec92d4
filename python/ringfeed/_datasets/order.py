"""How to shuffle a data set by arithmetic, with no list of indices."""

import operator
from collections.abc import Iterator
from typing import Any

from .._common.proxy import unwrapped
from .._native import Order

_CHUNK = 1 << 12


def order_of(dataset: Any) -> Order:
    """A plain shuffle, unless the data set has its own, as a large Parquet table and a `Mix` do."""
    length, dataset = len(dataset), unwrapped(dataset)
    own = dataset._own_order() if hasattr(type(dataset), "_own_order") else None
    # A subclass may have another length.
    return own if own is not None and len(own) == length else Order(length)


def has_native_length(dataset: Any) -> bool:
    """Whether a `Source` or a `Mix` has as many samples as Rust knows. A subclass may have more or fewer."""
    return len(dataset) == len(dataset._native)


def word(name: str, number: Any) -> int:
    """A seed or an epoch as the 64 bits that Rust takes."""
    try:
        return operator.index(number) % (1 << 64)
    except TypeError:
        raise TypeError(f"{name} should be an integer, but got {number!r}") from None


def indices_at(order: Order, seed: int, epoch: int, positions: range) -> list[int]:
    """The indices at these positions of an epoch. Past its end, the epoch starts again."""
    bounds = positions.start, positions.stop, positions.step
    indices: list[int] = order.indices(word("seed", seed), word("epoch", epoch), bounds).tolist()
    return indices


def chunks(positions: range) -> Iterator[range]:
    """Pieces of `positions` that are quick to list."""
    return (positions[start : start + _CHUNK] for start in range(0, len(positions), _CHUNK))

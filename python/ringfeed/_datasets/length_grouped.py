"""Batches of samples of about one length, within a budget of tokens."""

import operator
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from .._common.public import public
from .._inspect.digest import digest
from .._inspect.rng import mix
from .._native import Order
from .distributed import ElasticSampler, IndicesAt
from .order import word
from .steps import CutSteps, Share

Integers = npt.NDArray[np.int64]
# Lengths that agree in so many leading bits count as equal, so that each epoch has other batches.
_LEADING_BITS = 6


def _checked_lengths(lengths: Any, max_tokens: int, multiple: int) -> Integers:
    """The lengths as they will be padded. An empty sample counts as one token."""
    try:
        is_array = hasattr(lengths, "dtype")
        array = np.asarray(lengths) if is_array else np.fromiter(map(operator.index, lengths), np.int64)
    except (OverflowError, TypeError):
        array = None
    if array is None or array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError("lengths should have one integer for each sample, such as [len(ids) for ids in data]")
    if len(array) and array.min() < 0:
        raise ValueError(f"sample {array.argmin()} has the length {array.min()}")
    if len(array) and array.max() > max_tokens - max_tokens % multiple:
        raise ValueError(
            f"sample {array.argmax()} has {array.max()} tokens, so no batch of max_tokens={max_tokens} "
            "holds it; raise max_tokens, or cut the long samples"
        )
    padded: Integers = -(-np.maximum(array.astype(np.int64), 1) // multiple) * multiple
    return padded


def _groups(lengths: Integers) -> tuple[npt.NDArray[np.uint16], Integers]:
    """Each sample's group of near lengths, counted from the longest, and each group's greatest length."""
    spare_bits = np.maximum(np.frexp(lengths)[1] - _LEADING_BITS, 0)
    rising = (spare_bits << _LEADING_BITS) + (lengths >> spare_bits)
    groups = (rising.max(initial=0) - rising).astype(np.uint16)
    longest = np.zeros(int(groups.max(initial=0)) + 1, np.int64)
    np.maximum.at(longest, groups, lengths)
    return groups, longest


def _batch_sizes(counts: Integers, longest: Integers, max_tokens: int) -> Integers:
    """Cuts the samples, in the order of their groups, into batches that are as large as the budget allows."""
    sizes, taken, reached = list[int](), 0, 0
    for count, length in zip(counts.tolist(), longest.tolist(), strict=True):
        reached += count
        if taken < reached:
            size = max_tokens // length
            batches = -(-(reached - taken) // size)
            sizes += [size] * batches
            taken += size * batches
    if sizes:
        sizes[-1] -= taken - reached
    return np.array(sizes, np.int64)


@public
class LengthGroupedSampler(ElasticSampler):
    """A `batch_sampler` that groups samples of about one length, so that batches need little padding.

    Every epoch has each sample once, in equally many batches, and every rank takes equally many of those. It
    resumes on any number of ranks, as `DistributedSampler` does.

    Args:
        lengths: The number of tokens in each sample.
        max_tokens: The budget of a batch: its samples times the length of its longest one.
        num_replicas, rank: The number of ranks and this one's number, as in `DistributedSampler`.
        shuffle: Whether each epoch has its own batches in its own order. Otherwise the longest come first.
        seed: Decides the order and the random draws. It must be the same on every rank.
        pad_to_multiple_of: Counts each length as rounded up to this, as `PadCollator` pads it.

    Example:
        >>> list(ringfeed.LengthGroupedSampler([2, 8, 3, 7, 2, 4], max_tokens=16, shuffle=False))
        [[1, 3], [5, 2, 0, 4]]
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        *,
        pad_to_multiple_of: int = 1,
    ) -> None:
        max_tokens, multiple = operator.index(max_tokens), operator.index(pad_to_multiple_of)
        if not 1 <= multiple <= max_tokens < 1 << 48:
            raise ValueError(
                f"max_tokens={max_tokens} should be at least pad_to_multiple_of={multiple}, which should be "
                "at least 1, and below 2^48"
            )
        super().__init__(num_replicas, rank, shuffle, seed)
        self._groups, longest = _groups(_checked_lengths(lengths, max_tokens, multiple))
        self._sizes = _batch_sizes(np.bincount(self._groups, minlength=len(longest)), longest, max_tokens)
        self._digest = digest((self._groups, self._sizes))

    @property
    def sampler(self) -> Self:
        """The sampler itself. Lightning and Accelerate call `set_epoch` on this attribute."""
        return self

    def _samples(self) -> int:
        return len(self._groups)

    def _shuffled(self, count: int, purpose: str) -> Integers:
        if not self.shuffle:
            return np.arange(count)
        seed, epoch = mix(self.seed, purpose), word("epoch", self.epoch)
        return Order(count).indices(seed, epoch, (0, count, 1)).view(np.int64)

    def _steps(self, start: int, share: Share) -> CutSteps:
        return CutSteps(start, np.cumsum(self._sizes[self._shuffled(len(self._sizes), "batches")]), share)

    def _indices_at(self) -> IndicesAt:
        samples, batches = (
            self._shuffled(len(self._groups), "samples"),
            self._shuffled(len(self._sizes), "batches"),
        )
        by_length, sizes = samples[np.argsort(self._groups[samples], kind="stable")], self._sizes[batches]
        shifts = np.cumsum(self._sizes)[batches] - np.cumsum(sizes)
        order = by_length[np.repeat(shifts, sizes) + np.arange(len(samples))]
        return lambda positions: order.take(np.arange(positions.start, positions.stop), mode="wrap").tolist()

    def _layout(self) -> str:
        return f"LengthGroupedSampler(shuffle={self.shuffle}, lengths and budget {self._digest:x})"

    def __len__(self) -> int:
        return -(-len(self._sizes) // self.num_replicas)

    def __iter__(self) -> Iterator[list[int]]:
        steps = self._steps(0, self._share())
        return map(self._indices_at(), map(steps.positions, range(len(steps))))

"""Seeds the random generators for each sample, by its position in an epoch that all ranks share.

A saved state promises the same draws after a resume, so these seeds must never change.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._inspect import rng

Draws = tuple[int, int]
"""The seed of a batch's first sample, and what each further sample adds to it."""
Seeder = tuple[Callable[[int], object], int]
"""The function that seeds a generator, and that generator's root."""

_BITS = (1 << 63) - 1
# Torch uses only a seed's low 32 bits. With an odd stride, those repeat only after 2^32 positions.
_STRIDE = 0x1E3779B97F4A7C15
_BACKEND_ROOT = rng.mix(list(rng.GLOBAL)[-1])


def draws_at(seed: int, positions: range) -> Draws:
    return (seed + positions.start * _STRIDE) & _BITS, positions.step * _STRIDE & _BITS


def backend_seeds(draws: Draws, count: int) -> list[int]:
    """Each sample's seed for what Rust draws from: torch's generator, or without torch NumPy's."""
    first, step = draws
    return [_BACKEND_ROOT ^ (first + position * step) & _BITS for position in range(count)]


class SampleSeeds:
    """Seeds the generators for the samples of one batch."""

    def __init__(self, draws: Draws, seeders: Sequence[Seeder], kept: Sequence[Any]) -> None:
        """`seeders` has the global generators and the data set's own, which are `kept`."""
        (self._first, self._step), self._seeders, self._kept = draws, seeders, kept

    def seed(self, position: int) -> None:
        """Prepares for the sample at `position` in the batch."""
        sample = (self._first + position * self._step) & _BITS
        for seed, root in self._seeders:
            seed(root ^ sample)

    def seed_batch(self) -> None:
        """Prepares for code that draws for the whole batch."""
        for seed, root in self._seeders:
            seed(root ^ self._first ^ _BITS)

    def _named(self) -> dict[str, Any]:
        return {str(number): generator for number, generator in enumerate(self._kept)}

    def states(self) -> rng.States:
        return rng.capture(rng.GLOBAL | self._named())

    def rewinder(self) -> Callable[[], None]:
        """A function that puts all the generators back to where they are now."""
        return rng.rewinder(self._named())


class SeededReads:
    """Stands for a data set while its samples are appended to `samples`, and seeds before each."""

    def __init__(self, dataset: Any, seeds: SampleSeeds, samples: list[Any], first: int) -> None:
        """`first` is the position in the batch that `samples` starts at."""
        self._dataset, self._seed, self._samples, self._first = dataset, seeds.seed, samples, first

    def __getitem__(self, index: Any) -> Any:
        self._seed(self._first + len(self._samples))
        return self._dataset[index]


class BatchedReads:
    """Calls a data set's `__getitems__` with whole batches, until it is seen to draw for its samples."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._draws = dataset, False

    def read(self, indices: list[Any], seeds: SampleSeeds, positions: Sequence[int]) -> Any:
        """The samples at `indices`, which stand at `positions` in their batch."""
        if not self._draws:
            seeds.seed_batch()
            before = seeds.states()
            whole = self._dataset.__getitems__(list(indices))
            # Anything but a list of the samples is a batch already, and cannot be put together again.
            if type(whole) is not list or len(whole) != len(indices) or seeds.states() == before:
                return whole
            self._draws = True
        samples = []
        for position, index in zip(positions, indices, strict=True):
            seeds.seed(position)
            samples += self._dataset.__getitems__([index])
        return samples

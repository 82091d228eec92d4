"""The sampler of the data sets that Rust reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._backend import backend
from .._common import import_hooks
from .._common.public import public
from .._inspect.ranks import rank_and_world
from .._inspect.samplers import Samplers
from .mix import Mix
from .order import chunks, indices_at

_CHUNK = 1 << 16


@public
class Shuffler:
    """What a data set's `sampler()` returns. It may be made before the process group."""

    shuffle = True
    # A pickled sampler may lack these.
    _splits, _was_in_group, _must_agree, _has_old_order = True, False, False, False
    _stands_for_shuffle = False
    _left_out = range(0)
    """Which of this rank's rows an epoch that starts now goes without, so that a resume can pass them."""

    def __init__(self, source: Any, seed: int | None, generator: Any = None, *, splits: bool) -> None:
        self._source, self._seed, self.generator, self.epoch = source, seed, generator, 0
        self._splits, self._was_in_group = splits, backend.rank_and_world() is not None
        self._stands_for_shuffle = not splits

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass give the order of `epoch`."""
        self.epoch = epoch

    def leave_splitting(self, *, must_agree: bool) -> None:
        """Makes it give the whole order, for a framework to split.

        Unless the framework gives all ranks one `generator`, the order `must_agree` by depending on none.
        """
        self._splits, self._must_agree = False, must_agree

    def _share(self) -> tuple[int, int]:
        splits = self._splits and (self._was_in_group or not self._has_old_order)
        return (splits and rank_and_world()) or (0, 1)

    @property
    def num_replicas(self) -> int | None:
        """The number of ranks among which it splits the data, or None if it splits nothing."""
        return world if (world := self._share()[1]) > 1 else None

    def __len__(self) -> int:
        return -(-len(self._source._native) // self._share()[1])

    def _is_torchs(self) -> bool:
        """Whether the epoch is that of a state of version 1, in which `shuffle=True` gave torch's sampler."""
        return self._has_old_order and self._stands_for_shuffle and not self._source._native.has_blocks(True)

    def __iter__(self) -> Iterator[int]:
        if self._is_torchs():
            yield from backend.plain_shuffle(len(self), self.generator)
            return
        rank, world = self._share()
        may_draw = self._seed is None and world == 1 and (self._has_old_order or not self._must_agree)
        seed = backend.draw_seed(self.generator) if may_draw else 0
        epoch = self.epoch
        if isinstance(self._source, Mix):
            # The epoch decides which samples a mix has, and `shuffle=True` needs no call of `set_epoch`.
            self.epoch += 1
        yield from self.rows(range(rank, len(self) * world, world), seed, epoch)

    def rows(self, positions: range, seed: int, epoch: int) -> Iterator[int]:
        """The rows at these positions of an epoch's order. `seed` counts only if the sampler has none."""
        seed, is_local = seed if self._seed is None else self._seed, self._has_old_order
        for part in (positions[: self._left_out.start], positions[self._left_out.stop :]):
            yield from self._rows(part, seed, epoch, is_local=is_local)

    def _rows(self, positions: range, seed: int, epoch: int, *, is_local: bool) -> Iterator[int]:
        if isinstance(self._source, Mix):
            for chunk in chunks(positions):
                yield from indices_at(self._source._own_order(), seed, epoch, chunk)
            return
        for start in range(0, len(positions), _CHUNK):
            chunk = positions[start : start + _CHUNK]
            yield from self._source._native.order(seed, epoch, is_local, chunk).tolist()


def shufflers(samplers: Samplers) -> list[Shuffler]:
    return [sampler for sampler in samplers.chain().values() if isinstance(sampler, Shuffler)]


@contextmanager
def old_order(samplers: Samplers, is_wanted: bool) -> Iterator[None]:
    """An epoch that starts in here has the order that a state of version 1 was saved in."""
    found = shufflers(samplers) if is_wanted else []
    try:
        for sampler in found:
            sampler._has_old_order = True
        yield
    finally:
        for sampler in found:
            sampler._has_old_order = False


import_hooks.watch()

"""`ShardSampler`, and finding the shards behind a data set."""

import math
import operator
import os
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from .._backend import backend
from .._common.proxy import unwrapped
from .._common.public import public
from .._common.warning import warn
from .._inspect.ranks import rank_and_world
from .._native import Order, Shards
from .distributed import DistributedSampler, IndicesAt
from .mix import Mix
from .order import has_native_length, indices_at
from .source import Source

T_co = TypeVar("T_co", covariant=True)


def _shards_of(dataset: Any, count: int) -> Shards | None:
    """The shards that a data set's samples lie in, if it has any, for mixing `count` at a time."""
    dataset = unwrapped(dataset)
    if subset := backend.subset_of(dataset):
        whole = _shards_of(subset[0], count)
        return whole and _of_subset(whole, subset[1], len(subset[0]))
    if parts := backend.parts_of(dataset):
        return Shards.joined([_shards_of(part, count) for part in parts])
    if not isinstance(dataset, Source | Mix) or not has_native_length(dataset):
        return None
    if isinstance(dataset, Mix):
        return Shards.mixed(dataset._native, [_shards_of(source, count) for source in dataset.datasets])
    return dataset._shards(count)


def _of_subset(whole: Shards, indices: Any, length: int) -> Shards:
    if isinstance(indices, range) and 0 <= indices.start <= indices.stop <= length and indices.step > 0:
        return whole.of_range(indices.start, indices.stop, indices.step)
    indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    if indices and not 0 <= min(indices) <= max(indices) < length:
        raise ValueError(f"cannot shuffle a subset by shards unless its indices are from 0 to below {length}")
    return whole.of_indices(indices)


class _Shuffle(NamedTuple):
    count_and_length: tuple[int, int]
    """The sampler's `shards` and the data set's length that it was made for."""
    order: Order
    digest: int
    open_share: float


@public
class ShardSampler(DistributedSampler[T_co]):
    """Shuffles data that is far larger than its cache, by mixing a moving set of shards.

    Each shard is read in one stretch of an epoch, so each byte is fetched about once. The order depends only
    on the data, `shards`, the seed and the epoch. It is split over the ranks, seeds the samples' draws and
    resumes on any number of ranks as `DistributedSampler` does.

    Args:
        dataset: A `TarShards`, `Parquet`, `Safetensors` or `TokenFile`, also inside a `ConcatDataset`, a
            `Mix`, or a `Subset` with rising indices.
        num_replicas, rank: The number of ranks and this one's number, as in `DistributedSampler`.
        seed: Decides the order and the random draws. It must be the same on every rank.
        drop_last, pad: What to do if the ranks cannot share the samples evenly, as in `DistributedSampler`.
        shards: How many shards are mixed at a time, by all ranks together. If it is a multiple of the number
            of ranks, each rank reads shards of its own.

    Example:
        >>> import numpy as np
        >>> for number in range(6):
        ...     np.full(100, number, np.uint8).tofile(f"part-{number}.bin")
        >>> data = ringfeed.TokenFile("part-{0..5}.bin", 1, dtype=np.uint8)
        >>> loader = ringfeed.DataLoader(data, 20, sampler=ringfeed.ShardSampler(data, shards=2))
        >>> len(next(iter(loader)).unique())
        2
    """

    _needs_turns = True

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        *,
        shards: int = 16,
        pad: bool = True,
    ) -> None:
        super().__init__(dataset, num_replicas, rank, True, seed, drop_last, pad=pad)
        self.shards = operator.index(shards)
        if not 1 <= self.shards <= 1 << 16:
            raise ValueError(f"shards should be from 1 to {1 << 16}, but got {shards}")
        self._known: _Shuffle | None = None
        self._has_warned = False
        self._shuffle()

    def _shuffle(self) -> _Shuffle:
        count_and_length = self.shards, self._samples()
        if self._known is None or self._known.count_and_length != count_and_length:
            if (shards := _shards_of(self.dataset, self.shards)) is None:
                raise TypeError(
                    f"a {type(self.dataset).__name__} has no shards; use ringfeed.DistributedSampler. If it "
                    "passes its indices on to a TarShards, Parquet, Safetensors or TokenFile, make the "
                    "sampler from that"
                )
            self._known = _Shuffle(
                count_and_length, shards.order(self.shards), shards.digest(), shards.open_share(self.shards)
            )
        return self._known

    def _open_share(self) -> float:
        """The share of the data that the ranks of this machine have open at a time."""
        world = self._ranks or (rank_and_world() or (0, 1))[1]
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return self._shuffle().open_share * min(1, local_ranks / math.gcd(world, self.shards))

    def _warn_of_shared_shards(self) -> None:
        """Ranks on one machine have one cache, so it matters only if there are several machines."""
        world = (rank_and_world() or (0, 1))[1]
        ranks = self._ranks or world
        is_one_machine = world == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(world)
        if self._has_warned or is_one_machine or self.shards % ranks == 0:
            return
        self._has_warned = True
        warn(
            f"with shards={self.shards} on {ranks} ranks, {ranks // math.gcd(ranks, self.shards)} ranks read "
            "each shard, so several machines may fetch it; between two epochs, make it a multiple of "
            f"{ranks}"
        )

    def _indices_at(self) -> IndicesAt:
        self._warn_of_shared_shards()
        return partial(indices_at, self._shuffle().order, self.seed, self.epoch)

    def _layout(self) -> str:
        return f"ShardSampler(shards={self.shards}, digest={self._shuffle().digest:x})"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": None}

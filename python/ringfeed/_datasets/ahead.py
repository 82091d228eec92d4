"""What a loader does for data sets whose files are read through the cache."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .. import _native
from .._backend import backend
from .._common.proxy import unwrapped
from .._inspect.samplers import Samplers
from .mix import is_plain_mix
from .shard_sampler import ShardSampler
from .source import Source


def cached_sources(dataset: Any) -> Iterator[Source]:
    """The data sets in `dataset` whose files are remote or compressed."""
    if subset := backend.subset_of(dataset := unwrapped(dataset)):
        yield from cached_sources(subset[0])
    elif is_plain_mix(dataset) or backend.parts_of(dataset):
        for part in dataset.datasets:
            yield from cached_sources(part)
    elif isinstance(dataset, Source) and dataset._native.may_wait():
        yield dataset


def thrash_warning(sources: list[Source], samplers: Samplers) -> str | None:
    """What to tell the user, if the cache cannot hold as much of `sources` as the samplers mix."""
    by_shards = next((one for one in samplers.chain().values() if isinstance(one, ShardSampler)), None)
    if by_shards is None and not samplers.is_shuffled():
        return None
    distinct = {id(source._native): source._native for source in sources}
    return _native.thrash_warning(
        list(distinct.values()), None if by_shards is None else by_shards._open_share()
    )


def fetch_ahead(dataset: Any, indices: list[Any], batches: int) -> None:
    """Starts to fetch what these samples need. They are one of so many `batches` in flight."""
    # A strange index gets its proper error when it is read.
    with suppress(IndexError, OverflowError, TypeError):
        _fetch_ahead(dataset, indices, batches)


def _fetch_ahead(dataset: Any, indices: list[Any], batches: int) -> None:
    if subset := backend.subset_of(dataset := unwrapped(dataset)):
        _fetch_ahead(subset[0], list(map(subset[1].__getitem__, indices)), batches)
    elif isinstance(dataset, Source):
        dataset._native.fetch_ahead(indices, batches)
    elif is_plain_mix(dataset):
        places = list(zip(*dataset._native.locate_all(indices), strict=True))
        for number in {number for number, _ in places}:
            _fetch_ahead(dataset.datasets[number], [row for own, row in places if own == number], batches)
    elif parts := backend.parts_of(dataset):
        for part, end in zip(parts, dataset.cumulative_sizes, strict=True):
            start = end - len(part)
            _fetch_ahead(part, [index - start for index in indices if start <= index < end], batches)

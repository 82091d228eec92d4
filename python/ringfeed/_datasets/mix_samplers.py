"""A `Mix` under a sampler that is not ringfeed's, which would give it the same samples in every epoch."""

import copy
from typing import Any

from .._backend import backend
from .._inspect.samplers import Samplers
from .distributed import DistributedSampler, ElasticSampler
from .mix import Mix
from .order import has_native_length
from .shuffler import Shuffler


def _is_whole_mix(dataset: Any) -> bool:
    return isinstance(dataset, Mix) and has_native_length(dataset)


def with_mixing_sampler(loader: Any, seed: int | None) -> Any:
    """A copy of `loader` with ringfeed's sampler if torch's shuffles a `Mix`, and otherwise `loader`.

    It is for a framework that calls `set_epoch` and gives all ranks one seed.
    """
    batches: Any = getattr(loader, "batch_sampler", None)
    if not (_is_whole_mix(getattr(loader, "dataset", None)) and backend.is_plain_batching(batches)):
        return loader
    if not backend.is_plain_shuffle(batches.sampler, len(loader.dataset)):
        return loader
    if seed is None:
        generator = batches.sampler.generator
        seed = backend.initial_seed() if generator is None else generator.initial_seed()
    loader, batches = copy.copy(loader), copy.copy(batches)
    batches.sampler = DistributedSampler(loader.dataset, seed=seed or 0)
    # Torch's loader refuses to have these set.
    vars(loader).update(sampler=batches.sampler, batch_sampler=batches)
    return loader


def check_reaches_all(dataset: Any, sampler: Any) -> None:
    """Refuses a shuffle of torch's under which some samples of a mix's source would come in no epoch."""
    if not _is_whole_mix(dataset):
        return
    chain = Samplers(sampler).chain().values()
    if any(isinstance(one, Shuffler | ElasticSampler) for one in chain):
        return
    is_shuffled = any(
        backend.is_plain_shuffle(one, len(dataset))
        or (isinstance(one, backend.DistributedSampler) and getattr(one, "shuffle", False))
        for one in chain
    )
    for number, passes in enumerate(dataset.passes):
        if is_shuffled and 0 < passes < 1:
            raise ValueError(
                f"under torch's sampler, every epoch of this Mix would have the same {passes:.1%} of source "
                f"{number}, and never the rest; use shuffle=True or ringfeed.DistributedSampler"
            )

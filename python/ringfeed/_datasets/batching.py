"""Sees through the batch samplers around an `ElasticSampler`, so that a loader can compute any batch."""

from typing import Any, NamedTuple

from .._backend import backend
from .._inspect.samplers import Samplers
from .distributed import DistributedSampler, ElasticSampler
from .length_grouped import LengthGroupedSampler
from .steps import EvenSteps, Share, Steps


class Place(NamedTuple):
    """How far all ranks have got in an epoch."""

    consumed: int
    """The positions that they have taken."""
    end: int
    """The positions that the epoch has, with those that pad it."""
    global_batch: int
    """The positions that they take in a step."""


class Batching(NamedTuple):
    """How the order of an `ElasticSampler` becomes this rank's batches."""

    sampler: DistributedSampler[Any] | LengthGroupedSampler
    share: Share
    end: int
    batch_size: int | None = None
    """None if the sampler gives single indices, or batches of its own."""
    drop_last: bool = False
    skipped: int = 0
    """The steps that a framework cuts off the epoch's start."""

    def gives_lists(self) -> bool:
        return self.batch_size is not None or isinstance(self.sampler, LengthGroupedSampler)

    def start(self, saved: Place | None) -> Place:
        """Where these ranks begin an epoch, or go on from where any others have stopped."""
        place = Place(0, self.end, (self.batch_size or 1) * self.share.ranks)
        if saved is None:
            return (
                place._replace(consumed=self.steps(place).start_of(self.skipped)) if self.skipped else place
            )
        if saved.global_batch == place.global_batch:
            return saved
        # The padding was for other batches.
        return Place(saved.consumed, min(saved.end, self.sampler._samples()), place.global_batch)

    def steps(self, start: Place) -> Steps:
        """The steps from `start` on, in the sampler's current epoch."""
        if isinstance(self.sampler, LengthGroupedSampler):
            return self.sampler._steps(start.consumed, self.share)
        size, keeps_turns = self.batch_size or 1, self.sampler._needs_turns
        return EvenSteps(start.consumed, start.end, self.share, size, self.drop_last, keeps_turns)


def batching_of(sampler: Any) -> Batching | None:
    """The batching of a loader's outermost sampler, unless some code that is not known has a part in it."""
    iterate = getattr(type(sampler), "__iter__", None)
    if iterate is DistributedSampler.__iter__:
        share = sampler._share()._replace(is_in_step=bool(sampler.pad or sampler.drop_last))
        return Batching(sampler, share, sampler.total_size)
    if iterate is LengthGroupedSampler.__iter__:
        return Batching(sampler, sampler._share(), sampler._samples())
    if backend.is_plain_batching(sampler):
        inner = batching_of(sampler.sampler)
        if inner is None or inner.gives_lists():
            return None
        return inner._replace(batch_size=sampler.batch_size, drop_last=sampler.drop_last)
    # The patch for Accelerate gives its batch samplers this method.
    wrap = vars(type(sampler)).get("_ringfeed_batching")
    inner = batching_of(sampler.batch_sampler) if wrap else None
    return wrap(sampler, inner) if wrap and inner and inner.gives_lists() else None


def elastic_samplers(samplers: Samplers) -> list[ElasticSampler]:
    return [sampler for sampler in samplers.chain().values() if isinstance(sampler, ElasticSampler)]

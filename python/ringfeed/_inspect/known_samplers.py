"""What can be told about a sampler's later batches without anyone seeing that it was asked.

A sampler of the user's may draw from the trainer's generators, or follow the losses, so the moment at which
it is asked for a batch matters. The samplers in this file's lists are known to do neither.
"""

import copy
import gc
import sys
from operator import countOf, length_hint
from types import GeneratorType
from typing import Any

from .._backend import backend
from .samplers import Samplers

_TORCH, _ACCELERATE = "torch.utils.data.sampler", "accelerate.data_loader"
_BATCHERS = {f"{_TORCH}.BatchSampler", "ringfeed._backend.without_torch._Batches"}
_WRAPPERS = {*_BATCHERS, f"{_ACCELERATE}.BatchSamplerShard", f"{_ACCELERATE}.SkipBatchSampler"}
# These draw as they go or as they end, if they are given a generator.
_LATE_DRAWERS = {f"{_TORCH}.RandomSampler", f"{_ACCELERATE}.SeedableRandomSampler"}
_ORDERS = {
    *_LATE_DRAWERS,
    *(f"{_TORCH}.{name}Sampler" for name in ("Sequential", "SubsetRandom", "WeightedRandom")),
    "torch.utils.data.distributed.DistributedSampler",
    *(f"ringfeed.{name}" for name in ("DistributedSampler", "LengthGroupedSampler", "ShardSampler")),
    "ringfeed.Shuffler",
    "ringfeed._backend.without_torch._Indices",
    *(f"builtins.{name}" for name in ("list", "range", "tuple")),
}
_LISTED: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


def _name(sampler: Any) -> str:
    return f"{type(sampler).__module__}.{type(sampler).__name__}"


def accelerates_wrapper(sampler: Any) -> str | None:
    """The name of its class, if `sampler` is one of Accelerate's batch samplers around another."""
    return type(sampler).__name__ if _name(sampler) in _WRAPPERS - _BATCHERS else None


def known_chain(samplers: Samplers) -> list[Any] | None:
    """The samplers, outermost first, if each is of a known class."""
    chain = [samplers.sampler]
    while _name(chain[-1]) in _WRAPPERS:
        chain.append(getattr(chain[-1], _inner(chain[-1])))
    return chain if _name(chain[-1]) in _ORDERS else None


def _inner(wrapper: Any) -> str:
    return "sampler" if _name(wrapper) in _BATCHERS else "batch_sampler"


def settled_batches(samplers: Samplers) -> int:
    """How many of an epoch's batches are settled once its first is. With `sys.maxsize`, its end is too."""
    if not (chain := known_chain(samplers)):
        return 0
    order = chain[-1]
    if type(order) is list:
        # The loop may still change the rest of it.
        return 0
    if _name(order) not in _LATE_DRAWERS or order.generator is None:
        return sys.maxsize
    if order.replacement or order.num_samples > len(order.data_source):
        return 0
    # Each wrapper may look one batch ahead.
    return len(samplers.sampler) - max(0, len(chain) - 1)


def has_listed_batch(sampler: Any, iterator: Any) -> bool:
    """Whether the next batch of `sampler`'s `iterator` lies ready in a list that nothing else can change."""
    needed = 1
    if _name(sampler) == f"{_TORCH}.BatchSampler" and iterator.gi_frame:
        iterator, needed = iterator.gi_frame.f_locals.get("sampler_iter"), sampler.batch_size
    holders = [iterator]
    while type(holders[-1]) is GeneratorType:
        holders.append(holders[-1].gi_yieldfrom)
    if type(holders[-1]) not in _LISTED or length_hint(holders[-1]) < needed:
        return False
    listed, fresh = holders[-1].__reduce__()[1][0], list[int]()
    if type(listed) is not list:
        return True
    known = countOf(map(id, gc.get_referents(*holders)), id(listed))
    return sys.getrefcount(listed) - sys.getrefcount(fresh) <= known


def copied_chain(chain: list[Any], generator: Any, epoch: int | None) -> Any:
    """The outermost sampler of a copy of a known chain, at `epoch`. It draws only from `generator`."""
    *wrappers, order = chain
    if hasattr(order, "__dict__"):
        order = copy.copy(order)
        if getattr(order, "generator", False) is None and _name(order) == f"{_TORCH}.RandomSampler":
            generator = backend.seeded_from(generator)
        order.generator = generator
        if epoch is not None:
            order.set_epoch(epoch)
    for wrapper in reversed(wrappers):
        inner, order = order, copy.copy(wrapper)
        setattr(order, _inner(order), inner)
    return order

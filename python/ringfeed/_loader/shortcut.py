"""Lets the replay of a `Shuffler` leave out the batches between an epoch's first and the saved place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._backend import backend
from .._datasets.shuffler import Shuffler
from .._inspect.known_samplers import accelerates_wrapper
from .positions import State

# A Shuffler's whole order follows from one seed, so these many batches show whether it is the saved order.
_COMPARED = 16


def _shuffler_in(sampler: Any) -> tuple[Shuffler, int, int] | None:
    """The `Shuffler` inside known wrappers, its rows in a batch, and its rows before the first batch."""
    if type(sampler) is Shuffler:
        return sampler, 1, 0
    # The patch for Lightning marks the wrapper that takes each rank's share from `Shuffler.rows`.
    if getattr(getattr(type(sampler), "__iter__", None), "_ringfeed_takes_rows", False):
        inner = sampler.dataset._sampler
        return (inner, 1, 0) if type(inner) is Shuffler else None
    is_batching, wrapper = backend.is_plain_batching(sampler), accelerates_wrapper(sampler)
    if not (is_batching or wrapper):
        return None
    if not (found := _shuffler_in(sampler.sampler if is_batching else sampler.batch_sampler)):
        return None
    shuffler, rows, before = found
    if is_batching:
        return shuffler, rows * sampler.batch_size, before
    if wrapper == "SkipBatchSampler":
        return shuffler, rows, before + rows * sampler.skip_batches
    return shuffler, rows if sampler.split_batches else rows * sampler.num_processes, before


@contextmanager
def shortcut(sampler: Any, state: State) -> Iterator[range]:
    """Gives the numbers of the batches that an epoch lacks if it starts in here. There may be none."""
    # The batch before the first that is owed may have to stand in for bad samples.
    batches = range(_COMPARED, min(state["waiting"], default=state["pulled"]) - 1)
    found = _shuffler_in(sampler) if batches and not state["has_old_order"] else None
    if not found:
        yield range(0)
        return
    shuffler, rows, before = found
    try:
        shuffler._left_out = range(before + batches.start * rows, before + batches.stop * rows)
        yield batches
    finally:
        shuffler._left_out = range(0)

"""The Python that the trainer runs for a batch does not grow with the number of workers."""

import itertools
import math
import sys
import time

import pytest
from torch.utils.data import IterableDataset

import ringfeed
from ringfeed._loader import worker_map_queue


class Endless(IterableDataset):
    def __iter__(self):
        info = ringfeed.get_worker_info()
        return itertools.count(info.id, info.num_workers)


class OneLongShare(Endless):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 1 if ringfeed.get_worker_info().id else None)


def fewest_lines_for_a_batch(dataset, workers, in_order):
    """The batch that needed the fewest lines is one that was not waited for."""
    batches = iter(ringfeed.DataLoader(dataset, num_workers=workers, in_order=in_order))
    counts = []

    def count(frame, event, argument):
        counts[-1] += 1
        return count

    for _ in range(3 * workers):
        next(batches)
    for _ in range(100):
        time.sleep(0.001)
        counts.append(0)
        sys.settrace(count)
        next(batches)
        sys.settrace(None)
    return min(counts)


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("dataset", [range(10_000), Endless(), OneLongShare()], ids=["map", "even", "uneven"])
def test_the_trainer_runs_no_more_lines_for_a_batch_with_many_workers(dataset, in_order, monkeypatch):
    # Slow batches take more lines, and a busy machine may slow down the batches of only one of the loaders.
    monkeypatch.setattr(worker_map_queue, "SLOW", math.inf)
    few, many = (fewest_lines_for_a_batch(dataset, workers, in_order) for workers in (2, 24))
    assert many < 1.4 * few

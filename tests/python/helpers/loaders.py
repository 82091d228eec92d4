"""Data sets and comparisons for the tests of loaders."""

import io
import random
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

import ringfeed


class Made:
    """A map-style data set from a function."""

    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class WithGetitems(Made):
    """A data set that is asked for a whole batch at once."""

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def draws(index):
    return index, random.random(), np.random.rand(), torch.rand(()).item()


class Shards(IterableDataset):
    """Worker `w` gives `lengths[w]` samples."""

    def __init__(self, lengths, make=draws):
        self.lengths, self.make = lengths, make

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        return (self.make(1000 * worker + position) for position in range(self.lengths[worker]))


class Streamed(IterableDataset):
    """An iterable data set from a function that returns its samples."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        samples = self.make()
        return samples if hasattr(samples, "__next__") else iter(samples)


class Counted(IterableDataset):
    """It can go on from its own state, and refuses to be replayed."""

    def __init__(self, lengths, floor=0):
        self.lengths, self.position, self.floor = lengths, 0, floor

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        assert self.position >= self.floor
        while self.position < self.lengths[worker]:
            self.position += 1
            yield draws(100 * worker + self.position)
        self.position = self.floor = 0

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.position, self.floor = int(state["position"]), 0


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(ours, theirs, atol=0):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
        assert ours.requires_grad == theirs.requires_grad
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()), atol)
    elif isinstance(theirs, Sequence) and not isinstance(theirs, str | bytes):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, atol)
    else:
        assert ours == theirs


def whole(dataset):
    """All of it as one batch, which is the same in place, in this process and sample by sample."""
    expected = default_collate(list(dataset))
    for workers in (0, 1):
        assert_same(list(ringfeed.DataLoader(dataset, len(dataset), num_workers=workers)), [expected])
    return expected


def lists(batches):
    """Batches of numbers, as lists."""
    return [batch.tolist() for batch in batches]


def rows(batches):
    """Batches of tuples of numbers, as lists."""
    return [[field.tolist() for field in batch] for batch in batches]

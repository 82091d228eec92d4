"""A state is refused where the program around the loader would make it repeat or lose samples."""

import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.loaders import through_a_file


def torch_split(seed):
    return data.random_split(range(30), [24, 6], torch.Generator().manual_seed(seed))[0]


def table_split(seed):
    import datasets

    return datasets.Dataset.from_dict({"n": range(30)}).train_test_split(6, seed=seed)["train"]


SPLITS = {
    "random_split": torch_split,
    "a range": lambda seed: data.Subset(range(30), range(seed, 24 + seed)),
    "inside others": lambda seed: ringfeed.compile(data.ConcatDataset([range(2), torch_split(seed)])),
    "a mix": lambda seed: ringfeed.Mix([torch_split(seed), range(5)]),
    "an array": lambda seed: data.Subset(range(30), np.random.default_rng(seed).permutation(24)),
    "a table": table_split,
}


def stopped(loader):
    """The state after one batch, and the batches that were left."""
    batches = iter(loader)
    next(batches)
    return through_a_file(loader.state_dict()), list(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SPLITS)
def test_a_state_resumes_only_on_the_split_that_it_was_saved_with(name, workers):
    def make(seed, **options):
        return ringfeed.DataLoader(SPLITS[name](seed), 4, num_workers=workers, collate_fn=list, **options)

    state, rest = stopped(make(0))
    same, other, inexact = make(0), make(1), make(1, on_mismatch="skip")
    for loader in same, other, inexact:
        loader.load_state_dict(state)
    assert list(same) == rest
    with pytest.raises(ValueError, match=r"a subset has other indices.*a seed"):
        list(other)
    assert len(list(inexact)) == len(rest)

    other.load_state_dict(same.state_dict())
    assert len(list(other)) == len(rest) + 1


def test_a_loop_may_choose_its_subset_after_the_state_is_loaded():
    state, rest = stopped(ringfeed.DataLoader(torch_split(1), 4, collate_fn=list))
    loader = ringfeed.DataLoader(torch_split(0), 4, collate_fn=list)
    loader.load_state_dict(state)
    loader.dataset.indices = torch_split(1).indices
    assert list(loader) == rest


class Epochs(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(12 * self.epoch, 12 * self.epoch + 12))


@pytest.mark.parametrize("kind", [ringfeed.DistributedSampler, data.DistributedSampler, Epochs])
def test_a_loop_that_starts_before_the_saved_epoch_is_refused(kind):
    def make(epoch):
        counter = Epochs() if kind is Epochs else kind(range(12), 1, 0)
        counter.set_epoch(epoch)
        dataset, sampler = (counter, None) if kind is Epochs else (range(12), counter)
        return counter, ringfeed.DataLoader(dataset, 4, sampler=sampler, collate_fn=list)

    state, rest = stopped(make(2)[1])
    counter, loader = make(0)
    loader.load_state_dict(state)
    counter.set_epoch(0)
    with pytest.raises(ValueError, match=r"set_epoch\(0\).*Start the loop at epoch 2"):
        list(loader)
    counter.set_epoch(2)
    assert list(loader) == rest


@pytest.mark.parametrize(("given", "named"), [("last.pt", "str"), ({"model": 0}, r"keys \['model'\]")])
def test_what_is_no_state_is_named(given, named):
    with pytest.raises(ValueError, match=f"state_dict.*but got.*{named}"):
        ringfeed.DataLoader(range(4)).load_state_dict(given)

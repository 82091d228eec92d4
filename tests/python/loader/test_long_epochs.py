"""Shuffling and resuming a built-in data set, at a cost that does not grow with its length."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler

import ringfeed
from helpers.loaders import through_a_file
from helpers.paths import FIXTURES
from ringfeed._datasets import source
from ringfeed._loader.sampler import _Cursor


def numbers(count):
    np.arange(count, dtype=np.uint32).tofile("numbers.bin")
    return ringfeed.TokenFile("numbers.bin", 1, dtype=np.uint32)


def listed(batches):
    return [batch.flatten().tolist() for batch in batches]


def test_shuffle_is_torchs_up_to_a_length_at_which_its_list_hurts():
    def loader(length):
        with open(f"{length}.bin", "wb") as file:
            file.truncate(length)
        return ringfeed.DataLoader(ringfeed.TokenFile(file.name, 1, dtype=np.uint8), 4, shuffle=True)

    assert type(loader(1 << 24).sampler) is RandomSampler
    assert type(loader((1 << 24) + 1).sampler) is not RandomSampler
    long = loader(10**10)
    assert next(iter(long)).shape == (4, 1) and max(islice(long.sampler, 100)) > 9 * 10**9


@pytest.mark.parametrize(("file", "name"), [("loader-v1.pt", "map"), ("loader-v1-more.pt", "distributed")])
def test_a_state_of_version_1_finishes_its_epoch_in_torchs_order(file, name, monkeypatch):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    stored = torch.load(FIXTURES / file, weights_only=True)[name]
    monkeypatch.setattr(source, "_MOST_LISTED", 10)
    shape = stored["state"]["shape"]
    loader = ringfeed.DataLoader(data := numbers(shape["len(dataset)"]), shape["batch_size"], shuffle=True)
    assert type(loader.sampler) is not RandomSampler
    if name == "distributed":
        # Lightning gave the stored loader torch's DistributedSampler, and gives this one a wrapper.
        loader = ringfeed.DataLoader(data, 2, sampler=DistributedSamplerWrapper(loader.sampler, 2, 1))
    loader.load_state_dict(stored["state"])
    first = listed(islice(loader, 1))
    loader.load_state_dict(through_a_file(loader.state_dict()))
    assert first + listed(loader) == [batch[0] for batch in stored["rest"]]


def plain(data):
    return ringfeed.DataLoader(data, 3, sampler=data.sampler(), num_workers=1)


def unbatched(data):
    return ringfeed.DataLoader(data, None, sampler=data.sampler())


def mixed(data):
    return ringfeed.DataLoader(ringfeed.Mix([data]), 3, shuffle=True)


def as_under_accelerate(data):
    from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler

    batches = BatchSamplerShard(torch.utils.data.BatchSampler(data.sampler(), 2, False), 2, 1)
    return ringfeed.DataLoader(data, batch_sampler=SkipBatchSampler(batches, 3))


def as_under_lightning(data):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    sampler = DistributedSamplerWrapper(data.sampler(), num_replicas=2, rank=1)
    return ringfeed.DataLoader(data, 2, sampler=sampler)


@pytest.mark.parametrize("make", [plain, unbatched, mixed, as_under_accelerate, as_under_lightning])
def test_a_resume_computes_its_place_and_can_be_saved_again(make, monkeypatch):
    data, pulls, pull = numbers(601), [], _Cursor.pull
    monkeypatch.setattr(_Cursor, "pull", lambda self: pulls.append(1) or pull(self))
    torch.manual_seed(0)
    whole, states = [], []
    for batch in (loader := make(data)):
        whole += listed([batch])
        states.append(loader.state_dict())
    for done in (18, len(whole) - 1, len(whole)):
        (loader := make(data)).load_state_dict(through_a_file(states[done - 1]))
        pulls.clear()
        first = listed(islice(loader, 1))
        assert len(pulls) < 50
        if first:
            loader.load_state_dict(through_a_file(loader.state_dict()))
            assert first + listed(loader) == whole[done:]


def test_a_resume_with_another_seed_is_still_refused():
    data = numbers(300)
    first, second = (ringfeed.DataLoader(data, 2, sampler=data.sampler(seed)) for seed in (1, 2))
    listed(islice(first, 100))
    second.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="other indices"):
        next(iter(second))

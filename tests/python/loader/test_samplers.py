"""Samplers that remember more than their epoch, and the sampler of the built-in data sets."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

import ringfeed
from helpers.loaders import through_a_file

SAMPLES = range(24)


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


class Passes:
    """Its state is its count of epochs."""

    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(SAMPLES, 24))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Deck:
    """It cannot be repeated, and its state is what is left of its order."""

    def __init__(self):
        self.left, self.dealt = [], 0

    def __iter__(self):
        self.left = self.left or random.SystemRandom().sample(SAMPLES, 24)
        while self.left:
            self.dealt += 1
            yield self.left.pop()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


KINDS = {
    "passes": Passes,
    "position": lambda: StatefulDistributedSampler(SAMPLES, 1, 0),
    "iterator": lambda: RandomSampler(SAMPLES),
    "deck": Deck,
}


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"snapshot_every_n_steps": 4}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_sampler_with_a_state_resumes_from_every_batch_of_a_later_epoch(kind, options):
    def make():
        return ringfeed.DataLoader(SAMPLES, 4, sampler=KINDS[kind](), **options)

    list(loader := make())
    states = [through_a_file(loader.state_dict())]
    batches, order = iter(loader), []
    states.append(through_a_file(loader.state_dict()))
    for batch in batches:
        order += batch.tolist()
        states.append(through_a_file(loader.state_dict()))
    following = flat(loader)
    for count, state in zip([0, *range(7)], states, strict=True):
        (resumed := make()).load_state_dict(state)
        rest, after = flat(resumed), flat(resumed)
        assert sorted(order[: 4 * count] + rest) == sorted(after) == list(SAMPLES)
        if kind != "deck":
            assert (rest, after) == (order[4 * count :], following)


def test_a_sampler_whose_state_has_its_position_is_not_run_from_the_start():
    loader, resumed = (ringfeed.DataLoader(SAMPLES, 2, sampler=Deck()) for _ in range(2))
    seen = flat(itertools.islice(loader, 10))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + flat(resumed)) == list(SAMPLES) and resumed.sampler.dealt == 6


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("place", [0, 5])
def test_a_sampler_that_gives_other_indices_is_an_error_unless_told_to_go_on(place, workers):
    order = list(SAMPLES)
    loader = ringfeed.DataLoader(SAMPLES, 2, sampler=order, num_workers=workers)
    list(itertools.islice(loader, 5))
    order[place], order[-1] = order[-1], order[place]
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match=r"other indices.*seeded shuffle.*on_mismatch"):
        list(loader)
    loader.on_mismatch = "skip"
    assert flat(loader) == order[10:]


def test_a_sampler_that_raises_does_not_seem_to_have_ended():
    class Flaky:
        has_failed = False

        def __iter__(self):
            for index in range(6):
                if index == 3 and not self.has_failed:
                    self.has_failed = True
                    raise OSError("the index is offline")
                yield index

    batches = iter(ringfeed.DataLoader(SAMPLES, 2, sampler=Flaky()))
    seen = [next(batches)]
    with pytest.raises(OSError, match="offline"):
        next(batches)
    assert flat([*seen, *batches]) == list(range(6))


def test_a_data_sets_sampler_finds_its_rank_whenever_it_was_made(monkeypatch):
    pq.write_table(pa.table({"x": range(100)}), "a.parquet")
    sampler, shares = ringfeed.Parquet("a.parquet").sampler(), []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "4")
        shares.append(list(data.DataLoader(range(100), None, sampler=sampler)))
    assert len(sampler) == 25 and sorted(itertools.chain(*shares)) == list(range(100))


class Learning:
    """The training loop tells it each sample's loss. Its state may have its position too."""

    def __init__(self, has_position):
        self.has_position, self.losses, self.position, self.start = has_position, [0] * 6, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 6:
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"losses": self.losses, "position": self.position * self.has_position}

    def load_state_dict(self, state):
        self.losses, self.start = state["losses"], state["position"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("has_position", [False, True])
def test_a_sampler_keeps_what_it_has_learnt_in_the_resumed_epoch(has_position, workers):
    loader, resumed = (
        ringfeed.DataLoader(SAMPLES, sampler=Learning(has_position), num_workers=workers) for _ in range(2)
    )
    for batch in itertools.islice(loader, 3):
        loader.sampler.losses[batch] = 1 + int(batch)
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == [3, 4, 5] and resumed.sampler.losses == [1, 2, 3, 0, 0, 0]
    assert flat(resumed) == list(range(6))


class SortsItsIndices:
    """As data sets over HDF5 do, which can read only rising indices."""

    def __len__(self):
        return 40

    def __getitem__(self, indices):
        indices.sort()
        return list(indices)

    __getitems__ = __getitem__


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_batched", [True, False])
def test_a_data_set_that_changes_its_indices_resumes(is_batched, workers):
    def loader():
        sampler = data.BatchSampler(data.DistributedSampler(range(40), 1, 0), 4, False)
        options = {"batch_sampler": sampler} if is_batched else {"sampler": sampler, "batch_size": None}
        return ringfeed.DataLoader(SortsItsIndices(), num_workers=workers, collate_fn=list, **options)

    first, second = loader(), loader()
    begun = list(itertools.islice(batches := iter(first), 3))
    second.load_state_dict(through_a_file(first.state_dict()))
    rest = list(second)
    assert rest == list(batches)
    assert sorted(itertools.chain(*begun, *rest)) == list(range(40))


class SpoilsItsIndices:
    """Overwrites the indices that it is given, and is then interrupted once."""

    was_interrupted = False

    def __len__(self):
        return 12

    def __getitem__(self, indices):
        samples = [int(index) for index in indices]
        indices[0] = -1
        if 5 in samples and not self.was_interrupted:
            self.was_interrupted = True
            raise KeyboardInterrupt
        return samples

    __getitems__ = __getitem__


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("is_batched", [True, False])
def test_a_batch_is_read_again_with_the_indices_that_the_sampler_gave(is_batched, kind):
    sampler = [kind(range(start, start + 4)) for start in (0, 4, 8)]
    options = {"batch_sampler": sampler} if is_batched else {"sampler": sampler, "batch_size": None}
    batches = iter(ringfeed.DataLoader(SpoilsItsIndices(), collate_fn=list, **options))
    assert next(batches) == [0, 1, 2, 3]
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert list(batches) == [[4, 5, 6, 7], [8, 9, 10, 11]]

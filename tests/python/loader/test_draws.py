"""Random draws inside a data set."""

import itertools
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.faults import first_time
from helpers.loaders import Made, draws, rows, seed_all, through_a_file

DRAWS = Made(22, draws)
INITS = {
    "none": None,
    "constant": seed_all,
    "constant for numpy": np.random.seed,
    "usual": lambda _: seed_all(torch.initial_seed() % 2**32),
}


def epochs(loader, count=2):
    return [rows(loader) for _ in range(count)]


def values(*epochs):
    return [value for epoch in epochs for batch in epoch for field in batch[1:] for value in field]


def all_differ(*epochs):
    return len(set(values(*epochs))) == len(values(*epochs))


def repeats(first, second):
    """For each of the three generators, whether two passes drew the same."""
    return [[batch[field] for batch in first] == [batch[field] for batch in second] for field in (1, 2, 3)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("init", INITS)
def test_draws_are_the_same_at_any_worker_count_and_repeat_where_pytorchs_do(init, persistent):
    def drawn(kind, workers, seed=0):
        torch.manual_seed(seed)
        options = {"worker_init_fn": INITS[init], "persistent_workers": persistent}
        return epochs(kind(DRAWS, 4, num_workers=workers, **options))

    ours, theirs = drawn(ringfeed.DataLoader, 1), drawn(data.DataLoader, 1)
    assert drawn(ringfeed.DataLoader, 3) == ours and all_differ(ours[0])
    assert repeats(*ours) == repeats(*theirs)
    assert repeats(ours[0], drawn(ringfeed.DataLoader, 2, seed=1)[0]) == repeats(
        theirs[0], drawn(data.DataLoader, 1, seed=1)[0]
    )


@pytest.mark.parametrize("size", [None, 4])
def test_shuffled_epochs_draw_anew_under_a_constant_seed(size):
    torch.manual_seed(0)
    loader = ringfeed.DataLoader(DRAWS, size, True, num_workers=2, worker_init_fn=seed_all)
    first, second = ({value for batch in loader for value in np.ravel(batch[1])} for _ in range(2))
    # With no batches, a sample that comes to stand in the same place has the same draws.
    assert len(first) == len(second) == 22 and len(first & second) <= (0 if size else 4)


def test_ranks_draw_alike_if_they_have_the_same_indices_and_otherwise_not(monkeypatch):
    def drawn(rank, share):
        monkeypatch.setenv("RANK", str(rank)), torch.manual_seed(0)
        return rows(
            ringfeed.DataLoader(DRAWS, 4, sampler=data.DistributedSampler(DRAWS, 2, share), num_workers=1)
        )

    assert drawn(0, 0) == drawn(1, 0)
    assert all_differ(drawn(0, 0), drawn(1, 1))


def test_an_index_that_comes_again_draws_anew_and_every_seed_fits_an_int64():
    dataset = Made(1, lambda index: (*draws(index), torch.initial_seed()))
    assert all_differ(rows(ringfeed.DataLoader(dataset, sampler=[0] * 64, num_workers=1)))


def test_seeding_again_repeats_the_draws_and_zero_workers_never_reseeds():
    loader = ringfeed.DataLoader(DRAWS, 4, shuffle=True, num_workers=1, worker_init_fn=np.random.seed)
    assert (seed_all(0), rows(loader)) == (seed_all(0), rows(loader))
    assert (seed_all(0), epochs(ringfeed.DataLoader(DRAWS, 4))) == (
        seed_all(0),
        epochs(data.DataLoader(DRAWS, 4)),
    )


class Noise:
    __slots__ = ("generator",)

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self):
        return torch.rand((), dtype=torch.float64, generator=self.generator).item()


def draw_in_module():
    return IN_MODULE.random()


class Keeper(Made):
    """It keeps generators of every kind, in every kind of place."""

    def __init__(self, seed=0, fuse=None):
        global IN_MODULE
        IN_MODULE, in_closure = random.Random(seed + 1), np.random.RandomState(seed)
        self.length, self.fuse, self.rng = 24, fuse, np.random.default_rng(seed)
        self.steps = {"train": [Noise(seed), lambda: in_closure.rand(), random.Random(seed + 2).random]}

    def __getitem__(self, index):
        if index == 13 and self.fuse and first_time(self.fuse):
            os.kill(os.getpid(), signal.SIGKILL)
        return index, self.rng.random(), draw_in_module(), *(step() for step in self.steps["train"])


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_sets_own_generators_are_seeded_for_each_batch(persistent):
    def drawn(workers, **options):
        torch.manual_seed(0)
        dataset = data.Subset(Keeper(**options), range(24))
        return epochs(ringfeed.DataLoader(dataset, 4, num_workers=workers, persistent_workers=persistent))

    expected = drawn(1)
    assert drawn(3) == drawn(2, fuse="fuse") == expected
    assert all_differ(*expected, *drawn(1, seed=10))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_sets_own_generators_go_on_after_a_resume(workers):
    def make(seed):
        return ringfeed.DataLoader(Keeper(seed), 4, num_workers=workers, generator=torch.Generator())

    expected = epochs(make(0), 3)
    list(loader := make(0))
    assert rows(itertools.islice(loader, 2)) == expected[1][:2]
    state = through_a_file(loader.state_dict())
    # The state counts, as it must if the generators were made with no seed.
    (resumed := make(10)).load_state_dict(state)
    assert epochs(resumed) == [expected[1][2:], expected[2]]


class Late(Made):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(data.get_worker_info().seed)
        return index, self.rng.random()


def give_generator(worker):
    data.get_worker_info().dataset.rng = np.random.default_rng(worker)


@pytest.mark.parametrize("init", [None, give_generator])
def test_a_generator_that_is_made_in_the_worker_is_seeded_too(init):
    def drawn(workers):
        torch.manual_seed(0)
        return epochs(ringfeed.DataLoader(Late(12, None), 2, num_workers=workers, worker_init_fn=init))

    first, second = drawn(1)
    assert drawn(3) == [first, second] and all_differ(first) and (first == second) == bool(init)


def test_generators_that_were_seeded_alike_stay_alike():
    for_images, for_masks = np.random.default_rng(1), np.random.default_rng(1)
    dataset = Made(8, lambda _: (for_images.random(), for_masks.random()))
    assert all(images == masks for images, masks in rows(ringfeed.DataLoader(dataset, 2, num_workers=2)))


def test_generators_are_found_in_every_item_of_a_long_list_and_beside_a_long_list_of_records():
    class Record(dict):
        __getattr__ = dict.__getitem__

    def part():
        rng = np.random.RandomState(np.random.PCG64(0))
        return Made(1, lambda index: (index, rng.rand(), records[0].x * 0 + rng.rand()))

    records = [Record(x=1) for _ in range(300_000)]
    assert all_differ(
        *epochs(ringfeed.DataLoader(data.ConcatDataset([part() for _ in range(70)]), num_workers=2))
    )


class Reading(Late):
    """It makes a generator and a reader at its first sample, and ignores the indices."""

    def __getitem__(self, index):
        self.rng, self.make = self.rng or random.Random(0), self.make or iter(range(12))
        return next(self.make)


def test_a_data_set_that_goes_through_a_reader_loses_no_sample_to_a_late_generator():
    assert torch.cat(list(ringfeed.DataLoader(Reading(12, None), 4, num_workers=1))).tolist() == list(
        range(12)
    )


class Permuted(Made):
    def __init__(self):
        self.length, self.rng, self.order = 20, np.random.default_rng(0), None

    def __getitem__(self, index):
        if self.order is None:
            self.order = self.rng.permutation(20)
        return self.order[index]


def test_an_order_that_each_worker_would_draw_differently_is_refused():
    with pytest.raises(RuntimeError, match=r"drawn an order, dataset\.order.*__init__"):
        list(ringfeed.DataLoader(Permuted(), 4, num_workers=2))

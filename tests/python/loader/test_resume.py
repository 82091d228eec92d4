"""`state_dict` and `load_state_dict`."""

import itertools
import json
import os
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.faults import kill_workers
from helpers.loaders import Counted, Made, Shards, draws, rows, seed_all, through_a_file
from helpers.processes import processes_end

DRAWS = Made(22, draws)


def epochs(loader, count=2):
    return [rows(loader) for _ in range(count)]


class Shuffled:
    """Draws from Python's and NumPy's global generators, and from one of its own."""

    def __init__(self):
        self.own = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.own.permutation(np.random.permutation(random.sample(range(22), 22))).tolist())


ORDERS = {
    "shuffle": lambda: {"batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(DRAWS, 2, 1)},
    "custom": lambda: {"batch_sampler": data.BatchSampler(Shuffled(), 4, False)},
}


@pytest.mark.parametrize(
    ("before", "after"),
    [({"num_workers": 3}, {"num_workers": 1}), ({}, {"num_workers": 2}), ({"num_workers": 2}, {})],
    ids=str,
)
@pytest.mark.parametrize("order", ORDERS)
def test_a_state_from_any_batch_resumes_the_epoch_at_any_worker_count(order, before, after):
    seed_all(0)
    loader = ringfeed.DataLoader(DRAWS, **ORDERS[order](), **before)
    list(loader)
    getattr(loader.sampler, "set_epoch", id)(7)
    batches = iter(loader)
    states, expected = [loader.state_dict()], []
    for batch in batches:
        expected += rows([batch])
        states.append(loader.state_dict())
    # Without workers, samples draw from the trainer's own generators.
    fields = slice(None) if before and after else slice(1)
    for count, state in enumerate(states):
        seed_all(99)
        resumed = ringfeed.DataLoader(DRAWS, **ORDERS[order](), **after)
        resumed.load_state_dict(through_a_file(state))
        assert resumed.state_dict() == state
        assert [batch[fields] for batch in rows(resumed)] == [batch[fields] for batch in expected[count:]]
        if after:
            assert draws(0) == (seed_all(99) or draws(0))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("order", ORDERS)
def test_a_trainer_that_restores_its_generators_goes_on_as_if_undisturbed(order, options):
    def train(checkpoint):
        seed_all(0)
        loader = ringfeed.DataLoader(DRAWS, **ORDERS[order](), worker_init_fn=random.seed, **options)
        first, log, checkpoints = 0, [], []
        if checkpoint:
            first, log, state, python, numpy, own = checkpoint
            loader.load_state_dict(json.loads(json.dumps(state)))
            random.setstate(python), np.random.set_state(numpy), torch.set_rng_state(own)

        def save(epoch):
            generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
            checkpoints.append((epoch, log, loader.state_dict(), *generators))

        save(first)
        for epoch in range(first, 3):
            getattr(loader.sampler, "set_epoch", id)(epoch)
            for batch in loader:
                log = [*log, rows([batch]), draws(0)]
                save(epoch)
            save(epoch + 1)
        return log, checkpoints

    expected, checkpoints = train(None)
    # Before the first batch, in an epoch, on its last batch, and after its end.
    for place in (0, 9, 13, 14):
        assert train(checkpoints[place])[0] == expected


def test_a_state_between_epochs_gives_the_next_order_unless_the_trainer_seeds():
    loader = ringfeed.DataLoader(DRAWS, 4, shuffle=True, num_workers=1)
    list(loader)
    before = torch.get_rng_state()
    state = loader.state_dict()
    assert torch.equal(torch.get_rng_state(), before) and processes_end()
    expected = rows(loader)
    loader.load_state_dict(state)
    assert rows(loader) == expected
    loader.load_state_dict(state)
    assert (seed_all(4), rows(loader)) == (seed_all(4), rows(loader))


def test_out_of_order_and_endless_epochs_resume():
    options = {"num_workers": 3, "in_order": False, "sampler": data.RandomSampler(range(50))}
    loader = ringfeed.DataLoader(range(50), None, **options)
    seen = list(itertools.islice(loader, 20))
    loader.load_state_dict(loader.state_dict())
    assert sorted(seen + list(loader)) == list(range(50))

    class Endless:
        def __init__(self):
            self.generator = random.Random(0)

        def __iter__(self):
            return iter(lambda: self.generator.randrange(50), None)

    loader, resumed = (ringfeed.DataLoader(range(50), None, sampler=Endless(), num_workers=n) for n in (1, 2))
    batches = iter(loader)
    list(itertools.islice(batches, 30))
    resumed.load_state_dict(loader.state_dict())
    assert list(itertools.islice(resumed, 30)) == list(itertools.islice(batches, 30))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Shards, Counted])
def test_an_iterable_resumes_through_its_own_state_or_by_replaying(kind, workers):
    loader = ringfeed.DataLoader(kind([9, 4]), 2, num_workers=workers)
    expected, states = zip(*((rows([batch])[0], loader.state_dict()) for batch in loader), strict=True)
    fields = slice(None) if workers else slice(1)
    for count, state in enumerate(states, 1):
        dataset = Counted([9, 4], floor=1) if kind is Counted and count > 1 else kind([9, 4])
        resumed = ringfeed.DataLoader(dataset, 2, num_workers=workers)
        resumed.load_state_dict(through_a_file(state))
        assert [batch[fields] for batch in rows(resumed)] == [batch[fields] for batch in expected[count:]]
    with pytest.raises(ValueError, match="num_workers"):
        ringfeed.DataLoader(kind([9, 4, 1]), 2, num_workers=3).load_state_dict(states[0])


def test_the_loaders_generator_goes_on_after_a_resume_inside_an_iterables_epoch():
    def make():
        return ringfeed.DataLoader(Shards([6]), 2, num_workers=1, generator=torch.Generator())

    expected = epochs(make())
    next(iter(loader := make()))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert epochs(resumed) == [expected[0][1:], expected[1]]


class Seasons(data.IterableDataset):
    """It counts its own epochs, and a loaded position holds for one iteration."""

    def __init__(self):
        self.epoch = self.position = self.start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        self.epoch += not self.position
        while self.position < 4:
            self.position += 1
            yield 10 * self.epoch + self.position

    def state_dict(self):
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state):
        self.epoch, self.start = state["epoch"], state["position"]


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_an_iterables_own_state_carries_into_the_next_epoch_after_a_resume_or_a_kill(options):
    loader, resumed = (ringfeed.DataLoader(Seasons(), None, **options) for _ in range(2))
    assert list(loader) == [11, 12, 13, 14]
    resumed.load_state_dict(loader.state_dict())
    kill_workers(loader)
    assert list(loader) == list(resumed) == [21, 22, 23, 24]


def test_an_iterable_whose_state_dict_cannot_be_used_is_replayed():
    class Demanding(Shards):
        def state_dict(self, samples): ...
        def load_state_dict(self, state): ...

    loader = ringfeed.DataLoader(Demanding([5], int), None, num_workers=1)
    assert list(itertools.islice(loader, 2)) == [0, 1]
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [2, 3, 4]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [range(9), Shards([9], int)], ids=["map", "iterable"])
def test_a_state_can_be_loaded_after_iter(dataset, persistent):
    seed_all(0)
    loader = ringfeed.DataLoader(dataset, None, num_workers=1, persistent_workers=persistent)
    next(iter(loader))
    state = loader.state_dict()
    seed_all(0)
    batches = iter(loader)
    loader.load_state_dict(state)
    assert list(batches) == list(range(1, 9))


def test_a_look_at_one_batch_inside_the_loop_does_not_move_the_state():
    loader = ringfeed.DataLoader(range(9), None)
    for index in loader:
        if index == 2:
            next(iter(loader))
        if index == 5:
            state = loader.state_dict()
    loader.load_state_dict(state)
    assert list(loader) == [6, 7, 8]


@pytest.mark.parametrize("has_state", [False, True])
def test_restoring_torchs_generator_alone_at_an_epochs_end_is_exact(has_state):
    def make():
        return ringfeed.DataLoader(
            DRAWS, 4, True, num_workers=1, worker_init_fn=lambda _: seed_all(torch.initial_seed() % 2**32)
        )

    list(loader := make())
    generator, state, expected = torch.get_rng_state(), loader.state_dict(), epochs(loader, 3)
    seed_all(7)
    torch.set_rng_state(generator)
    resumed = make()
    if has_state:
        resumed.load_state_dict(state)
    assert epochs(resumed, 3) == expected


def test_a_finished_state_leaves_a_later_epoch_of_the_sampler_as_it_is():
    loader = ringfeed.DataLoader(DRAWS, sampler=data.DistributedSampler(DRAWS, 1, 0))
    list(loader)
    state = loader.state_dict()
    loader.sampler.set_epoch(1)
    loader.load_state_dict(state)
    assert [batch[0].item() for batch in loader] == list(loader.sampler) and loader.sampler.epoch == 1


def test_a_state_that_does_not_fit_is_refused():
    order = list(range(22))
    loader = ringfeed.DataLoader(DRAWS, 4, sampler=order)
    next(iter(loader))
    state = loader.state_dict()
    for other, message in [
        (ringfeed.DataLoader(DRAWS, 5), "batch_size=4, and this loader has batch_size=5"),
        (ringfeed.DataLoader(range(9), 4), r"len\(dataset\)=22"),
        (ringfeed.DataLoader(Shards([1]), 4), "iterable"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    for other, message in [
        ({}, "expected what"),
        ({"loader": state}, "expected what"),
        (state | {"version": 3}, "newer"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(other)


@pytest.mark.parametrize("says", ["sampler", "environment"])
def test_a_state_from_inside_an_epoch_is_refused_at_another_world_size(says, monkeypatch):
    def make(world):
        if says == "sampler":
            return ringfeed.DataLoader(range(24), 2, sampler=data.DistributedSampler(range(24), world, 0))
        monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", str(world))
        return ringfeed.DataLoader(Shards([9], int), 2)

    next(batches := iter(loader := make(2)))
    inside, _, after = loader.state_dict(), list(batches), loader.state_dict()
    with pytest.raises(ValueError, match="world_size=2, and this loader has world_size=4"):
        make(4).load_state_dict(inside)
    (larger := make(4)).load_state_dict(after)
    assert rows([list(larger)]) == rows([list(make(4))])
    if says == "environment":
        monkeypatch.delenv("WORLD_SIZE")
        (alone := ringfeed.DataLoader(Shards([9], int), 2)).load_state_dict(inside)
        with pytest.raises(ValueError, match="world_size=1"):
            list(alone)


def test_another_ranks_state_is_taken_only_where_it_says_where_this_rank_was(monkeypatch):
    def make(rank, seed, lengths):
        monkeypatch.setenv("RANK", str(rank)), seed_all(seed)
        return ringfeed.DataLoader(Shards(lengths), 2, num_workers=2)

    list(itertools.islice(first := make(0, 0, [2, 12]), 4))
    state, expected = first.state_dict(), rows(make(1, 0, [7, 7]))
    (second := make(1, 0, [7, 7])).load_state_dict(state)
    assert rows(second) == expected[4:]
    (second := make(1, 1, [7, 7])).load_state_dict(state)
    with pytest.raises(ValueError, match="Save each rank's state_dict"):
        list(second)


@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: data.Subset(table + table, range(10))])
def test_a_state_is_refused_on_files_that_have_changed_but_not_on_a_copy(wrap):
    def make(name, values):
        pq.write_table(pa.table({"x": values}), name)
        return ringfeed.DataLoader(wrap(ringfeed.Parquet(name)), 5)

    next(iter(first := make("a.parquet", range(10))))
    os.mkdir("copy")
    (copy := make("copy/a.parquet", range(10))).load_state_dict(first.state_dict())
    assert [batch["x"].tolist() for batch in copy] == [[5, 6, 7, 8, 9]]
    with pytest.raises(ValueError, match="files have changed"):
        make("a.parquet", range(9, -1, -1)).load_state_dict(first.state_dict())


def test_a_state_that_is_saved_after_an_error_still_has_the_batch_that_failed():
    loader = ringfeed.DataLoader(Made(6, lambda index: 1 // (index - 3)), 2, num_workers=1)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    (repaired := ringfeed.DataLoader(range(6), 2)).load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in repaired] == [[2, 3], [4, 5]]

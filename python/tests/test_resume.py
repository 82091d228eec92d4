"""Random draws in workers, and `state_dict`."""

import io
import itertools
import json
import os
import random
import signal

import numpy as np
import pytest
import torch
from support import HERE, Made, Shards, draws, ours_end, rows
from torch.utils import data

import ringfeed

DRAWS = Made(22, draws)


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def epochs(loader, count=2):
    return [rows(loader) for _ in range(count)]


def values(epoch):
    return [value for batch in epoch for field in batch[1:] for value in field]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "init",
    [None, np.random.seed, lambda _: seed_all(torch.initial_seed() % 2**32)],
    ids=["none", "fixed", "usual"],
)
def test_draws_are_the_same_at_any_worker_count_and_differ_between_epochs_and_ranks(
    init, persistent, monkeypatch
):
    def drawn(workers, seed=0):
        torch.manual_seed(seed)
        return epochs(
            ringfeed.DataLoader(
                DRAWS, 4, num_workers=workers, worker_init_fn=init, persistent_workers=persistent
            )
        )

    first, second = drawn(1)
    assert drawn(3) == [first, second]
    assert (drawn(2, seed=1) == [first, second]) == (init is np.random.seed)
    monkeypatch.setenv("RANK", "1")
    everything = values(first) + values(second) + values(drawn(1)[0])
    assert len(set(everything)) == len(everything)


def test_seeding_again_repeats_the_draws_and_zero_workers_never_reseeds():
    loader = ringfeed.DataLoader(DRAWS, 4, shuffle=True, num_workers=1, worker_init_fn=np.random.seed)
    assert (seed_all(0), rows(loader)) == (seed_all(0), rows(loader))
    assert (seed_all(0), epochs(ringfeed.DataLoader(DRAWS, 4))) == (
        seed_all(0),
        epochs(data.DataLoader(DRAWS, 4)),
    )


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
    assert torch.equal(torch.get_rng_state(), before) and ours_end()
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


class Counted(data.IterableDataset):
    """It can go on from its own state, and refuses to be replayed."""

    def __init__(self, lengths, floor=0):
        self.lengths, self.position, self.floor = lengths, 0, floor

    def __iter__(self):
        lane = info.id if (info := data.get_worker_info()) else 0
        assert self.position >= self.floor
        while self.position < self.lengths[lane]:
            self.position += 1
            yield draws(100 * lane + self.position)
        self.position = self.floor = 0

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        self.position, self.floor = int(state["position"]), 0


@pytest.mark.filterwarnings("ignore:ringfeed. the iterable draws")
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
    for worker in loader.stats().workers:
        os.kill(worker.pid, signal.SIGKILL)
    assert list(loader) == list(resumed) == [21, 22, 23, 24]


def test_an_iterable_whose_state_dict_cannot_be_used_is_replayed():
    class Demanding(Shards):
        def state_dict(self, samples): ...
        def load_state_dict(self, state): ...

    loader = ringfeed.DataLoader(Demanding([5], int), None, num_workers=1)
    assert list(itertools.islice(loader, 2)) == [0, 1]
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [2, 3, 4]


def test_replaying_an_iterable_that_shares_the_trainers_generators_warns():
    loader = ringfeed.DataLoader(Shards([5]))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(RuntimeWarning, match="global generators"):
        list(loader)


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


def test_a_state_that_does_not_fit_is_refused_or_warned_of():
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
        ({}, "not what"),
        ({"loader": state}, "not what"),
        (state | {"version": 2}, "newer"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(other)
    order.reverse()
    loader.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="other indices"):
        list(loader)


def stored_loaders():
    return {
        "map": ringfeed.DataLoader(DRAWS, 4, shuffle=True, num_workers=2),
        "iterable": ringfeed.DataLoader(Counted([9, 4]), 2, num_workers=2),
        "replayed": ringfeed.DataLoader(Shards([9, 4]), 2, num_workers=2),
    }


@pytest.mark.parametrize("file", sorted((HERE / "fixtures").glob("loader-v*.pt")), ids=lambda file: file.stem)
def test_the_states_of_every_released_version_resume(file):
    stored = torch.load(file, weights_only=True)
    for name, loader in stored_loaders().items():
        loader.load_state_dict(stored[name]["state"])
        assert rows(loader) == stored[name]["rest"]

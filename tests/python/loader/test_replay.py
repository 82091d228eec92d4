"""Iterables that are run again, after a kill or for a resume."""

import collections
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import ringfeed
from helpers.faults import first_time, kill_workers
from helpers.loaders import Shards, Streamed, lists, rows, seed_all, through_a_file
from helpers.processes import run, script
from ringfeed._inspect.digest import digest

pytestmark = pytest.mark.filterwarnings("ignore:ringfeed", "ignore::UserWarning")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def own_share(records):
    info = data.get_worker_info()
    return itertools.islice(records, info.id, None, info.num_workers) if info else iter(records)


def resumed(make, batches, epochs=0):
    """A new loader with the state of one that has given whole epochs and some batches, and those batches."""
    loader = make()
    for _ in range(epochs):
        list(loader)
    seen = list(itertools.islice(loader, batches))
    state = through_a_file(loader.state_dict())
    (loader := make()).load_state_dict(state)
    return loader, seen


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("same", [0, 21])
def test_a_replay_that_differs_is_an_error_that_names_the_remedies(same, workers):
    dataset = Streamed(lambda: [*range(same), *random.SystemRandom().sample(range(100, 10**9), 40)])
    loader, _ = resumed(lambda: ringfeed.DataLoader(dataset, 2, num_workers=workers), 11)
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"digest mismatch.*detshuffle.*on_mismatch"):
            next(batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("choice", "first"), [("skip", 6), ("continue", 0)])
def test_a_stream_that_cannot_be_repeated_goes_on_if_told_to(choice, first, workers):
    dataset = Streamed(lambda: ((number, os.urandom(8)) for number in range(10)))
    loader, _ = resumed(lambda: ringfeed.DataLoader(dataset, 2, num_workers=workers, on_mismatch=choice), 3)
    assert [number for numbers, _ in loader for number in numbers.tolist()] == list(range(first, 10))


@pytest.mark.parametrize("choice", ["raise", "continue"])
def test_a_killed_worker_does_not_drain_a_live_source(choice):
    taken = multiprocessing.RawValue("q")

    def messages():
        while taken.value < 800:
            taken.value += 1
            if taken.value == 401:
                os.kill(os.getpid(), signal.SIGKILL)
            yield taken.value

    batches, seen = iter(ringfeed.DataLoader(Streamed(messages), 10, num_workers=1, on_mismatch=choice)), []
    try:
        for batch in batches:
            seen += batch.tolist()
    except RuntimeError as error:
        assert (choice, seen, taken.value) == ("raise", list(range(1, 401)), 411) and "mismatch" in str(error)
    else:
        assert choice == "continue" and seen == sorted(set(seen)) and len(seen) >= 800 - 1 - 3 * 10


def test_with_no_workers_draws_from_the_trainers_generators_resume_or_are_refused():
    def train(loader, count, draw):
        return [batch for batch in itertools.islice(loader, count) if draw() or True]

    def make():
        return seed_all(0) or ringfeed.DataLoader(
            Streamed(lambda: (n + random.random() for n in range(12))), 2
        )

    expected, loader, seen = lists(make()), make(), []
    for _ in range(3):
        seen += train(loader, 2, np.random.rand)
        state = loader.state_dict()
        (loader := make()).load_state_dict(state)
    assert lists(seen) == expected
    train(loader := make(), 3, random.random)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="digest mismatch"):
        list(loader)


def test_a_random_collate_fn_does_not_count_as_a_difference():
    def collate(samples):
        return torch.tensor(samples), torch.rand(())

    loader = ringfeed.DataLoader(Streamed(lambda: range(8)), 2, collate_fn=collate)
    assert len([torch.rand(()) for _ in itertools.islice(loader, 3)]) == 3
    loader.load_state_dict(loader.state_dict())
    assert [numbers.tolist() for numbers, _ in loader] == [[6, 7]]


@dataclasses.dataclass
class Point:
    x: object


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def record(filler, number=1):
    padded = np.full(16, filler, np.uint8).view(np.dtype([("a", "u1"), ("b", "f8")], align=True))
    padded["a"], padded["b"] = number, 2
    return padded


def test_the_digest_is_of_values():
    matrix, loop = np.arange(6).reshape(2, 3), []
    loop.append(loop)
    groups = [
        [{"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(b=2, a=1)],
        [{"a": 2, "b": 1}],
        [collections.UserDict(a=1, c=2), collections.UserDict(c=2, a=1)],
        [record(0), record(255)],
        [record(0, 3)],
        [record(0)[0], record(255)[0]],
        [matrix, np.asfortranarray(matrix), matrix.astype(">i8"), torch.tensor(matrix.T.copy()).T],
        [matrix.reshape(3, 2)],
        [torch.ones(2, dtype=torch.bfloat16)],
        [torch.zeros(2, dtype=torch.bfloat16)],
        [torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()],
        [np.array(["a", None]), np.array(["a", None], object)],
        [{1, 9, 17}, {17, 9, 1}],
        [3, np.int32(3)],
        [2**70],
        [2**71],
        [[1, 2]],
        [[2, 1]],
        [Point(1), Point(1)],
        [Point(2)],
        [Plain(a=1, b=2), Plain(b=2, a=1)],
        [Plain(a=1, b=3)],
        [Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 1)],
        [Image.new("L", (2, 2), 2)],
        [(n for n in "a"), (n for n in "b")],
        [loop],
    ]
    digests = [set(map(digest, group)) for group in groups]
    assert [len(group) for group in digests] == [1] * len(groups) and len(set.union(*digests)) == len(groups)


def test_a_state_resumes_in_a_process_that_orders_sets_differently():
    source = """
        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                return ({name: row + len(name) for name in {"a", "bb", "ccc", "dddd"}} for row in range(8))

        loader = ringfeed.DataLoader(Rows(), 2, num_workers=1)
        if os.path.exists("state"):
            loader.load_state_dict(torch.load("state"))
        print(next(iter(loader))["a"].tolist())
        torch.save(loader.state_dict(), "state")
    """
    printed = [run(["env", f"PYTHONHASHSEED={seed}", *script(source)]).stdout for seed in (1, 2)]
    assert printed == ["[1, 2]\n", "[3, 4]\n"]


class Counting(data.IterableDataset):
    """It remembers its epochs in an attribute and in a generator, and has no `state_dict`."""

    def __init__(self):
        self.epoch, self.rng = 0, random.Random(0)

    def __iter__(self):
        self.epoch += 1
        yield from own_share(100 * self.epoch + number for number in self.rng.sample(range(20), 20))


class OnlyEpochs(Counting):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class Lazy(Counting):
    """It notes that it has loaded its rows, which a new copy has not."""

    def __init__(self):
        super().__init__()
        self.is_open, self.count = False, 0

    def __iter__(self):
        if not self.is_open or not self.count:
            self.rows, self.is_open, self.count = np.arange(20), True, 20
        self.epoch += 1
        yield from own_share((self.rows + 100 * self.epoch).tolist())


def webdataset_pipeline():
    import webdataset

    return webdataset.DataPipeline(lambda: own_share(range(20)), webdataset.detshuffle(10, 5))


def hugging_face(mixed_shards=1):
    import datasets

    numbers = datasets.Dataset.from_dict({"n": range(60)}).to_iterable_dataset(num_shards=3)
    return numbers.shuffle(seed=0, buffer_size=16, max_buffer_input_shards=mixed_shards).map(
        lambda row: {"n": 2 * row["n"]}
    )


class Delegating(data.IterableDataset):
    def __init__(self):
        self.inner = hugging_face(3)
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


def numbers(samples):
    return torch.tensor([sample["n"] if isinstance(sample, dict) else sample for sample in samples])


@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.parametrize("kind", [Counting, OnlyEpochs, Lazy, webdataset_pipeline, hugging_face, Delegating])
def test_a_later_epoch_resumes_exactly_and_those_after_it_are_whole(kind, options):
    def make(loader=ringfeed.DataLoader):
        return loader(kind(), 3, collate_fn=numbers, **options)

    theirs = make(data.DataLoader)
    expected = [lists(theirs) for _ in range(4)]
    for count in (3, len(expected[1])):
        loader, seen = resumed(make, count, epochs=1)
        assert [lists(seen) + lists(loader), lists(loader), lists(loader)] == expected[1:]
    if options:
        loader = make()
        list(loader), kill_workers(loader) if loader.persistent_workers else None
        seen = lists(itertools.islice(batches := iter(loader), 2))
        kill_workers(loader)
        assert seen + lists(batches) == expected[1]


@pytest.mark.parametrize("options", [*WORKERS, {"num_workers": 5}], ids=str)
def test_a_streams_epoch_is_restored_unless_the_program_has_set_a_later_one(options):
    def make(epoch, kind=ringfeed.DataLoader):
        (dataset := hugging_face()).set_epoch(epoch)
        return kind(dataset, 3, collate_fn=numbers, **options)

    seen = lists(itertools.islice(loader := make(4), 5))
    (second := make(0)).load_state_dict(state := loader.state_dict())
    assert seen + lists(second) == lists(make(4, data.DataLoader))
    (third := make(0)).load_state_dict(state)
    third.dataset.set_epoch(5)
    assert lists(third) == lists(make(5, data.DataLoader))


class Lines(data.IterableDataset):
    """It is its own iterator, starts over in `__iter__`, and counts its reads and states in all processes."""

    def __init__(self, length=12, noise=int):
        self.length, self.noise, self.counts = length, noise, multiprocessing.RawArray("q", 2)

    def __iter__(self):
        self.lines = [0]
        return self

    def __next__(self):
        if self.lines[0] == self.length:
            raise StopIteration
        self.counts[0] += 1
        self.lines[0] += 1
        return self.lines[0] + self.noise()

    def state_dict(self):
        self.counts[1] += 1
        return {"line": self.lines[0]}

    def load_state_dict(self, state):
        self.lines[0] = state["line"]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_that_is_its_own_iterator_resumes_as_under_torchdata(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def after_resume(kind):
        loader, seen = resumed(lambda: kind(Lines(), 4, num_workers=workers), 1)
        return lists(seen), lists(loader), loader.dataset.counts[0], lists(loader)

    assert after_resume(ringfeed.DataLoader) == after_resume(StatefulDataLoader)


@pytest.mark.parametrize("noise", [int, random.SystemRandom().random])
def test_after_a_kill_an_iterable_goes_on_from_its_last_delivered_state(noise):
    loader = ringfeed.DataLoader(Lines(3000, noise), 10, num_workers=1)
    seen = []
    for number, batch in enumerate(loader):
        seen += batch.long().tolist()
        if number % 100 == 50:
            kill_workers(loader)
    assert seen == list(range(1, 3001)) and loader.dataset.counts[0] <= 3000 + 3 * 100


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("interval", "reads"), [(1, 62), (8, 68), (None, 100)])
def test_snapshots_can_be_spaced_and_the_rest_is_replayed(interval, reads, workers):
    made = []

    def make():
        made.append(Lines(100))
        return ringfeed.DataLoader(made[-1], None, num_workers=workers, snapshot_every_n_steps=interval)

    loader, seen = resumed(make, 38)
    assert seen + list(loader) == list(range(1, 101)) and made[1].counts[0] == reads
    assert made[0].counts[1] <= (2 + 42 // interval if interval else 0)


class Noisy(data.IterableDataset):
    """Its state has its position, but not the generator that gives its order and its noise."""

    def __init__(self):
        self.rng, self.position = np.random.default_rng(0), 0

    def __iter__(self):
        for number in self.rng.permutation(40)[self.position :]:
            if self.position == 22 and first_time("fuse"):
                os.kill(os.getpid(), signal.SIGKILL)
            self.position += 1
            yield number, self.rng.random()

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_generator_that_an_iterables_state_leaves_out_keeps_the_order_and_does_not_start_again():
    seen = rows(ringfeed.DataLoader(Noisy(), 4, num_workers=1))
    assert [number for batch in seen for number in batch[0]] == np.random.default_rng(0).permutation(
        40
    ).tolist()
    assert len({noise for batch in seen for noise in batch[1]}) >= 39


def test_an_interrupt_inside_a_wrapped_generator_does_not_end_the_epoch():
    def read():
        for number in range(9):
            if number == 5 and first_time("interrupted"):
                raise KeyboardInterrupt
            yield number

    batches = iter(ringfeed.DataLoader(Streamed(lambda: itertools.islice(read(), 8)), 2))
    seen = [next(batches), next(batches)]
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert lists([*seen, *batches]) == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("size", [None, 10])
@pytest.mark.parametrize(
    "make",
    [lambda: range(100), lambda: range(3), itertools.count, lambda: random.sample(range(100), 100)],
    ids=["long", "short", "endless", "shuffled"],
)
def test_an_iterable_that_gives_every_worker_the_same_records_is_refused(make, size):
    with pytest.raises(RuntimeError, match=r"same records.*get_worker_info.*allow_duplicates"):
        list(itertools.islice(ringfeed.DataLoader(Streamed(make), size, num_workers=2), 1000))


@pytest.mark.parametrize(
    ("dataset", "options", "count"),
    [
        (Streamed(lambda: [torch.zeros(3)] * 30), {}, 60),
        (Streamed(lambda: range(30)), {"allow_duplicates": True}, 60),
        (Streamed(lambda: own_share([0, 0, 1, 1, 0, 0, 1, 1, 2, 3])), {}, 10),
        (Streamed(lambda: random.sample([0, 1, 2] * 5, 15)), {}, 30),
        (Shards([0, 0]), {}, 0),
    ],
    ids=["constant", "meant", "split", "labels", "empty"],
)
def test_workers_may_agree_where_that_is_meant_or_chance(dataset, options, count):
    assert len(list(ringfeed.DataLoader(dataset, None, num_workers=2, **options))) == count

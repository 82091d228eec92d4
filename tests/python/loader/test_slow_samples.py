"""A slow sample holds up no other batch, and the batches stay the same."""

import collections
import functools
import itertools
import multiprocessing
import os
import random
import sqlite3
import threading
import time
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.loaders import draws, lists, rows, through_a_file
from helpers.processes import slot_bytes
from helpers.reads import Slow, reads, wait_for_reads
from ringfeed._loader import window


def waits_for_later_ones(index):
    """It comes late enough that no job from before the batches were free can still be in flight."""
    if index == 160:
        wait_for_reads(range(161, 180))
    return index


def now_and_then(make):
    def sample(index):
        time.sleep(0.04 * (index % 20 == 13))
        return make(index)

    return sample


class OpensLazily(Slow):
    table = None

    def __getitem__(self, index):
        if self.table is None:
            self.table = {"numbers": np.arange(len(self))}
        return super().__getitem__(self.table["numbers"][index].item())


class ListsItsOrder:
    def __iter__(self):
        return iter(list(range(200)))


class YieldsFromAList:
    def __iter__(self):
        indices = list(range(200))
        yield from indices


def seeds_only(worker):
    random.seed(torch.initial_seed())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Slow, {}),
        (Slow, {"persistent_workers": True, "worker_init_fn": seeds_only}),
        (Slow, {"sampler": ListsItsOrder()}),
        (
            Slow,
            {"batch_size": None, "sampler": YieldsFromAList(), "collate_fn": lambda one: torch.tensor([one])},
        ),
        (OpensLazily, {}),
    ],
)
def test_other_workers_go_on_far_past_a_stuck_sample_and_take_its_workers_batches(kind, options):
    loader = ringfeed.DataLoader(kind(200, waits_for_later_ones), num_workers=2, **options)
    assert lists(loader) == [[index] for index in range(200)]
    assert sorted(index for index, _ in reads()) == list(range(200)) or options.get("persistent_workers")
    assert loader.stats().window >= 19


def test_a_given_prefetch_factor_is_kept():
    loader = ringfeed.DataLoader(Slow(100, now_and_then(int)), None, num_workers=2, prefetch_factor=3)
    for index in loader:
        assert max(reads())[0] <= index + 6
    assert loader.stats().window == 6


COUNT, CACHE, TAG, TICKETS = 0, {}, None, itertools.count()


def by_id(index):
    return data.get_worker_info().id


def by_id_late(index):
    return data.get_worker_info().id if index >= 70 else -1


def by_name(index):
    return int(multiprocessing.current_process().name[-1]) % 2


def by_global(index):
    global COUNT
    COUNT += 1
    return COUNT


def by_cache(index):
    return CACHE.setdefault(index % 7, index)


def by_iterator(index):
    return next(TICKETS)


def by_closure():
    count = 0

    def sample(index):
        nonlocal count
        count += index >= 70
        return count

    return sample


@functools.cache
def first_with(remainder):
    return len(CACHE) + first_with.cache_info().currsize


def set_global(worker):
    global TAG
    TAG = worker


def set_variable(worker):
    os.environ["SHARD"] = str(worker)


class Keeper:
    total = 0

    def __init__(self):
        self.count, self.last = 0, collections.deque([0, 0], 2)
        self.small, self.large, self.tensor = np.zeros(1000, int), np.zeros(50_000, int), torch.zeros(1)
        self.cache, self.local = [None] * 5000, threading.local()
        self.records, self.counts = (
            [{"seen": 0} for _ in range(5000)],
            dict.fromkeys(map(str, range(2000)), 0),
        )
        self.table, self.rows = pandas.DataFrame({"seen": [0] * 5000}), np.zeros((1000, 1009))

    def by_attribute(self, index):
        self.count += 1
        return self.count

    def by_attribute_late(self, index):
        self.count += index == 71
        return self.count

    def by_class(self, index):
        Keeper.total += 1
        return Keeper.total

    def by_deque(self, index):
        self.last.append(index)
        return self.last[0]

    def by_small_array(self, index):
        self.small += index >= 70
        return int(self.small[0])

    def by_large_array(self, index):
        self.large[1 + index] = 1
        return int(self.large.sum())

    def by_record(self, index):
        self.records[index]["seen"] += 1
        return self.records[index]["seen"]

    def by_named_count(self, index):
        self.counts[str(1 + index)] += 1
        return self.counts[str(1 + index)]

    def by_table(self, index):
        self.table.iat[index, 0] += 1
        return int(self.table.iat[index, 0])

    def by_row(self, index):
        self.rows[index, 5] += 1
        return int(self.rows[index, 5])

    def by_tensor(self, index):
        return int(self.tensor.add_(1))

    def by_placeholders(self, index):
        self.cache[1 + 20 * index] = index
        return self.cache.count(None)

    def by_thread_local(self, index):
        self.local.count = getattr(self.local, "count", 0) + 1
        return self.local.count

    def by_first_index(self, index):
        self.count = self.count or 1 + index
        return self.count


DEPENDENT = [
    *[(make, None) for make in (by_id, by_id_late, by_global, by_cache, by_iterator, by_closure())],
    *[(getattr(Keeper(), name), None) for name in vars(Keeper) if name.startswith("by_")],
    (lambda index: first_with(index // 3), None),
    (lambda index: TAG, set_global),
    (lambda index: int(os.environ["SHARD"]), set_variable),
]


@pytest.mark.parametrize(("make", "init"), DEPENDENT, ids=[make.__name__ for make, _ in DEPENDENT])
def test_a_data_set_that_depends_on_its_worker_gives_what_pytorchs_workers_give(make, init):
    options = {"num_workers": 2, "worker_init_fn": init, "persistent_workers": True}
    ours = ringfeed.DataLoader(Slow(100, now_and_then(make)), None, **options)
    theirs = data.DataLoader(Slow(100, make, 0), None, **options)
    assert [list(ours), list(ours)] == [list(theirs), list(theirs)]
    assert ours.stats().restarts == 0


def mapped(worker):
    np.save(f"{worker}.npy", np.append(np.zeros(100), worker))
    return np.load(f"{worker}.npy", mmap_mode="r")


def connected(worker):
    (connection := sqlite3.connect(f"{worker}.db")).execute(f"pragma user_version = {worker}")
    return connection


OWN_PARTS = {
    "scalar": (np.int64, int),
    "path": (lambda worker: Path(str(worker)), lambda path: int(path.name)),
    "range": (lambda worker: range(worker, 9), min),
    "table": (lambda worker: pandas.DataFrame({"a": [worker]}), lambda table: int(table.iat[0, 0])),
    "map": (mapped, lambda array: int(array[-1])),
    "function": ([lambda: 0, by_closure].__getitem__, lambda function: int(function is by_closure)),
    "connection": (connected, lambda connection: connection.execute("pragma user_version").fetchone()[0]),
}


@pytest.mark.parametrize("name", OWN_PARTS)
def test_workers_that_were_given_different_things_keep_their_turns(name):
    make, read = OWN_PARTS[name]

    def init(worker):
        data.get_worker_info().dataset.own = make(worker)

    dataset = Slow(60, now_and_then(lambda _: read(dataset.own)))
    loader = ringfeed.DataLoader(dataset, None, num_workers=2, worker_init_fn=init, persistent_workers=True)
    assert list(loader) == [0, 1] * 30


def test_a_list_that_the_loop_changes_is_read_when_pytorch_reads_it():
    class Keeps:
        def __iter__(self):
            return iter(order)

    for sampler in (order := [], Keeps()):
        order[:], seen = range(100), []
        for index in ringfeed.DataLoader(Slow(100, now_and_then(int)), None, sampler=sampler, num_workers=2):
            order[len(seen) + 5 :] = [len(seen) % 20] * (95 - len(seen))
            seen.append(index)
        assert seen == [*range(5), *(step % 20 for step in range(95))]


def test_a_data_set_that_reads_its_processes_name_keeps_its_turns():
    assert list(ringfeed.DataLoader(Slow(100, now_and_then(by_name)), None, num_workers=2)) == [0, 1] * 50


def test_the_window_grows_for_a_data_set_that_keeps_its_turns():
    def sample(index):
        if index == 40:
            wait_for_reads(range(41, 47, 2))
        return by_id(index)

    assert list(ringfeed.DataLoader(Slow(60, sample), None, num_workers=2)) == [0, 1] * 30


class DrawsAsItGoes:
    def __iter__(self):
        return ([torch.randint(100, ()).item()] for _ in range(100))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.default_generator},
        lambda: {"sampler": data.RandomSampler(range(100), True, generator=torch.default_generator)},
        lambda: {"batch_sampler": DrawsAsItGoes()},
    ],
)
def test_the_order_and_the_trainers_draws_stay_pytorchs_through_stalls(options):
    def run(kind, dataset):
        torch.manual_seed(0)
        return [(int(batch), torch.rand(()).item()) for batch in kind(dataset, num_workers=2, **options())]

    assert run(ringfeed.DataLoader, Slow(100, now_and_then(int))) == run(data.DataLoader, range(100))


def test_a_state_from_a_grown_window_resumes_exactly():
    def make(dataset):
        return ringfeed.DataLoader(dataset, num_workers=2, generator=torch.Generator().manual_seed(0))

    loader = make(Slow(200, lambda index: draws(waits_for_later_ones(index))))
    rest = iter(loader)
    assert len(list(itertools.islice(rest, 162))) == 162
    state = through_a_file(loader.state_dict())
    assert len(state["progress"]["waiting"]) > 10
    (resumed := make(Slow(200, draws, 0))).load_state_dict(state)
    assert rows(resumed) == rows(rest)


def test_the_memory_in_flight_stays_within_the_budget_as_batches_grow(monkeypatch):
    budget = 12 << 20
    monkeypatch.setattr(window, "memory_budget", lambda: budget)

    def sample(index):
        time.sleep(0.1 * (index % 40 == 0))
        return np.ones(1 << 20 if waits_for_later_ones(index) >= 200 else 70_000, np.uint8)

    loader, before = ringfeed.DataLoader(Slow(300, sample), None, num_workers=2), slot_bytes()
    for _ in loader:
        assert slot_bytes() - before <= budget
    assert loader.stats().window == 4


def test_ranks_share_the_budget(monkeypatch):
    alone = window.memory_budget()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert 0 < window.memory_budget() < alone / 4
    assert alone <= 128 * int(Path("/proc/meminfo").read_text().split()[1])

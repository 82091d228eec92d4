"""`num_workers="auto"` adds and parks workers, and the batches do not depend on it."""

import itertools
import pickle
import time
from pathlib import Path

import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.loaders import draws, rows
from helpers.reads import Slow, reads
from ringfeed._loader import tuning
from ringfeed._loader.pace import Pace
from ringfeed._loader.stats import StatsRecorder


def until(loader, condition, step=0.0):
    """The batches of as many epochs as it takes."""
    batches, deadline = [], time.monotonic() + 60
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        batches.append(batch)
        time.sleep(step)
        assert time.monotonic() < deadline
        if len(batches) % 10 == 0 and condition(loader.stats()):
            return batches


@pytest.mark.parametrize("persists", [False, True])
def test_workers_are_added_for_samples_that_wait_and_the_batches_are_those_of_one_worker(persists):
    def make(seconds, workers):
        options = {"generator": torch.Generator().manual_seed(0), "persistent_workers": persists}
        return ringfeed.DataLoader(Slow(300, draws, seconds), 2, True, num_workers=workers, **options)

    loader = make(0.02, "auto")
    start = loader.num_workers
    batches = until(loader, lambda stats: len({pid for _, pid in reads()[-40:]}) > start + 2)
    assert loader.num_workers == start
    expected = itertools.chain.from_iterable(itertools.repeat(make(0, 1)))
    assert rows(batches) == rows(itertools.islice(expected, len(batches)))


def test_workers_that_a_slow_loop_does_not_need_are_parked():
    loader = ringfeed.DataLoader(Slow(10_000), num_workers="auto")
    until(loader, lambda stats: stats.working == 1 and len({pid for _, pid in reads()[-10:]}) == 1, 0.03)
    assert len(loader.stats().workers) >= loader.num_workers


def test_a_data_set_that_asks_for_its_worker_keeps_the_first_ones():
    loader = ringfeed.DataLoader(Slow(150, lambda _: data.get_worker_info().id), None, num_workers="auto")
    assert list(loader) == [index % loader.num_workers for index in range(150)]
    assert len(loader.stats().workers) == loader.num_workers


def test_an_added_worker_that_cannot_start_costs_no_batch():
    def init(worker):
        if int(Path("/proc/self/comm").read_text().rpartition("-")[2]) >= loader.num_workers:
            Path("refused").touch()
            raise ConnectionError("the server takes no more clients")

    loader = ringfeed.DataLoader(Slow(10_000, int, 0.01), None, num_workers="auto", worker_init_fn=init)
    seen = until(loader, lambda stats: Path("refused").exists() and stats.working == loader.num_workers)
    assert seen == list(range(len(seen)))


def test_a_pickled_loader_still_chooses_for_itself():
    loader = ringfeed.DataLoader(Slow(10_000, int, 0.02), None, num_workers="auto")
    until(pickle.loads(pickle.dumps(loader)), lambda stats: stats.working > loader.num_workers)


def simulated(monkeypatch, cores, step, batch_seconds, cpu):
    """The counts that the tuner chooses over a minute, if a batch takes `batch_seconds(workers)`."""
    pace, clock, counts = Pace(), [0.0], []
    monkeypatch.setattr(tuning, "cores", lambda: cores)
    monkeypatch.setattr(tuning, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(tuning, "process_time", lambda: 0.0)
    tuner = tuning.Tuner(pace, StatsRecorder(), 2)
    for key in itertools.takewhile(lambda _: clock[0] < 60, itertools.count()):
        seconds = batch_seconds(pace.workers)
        clock[0] += max(seconds / pace.workers, step)
        tuner.waited += max(seconds / pace.workers - step, 0)
        tuner.add(key, seconds, cpu, key + 2 * pace.workers)
        counts.append(pace.workers)
    return counts


@pytest.mark.parametrize(
    ("cores", "step", "batch_seconds", "cpu", "least", "most"),
    [
        (2, 0.01, lambda _: 0.2, 0.001, 20, 26),
        (32, 0.001, lambda workers: 0.1 * max(1, workers / 32), 0.1, 32, 33),
        (2, 0.001, lambda workers: 0.1 * max(1, workers / 2), 0.1, 2, 2),
        (16, 0.001, lambda workers: 0.05 * max(1, workers / 6), 0.001, 6, 9),
        (16, 0.1, lambda _: 0.01, 0.01, 1, 1),
    ],
    ids=["waiting", "many cores", "two cores", "a full disk", "a slow loop"],
)
def test_the_count_settles_where_more_would_not_help(
    monkeypatch, cores, step, batch_seconds, cpu, least, most
):
    counts = sorted(simulated(monkeypatch, cores, step, batch_seconds, cpu)[200:])
    assert least <= counts[len(counts) // 10] and counts[-len(counts) // 10] <= most


def test_no_worker_is_added_that_the_memory_has_no_room_for(monkeypatch):
    monkeypatch.setattr(tuning, "memory_budget", lambda: 1000)
    monkeypatch.setattr(StatsRecorder, "private_bytes_of_a_worker", lambda _: 100)
    assert max(simulated(monkeypatch, 2, 0.01, lambda _: 0.2, 0.001)) == 2 + 5

"""What happens between the epochs of persistent workers."""

import os
import random

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.faults import kill_workers
from helpers.loaders import Made, Shards, draws, rows
from helpers.processes import live_processes, processes_end, run, script

pytestmark = pytest.mark.filterwarnings("ignore:ringfeed")


def persistent(dataset, *arguments, **options):
    return ringfeed.DataLoader(
        dataset, *arguments, **{"num_workers": 2, "persistent_workers": True} | options
    )


def pids(loader):
    return [worker.pid for worker in loader.stats().workers]


class Scale:
    factor = 1

    def __call__(self, number):
        return self.factor * number


class Curriculum(Made):
    def __init__(self):
        self.length, self.epoch, self.steps, self.settings = 4, 0, [Scale()], {"sizes": [1]}
        self.numbers, self.table, self.weights = list(range(5000)), np.zeros(5000), torch.zeros(3)
        self.records = [{"w": 0} for _ in range(100)]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        rest = self.records[index]["w"] + self.numbers[index] + self.table[index] + self.weights.sum().item()
        return self.steps[0](index) + 10 * self.epoch + sum(self.settings["sizes"]) + rest


class Streamed(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.dataset.__getitem__, range(info.id, 4, info.num_workers))


PLAIN = [
    lambda dataset: dataset.set_epoch(1),
    lambda dataset: setattr(dataset.steps[0], "factor", 3),
    lambda dataset: dataset.settings["sizes"].append(5),
    lambda dataset: dataset.set_epoch(0),
]
OTHERS = [
    lambda dataset: dataset.steps.insert(0, abs),
    lambda dataset: random.Random(0).shuffle(dataset.numbers),
    lambda dataset: [record.update(w=7) for record in dataset.records],
    lambda dataset: dataset.table.fill(2),
    lambda dataset: dataset.weights.add_(1),
    lambda dataset: setattr(dataset, "table", np.arange(5000)),
]


@pytest.mark.parametrize("wrap", [lambda dataset: data.Subset(dataset, range(4)), Streamed])
def test_what_changes_between_epochs_reaches_the_workers_and_plain_values_keep_them(wrap):
    loader = persistent(wrap(dataset := Curriculum()), None)

    def check(change):
        change(dataset)
        assert list(loader) == [dataset[index] for index in range(4)]

    list(loader)
    first = pids(loader)
    for change in PLAIN:
        check(change)
    assert pids(loader) == first
    check(lambda _: kill_workers(loader))
    for change in OTHERS:
        check(change)
    loader.collate_fn = str
    assert list(loader) == [str(dataset[index]) for index in range(4)]
    assert live_processes()
    loader._iterator = None
    assert processes_end()


class Seasons(data.IterableDataset):
    season = 0

    def __iter__(self):
        self.season += 1
        yield self.season + self.table[0]


def test_an_iterable_keeps_its_count_through_a_restart_and_a_model_in_training_causes_none():
    dataset, model = Seasons(), torch.nn.BatchNorm1d(1)
    dataset.season, dataset.table = 0, np.zeros(1)
    loader = persistent(dataset, None, num_workers=1, collate_fn=lambda season: model and int(season))
    assert list(loader) == [1]
    first = pids(loader)
    model(torch.rand(2, 1)).sum().backward(), torch.optim.SGD(model.parameters()).step()
    assert list(loader) == [2] and pids(loader) == first
    dataset.table = np.full(1, 10)
    assert list(loader) == [13]


def test_changes_reach_spawned_workers_too():
    source = """
        class Epochs(Made):
            def __getitem__(self, index):
                return self.make

        if __name__ == "__main__":
            options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
            loader = ringfeed.DataLoader(Epochs(1, 0), None, **options)
            for loader.dataset.make in range(3):
                print(*loader, loader.stats().workers[0].pid)
    """
    epochs, workers = zip(*map(str.split, run(script(source)).stdout.splitlines()), strict=True)
    assert epochs == ("0", "1", "2") and len(set(workers)) == 1


@pytest.mark.parametrize("dataset", [Made(16, draws), Shards([7, 9])], ids=["map", "iterable"])
def test_a_supervisor_that_is_killed_between_epochs_changes_nothing(dataset):
    def epochs(between):
        torch.manual_seed(0)
        loader = persistent(dataset, 4, isinstance(dataset, Made) or None)
        return [(rows(loader), between(loader) or torch.rand(()).item()) for _ in range(4)]

    assert epochs(lambda loader: psutil.Process(pids(loader)[0]).parent().kill()) == epochs(lambda _: None)


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def _reset(self, loader, first_iter=False):
        self.inner._reset(loader, first_iter)

    def __next__(self):
        return next(self.inner)


class Wrapping(ringfeed.DataLoader):
    def _get_iterator(self):
        return Wrapped(super()._get_iterator())


def test_a_subclass_that_wraps_the_iterator_keeps_its_workers_and_resumes():
    loader = Wrapping(
        Made(3, lambda index: (index, os.getpid())), None, num_workers=1, persistent_workers=True
    )
    assert len({pid for _ in range(3) for _, pid in loader}) == 1
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert [index for index, _ in loader] == [1, 2]

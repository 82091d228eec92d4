"""Persistent workers make the next epoch's first batches early, and no wrong one gets through."""

import itertools
import multiprocessing
import time
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils import data

import ringfeed
from helpers.faults import kill_workers
from helpers.loaders import draws, lists, rows, seed_all
from helpers.processes import run, script
from helpers.reads import Slow, reads
from helpers.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:ringfeed")
LENGTH = 24


def persistent(dataset, kind=ringfeed.DataLoader, **options):
    return kind(dataset, 2, num_workers=2, persistent_workers=True, **options)


def slow(make=int):
    """A batch has to take longer than the sampler's start, however busy the machine is."""
    return Slow(LENGTH, make, 0.012)


SAMPLERS = {
    "sequential": lambda: {},
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(LENGTH), 1, 0)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 2] * (LENGTH // 2), LENGTH)},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(range(LENGTH)), "in_order": False},
}


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_next_epochs_first_batches_are_read_early_and_once(name):
    loader = persistent(slow(), **SAMPLERS[name]())
    for epoch in range(1, 4):
        set_epoch(loader, epoch)
        assert len(list(loader)) == LENGTH // 2
        eventually(lambda epoch=epoch: len(reads()) >= epoch * LENGTH + 8)
        assert len(reads()) <= epoch * LENGTH + 2 * (loader.stats().window + 1)


def test_draws_between_epochs_as_of_a_validation_loader_are_learnt():
    loader = persistent(slow(), shuffle=True)
    for _ in range(4):
        list(loader), list(data.DataLoader(range(3)))
    next(iter(loader))
    assert loader._iterator._queue._guessed >= 4


def reorder(loader):
    loader.batch_sampler.sampler = data.SubsetRandomSampler(range(0, LENGTH, 2))


def leave_early(loader):
    for _ in itertools.islice(loader, LENGTH // 2 - 1):
        pass


CHANGES = {
    "nothing": lambda loader: None,
    "a draw": lambda loader: torch.rand(5),
    "a seed": lambda loader: (loader.generator or torch).manual_seed(7),
    "an epoch": lambda loader: set_epoch(loader, 9),
    "a break": leave_early,
    "a batch size": lambda loader: setattr(loader.batch_sampler, "batch_size", 3),
    "a sampler": reorder,
}


@pytest.mark.parametrize("name", ["shuffle", "generator", "distributed"])
def test_whatever_comes_between_epochs_the_batches_and_the_trainers_draws_are_pytorchs(name):
    def epochs(dataset, kind):
        torch.manual_seed(0)
        loader, seen = persistent(dataset, kind, **SAMPLERS[name]()), []
        for change in CHANGES.values():
            # After a hit, the next guess is submitted again.
            for act in (CHANGES["nothing"], change):
                seen += [lists(loader), torch.get_rng_state().tolist()]
                act(loader)
        return seen, lists(loader)

    assert epochs(Slow(LENGTH), ringfeed.DataLoader) == epochs(range(LENGTH), data.DataLoader)


@pytest.mark.parametrize(
    "between", [kill_workers, lambda loader: loader.load_state_dict(loader.state_dict()), lambda _: None]
)
def test_guessed_batches_have_the_draws_of_unguessed_ones(between):
    def epochs(dataset, between):
        seed_all(0)
        loader = persistent(dataset, shuffle=True)
        return [(rows(loader), between(loader)) for _ in range(3)]

    assert epochs(slow(draws), between) == epochs(Slow(LENGTH, draws, 0), lambda _: None)


class Factor:
    """Multiplies by a number that is kept in one of many places."""

    def __init__(self, place):
        self.place, self.number = place, 1
        if place == "value":
            self.kept = multiprocessing.Value("i", 1)
        elif place == "tensor":
            self.kept = torch.ones(1, dtype=torch.int64).share_memory_()
        elif place == "array":
            self.kept = np.frombuffer(multiprocessing.RawArray("q", [1]), np.int64)
        elif place == "map":
            self.kept = np.memmap("factor", np.int64, "w+", shape=1)
        self.set(1)

    def set(self, number):
        if self.place == "attribute":
            self.number = number
        elif self.place == "value":
            self.kept.value = number
        elif self.place in ("tensor", "array", "map"):
            self.kept[0] = number
        elif self.place == "folder":
            Path(f"folder/{number}").mkdir(parents=True)
        else:
            Path("factor").write_bytes(bytes([number]) * 100_000)
        # A file that has only just changed is never trusted, which would hide whether the change is seen.
        time.sleep(0.03)

    def __call__(self, index):
        if self.place == "attribute":
            return index * self.number
        if self.place == "value":
            return index * self.kept.value
        if self.place == "folder":
            return index * len(list(Path("folder").iterdir()))
        if self.place == "file":
            return index * Path("factor").read_bytes()[0]
        if self.place == "compiled code":
            return index * int(pyarrow.OSFile("factor").read()[0])
        return index * int(self.kept[0])


class MappedFactor(Factor):
    def __call__(self, index):
        return index * int(torchvision.io.read_file("factor")[0])


@pytest.mark.parametrize(
    "place", ["attribute", "value", "tensor", "array", "map", "folder", "file", "compiled code", "its map"]
)
def test_what_the_data_set_reads_may_change_between_epochs(place):
    loader = persistent(slow(factor := (MappedFactor if place == "its map" else Factor)(place)))
    for number in (1, 2, 3):
        assert torch.cat(list(loader)).tolist() == [number * index for index in range(LENGTH)]
        if number == 1 and place in ("attribute", "folder", "file"):
            eventually(lambda: len(reads()) >= LENGTH + 8)
        time.sleep(0.1)
        factor.set(number + 1)


def test_unchanged_files_let_a_guess_through():
    loader = persistent(slow(Factor("file")))
    list(loader), list(loader)
    eventually(lambda: len(reads()) >= 2 * LENGTH + 8)
    assert len(reads()) <= 2 * LENGTH + 2 * (loader.stats().window + 1)


def test_an_image_that_rust_reads_may_change_between_epochs():
    noise = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    Path("images/a").mkdir(parents=True)
    for index in range(LENGTH):
        Image.fromarray(noise).save(f"images/a/{index:02}.bmp")
    time.sleep(0.03)
    loader = persistent(ringfeed.ImageFolder("images", [ringfeed.transforms.Resize((690, 690))]))
    eventually(lambda: list(loader) and loader._iterator._workers.guess)
    time.sleep(0.2)
    Image.fromarray(0 * noise).save("images/a/00.bmp")
    assert not next(iter(loader))[0][0].any()


def test_a_users_own_sampler_runs_once_for_each_epoch():
    class Counting(data.SequentialSampler):
        runs = 0

        def __iter__(self):
            Counting.runs += 1
            return super().__iter__()

    loader = persistent(slow(), sampler=Counting(range(LENGTH)))
    assert lists(loader) == lists(loader)
    assert Counting.runs == 2 and len(reads()) == 2 * LENGTH


def test_a_bad_sample_among_the_guessed_is_skipped_as_ever():
    def epochs(dataset):
        torch.manual_seed(0)
        loader = persistent(dataset, shuffle=True, on_error="skip")
        return [lists(loader) for _ in range(4)], sorted(loader.stats().skipped)

    def sample(index):
        return index // (index % 3 > 0)

    assert epochs(slow(sample)) == epochs(Slow(LENGTH, sample, 0))


def test_without_torch_the_next_epoch_is_guessed_too():
    source = """
        sys.modules["torch"] = None
        from helpers.reads import Slow, reads

        def epochs(dataset):
            np.random.seed(0)
            loader = ringfeed.DataLoader(dataset, 2, True, num_workers=2, persistent_workers=True)
            return [[batch.tolist() for batch in loader] for _ in range(3)], loader

        guessed, loader = epochs(Slow(24, int, 0.012))
        eventually(lambda: len(reads()) >= 3 * 24 + 8)
        assert len(reads()) <= 3 * 24 + 2 * (loader.stats().window + 1)
        assert guessed == epochs(range(24))[0]
    """
    run(script(source, with_torch=False))

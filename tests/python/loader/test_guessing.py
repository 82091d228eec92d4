"""Persistent workers make the next epoch's first batches early, and no wrong one gets through."""

import contextlib
import ctypes
import itertools
import multiprocessing
import random
import sqlite3
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils import data

import ringfeed
from helpers.faults import kill_workers
from helpers.loaders import Made, draws, lists, rows, seed_all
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
    "elastic": lambda: {"sampler": ringfeed.DistributedSampler(range(LENGTH))},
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


def test_a_guess_with_the_right_indices_and_another_epochs_draws_is_dropped():
    def epochs(loader):
        return [set_epoch(loader, epoch) or rows(loader) for epoch in (0, 1, 5)]

    sampler = ringfeed.DistributedSampler(range(LENGTH), shuffle=False)
    guessed = epochs(persistent(slow(draws), sampler=sampler))
    assert guessed == epochs(ringfeed.DataLoader(Made(LENGTH, draws), 2, sampler=sampler))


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
            library = ctypes.CDLL(None)
            file, byte = library.open(b"factor", 0), ctypes.create_string_buffer(1)
            library.read(file, byte, 1), library.close(file)
            return index * byte.raw[0]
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


def labelled_later():
    def sample(index):
        return int(Path("label").exists())

    return sample, lambda: Path("label").touch()


def in_a_database():
    def sample(index):
        with contextlib.closing(sqlite3.connect("labels")) as connection:
            return (
                len(Path("image").read_bytes()[:0]) + connection.execute("pragma user_version").fetchone()[0]
            )

    Path("image").write_bytes(bytes(100_000))
    return sample, lambda: sqlite3.connect("labels").execute("pragma user_version = 1")


def through_the_trainers_map():
    labels = np.lib.format.open_memmap("labels.npy", "w+", np.int64, (1,))
    labels[0] = 0
    return lambda index: int(np.load("labels.npy")[0]), lambda: labels.fill(1)


@pytest.mark.parametrize("setting", [labelled_later, in_a_database, through_the_trainers_map])
def test_a_change_that_leaves_few_traces_is_seen_too(setting):
    sample, change = setting()
    time.sleep(0.03)
    loader = persistent(slow(sample))
    assert not torch.cat(list(loader)).any()
    time.sleep(0.15)
    change()
    assert torch.cat(list(loader)).all()


def test_batches_of_indices_that_are_shuffled_in_place_are_followed():
    order = np.arange(LENGTH)
    options = {"batch_sampler": list(order.reshape(-1, 2)), "num_workers": 2, "persistent_workers": True}
    loader = ringfeed.DataLoader(slow(), **options)
    for _ in range(3):
        assert torch.cat(list(loader)).tolist() == order.tolist()
        np.random.default_rng(0).shuffle(order)


@pytest.mark.parametrize(
    "make",
    [lambda: Factor("file"), lambda: ringfeed.SharedList(range(LENGTH)).__getitem__],
    ids=["file", "SharedList"],
)
def test_unchanged_files_let_a_guess_through(make):
    loader = persistent(slow(make()))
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


@pytest.mark.parametrize("seed", range(2))
def test_interrupts_while_batches_are_moved_and_guessed_change_nothing(seed):
    def make(dataset):
        return persistent(dataset, shuffle=True, generator=torch.Generator().manual_seed(0))

    def interrupt(frame, event, _):
        is_inside = frame.f_globals["__name__"].startswith("ringfeed.")
        if is_inside and event in ("call", "c_return") and chance.random() < 0.002:
            interrupts.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    chance, interrupts, seen = random.Random(seed), [], []
    calm, loader = make(Slow(LENGTH, draws, 0)), make(slow(draws))
    for _ in range(6):
        batches = iter(loader)
        while True:
            sys.setprofile(interrupt)
            try:
                batch = batches.__next__()
            except KeyboardInterrupt:
                continue
            except StopIteration:
                break
            finally:
                sys.setprofile(None)
            seen.append(batch)
    assert len(interrupts) > 5 and rows(seen) == [batch for _ in range(6) for batch in rows(calm)]

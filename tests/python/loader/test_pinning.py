"""Pinning and delivery on a device, with stand-ins for CUDA. `test_gpu.py` has the real thing."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import helpers
import ringfeed
from helpers.loaders import Made, lists
from helpers.waiting import eventually
from ringfeed._backend import backend, devices
from ringfeed._native import SlotRegistry


class Shares(IterableDataset):
    def __iter__(self):
        info = ringfeed.get_worker_info()
        return iter(range(info.id, 60, info.num_workers) if info else range(60))


@pytest.fixture(autouse=True)
def has_accelerator(monkeypatch):
    monkeypatch.setattr(backend, "can_pin", lambda loader: bool(loader.pin_memory))
    monkeypatch.setattr(backend, "pin", lambda batch: batch)
    monkeypatch.setattr(backend, "pinning_threads", lambda count, _: ThreadPoolExecutor(count))


def leads(loader, started):
    """The batches, and how many more than those `started` had at each."""
    batches, leads = [], []
    for batch in loader:
        batches.append(batch)
        # Until several batches have been ahead, the workers get time to fill their queues.
        if max(leads, default=0) < 3:
            time.sleep(0.05)
        leads.append(len(started) - len(batches))
    return batches, leads


@pytest.mark.parametrize("dataset", [range(60), Shares()])
def test_each_batch_is_pinned_once_and_several_are_pinned_ahead(dataset, monkeypatch):
    pinned = []

    def pin(batch):
        pinned.append((int(batch), threading.current_thread() is threading.main_thread()))
        return batch

    monkeypatch.setattr(backend, "pin", pin)
    loader = ringfeed.DataLoader(dataset, num_workers=3, prefetch_factor=3, pin_memory=True)
    batches, ahead = leads(loader, pinned)
    assert lists(batches) == [[number] for number in range(60)]
    assert sorted(number for number, _ in pinned) == list(range(60))
    assert 3 <= max(ahead) <= 4 and not all(is_trainer for _, is_trainer in pinned)


class Driver:
    def __init__(self, path):
        self.library, self.registry = ctypes.CDLL(path), SlotRegistry(path)

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def copy(self, tensor):
        """Where the tensor's copy will arrive, and whether its memory was pinned."""
        copy = torch.zeros_like(tensor)
        addresses = map(ctypes.c_void_p, (copy.data_ptr(), tensor.data_ptr(), tensor.nbytes))
        return copy, bool(self.library.start_transfer(*addresses))


@functools.cache
def built_driver(folder):
    source, path = Path(helpers.__file__).with_name("cuda_stand_in.c"), str(folder / "libcuda.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-o", path, source], check=True)
    return Driver(path)


@pytest.fixture
def driver(tmp_path_factory, monkeypatch):
    driver = built_driver(tmp_path_factory.getbasetemp())
    monkeypatch.setattr(backend, "slot_registry", lambda _: driver.registry)
    driver["registrations"].value = 0
    yield driver
    driver["is_busy"].value = driver["refuses"].value = 0
    eventually(lambda: not driver["registered"].value)
    assert not driver["misuses"].value


def in_slots(length, size=lambda index: 100_000):
    dataset = Made(length, lambda index: np.full(size(index), index, np.int32))
    return ringfeed.DataLoader(dataset, None, num_workers=2, prefetch_factor=2, pin_memory="slots")


def are_right(copies):
    return all((copy == index).all() for index, (copy, _) in enumerate(copies))


def test_a_slot_is_registered_once_and_filled_again_only_after_its_transfer(driver):
    copies = []
    for index, batch in enumerate(in_slots(200)):
        driver["is_busy"].value = index % 8 != 7
        copies.append(driver.copy(batch))
        if index % 8 == 7:
            eventually(lambda: copies[-2][0][-1])
    driver.library.finish()
    assert are_right(copies) and all(is_pinned for _, is_pinned in copies)
    assert driver["registrations"].value < 60


def test_slots_that_grow_shrink_or_are_kept_stay_right(driver):
    sizes = np.random.default_rng(0).choice([20_000, 100_000, 900_000], 150)
    kept, copies = [], []
    for batch in in_slots(150, sizes.__getitem__):
        copies.append(driver.copy(batch))
        kept += [batch] * (len(copies) % 3 == 0)
    late = list(map(driver.copy, kept))
    driver.library.finish()
    assert are_right(copies) and all(
        torch.equal(copy, batch) for (copy, _), batch in zip(late, kept, strict=True)
    )


def test_a_batch_that_is_changed_after_a_fork_is_copied_as_changed(driver):
    batch = next(batches := iter(in_slots(9)))
    before, is_pinned = driver.copy(batch)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    after, _ = driver.copy(batch.fill_(7))
    driver.library.finish()
    assert is_pinned and not before.any() and (after == 7).all() and len(list(batches)) == 8


def test_batches_come_all_the_same_if_the_driver_refuses(driver):
    driver["refuses"].value = 1
    assert are_right(copies := list(map(driver.copy, in_slots(20))))
    assert not any(is_pinned for _, is_pinned in copies)


def test_another_word_for_pin_memory_is_refused():
    with pytest.raises(ValueError, match='True, False or "slots"'):
        ringfeed.DataLoader(range(3), pin_memory="yes")


class Streams:
    """Stands for `torch.cuda`. An event is the thread that recorded it."""

    def __init__(self):
        self.recorded, self.awaited, self.entered = [], [], threading.local()

    def Stream(self, device):
        return self

    def current_stream(self, device):
        return self

    @contextlib.contextmanager
    def stream(self, stream):
        self.entered.is_side = True
        yield
        self.entered.is_side = False

    def record_event(self):
        assert self.entered.is_side
        self.recorded.append(event := [threading.current_thread()])
        return event

    def wait_event(self, event):
        assert not getattr(self.entered, "is_side", False)
        self.awaited.append(event)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("dataset", [range(60), Shares()])
def test_each_batch_is_copied_ahead_on_a_side_stream_and_awaited_once(dataset, workers, monkeypatch):
    streams, marked = Streams(), []
    monkeypatch.setattr(devices, "streams_of", lambda device: streams)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: marked.append(tensor))
    loader = ringfeed.DataLoader(dataset, num_workers=workers, device="meta")
    if not workers:
        batches = list(loader)
    else:
        batches, ahead = leads(loader, streams.recorded)
        assert max(ahead) >= 3 and any(
            thread is not threading.main_thread() for (thread,) in streams.recorded
        )
    assert len(set(map(id, streams.awaited)) & set(map(id, streams.recorded))) == len(streams.awaited) == 60
    assert list(map(id, marked)) == list(map(id, batches)) and all(batch.is_meta for batch in batches)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor


class MovesItself:
    device = "cpu"

    def to(self, device):
        self.device = device.type
        return self


@pytest.mark.parametrize("workers", [0, 1])
def test_every_tensor_of_a_batch_reaches_the_device(workers):
    def collate(samples):
        values = torch.tensor(samples)
        return {"pair": Pair(values, [values, "name"]), "record": Record(values), "own": MovesItself()}

    (batch,) = ringfeed.DataLoader(range(3), 3, num_workers=workers, collate_fn=collate, device="meta")
    assert batch["pair"].left.is_meta and batch["pair"].right[0].is_meta and batch["record"].values.is_meta
    assert (batch["pair"].right[1], batch["own"].device) == ("name", "meta")


def test_a_batch_whose_copy_fails_is_not_lost(monkeypatch):
    failures, start = [torch.OutOfMemoryError("the device is full")], devices.DeviceCopier.start

    def fail_once(copier, batch):
        if int(batch) == 5 and failures:
            raise failures.pop()
        return start(copier, batch)

    monkeypatch.setattr(devices.DeviceCopier, "start", fail_once)
    batches, seen = iter(ringfeed.DataLoader(range(9), num_workers=2, pin_memory=True, device="cpu")), []
    with pytest.raises(torch.OutOfMemoryError):
        seen.extend(batches)
    assert lists(seen + list(batches)) == [[index] for index in range(9)]


def test_a_subclasss_own_device_moves_nothing():
    class Own(ringfeed.DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            self.device = "meta"

    assert lists(Own(range(2))) == [[0], [1]]

"""Which thread pins which batch, with a stand-in for the accelerator. `test_gpu.py` has the real thing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.utils.data import IterableDataset

import ringfeed
from helpers.loaders import lists
from ringfeed._backend import backend


class Shares(IterableDataset):
    def __iter__(self):
        info = ringfeed.get_worker_info()
        return iter(range(info.id, 60, info.num_workers))


@pytest.mark.parametrize("dataset", [range(60), Shares()])
def test_each_batch_is_pinned_once_and_several_are_pinned_ahead(dataset, monkeypatch):
    pinned = []

    def pin(batch):
        pinned.append((int(batch), threading.current_thread() is threading.main_thread()))
        return batch

    monkeypatch.setattr(backend, "can_pin", lambda loader: True)
    monkeypatch.setattr(backend, "pin", pin)
    monkeypatch.setattr(backend, "pinning_threads", ThreadPoolExecutor)
    batches, leads = [], []
    for batch in ringfeed.DataLoader(dataset, num_workers=3, prefetch_factor=3, pin_memory=True):
        batches.append(batch)
        # Until several batches have been ahead, the workers get time to fill their queues.
        if max(leads, default=0) < 3:
            time.sleep(0.05)
        leads.append(len(pinned) - len(batches))
    assert lists(batches) == [[number] for number in range(60)]
    assert sorted(number for number, _ in pinned) == list(range(60))
    assert 3 <= max(leads) <= 4 and not all(is_trainer for _, is_trainer in pinned)

"""A loader holds no more after many epochs than after a few.

RINGFEED_SOAK_SECONDS turns this into the long test.
"""

import os
import time

import numpy as np
import torch

import ringfeed
from helpers import together
from helpers.chaos import assert_flat, holdings
from helpers.loaders import Made
from helpers.processes import live_processes

SECONDS = float(os.environ.get("RINGFEED_SOAK_SECONDS", 0))


def test_memory_descriptors_and_mappings_stay_flat():
    images = together.compiled(None)

    def sample(index):
        tokens = torch.ones(np.random.randint(1, 20_000), dtype=torch.int32)
        return {"image": images[index % len(images)][0], "input_ids": tokens, "name": f"sample {index}"}

    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": ringfeed.PadCollator()}
    training = ringfeed.DataLoader(Made(96, sample), 4, shuffle=True, **options)
    validation = ringfeed.DataLoader(images, 8, num_workers=1)
    samples, batches, kept, processes = [], 0, [], []
    for _ in range(16):
        end = time.monotonic() + SECONDS / 16
        while True:
            for batch in training:
                kept, batches = [*kept[-2:], batch], batches + 1
            training.state_dict()
            processes = processes or [os.getpid(), *(process.pid for process in live_processes())]
            if time.monotonic() >= end:
                break
        assert sum(len(labels) for _, labels in validation) == len(images)
        samples.append(np.sum([holdings(pid) for pid in processes], 0).tolist())
    print(f"{batches} batches; descriptors, mappings and bytes of {len(processes)} processes: {samples}")
    assert_flat(samples, (4, 16, 8 << 20))

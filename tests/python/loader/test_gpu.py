"""Needs a CUDA device."""

import numpy as np
import pytest
import torch

import ringfeed
from helpers.loaders import Made, Shards
from helpers.processes import run, script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def image(index):
    return {"image": np.full((3, 224, 224), index, np.float32), "label": index, "name": str(index)}


@pytest.mark.parametrize(("workers", "pin"), [(0, True), (1, True), (1, "slots")])
@pytest.mark.parametrize("dataset", [Made(640, image), Shards([640], image)], ids=["map", "iterable"])
def test_pinned_batches_survive_copies_that_run_long_after_they_are_dropped(dataset, workers, pin):
    copies = []
    for batch in ringfeed.DataLoader(dataset, 8, num_workers=workers, pin_memory=pin):
        assert batch["image"].is_pinned() and batch["label"].is_pinned()
        # The copy waits behind this kernel while the loader goes on.
        torch.cuda._sleep(50_000_000)
        copies.append(batch["image"].cuda(non_blocking=True))
    images = torch.cat(copies).flatten(1)
    assert images.amin(1).tolist() == images.amax(1).tolist() == list(range(640))


@pytest.mark.parametrize(("workers", "pin"), [(0, False), (2, False), (2, "slots")])
def test_batches_on_the_device_stay_whole_while_the_model_lags_behind(workers, pin):
    sums = []
    for batch in ringfeed.DataLoader(Made(640, image), 8, num_workers=workers, pin_memory=pin, device="cuda"):
        assert batch["image"].is_cuda and batch["label"].is_cuda
        torch.cuda._sleep(50_000_000)
        sums.append((batch["image"].flatten(1) - batch["label"][:, None]).abs().sum())
    assert len(sums) == 80 and not torch.stack(sums).any()


def test_spawned_workers_can_use_the_gpu_after_the_trainer_has():
    source = """
        def on_gpu(index):
            return torch.full((2,), index, device="cuda") * 2

        if __name__ == "__main__":
            torch.ones(1, device="cuda")
            loader = ringfeed.DataLoader(Made(4, on_gpu), 2, num_workers=2, multiprocessing_context="spawn")
            print([(batch.is_cuda, batch.sum().item()) for batch in loader])
    """
    assert run(script(source)).stdout == "[(True, 4), (True, 20)]\n"

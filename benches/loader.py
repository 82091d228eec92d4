"""`ringfeed.DataLoader` beside PyTorch's, on the same data sets and with the same consumer."""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from common import fashion_mnist, medians
from torch.utils.data import DataLoader, Dataset

import ringfeed

Convert = Callable[[Any], Any]


class Fashion(Dataset[Any]):
    def __init__(self, convert: Convert) -> None:
        images, labels = fashion_mnist()
        self.images, self.labels = convert(images.reshape(-1, 1, 28, 28)), labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        image = self.images[index]
        image = image.astype(np.float32) if isinstance(image, np.ndarray) else image.float()
        return image / 255, self.labels[index]


class Ready(Dataset[Any]):
    """512 different images, which is 308 MB and fits no cache, each used eight times an epoch."""

    def __init__(self, convert: Convert) -> None:
        self.images = convert(np.random.default_rng(0).random((512, 3, 224, 224), np.float32))

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> Any:
        return self.images[index % 512], index % 1000


class Tokens(Dataset[Any]):
    def __init__(self, convert: Convert) -> None:
        ids = np.random.default_rng(0).integers(50_000, size=(40_000, 512))
        self.ids, self.masks = convert(ids), convert(np.ones_like(ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Any:
        return {"input_ids": self.ids[index], "attention_mask": self.masks[index], "label": index % 2}


class Workload(NamedTuple):
    dataset: Callable[[Convert], Any]
    batch_size: int


WORKLOADS = {"fashion": Workload(Fashion, 256), "images": Workload(Ready, 64), "tokens": Workload(Tokens, 8)}
SAMPLES: dict[str, Convert] = {"arrays": np.asarray, "tensors": torch.from_numpy}
METHODS: dict[str, Callable[..., Iterable[Any]]] = {
    "PyTorch, no workers": DataLoader,
    "PyTorch, persistent": partial(DataLoader, num_workers=2, persistent_workers=True),
    "PyTorch, not persistent": partial(DataLoader, num_workers=2),
    "ringfeed, no workers": ringfeed.DataLoader,
    "ringfeed, persistent": partial(ringfeed.DataLoader, num_workers=2, persistent_workers=True),
    "ringfeed, not persistent": partial(ringfeed.DataLoader, num_workers=2),
}


def read(batch: Any) -> int:
    """Reads every byte, and returns the number of samples."""
    for field in batch.values() if isinstance(batch, dict) else batch:
        field.numpy().max()
    return len(field)


def epoch(loader: Iterable[Any], seconds: float) -> float:
    """Samples a second, from `iter` to the epoch's end. A slow method stops after `seconds`."""
    started, samples = time.perf_counter(), 0
    for batch in loader:
        samples += read(batch)
        if time.perf_counter() - started > seconds:
            break
    return samples / (time.perf_counter() - started)


def first_batch(make: Callable[[], Iterable[Any]]) -> float:
    """Milliseconds from making a loader to having read its first batch."""
    started = time.perf_counter()
    batches: Iterator[Any] = iter(make())
    read(next(batches))
    return 1000 * (time.perf_counter() - started)


def compare(name: str, samples: str, rounds: int) -> None:
    workload = WORKLOADS[name]
    dataset = workload.dataset(SAMPLES[samples])
    makers = {method: partial(make, dataset, workload.batch_size, True) for method, make in METHODS.items()}
    rates = medians({method: partial(epoch, make(), 2) for method, make in makers.items()}, rounds)
    starters = {method: make for method, make in makers.items() if ", persistent" not in method}
    waits = medians({method: partial(first_batch, make) for method, make in starters.items()}, 2 * rounds)
    best = max(rate for method, rate in rates.items() if method.startswith("PyTorch"))
    print(f"\n{name}, {samples}\n")
    print("| Method | Samples/s | Against PyTorch's best | First batch |\n|---|---|---|---|")
    for method, rate in rates.items():
        wait = f"{waits[method]:.1f} ms" if method in waits else ""
        print(f"| {method} | {rate:,.0f} | {rate / best:.2f}× | {wait} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--samples", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.workloads:
        for samples in options.samples:
            compare(name, samples, options.rounds)


if __name__ == "__main__":
    main()

"""Training speed on Fashion-MNIST beside PyTorch, in interleaved rounds."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable

import torch
from common import FASHION, fashion_mnist, summary, train_command
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

ROUNDS = 5
EPOCHS = 30


def pytorch(batches: Callable[[], Iterable[tuple[Tensor, Tensor]]], epochs: int, threads: int) -> float:
    """Samples a second over the training loop, with no evaluation, logging or checkpoints."""
    torch.set_num_threads(threads)
    layers = [nn.Linear(784, 256), nn.Linear(256, 128), nn.Linear(128, 100), nn.Linear(100, 10)]
    model = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU(inplace=True))][:-1])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    samples, started = 0, time.perf_counter()
    for _ in range(epochs):
        for x, y in batches():
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            samples += len(y)
    return samples / (time.perf_counter() - started)


def main() -> None:
    # Without this, Adam's decaying state can slow PyTorch down in later epochs.
    torch.set_flush_denormal(True)
    images, labels = fashion_mnist()
    x, y = torch.from_numpy(images) / 255, torch.from_numpy(labels).long()
    cores = len(os.sched_getaffinity(0))
    loader = DataLoader(TensorDataset(x, y), batch_size=256, shuffle=True)

    def in_memory() -> Iterable[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(x))
        for start in range(0, len(x), 256):
            rows = order[start : start + 256]
            yield x.index_select(0, rows), y.index_select(0, rows)

    def ringfeed(epochs: int, *flags: object) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return summary(train_command(folder, FASHION, "--epochs", epochs, *flags))["samples_per_second"]

    peer = f"PyTorch, tensors in memory, {cores} threads"
    methods: dict[str, Callable[[], float]] = {
        "`ringfeed train`": lambda: ringfeed(EPOCHS),
        "`ringfeed train --strategy sync --learners 2`": lambda: ringfeed(
            EPOCHS, "--strategy", "sync", "--learners", 2
        ),
        peer: lambda: pytorch(in_memory, EPOCHS, cores),
        "`ringfeed train --threads 1`": lambda: ringfeed(EPOCHS, "--threads", 1),
        "PyTorch, tensors in memory, one thread": lambda: pytorch(in_memory, 2, 1),
        "PyTorch through its DataLoader": lambda: pytorch(lambda: loader, 1, cores),
    }
    pytorch(in_memory, 1, cores)
    rounds = [{name: method() for name, method in methods.items()} for _ in range(ROUNDS)]
    speeds = {name: sorted(speeds[name] for speeds in rounds) for name in methods}
    best = max(statistics.median(found) for name, found in speeds.items() if name.startswith("PyTorch"))
    print(f"Samples/s in {ROUNDS} interleaved rounds, with PyTorch {torch.__version__}\n")
    print("| Method | Median | Range | Against PyTorch's best |\n|---|---|---|---|")
    for name, found in speeds.items():
        median = statistics.median(found)
        print(f"| {name} | {median:,.0f} | {found[0]:,.0f} to {found[-1]:,.0f} | {median / best:.2f}× |")


if __name__ == "__main__":
    main()

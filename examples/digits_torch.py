"""Trains the same small model on the built-in digits under PyTorch's loader and under ringfeed's.

`bin/demo` installs what this needs, and runs it. Only the loader's class differs between the two.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ringfeed

DIGITS = Path(__file__).parents[1] / "src/tables/digits/digits.csv.gz"
LOADERS = {"PyTorch": torch.utils.data.DataLoader, "ringfeed": ringfeed.DataLoader}


def read_digits() -> tuple[TensorDataset, TensorDataset]:
    """Returns the training set and the test set, which is every fifth digit."""
    rows = torch.from_numpy(np.loadtxt(DIGITS, delimiter=",", dtype=np.float32))
    images, labels = rows[:, :64] / 16, rows[:, 64].long()
    is_test = torch.arange(len(rows)) % 5 == 0
    return TensorDataset(images[~is_test], labels[~is_test]), TensorDataset(images[is_test], labels[is_test])


def train(loader_class: Any, dataset: TensorDataset, workers: int, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = loader_class(dataset, 32, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    for _ in range(epochs):
        for images, labels in loader:
            loss: Any = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


def accuracy(model: nn.Module, dataset: TensorDataset) -> float:
    images, labels = dataset.tensors
    return float((model(images).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3, help="how often each loader is timed")
    arguments = parser.parse_args()

    torch.set_num_threads(1)  # The model is too small to gain from more.
    training, test = read_digits()
    # Torch sets itself up during the first run, so that run is not timed.
    for loader_class in LOADERS.values():
        train(loader_class, training, workers=0, epochs=1)

    print(f"{arguments.epochs} epochs over {len(training)} digits; the median of {arguments.rounds} runs")
    print("loader    workers  seconds  test accuracy")
    for workers in (0, 2):
        seconds: dict[str, list[float]] = {name: [] for name in LOADERS}
        models = {}
        for _ in range(arguments.rounds):
            for name, loader_class in LOADERS.items():
                start = time.perf_counter()
                models[name] = train(loader_class, training, workers, arguments.epochs)
                seconds[name].append(time.perf_counter() - start)
        for name, model in models.items():
            median = statistics.median(seconds[name])
            print(f"{name:<9} {workers:>7} {median:>8.2f} {accuracy(model, test):>14.4f}", flush=True)


if __name__ == "__main__":
    main()

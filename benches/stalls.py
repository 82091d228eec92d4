"""The share of its time in which a training loop computes, when the workers are fast enough on average.

Sleeping stands in for cores and for the GPU, so that eight workers fit any machine.
"""

import argparse
import os
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from common import medians

import ringfeed

SETTLING = 5
LOADERS = {"PyTorch": torch.utils.data.DataLoader, "ringfeed": ringfeed.DataLoader}


class Sleepy(torch.utils.data.Dataset[Any]):
    """Each sample takes its own number of seconds."""

    def __init__(self, seconds: Any) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return len(self.seconds)

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds[index])
        return torch.full((3, 8, 8), float(index)), index


def share(kind: Any, dataset: Sleepy, batch_size: int, step: float, epochs: int) -> float:
    """From the making of the loader to the end of the last epoch."""
    torch.manual_seed(0)
    computed, started = 0.0, time.perf_counter()
    loader = kind(dataset, batch_size, shuffle=True, num_workers=8, persistent_workers=True)
    for _ in range(epochs):
        for _ in loader:
            before = time.perf_counter()
            time.sleep(step)
            computed += time.perf_counter() - before
    return computed / (time.perf_counter() - started)


def compare(name: str, rounds: int, *arguments: Any) -> None:
    shares = medians({side: partial(share, kind, *arguments) for side, kind in LOADERS.items()}, rounds)
    figures = ", ".join(f"{side} {value:.1%}" for side, value in shares.items())
    print(f"{name}: {figures}; {shares['ringfeed'] / shares['PyTorch']:.2f}x", flush=True)


def settled_rate(workers: Any, step: float) -> tuple[float, Any]:
    """The batches in a second once the first seconds have passed, and the workers that then take jobs."""
    dataset = Sleepy(np.full(1_000_000, 0.005))
    loader = ringfeed.DataLoader[Any](dataset, 16, shuffle=True, num_workers=workers, persistent_workers=True)
    started, times = time.perf_counter(), []
    for _ in loader:
        time.sleep(step)
        times.append(time.perf_counter() - started)
        if times[-1] > SETTLING + 3:
            break
    times = [moment for moment in times if moment > SETTLING]
    return (len(times) - 1) / (times[-1] - times[0]), loader.stats().working


def tuning(step: float) -> None:
    fixed = {count: settled_rate(count, step)[0] for count in (4, 8, 16, 32, 64, 128)}
    best = max(fixed, key=fixed.__getitem__)
    rate, workers = sorted(settled_rate("auto", step) for _ in range(3))[1]
    print(
        f"samples that wait 5 ms, a step of {step * 1000:.0f} ms: {best} workers give {fixed[best]:.0f} "
        f'batches/s; "auto" takes {workers} and gives {rate:.0f}; {rate / fixed[best]:.2f}x',
        flush=True,
    )


def first_batch(loader: Any) -> float:
    started = time.perf_counter()
    batches = iter(loader)
    next(batches)
    waited = time.perf_counter() - started
    list(batches)
    return waited


def bare_fork() -> float:
    started = time.perf_counter()
    if not (child := os.fork()):
        os._exit(0)
    seconds = time.perf_counter() - started
    os.waitpid(child, 0)
    return seconds


def starting(rounds: int) -> None:
    for workers in (2, 8):
        loaders = {
            side: kind(Sleepy(np.zeros(256)), 8, True, num_workers=workers) for side, kind in LOADERS.items()
        }
        measures: dict[str, Any] = {side: partial(first_batch, loader) for side, loader in loaders.items()}
        waits = medians(measures | {"one bare fork": bare_fork}, 5 * rounds)
        figures = ", ".join(f"{side} {seconds * 1000:.1f} ms" for side, seconds in waits.items())
        print(f"the first batch of {workers} workers that do not persist: {figures}", flush=True)


def main() -> None:
    cases = ["slow", "epochs", "auto", "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if "slow" in options.cases:
        seconds = np.where(np.random.default_rng(0).permutation(9600) < 96, 0.4, 0.002)
        compare("1% slow samples", options.rounds, Sleepy(seconds), 16, 0.0165, 1)
    if "epochs" in options.cases:
        compare("12 epochs of 12 batches", options.rounds, Sleepy(np.full(12 * 32, 0.004)), 32, 0.022, 12)
    if "auto" in options.cases:
        tuning(0.01)
        tuning(0.002)
    if "start" in options.cases:
        starting(options.rounds)


if __name__ == "__main__":
    main()

"""The trainer's processor time for a batch or a step, with 192 sleeping workers beside 8."""

import argparse
import itertools
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from common import medians

import ringfeed

FEW, MANY = 8, 192
BATCHES = 1500


class Sleepy(torch.utils.data.Dataset[torch.Tensor]):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.seconds)
        return torch.full((256,), index)


class SleepyStream(torch.utils.data.IterableDataset[torch.Tensor]):
    def __init__(self, seconds: float) -> None:
        self.samples = Sleepy(seconds)

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = torch.utils.data.get_worker_info()
        assert worker
        return (self.samples[index] for index in range(worker.id, len(self.samples), worker.num_workers))


class SleepyEnv(gymnasium.Env[Any, Any]):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.observation_space = gymnasium.spaces.Box(0, 1, (4,))
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time.sleep(self.seconds)
        return np.zeros(4, np.float32), 1.0, False, False, {}


def microseconds(results: Iterator[object], warm_up: int, count: int) -> float:
    """The processor time of this process, with all its threads, for each result."""
    for _ in range(warm_up):
        next(results)
    started = time.process_time()
    for _ in range(count):
        next(results)
    return (time.process_time() - started) / count * 1e6


def for_a_batch(kind: Callable[[float], Any], in_order: bool, workers: int, seconds: float) -> float:
    loader: Any = ringfeed.DataLoader(kind(seconds), num_workers=workers, in_order=in_order)
    return microseconds(iter(loader), 4 * workers, min(BATCHES, round(1.5 * workers / seconds)))


def for_a_step(workers: int, seconds: float) -> float:
    envs = ringfeed.VectorEnv([partial(SleepyEnv, seconds)] * workers, num_workers=workers)
    envs.reset(seed=0)
    steps = map(envs.step, itertools.repeat(np.zeros(workers, np.int64)))
    try:
        return microseconds(steps, 3, round(1.5 / seconds)) / workers
    finally:
        envs.close()


WORKLOADS: dict[str, Callable[[int, float], float]] = {
    "ordered": partial(for_a_batch, Sleepy, True),
    "unordered": partial(for_a_batch, Sleepy, False),
    "iterable": partial(for_a_batch, SleepyStream, True),
    "environments": for_a_step,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    seconds = 0.096
    for name in options.workloads:
        measure = WORKLOADS[name]
        # A trainer that wakes seldom has cold caches, so the few are also run at the rate of the many.
        cases = {
            "many": partial(measure, MANY, seconds),
            "equal sleeps": partial(measure, FEW, seconds),
            "equal rates": partial(measure, FEW, seconds * FEW / MANY),
        }
        few = medians(dict(cases), options.rounds)
        many = few.pop("many")
        others = [f"{FEW} at {case} {each:.1f} µs, {many / each:.2f}×" for case, each in few.items()]
        print(f"{name}: {MANY} workers {many:.1f} µs", *others, sep="; ", flush=True)


if __name__ == "__main__":
    main()

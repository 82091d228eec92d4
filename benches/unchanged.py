"""Everyday data sets, unchanged: ringfeed's loader beside PyTorch's, with two workers and with none."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import everyday
import psutil
import torch
from common import medians

import ringfeed

WORKERS, SECONDS, UNTIMED_SECONDS = 2, 2.0, 0.25
DEFAULT_THREADS = torch.get_num_threads()
ALONE = "PyTorch, no workers"

Batches = Iterator[Any]


class Row(NamedTuple):
    make_dataset: Callable[[], Any]
    batch_size: int
    is_compiled: bool


ROWS = {
    "fashion": Row(everyday.fashion, 128, is_compiled=False),
    "cifar": Row(everyday.cifar, 128, is_compiled=False),
    "tensors": Row(everyday.tensors, 256, is_compiled=False),
    "tokens": Row(everyday.tokens, 32, is_compiled=False),
    "folder": Row(everyday.folder, 64, is_compiled=True),
    "v2": Row(everyday.reference_recipe, 64, is_compiled=True),
    "timm": Row(everyday.timm_recipe, 64, is_compiled=True),
    "simclr": Row(everyday.simclr, 64, is_compiled=True),
    "views": Row(everyday.SixViews, 16, is_compiled=True),
    "unknown": Row(everyday.Arrays, 256, is_compiled=True),
}


def take(batches: Batches, seconds: float) -> int:
    """Takes batches for at least `seconds`, and counts their samples.

    Workers finish their batches at about the same time, so it stops only after one from each.
    """
    samples, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        for batch in itertools.islice(batches, WORKERS):
            samples += len(batch["input_ids"] if isinstance(batch, dict) else batch[1])
    return samples


def wait_for_idle_workers() -> None:
    """Workers go on until their queues are full, which must not take the cores from the next loader."""

    def busy_seconds() -> float:
        seconds = 0.0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
        return seconds

    before = -1.0
    while (now := busy_seconds()) > before + 0.02:
        before = now
        time.sleep(0.2)


def samples_per_second(batches: Batches, workers: int, threads: int) -> float:
    torch.set_num_threads(threads)
    if workers:
        # This uses up the batches that were made since the loader's last turn.
        take(batches, UNTIMED_SECONDS)
    started = time.perf_counter()
    speed = take(batches, SECONDS) / (time.perf_counter() - started)
    wait_for_idle_workers()
    return speed


def endless(kind: Any, dataset: Any, batch_size: int, workers: int) -> Batches:
    loader = kind(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def measure_of(
    kind: Any, dataset: Any, batch_size: int, workers: int = WORKERS, threads: int = 1
) -> Callable[[], float]:
    """Each call goes on where the last one stopped, through as many epochs as it takes."""
    return partial(samples_per_second, endless(kind, dataset, batch_size, workers), workers, threads)


def cost_of_compiling(name: str, rounds: int) -> str:
    """The line for a data set with nothing to compile.

    Two equal loaders can differ by a sixth for as long as they live, so it pools short turns of many pairs.
    """
    torch.set_num_threads(1)
    dataset, speeds = ROWS[name].make_dataset(), {True: list[float](), False: list[float]()}
    for pair in range(4 * rounds):
        loaders = {
            compiles: endless(
                ringfeed.DataLoader,
                ringfeed.compile(dataset) if compiles else dataset,
                ROWS[name].batch_size,
                WORKERS,
            )
            for compiles in (pair % 2 == 0, pair % 2 == 1)
        }
        for compiles, batches in [*loaders.items()] * 8:
            take(batches, 0.02)
            started = time.perf_counter()
            speeds[compiles].append(take(batches, 0.15) / (time.perf_counter() - started))
    compiled, plain = map(statistics.median, speeds.values())
    return (
        f"{name:8} compiled {compiled:9,.0f}  not compiled {plain:9,.0f}  samples/s  {compiled / plain:6.2f}x"
    )


def compare(name: str, rounds: int) -> str:
    """The line for a row. Its ratio is that of the first loader to the best of the others."""
    make_dataset, batch_size, is_compiled = ROWS[name]
    dataset = make_dataset()
    ours = ringfeed.compile(dataset) if is_compiled else dataset
    measures = {"compiled" if is_compiled else "ringfeed": measure_of(ringfeed.DataLoader, ours, batch_size)}
    peer = partial(measure_of, torch.utils.data.DataLoader, dataset, batch_size)
    measures |= {"PyTorch": peer(), ALONE: peer(0), "threaded": peer(0, DEFAULT_THREADS)}
    speeds = medians(measures, rounds)
    # Torch's own threads speed some transforms up and slow others down, so the better setting counts.
    speeds[ALONE] = max(speeds[ALONE], speeds.pop("threaded"))
    first, *others = speeds.values()
    figures = "  ".join(f"{loader} {speed:9,.0f}" for loader, speed in speeds.items())
    return f"{name:8} {figures}  samples/s  {first / max(others):6.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="the turns of each loader, after a warm-up")
    arguments = parser.parse_args()
    if strange := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {strange[0]!r}; choose from {', '.join(ROWS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in arguments.rows or ROWS:
        print((cost_of_compiling if name == "unknown" else compare)(name, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()

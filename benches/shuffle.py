"""`shuffle=True` on a Parquet table of 1 GB that is sorted by 100 classes: its rate, mixing and memory."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from common import TARGET

import ringfeed

ROWS, WIDTH, CLASSES = 1_000_000, 256, 100
BATCH_SIZE, FIRST_BATCHES = 256, 400


class Figures(NamedTuple):
    first_rate: float
    rate: float
    first_classes: float
    batch_classes: float
    first_megabytes: float
    megabytes: float


def write(path: Path, layout: str, group_rows: int, compression: str) -> None:
    random = np.random.default_rng(0)
    if layout == "list":
        columns = {"x": pa.FixedSizeListArray.from_arrays(random.random(ROWS * WIDTH, np.float32), WIDTH)}
    else:
        columns = {f"x{column}": random.random(ROWS, np.float32) for column in range(WIDTH)}
    table = pa.table(columns | {"label": np.arange(ROWS) * CLASSES // ROWS})
    pq.write_table(table, path, group_rows, compression=compression)


def peak_megabytes() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) * 1024 / 1e6


def measure(path: Path) -> Figures:
    """One epoch with no workers. It needs a process of its own, whose peak of memory is the epoch's."""
    torch.manual_seed(0)
    before, started = peak_megabytes(), time.perf_counter()
    classes = []
    for batch in ringfeed.DataLoader(ringfeed.Parquet(path), BATCH_SIZE, shuffle=True):
        classes.append(np.bincount(batch["label"].numpy(), minlength=CLASSES) > 0)
        if len(classes) == FIRST_BATCHES:
            first_seconds, first_peak = time.perf_counter() - started, peak_megabytes()
    return Figures(
        FIRST_BATCHES * BATCH_SIZE / first_seconds,
        ROWS / (time.perf_counter() - started),
        float(np.any(classes[:FIRST_BATCHES], axis=0).sum()),
        float(np.sum(classes, axis=1).mean()),
        first_peak - before,
        peak_megabytes() - before,
    )


def median_figures(path: Path, rounds: int) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return Figures(*map(statistics.median, zip(*pool.map(measure, [path] * rounds), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=["list", "columns"], default=["list", "columns"])
    parser.add_argument("--groups", nargs="+", type=int, default=[100, 1], help="the numbers of row groups")
    parser.add_argument("--compression", default="snappy")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    first = f"first {FIRST_BATCHES} batches"
    print(
        f"| Layout | Row groups | Rows/s, {first} | Rows/s, epoch | Classes, {first} | Classes in a batch "
        f"| Peak MB, {first} | Peak MB, epoch |\n{'|---' * 8}|"
    )
    with tempfile.TemporaryDirectory(dir=TARGET) as folder:
        path = Path(folder) / "sorted.parquet"
        for layout in options.layouts:
            for groups in options.groups:
                write(path, layout, ROWS // groups, options.compression)
                figures = " | ".join(f"{figure:,.0f}" for figure in median_figures(path, options.rounds))
                print(f"| {layout} | {groups} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

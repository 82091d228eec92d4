"""How quickly a run stops, what it costs while idle, and how much memory it takes."""

import contextlib
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from common import FASHION, family, fashion_mnist, running

ENDLESS = ["--epochs", 100_000]


def milliseconds_to_stop(delay: float) -> float:
    with running(FASHION, *ENDLESS) as (owner, _):
        time.sleep(delay)
        started = time.perf_counter()
        owner.send_signal(signal.SIGINT)
        assert owner.wait() == 130
        return 1000 * (time.perf_counter() - started)


def idle_share() -> float:
    """The share of a core that all processes use while the learner waits for a stopped prefetcher."""
    with running(FASHION, *ENDLESS, "--workers", 1) as (owner, _):
        processes = family(owner.pid)
        os.kill(processes["rf:prefetch-0"], signal.SIGSTOP)
        time.sleep(1)
        threads = [thread for pid in processes.values() for thread in Path(f"/proc/{pid}/task").iterdir()]

        def cpu_seconds() -> float:
            return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

        before = cpu_seconds()
        time.sleep(10)
        return (cpu_seconds() - before) / 10


def megabytes(*arguments: object) -> tuple[float, float]:
    """The median and the peak of the summed proportional set size, sampled through the run."""
    sums = []
    with running(*arguments) as (owner, _):
        while owner.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                processes = family(owner.pid)
                rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in processes.values()]
                if "rf:learner-0" in family(owner.pid):
                    sums.append(sum(int(text.split("Pss:")[1].split()[0]) for text in rollups) * 1024 / 1e6)
            time.sleep(0.1)
        assert owner.returncode == 0
    return statistics.median(sums), max(sums)


def main() -> None:
    times = sorted(milliseconds_to_stop(0.3 + 0.037 * attempt) for attempt in range(21))
    print(
        f"Ctrl+C to exit, {len(times)} times: median {statistics.median(times):.0f} ms, worst {times[-1]:.0f}"
    )
    print(f"An idle run uses {100 * idle_share():.2f}% of a core.\n")

    images, labels = fashion_mnist()
    print(
        "| Data | Epochs | Workers | Summed PSS, median | Peak | Peak less data |\n|---|---|---|---|---|---|"
    )
    for copies, epochs, workers in [(1, 4, 1), (1, 40, 1), (10, 2, 1), (10, 2, 4)]:
        with tempfile.TemporaryDirectory(dir=FASHION.parent) as folder:
            np.save(f"{folder}/x.npy", np.tile(images, (copies, 1)))
            np.save(f"{folder}/y.npy", np.tile(labels, copies))
            median, peak = megabytes(folder, "--epochs", epochs, "--workers", workers)
        data = copies * (images.nbytes + labels.nbytes) / 1e6
        sizes = " | ".join(f"{size:.1f} MB" for size in (median, peak, peak - data))
        print(f"| {data:.0f} MB | {epochs} | {workers} | {sizes} |")


if __name__ == "__main__":
    main()

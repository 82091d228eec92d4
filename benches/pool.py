"""ringfeed.Pool beside ProcessPoolExecutor: empty jobs, large arrays, and a stalled worker."""

import os
import signal
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from common import medians

import ringfeed

WORKERS, ROUNDS = 2, 9
ARRAY = np.ones(8_000_000 // 4, np.float32)


def nothing() -> None:
    pass


def same(array: Any) -> Any:
    return array


def jobs_per_second(pool: Executor, count: int, *call: Any) -> float:
    """All are submitted at once, and each result is dropped as it is taken."""
    started = time.perf_counter()
    futures = [pool.submit(*call) for _ in range(count)][::-1]
    while futures:
        futures.pop().result()
    return count / (time.perf_counter() - started)


def seconds_for_equal_jobs(workers: int, has_stalled: bool) -> float:
    """60 jobs of 20 ms. One worker is suspended in the middle of the first."""
    with ringfeed.Pool(workers, backups=True) as pool:
        victim = pool.submit(os.getpid).result()

        def job() -> None:
            if has_stalled and os.getpid() == victim:
                os.kill(victim, signal.SIGSTOP)
            end = time.thread_time() + 0.02
            while time.thread_time() < end:
                pass

        return 60 / jobs_per_second(pool, 60, job)


def main() -> None:
    print("| Jobs | ProcessPoolExecutor | ringfeed | Ratio |\n|---|---|---|---|")
    workloads: dict[str, tuple[Any, ...]] = {
        "Empty": (10_000, nothing),
        "8 MB there and back": (60, same, ARRAY),
    }
    for name, workload in workloads.items():
        with ProcessPoolExecutor(WORKERS) as theirs, ringfeed.Pool(WORKERS) as ours:
            pools = {"theirs": theirs, "ours": ours}
            peer, own = medians(
                {key: partial(jobs_per_second, pool, *workload) for key, pool in pools.items()}, ROUNDS
            ).values()
        print(f"| {name} | {peer:,.0f} | {own:,.0f} | {own / peer:.1f}× |")
    cases = {
        "healthy": partial(seconds_for_equal_jobs, WORKERS, False),
        "stalled": partial(seconds_for_equal_jobs, WORKERS + 1, True),
    }
    healthy, stalled = medians(dict(cases), ROUNDS).values()
    print(
        f"\nTwo workers: {healthy:.3f} s. With a third that stalls: {stalled:.3f} s, {stalled / healthy:.2f}×"
    )


if __name__ == "__main__":
    main()

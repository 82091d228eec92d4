"""The loader and the pool on three Ray nodes on this machine, beside Ray Data and Ray's tasks.

bin/offline target/venv/bin/python benches/cluster.py [batches] [jobs] [scaling] [recovery]
"""

import contextlib
import itertools
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
from common import medians
from ray.cluster_utils import Cluster

import ringfeed

NODE = {"num_cpus": 2, "object_store_memory": 2 << 30}
BATCH_SIZE, BATCHES, JOBS, ROUNDS = 64, 200, 5000, 5


class Made:
    """A data set from a function."""

    def __init__(self, length: int, make: Callable[[int], Any]) -> None:
        self.length, self.make = length, make

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


def large(index: int) -> dict[str, Any]:
    """64 of these have 10 MB."""
    return {"x": np.full(39_062, index, np.float32)}


def stacked(rows: dict[str, Any]) -> dict[str, Any]:
    return {"x": np.stack([large(index)["x"] for index in rows["id"]])}


def sleeping(index: int) -> int:
    time.sleep(0.01)
    return index


def rate(make: Callable[[], Iterable[Any]]) -> float:
    started = time.perf_counter()
    return sum(1 for _ in make()) / (time.perf_counter() - started)


def show(title: str, figures: dict[str, float]) -> None:
    *peers, ours = figures.values()
    listed = ", ".join(f"{name} {value:.0f}" for name, value in figures.items())
    print(f"{title}: {listed}; {ours / max(peers):.2f}×")


def batches(_: Cluster) -> None:
    rows = BATCHES * BATCH_SIZE

    def of_ray_data(batches_in_a_block: int, resources: dict[str, float]) -> Iterable[Any]:
        blocks = ray.data.range(rows, override_num_blocks=BATCHES // batches_in_a_block)
        made = blocks.map_batches(stacked, batch_size=BATCH_SIZE, batch_format="numpy", resources=resources)
        return made.iter_torch_batches(batch_size=BATCH_SIZE, prefetch_batches=4)  # type: ignore[no-any-return]

    def of_loader(workers: int, resources: dict[str, float]) -> float:
        # The loader has all CPUs while it lasts. Like Ray Data's workers, its own are started beforehand.
        engine, dataset = ringfeed.ray.Engine(resources=resources), Made(rows, large)
        loader: Any = ringfeed.DataLoader(
            dataset, BATCH_SIZE, num_workers=workers, persistent_workers=True, engine=engine
        )
        rate(lambda: loader)
        return rate(lambda: loader)

    ray.data.DataContext.get_current().enable_progress_bars = False
    for place, workers, resources in [("all nodes", 6, {}), ("the two other nodes", 4, {"other": 1.0})]:
        methods: dict[str, Callable[[], float]] = {
            f"Ray Data, blocks of {size}": partial(rate, partial(of_ray_data, size, resources))
            for size in (10, 20)
        }
        methods["ringfeed"] = partial(of_loader, workers, resources)
        show(f"10 MB batches a second from {place}", medians(methods, ROUNDS))


def empty() -> None:
    pass


def jobs(_: Cluster) -> None:
    task = ray.remote(empty)

    def of_pool() -> float:
        # The pool has all CPUs while it is open.
        with ringfeed.Pool(6, engine="ray") as pool:
            list(pool.map(time.sleep, [0.2] * 12))
            return rate(lambda: [job.result() for job in [pool.submit(empty) for _ in range(JOBS)]])

    def of_tasks() -> float:
        ray.get([task.remote() for _ in range(JOBS // 10)])
        return rate(lambda: ray.get([task.remote() for _ in range(JOBS)]))

    show("empty jobs a second", medians({"Ray's tasks": of_tasks, "ringfeed": of_pool}, ROUNDS))


def scaling(_: Cluster) -> None:
    def on(nodes: int) -> float:
        engine = ringfeed.ray.Engine(num_cpus=0.25, resources={"second": 1} if nodes == 1 else None)
        dataset = Made(nodes * 8 * 8 * 50, sleeping)
        loader: Any = ringfeed.DataLoader(
            dataset, 8, num_workers=8 * nodes, persistent_workers=True, engine=engine
        )
        list(itertools.islice(loader, 100))
        return rate(lambda: loader)

    figures = medians({"one node": partial(on, 1), "three nodes": partial(on, 3)}, ROUNDS)
    show("batches of sleeping samples a second", figures)
    print(f"that is {figures['three nodes'] / figures['one node'] / 3:.1%} of linear")


def recovery(cluster: Cluster) -> None:
    def train(loader: Any, times: list[float], done: threading.Event) -> None:
        for _ in loader:
            times.append(time.perf_counter())
            if done.is_set():
                return

    def once() -> tuple[float, float]:
        node, times, done = cluster.add_node(**NODE), list[float](), threading.Event()
        loader: Any = ringfeed.DataLoader(Made(10**6, sleeping), 4, num_workers=8, engine="ray")
        (trainer := threading.Thread(target=train, args=(loader, times, done))).start()
        while sum(node.batches > 20 for node in loader.stats().nodes) < 4:
            time.sleep(0.1)
        # A machine that loses its power or its link refuses no connection. It only falls silent.
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        killed, processes = time.perf_counter(), [raylet, *raylet.children(recursive=True)]
        for process in processes:
            process.suspend()
        while next(entry["Alive"] for entry in ray.nodes() if entry["NodeID"] == node.node_id):
            time.sleep(0.02)
        reported = time.perf_counter()
        time.sleep(5)
        done.set()
        trainer.join()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        cluster.remove_node(node, allow_graceful=False)
        gap, end = max(
            (later - earlier, later) for earlier, later in itertools.pairwise(times) if later > killed
        )
        return end - reported, gap

    after, gaps = zip(*(once() for _ in range(3)), strict=True)
    print(f"batches flow {statistics.median(after):.2f} s after Ray's report, and at most {max(after):.2f} s")
    print(f"the loop waits {statistics.median(gaps):.2f} s in all")


def main() -> None:
    if len(socket.if_nameindex()) > 1 or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("Ray reaches outward, so run this under bin/offline")
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "include_dashboard": False})
    cluster.add_node(**NODE, resources={"other": 100, "second": 100})
    cluster.add_node(**NODE, resources={"other": 100})
    ray.init(address=cluster.address, log_to_driver=False, logging_level="ERROR")
    for case in (batches, jobs, scaling, recovery):
        if case.__name__ in (sys.argv[1:] or [case.__name__]):
            case(cluster)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main()

"""Where a loader's time and memory go."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from .._backend import backend
from .._common.public import public
from .._datasets.padding import PadCollator
from .._datasets.source import Source
from .._inspect.libraries import VERSION_1, exported
from .._native import WorkerGroup
from .config import LoaderConfig
from .window import Window

# The data is the bottleneck once the trainer waits for more than this share of its time.
_STARVED = 0.1
_COMPILE = "give the loader ringfeed.compile(dataset), which decodes and transforms these images in Rust"
_SLOWEST_KEPT = 10
_WAITS_KEPT = 10_000
_WORKERS_PRINTED = 8


@public
class SlowSample(NamedTuple):
    """A sample's or a batch's name, and the seconds that reading it took."""

    name: str
    seconds: float


@public
class WorkerMemory(NamedTuple):
    """The memory of one worker process."""

    pid: int
    rss: int
    """Bytes in memory, including those shared with the trainer."""
    private: int | None
    """Bytes that only this worker has, where copy-on-write growth shows. None once it has ended."""


@public
class NodeStats(NamedTuple):
    """A node of a cluster, the number of batches that it has made, and its workers."""

    name: str
    batches: int
    workers: tuple[WorkerMemory, ...]


@public
@dataclass(frozen=True, kw_only=True)
class LoaderStats:
    """What `DataLoader.stats()` returns. Printing it gives a short report.

    Attributes:
        bottleneck: "data" if the loop waits for over a tenth of its time, and otherwise "model". It is
            "unknown" until an epoch has had two batches.
        batches: The number of batches delivered.
        wait_fraction: The share of the loop's time spent waiting for batches, leaving out each epoch's first.
        wait_p50, wait_p90, wait_p99: Percentiles of the wait for one of the last 10,000 batches, in seconds.
        first_batch: The seconds that the last epoch's first batch was waited for.
        slowest: The `name` and `seconds` of the ten slowest samples, slowest first.
        workers: Each worker's `pid`, and its `rss` and `private` memory in bytes.
        restarts: The number of workers that were replaced.
        skipped: The names of the samples that were skipped.
        advice: What would probably help, or None. It suggests `ringfeed.compile` if the data is the
            bottleneck and Rust could take over some of its steps.
        window: How many batches the workers of a map-style data set may now be ahead, or None.
        working: How many of those workers now take jobs, or None. The others are parked.
        nodes: Under `engine="ray"`, each node's `name`, the `batches` that its present workers and those
            they replaced have made, and its `workers`.

    Example:
        >>> loader = ringfeed.DataLoader(range(6), batch_size=2)
        >>> batches = list(loader)
        >>> loader.stats().batches, loader.stats().skipped
        (3, ())
    """

    bottleneck: Literal["data", "model", "unknown"]
    batches: int
    wait_fraction: float
    wait_p50: float
    wait_p90: float
    wait_p99: float
    first_batch: float
    slowest: tuple[SlowSample, ...]
    workers: tuple[WorkerMemory, ...]
    restarts: int
    skipped: tuple[str, ...]
    advice: str | None = None
    window: int | None = None
    working: int | None = None
    nodes: tuple[NodeStats, ...] = ()

    def __str__(self) -> str:
        if not self.batches:
            return "no batch has been delivered yet"
        waits = ", ".join(f"p{at} {getattr(self, f'wait_p{at}') * 1000:.2f} ms" for at in (50, 90, 99))
        lines = [
            f"bottleneck: {self.bottleneck} (the loop waits for data {self.wait_fraction:.0%} of the time)",
            f"waits over {self.batches} batches: {waits}; first batch {self.first_batch * 1000:.0f} ms",
            "slowest: " + ", ".join(f"{name} {seconds * 1000:.2f} ms" for name, seconds in self.slowest[:3]),
        ]
        for name, batches, workers in self.nodes:
            size = sum(worker.private or 0 for worker in workers) / 1e6
            lines.append(
                f"node {name}: {batches} batches, {len(workers)} workers with {size:.0f} MB of their own"
            )
        local = () if self.nodes else self.workers
        for worker, (pid, rss, private) in enumerate(local[:_WORKERS_PRINTED]):
            own = "" if private is None else f", {private / 1e6:.0f} MB of it private"
            lines.append(f"worker {worker} (process {pid}): {rss / 1e6:.0f} MB{own}")
        if len(local) > _WORKERS_PRINTED:
            lines.append(f"and {len(local) - _WORKERS_PRINTED} more workers")
        if self.window:
            lines.append(f"{self.working} workers take jobs, up to {self.window} batches ahead")
        lines.append(f"{self.restarts} workers replaced, {len(self.skipped)} samples skipped")
        return "\n".join([*lines, f"advice: {self.advice}"] if self.advice else lines)


class StatsRecorder:
    """Gathers the figures of `LoaderStats`."""

    def __init__(self) -> None:
        self.group: Any = None
        """A `WorkerGroup`, or what stands for one."""
        self.window: Window | None = None
        self.remedies: list[str] = []
        self.slow_enough = 0.0
        """A sample that took longer belongs with the slowest."""
        self._slowest: dict[str, float] = {}
        self._waits = array("d", bytes(8 * _WAITS_KEPT))
        """The latest waits, in a ring. As objects they would lie all over the heap, and pin its pages."""
        self._batches = self._wait_count = self._restarts = 0
        self._waited = self._worked = self._first = 0.0
        self._returned: float | None = None
        self._last_memory: tuple[WorkerMemory, ...] = ()
        self._last_nodes: tuple[NodeStats, ...] = ()

    def start_epoch(self) -> None:
        self._returned = None

    def record(self, asked: float, returned: float) -> None:
        self._batches += 1
        if self._returned is None:
            self._first = returned - asked
        else:
            self._waits[self._wait_count % _WAITS_KEPT] = returned - asked
            self._wait_count += 1
            self._waited += returned - asked
            self._worked += asked - self._returned
        self._returned = returned

    def record_slow(self, name: str, seconds: float) -> None:
        slowest = {**self._slowest, name: max(seconds, self._slowest.get(name, 0))}
        self._slowest = dict(sorted(slowest.items(), key=lambda item: -item[1])[:_SLOWEST_KEPT])
        if len(self._slowest) == _SLOWEST_KEPT:
            self.slow_enough = min(self._slowest.values())

    def keep_figures_of(self, group: Any) -> None:
        """Keeps the figures of workers that are about to end."""
        self._restarts += group.restarts()
        if group is self.group:
            # Private memory takes a walk through the page tables, which every epoch would pay for.
            self.group, self._last_memory = None, memory_of(group, "status")
            self._last_nodes = _nodes(group)

    def private_bytes_of_a_worker(self) -> int:
        first = memory_of(self.group, "smaps_rollup", 1) if self.group else ()
        return sum(worker.private or 0 for worker in first)

    def stats(self, skipped: Iterable[str]) -> LoaderStats:
        group, waits = self.group, self._waits[: self._wait_count]
        fraction = self._waited / (self._waited + self._worked) if self._waited else 0.0
        p50, p90, p99 = np.percentile(waits or [0.0], [50, 90, 99], method="inverted_cdf").tolist()
        return LoaderStats(
            bottleneck="unknown" if not waits else "data" if fraction > _STARVED else "model",
            batches=self._batches,
            wait_fraction=fraction,
            wait_p50=p50,
            wait_p90=p90,
            wait_p99=p99,
            first_batch=self._first,
            slowest=tuple(map(SlowSample._make, self._slowest.items())),
            workers=memory_of(group, "smaps_rollup") if group else self._last_memory,
            restarts=self._restarts + (group.restarts() if group else 0),
            skipped=tuple(skipped),
            advice=_COMPILE if fraction > _STARVED and "compile" in self.remedies else None,
            window=self.window.size() - 1 if self.window else None,
            nodes=_nodes(group) if group else self._last_nodes,
            working=self.window.workers if self.window else None,
        )


def would_gain_from_compile(config: LoaderConfig) -> bool:
    """Whether the data set has steps that now run in Python, and that Rust could do."""
    if config.compiles or config.is_iterable or not exported(VERSION_1, "Compose"):
        return False
    from .._compile.advice import has_uncompiled_steps

    reader = config.direct_reader()
    return not (reader and reader.is_whole()) and has_uncompiled_steps(config.dataset)


def remedies(loader: Any, config: LoaderConfig) -> list[str]:
    """The changes that `loader` is open to, which are all that `ringfeed top` may recommend."""
    dataset = config.dataset
    while subset := backend.subset_of(dataset):
        dataset = subset[0]
    is_own = isinstance(dataset, Source)
    converts = loader.collate_fn is backend.default_convert
    applies = {
        "persistent_workers": loader.num_workers > 0 and not loader.persistent_workers,
        "compile": would_gain_from_compile(config),
        "native_transforms": is_own
        and hasattr(dataset, "_transform_split")
        and bool(dataset._transform_split.rest),
        "collate": not (
            converts or type(loader.collate_fn) is PadCollator or backend.is_default(loader.collate_fn)
        ),
    }
    return [name for name, is_open in applies.items() if is_open]


def _nodes(group: Any) -> tuple[NodeStats, ...]:
    return () if type(group) is WorkerGroup else group.nodes()


def memory_of(group: Any, file: str, most: int | None = None) -> tuple[WorkerMemory, ...]:
    if type(group) is not WorkerGroup:
        return tuple(worker for node in _nodes(group) for worker in node.workers)
    found = []
    for pid in list(filter(None, group.pids()))[:most]:
        with suppress(OSError):
            lines = [line.split() for line in Path(f"/proc/{pid}/{file}").read_text().splitlines()]
            sizes = {words[0]: 1024 * int(words[1]) for words in lines if words[-1] == "kB"}
            found.append(
                WorkerMemory(pid, sizes.get("Rss:", sizes.get("VmRSS:", 0)), sizes.get("Private_Dirty:"))
            )
    return tuple(found)

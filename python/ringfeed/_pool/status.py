"""What `Pool.status` returns."""

from dataclasses import dataclass

from .._common.public import public


@public
@dataclass(frozen=True)
class WorkerStatus:
    """A worker's count of `jobs`, and the `median` and `p95` of its last 256, in seconds. They start at 0."""

    jobs: int
    median: float
    p95: float


@public
@dataclass(frozen=True)
class NodeStatus:
    """A node of a cluster, with the `median` and `p95` of its last 256 jobs. A lost one has no `workers`."""

    name: str
    workers: int
    in_flight: int
    jobs: int
    median: float
    p95: float


@public
@dataclass(frozen=True)
class PoolStatus:
    """What `Pool.status()` returns. It prints as one line.

    Attributes:
        submitted: The number of jobs so far.
        done: The jobs that have ended or were cancelled.
        in_flight: The jobs that are in workers' hands.
        retries: How often a job was started again after its worker had died.
        backups: How often a slow job was started a second time.
        workers: Each worker's count of `jobs`, and the `median` and `p95` of its last 256, in seconds.
        nodes: Under `engine="ray"`, the same for each node, with its `name`, its number of `workers` and its
            jobs `in_flight`.

    Example:
        >>> with ringfeed.Pool(1) as pool:
        ...     results = list(pool.map(abs, range(3)))
        >>> pool.status().submitted, pool.status().done
        (3, 3)
    """

    submitted: int
    done: int
    in_flight: int
    retries: int
    backups: int
    workers: tuple[WorkerStatus, ...]
    nodes: tuple[NodeStatus, ...] = ()

    def __str__(self) -> str:
        parts: dict[str, NodeStatus | WorkerStatus] = {f"node {node.name}": node for node in self.nodes} or {
            f"worker-{index}": worker for index, worker in enumerate(self.workers)
        }
        return f"{self.done} of {self.submitted} done, {self.in_flight} in flight" + "".join(
            f"; {name} median {part.median:.3g} s, p95 {part.p95:.3g} s"
            for name, part in parts.items()
            if part.jobs
        )

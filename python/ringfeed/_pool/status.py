"""What `Pool.status` returns."""

from dataclasses import dataclass

from .._common.public import public


@public
@dataclass(frozen=True)
class WorkerStatus:
    """The seconds are of its last 256 jobs, and 0 before its first."""

    jobs: int
    median: float
    p95: float


@public
@dataclass(frozen=True)
class PoolStatus:
    """A pool at one moment. It prints as one line."""

    submitted: int
    done: int
    in_flight: int
    retries: int
    backups: int
    workers: tuple[WorkerStatus, ...]

    def __str__(self) -> str:
        return f"{self.done} of {self.submitted} done, {self.in_flight} in flight" + "".join(
            f"; worker-{index} median {worker.median:.3g} s, p95 {worker.p95:.3g} s"
            for index, worker in enumerate(self.workers)
            if worker.jobs
        )

"""Runs the workers of a `DataLoader` or a `Pool` on the nodes of a Ray cluster."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

if not find_spec("ray"):
    raise ModuleNotFoundError('engine="ray" needs Ray: pip install "ringfeed[ray]"', name="ray")

from ._common.engine import RemoteEngine
from ._ray.reservations import Needs, fitting

__all__ = ["Engine"]


class Engine(RemoteEngine):
    """What each worker needs from Ray. `engine="ray"` stands for this with its defaults.

    The workers run on the cluster that the program has joined with `ray.init`.

    Args:
        num_cpus: The CPUs that Ray reserves for each worker. It may be a fraction.
        num_gpus: The GPUs for each worker, which finds them in `CUDA_VISIBLE_DEVICES`.
        memory: The bytes of memory for each worker.
        resources: Custom resources for each worker. One that only some nodes have keeps the workers there.
        runtime_env: Ray's runtime environment for the workers, on top of the program's own.

    Example:
        >>> engine = ringfeed.ray.Engine(num_cpus=2, resources={"decoder": 1})
        >>> len(ringfeed.DataLoader(range(4096), batch_size=256, num_workers=8, engine=engine))
        16
    """

    def __init__(
        self,
        *,
        num_cpus: float = 1,
        num_gpus: float = 0,
        memory: int = 0,
        resources: Mapping[str, float] | None = None,
        runtime_env: Mapping[str, Any] | None = None,
    ) -> None:
        named = {"CPU": num_cpus, "GPU": num_gpus, "memory": memory}
        if named.keys() & (resources or {}).keys():
            raise ValueError(
                "give CPU, GPU and memory as num_cpus, num_gpus and memory, and not in resources"
            )
        amounts = {**named, **(resources or {})}
        if not all(amount >= 0 for amount in amounts.values()) or not any(amounts.values()):
            raise ValueError(
                f"a worker needs more than 0 of some resource, and less of none, but got {amounts}"
            )
        self.num_cpus, self.num_gpus, self.memory = num_cpus, num_gpus, memory
        self.resources, self.runtime_env = dict(resources or {}), dict(runtime_env or {})

    def __repr__(self) -> str:
        # A runtime environment often holds credentials.
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if value and name != "runtime_env")
        return f"ringfeed.ray.Engine({', '.join(shown)})"

    def _needs(self) -> Needs:
        amounts = {"CPU": self.num_cpus, "GPU": self.num_gpus, "memory": self.memory, **self.resources}
        return Needs({name: float(amount) for name, amount in amounts.items() if amount}, self.runtime_env)

    def _fitting(self) -> int:
        return fitting(self._needs())

    def _group(
        self, launch: Any, tracker: Any, window: tuple[int, int], timeout: float, method: str | None
    ) -> Any:
        from ._ray.loader_group import RayGroup

        return RayGroup(self._needs(), launch, tracker, window, timeout, method)

    def _scheduler(self, options: Any) -> Any:
        from ._ray.pool_scheduler import RayScheduler

        return RayScheduler(self._needs(), options)

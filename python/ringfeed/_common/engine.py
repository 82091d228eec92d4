"""The `engine` argument of the loader and the pool, which says where their workers run."""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import Any, Literal


class RemoteEngine(ABC):
    """Runs workers on other machines. What it makes has the methods of the local class that it stands for."""

    @abstractmethod
    def _fitting(self) -> int:
        """The number of workers that the machines have room for."""

    @abstractmethod
    def _group(
        self, launch: Any, tracker: Any, window: tuple[int, int], timeout: float, method: str | None
    ) -> Any:
        """What stands for a loader's `WorkerGroup`. `window` is at first and at most."""

    @abstractmethod
    def _scheduler(self, options: Any) -> Any:
        """What stands for a pool's `Scheduler`."""


EngineArgument = Literal["local", "ray"] | RemoteEngine


def remote_engine(argument: EngineArgument) -> RemoteEngine | None:
    """The engine that `argument` names, or None for this machine."""
    if isinstance(argument, RemoteEngine):
        return argument
    if argument not in ("local", "ray"):
        raise ValueError(f'engine should be "local", "ray" or a ringfeed.ray.Engine, but got {argument!r}')
    return import_module("ringfeed.ray").Engine() if argument == "ray" else None

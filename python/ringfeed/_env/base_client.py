"""What the trainer can ask of environments, however their workers hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._native import EnvClient
from .worker import Action, EnvReport

Flags = npt.NDArray[np.bool_]


class StepResult(NamedTuple):
    """What a step or a reset gave for all environments."""

    observations: Any
    rewards: npt.NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    faults: Flags | None
    reports: list[EnvReport]
    infos: dict[str, Any] | None = None
    """Gymnasium's infos, where they have taken the place of the reports."""


class BaseEnvironments(ABC):
    """All workers' environments. Each `start_` method begins a job, and a waiting method ends it."""

    native: EnvClient
    workers: int
    count: int
    """The environments, each of which has a row in a step's result."""
    members: int
    """The objects that a call reaches. One of them may stand for several environments."""
    close: Callable[[], Any]
    """Ends the workers at once."""

    @abstractmethod
    def settle(self) -> None:
        """Finishes a job that an interrupt has left, and drops its result."""

    @abstractmethod
    def start_reset(self, mask: list[bool], seeds: Sequence[int | None], options: list[Any] | None) -> None:
        """Starts a reset, and drops any job that is under way. Built-in environments get no `options`."""

    @abstractmethod
    def start_step(self, actions: npt.NDArray[Any] | list[Any]) -> None:
        """Starts a step. An array of numbers has a row for each environment, and travels as it is."""

    def plain_step(self) -> tuple[Any, Any, Any, Any, dict[str, Any]] | None:
        """A quicker `outcome` in Gymnasium's form, for a short step that has no infos. Otherwise None."""
        return None

    @abstractmethod
    def outcome(self, timeout: float | None = None) -> StepResult:
        """Waits for a step or a reset."""

    @abstractmethod
    def final(self, env: int) -> Any:
        """The last observation of an episode that the last step has ended and reset."""

    @abstractmethod
    def start_call(self, action: Action, arguments: dict[int, tuple[Any, ...]]) -> None:
        """Starts `action(member, *arguments)` for each member that has arguments."""

    @abstractmethod
    def results(self, timeout: float | None = None) -> dict[int, Any]:
        """Waits for a call, and returns each member's result."""

    def call(self, action: Action, *arguments: Any, envs: Iterable[int] | None = None) -> list[Any]:
        """Returns `action(member, *arguments)` for each member in `envs`, or for all."""
        chosen = [range(self.members)[env] for env in (range(self.members) if envs is None else envs)]
        self.start_call(action, dict.fromkeys(chosen, arguments))
        results = self.results()
        return [results[env] for env in chosen]

    @abstractmethod
    def set(self, action: Action, name: Any, values: dict[int, Any]) -> None:
        """Does `action(member, name, value)` now, and again whenever a member is rebuilt."""

    @abstractmethod
    def shut_down(self, timeout: float | None = None) -> None:
        """Closes the environments. Workers that are still busy after `timeout` seconds are killed.

        Without one, closing may take as long as it needs, but a job that is under way is not waited for.
        """

"""What `VectorEnv.concatenate` and `VectorEnv.multi_agent` return."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from . import misuse
from .agents import MASK, AgentRows
from .base_client import StepResult
from .client import worker_count
from .hosted_client import HostedEnvironments
from .vector_env import VectorEnv


class Concatenated(VectorEnv):
    """The environments of several vector environments, one after another."""

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], workers: int, mode: AutoresetMode | None, **options: Any
    ) -> None:
        hosted = HostedEnvironments(env_fns, workers, mode, joins_infos=True, **options)
        self.env_fns, self.num_workers = list(env_fns), hosted.workers
        self.autoreset_mode, self.observation_mode, self.shared_memory = hosted.mode, "same", True
        self._adopt(hosted, [hosted.description[:4]])


class MultiAgent(Concatenated):
    """Parallel environments, each with a row for every one of `possible_agents`."""

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], workers: int | None, mode: AutoresetMode, **options: Any
    ) -> None:
        if mode is AutoresetMode.DISABLED:
            raise ValueError("parallel environments reset themselves, in the next step or in the same")
        makers = [partial(AgentRows, maker, mode) for maker in env_fns]
        super().__init__(makers, worker_count(workers, len(makers), 1), mode, **options)
        agents = self._envs.call(attrgetter("possible_agents"))
        if any(list(own) != list(agents[0]) for own in agents):
            self.close()
            raise ValueError(f"the environments have different possible_agents: {agents}")
        self.possible_agents = list(agents[0])
        self._present = np.zeros(self.num_envs, np.bool_)

    def _seeds(self, seed: Any) -> list[int | None]:
        """The seeds are the environments'. Each one's rows get those that its seed stands for."""
        rows = range(len(self.possible_agents))
        return [
            None if own is None else own + row
            for own in misuse.checked_seeds(seed, self._envs.members)
            for row in rows
        ]

    def _start_reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> None:
        by_env = self._mask.reshape(self._envs.members, -1)
        if (by_env.any(1) != by_env.all(1)).any():
            raise ValueError("a reset_mask must choose all of an environment's agents, or none")
        super()._start_reset(seeds, options)

    def _reset_infos(self, outcome: StepResult) -> dict[str, Any]:
        infos = super()._reset_infos(outcome)
        return self._with_mask(infos, np.where(self._mask, infos[MASK], self._present))

    def _infos(self, outcome: StepResult) -> dict[str, Any]:
        if outcome.faults is not None:
            # An agent that had gone has no episode to cut off.
            gone = outcome.faults & ~self._present
            outcome.truncated[gone] = outcome.faults[gone] = False
        infos = super()._infos(outcome)
        return self._with_mask(infos, infos.get(MASK, np.zeros(self.num_envs, np.bool_)))

    def _with_mask(self, infos: dict[str, Any], present: Any) -> dict[str, Any]:
        self._present = present.astype(np.bool_)
        return infos | {MASK: self._present.copy(), f"_{MASK}": np.ones(self.num_envs, np.bool_)}

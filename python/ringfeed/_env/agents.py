"""A PettingZoo parallel environment as a vector environment, with a row for each agent that it may have."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from .hosted import whole
from .infos import batch_infos
from .spaces import MisfitError, batch_of, fit, to_reward

MASK = "agent_mask"
"""The info that says which agents the next step will move."""


class AgentRows:
    """Has as much of Gymnasium's vector interface as `Hosted` uses."""

    def __init__(self, make: Callable[[], Any], mode: AutoresetMode) -> None:
        self._env = env = make()
        if hasattr(env, "agent_iter") or not getattr(env, "possible_agents", None):
            raise MisfitError(
                f"the function must make a parallel environment with possible_agents, not {env!r}"
            )
        self._rows = {agent: row for row, agent in enumerate(env.possible_agents)}
        self.single_observation_space = _common_space(env.observation_space, self._rows, "observation")
        self.single_action_space = _common_space(env.action_space, self._rows, "action")
        self.num_envs, self.unwrapped, self.envs = len(self._rows), self, [whole(env)]
        self.metadata = {**getattr(env, "metadata", {}), "autoreset_mode": mode}
        self.render_mode, self._mode = getattr(env, "render_mode", None), mode
        self._actions = batch_space(self.single_action_space, self.num_envs)
        space = self.single_observation_space
        self._blank = next(iterate(batch_space(space, 1), create_empty_array(space, 1)))
        self._gone: set[Any] = set()
        """The agents that have left this episode. Some environments go on giving results for them."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        seen, infos = self._env.reset(seed=seed, options=options)
        self._gone.clear()
        return self._batch(seen), self._infos(self._by_row(infos))

    def step(self, actions: Any) -> tuple[Any, ...]:
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), np.bool_)
        if not self._env.agents:
            first, first_infos = self.reset()
            return first, rewards, terminated, truncated, first_infos
        each = list(iterate(self._actions, actions))
        acting = list(self._env.agents)
        results = self._env.step({agent: each[self._rows[agent]] for agent in acting})
        self._gone.difference_update(self._env.agents)
        seen, *parts, infos = (
            {agent: value for agent, value in part.items() if agent not in self._gone} for part in results
        )
        self._gone.update(set(acting).difference(self._env.agents))
        for column, part, convert in zip(
            (rewards, terminated, truncated), parts, (to_reward, bool, bool), strict=True
        ):
            for row, value in self._by_row(part).items():
                column[row] = convert(value)
        infos, finals = self._by_row(infos), {}
        if self._mode is AutoresetMode.SAME_STEP:
            last = self._by_row(seen)
            for row in np.flatnonzero(terminated | truncated).tolist():
                finals[row] = deepcopy(
                    {"final_obs": last.get(row, self._blank), "final_info": infos.get(row, {})}
                )
            if not self._env.agents:
                seen, infos = self._env.reset()
                self._gone.clear()
                infos = self._by_row(infos)
        return self._batch(seen), rewards, terminated, truncated, self._infos(infos, finals)

    def _by_row(self, values: dict[Any, Any]) -> dict[int, Any]:
        """Leaves out the entries that some environments add for no agent, such as "common"."""
        return {self._rows[agent]: value for agent, value in values.items() if agent in self._rows}

    def _batch(self, seen: dict[Any, Any]) -> Any:
        space = self.single_observation_space
        each = [fit(space, seen[agent]) if agent in seen else self._blank for agent in self._rows]
        return batch_of(space, each)

    def _infos(self, infos: dict[int, Any], finals: dict[int, Any] | None = None) -> dict[str, Any]:
        batch = batch_infos([*infos.items(), *(finals or {}).items()], self.num_envs)
        present = set(self._env.agents)
        return batch | {MASK: np.array([agent in present for agent in self._rows])}

    def close(self) -> None:
        self._env.close()


def _common_space(space_of: Callable[[Any], Any], agents: Any, kind: str) -> Any:
    first, *others = agents
    for agent in others:
        if space_of(agent) != space_of(first):
            raise MisfitError(
                f"the agents {first!r} and {agent!r} have the {kind} spaces {space_of(first)} and "
                f"{space_of(agent)}, and rows need the same; pad them, as SuperSuit's wrappers do"
            )
    return space_of(first)

"""Gymnasium's environments as `ringfeed rl` sees them: vectors in, and vectors out."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

try:
    import gymnasium
    from gymnasium import spaces
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "it is not built in, and Gymnasium is not installed; `pip install gymnasium`"
    ) from error


class Flat:
    def __init__(self, id: str, time_limit: int | None) -> None:
        self.env: Any = gymnasium.make(id, max_episode_steps=time_limit)
        self._space: Any = self.env.observation_space
        self._actions: Any = self.env.action_space
        self._is_box, self._is_discrete = (
            isinstance(self._space, spaces.Box),
            isinstance(self._actions, spaces.Discrete),
        )

    def _vector(self, observation: Any) -> npt.NDArray[np.float32]:
        return np.asarray(
            observation if self._is_box else spaces.flatten(self._space, observation), np.float32
        )

    def reset(self, seed: int | None) -> npt.NDArray[np.float32]:
        return self._vector(self.env.reset(seed=seed)[0])

    def step(self, numbers: list[float]) -> tuple[npt.NDArray[np.float32], float, bool, bool]:
        if self._is_discrete:
            action = int(numbers[0]) + int(self._actions.start)
        else:
            action = np.array(numbers, self._actions.dtype).reshape(self._actions.shape)  # type: ignore[assignment]
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return self._vector(observation), reward, bool(terminated), bool(truncated)

    def close(self) -> None:
        self.env.close()
        sys.stdout.flush()


def find(
    id: str, time_limit: int | None
) -> tuple[int, int | None, list[tuple[float, float]], float | None, Callable[[], Flat]]:
    """The observation's size, the number of actions or their bounds, the solved return, and a maker."""
    make = partial(Flat, id, time_limit)
    env = (probe := make()).env
    observations, actions, threshold = env.observation_space, env.action_space, env.spec.reward_threshold
    probe.close()
    if not observations.is_np_flattenable or len(observations.shape or ()) > 2:
        raise ValueError(f"its observations are no vectors, but {observations}")
    if isinstance(actions, spaces.Discrete):
        return spaces.flatdim(observations), int(actions.n), [], threshold, make
    if not isinstance(actions, spaces.Box):
        raise ValueError(f"its actions are neither Discrete nor a Box, but {actions}")
    bounds = list(zip(actions.low.ravel().tolist(), actions.high.ravel().tolist(), strict=True))
    return spaces.flatdim(observations), None, bounds, threshold, make

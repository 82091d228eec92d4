"""Gymnasium's environments as `ringfeed rl` sees them: vectors in, and vectors out."""

import sys
from collections.abc import Callable
from functools import cache, partial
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

from .global_generators import GlobalGenerators, Origin
from .sharing import EnvParts, overlap, parts_of
from .spaces import fit, to_reward

_generators = cache(GlobalGenerators)
# What the open environments of this process are made of.
_open: dict[int, EnvParts] = {}


class FlatEnv:
    """One Gymnasium environment, with its observations and actions as flat vectors."""

    def __init__(self, id: str, time_limit: int | None, seed: int, index: int) -> None:
        self._index, self._generators = index, _generators()
        self._switch = self._generators.switch
        with self._generators.building(index, Origin.of_seed(seed)):
            self.env: Any = gymnasium.make(id, max_episode_steps=time_limit)
        parts = parts_of(self.env)
        if overlap([*_open.values(), parts]):
            raise ValueError(
                f"the entry point of {id} gives the same environment twice; make a new one in it"
            )
        _open[index] = parts
        self._space: Any = self.env.observation_space
        self._actions: Any = self.env.action_space
        self._is_box = isinstance(self._space, spaces.Box)
        self._is_discrete = isinstance(self._actions, spaces.Discrete)
        self._first_action = int(getattr(self._actions, "start", 0))

    def _vector(self, observation: Any) -> npt.NDArray[np.float32]:
        if not self._is_box:
            # Flattening casts each part to the type of its space.
            observation = spaces.flatten(self._space, fit(self._space, observation))
        return np.asarray(observation, np.float32)

    def _box_action(self, numbers: list[float]) -> npt.NDArray[Any]:
        space = self._actions
        if space.dtype == np.float32:
            return np.array(numbers, np.float32).reshape(space.shape)
        # The numbers were clipped to the bounds as float32 has them.
        action = np.reshape(numbers if space.dtype.kind == "f" else np.rint(numbers), space.shape)
        return np.asarray(np.clip(action, space.low, space.high), space.dtype)

    def reset(self, seed: int | None) -> npt.NDArray[np.float32]:
        self._switch(self._index)
        if seed is not None:
            self._generators.seed(self._index, seed)
        observation, _ = self.env.reset(seed=seed)
        self._generators.notice_torch()
        return self._vector(observation)

    def step(self, numbers: list[float]) -> tuple[npt.NDArray[np.float32], float, bool, bool]:
        self._switch(self._index)
        action = int(numbers[0]) + self._first_action if self._is_discrete else self._box_action(numbers)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        if type(reward) is not float:
            reward = _one_number(reward)
        vector = np.asarray(observation, np.float32) if self._is_box else self._vector(observation)
        return vector, reward, terminated, truncated

    def close(self) -> None:
        del _open[self._index]
        self._switch(self._index)
        self.env.close()
        sys.stdout.flush()


def _one_number(reward: Any) -> float:
    number = to_reward(reward)
    if not isinstance(number, float):
        raise ValueError(
            f"its reward has shape {number.shape}; make it one number, as with `TransformReward`"
        )
    return number


def find(
    id: str, time_limit: int | None, seed: int
) -> tuple[int, int | None, list[tuple[float, float]], float | None, Callable[[int], FlatEnv]]:
    """The observation's size, the number of actions or their bounds, the solved return, and a maker.

    The maker takes an environment's index.
    """
    make = partial(FlatEnv, id, time_limit, seed)
    env = (probe := make(0)).env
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

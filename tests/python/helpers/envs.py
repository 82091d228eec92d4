"""What the tests of vector environments compare with, and how."""

import copy
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from stable_baselines3.common.vec_env import SubprocVecEnv

FORKED = partial(SubprocVecEnv, start_method="fork")

BOX = spaces.Box(-1, 1, (2, 3))
SPACES = {
    "box": BOX,
    "discrete": spaces.Discrete(5, start=-2),
    "multi": spaces.Tuple([spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiBinary(3)]),
    "dict": spaces.Dict(
        a=spaces.Box(0, 255, (3,), np.uint8), b=spaces.Tuple([spaces.Discrete(3), spaces.Dict(c=BOX)])
    ),
    "text": spaces.Dict(words=spaces.Text(9), box=BOX),
    "sequence": spaces.Sequence(BOX),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "one of": spaces.OneOf([BOX, spaces.Discrete(2)]),
}


class Random(gymnasium.Env):
    """Everything that it returns depends on its seed and on every action."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"

    def __init__(self, space=BOX, trouble=None):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.trouble, self.bonus, self.steps, self.info = trouble or (lambda _: None), 0, 0, {}
        self.trouble("build")

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.info.clear()
        if self.np_random.random() < 0.5:
            self.info.update(steps=self.steps, nested={"array": self.np_random.random(2), "text": "a"})
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.trouble("reset")
        self.steps = (options or {}).get("steps", 0)
        return self.observe(), self.info

    def step(self, action):
        self.steps += 1
        self.trouble(self.steps)
        reward = self.bonus + sum(repr(action).encode())
        return self.observe(), reward, *(self.np_random.random(2) < 0.15).tolist(), self.info

    def render(self):
        return f"{self.steps} steps"

    def scaled(self, factor, *, offset=0):
        return self.bonus * factor + offset


def assert_equivalent(mine, theirs):
    if isinstance(theirs, dict):
        assert mine.keys() == theirs.keys()
        mine, theirs = [mine[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list | tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        for pair in zip(mine, theirs, strict=True):
            assert_equivalent(*pair)
    else:
        assert data_equivalence(mine, theirs, exact=True), (mine, theirs)


def info_of(infos, row):
    """One environment's info."""
    own = {key: column for key, column in infos.items() if f"_{key}" in infos and infos[f"_{key}"][row]}
    return {
        key: info_of(column, row) if isinstance(column, dict) else column[row] for key, column in own.items()
    }


def row_of(envs, result, row):
    """One environment's part of a step's result."""
    seen, rewards, terminated, truncated, infos = result
    observation = list(iterate(envs.observation_space, seen))[row]
    return observation, rewards[row], terminated[row], truncated[row], info_of(infos, row)


def trajectory(envs, steps=30):
    envs.action_space.seed(0)
    seen = [envs.reset(seed=5, options={"steps": 7})]
    for step in range(steps):
        seen.append(envs.step(envs.action_space.sample()))
        ended = seen[-1][2] | seen[-1][3]
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            seen.append(envs.reset(options={"reset_mask": ended}))
        if step == 10 and envs is envs.unwrapped:
            mask = np.arange(envs.num_envs) % 2 == 0
            seen.append(envs.reset(seed=[9, *[None] * (envs.num_envs - 1)], options={"reset_mask": mask}))
    envs.close()
    return seen

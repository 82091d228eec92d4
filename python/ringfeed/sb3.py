"""Stable-Baselines3's `SubprocVecEnv`, on ringfeed's environment workers."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from ._env import client
from ._env.base_client import BaseEnvironments
from ._env.hosted_client import HostedEnvironments
from ._env.spaces import Codec

__all__ = ["VecEnv"]


def _get(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name)


def _has(env: Any, name: str) -> bool:
    return bool(env.has_wrapper_attr(name))


class VecEnv(vec_env.VecEnv):
    """Takes the place of Stable-Baselines3's `SubprocVecEnv`, with several environments to each worker.

    After a restart, an environment's info has `fault`, `TimeLimit.truncated` and `terminal_observation`.

    Args:
        env_fns: A function for each environment, which makes it.
        start_method: "fork", "spawn" or "forkserver".
        num_workers: The number of processes. The default is this rank's share of the cores. If the functions
            share something that cannot be copied, each environment gets a process of its own.
        restart: Whether to rebuild an environment that raises, crashes or hangs, in place of raising. Its
            episode then ends with a truncation, as do those of any others in a worker that died.
        timeout: The seconds that one environment may take to be built, reset, stepped or called.

    Example:
        >>> from stable_baselines3.common.env_util import make_vec_env
        >>> envs = make_vec_env("CartPole-v1", 2, vec_env_cls=ringfeed.sb3.VecEnv)
        >>> envs.reset().shape
        (2, 4)
        >>> envs.close()
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        restart: bool = False,
        timeout: float | None = None,
    ) -> None:
        workers = client.worker_count(num_workers, len(env_fns), 1)
        envs = client.Environments.start(
            env_fns, workers, "SameStep", method=start_method, restart=restart, timeout=timeout
        )
        try:
            observation_space, action_space, *_ = envs.call(client.describe)[0]
            envs.observe(Codec(observation_space, is_shared=True, converts=False))
            self._adopt(envs, observation_space, action_space)
        except BaseException:
            envs.close()
            raise

    @classmethod
    def concatenate(
        cls,
        env_fns: Sequence[Callable[[], Any]],
        start_method: str | None = None,
        *,
        restart: bool = False,
        timeout: float | None = None,
    ) -> Self:
        """Runs a whole vector environment in each worker, and presents all their environments as one.

        Args:
            env_fns: A function for each worker, which makes anything with Gymnasium's vector interface.
                It has to reset in the same step, or take a `reset_mask`.
            start_method, restart, timeout: As for `VecEnv`, but for each vector environment as a whole.

        Example:
            >>> import gymnasium
            >>> envs = ringfeed.sb3.VecEnv.concatenate([lambda: gymnasium.make_vec("Pendulum-v1", 4)] * 2)
            >>> envs.reset().shape
            (8, 3)
            >>> envs.close()
        """
        workers, mode = client.worker_count(len(env_fns), len(env_fns), 1), AutoresetMode.SAME_STEP
        hosted = HostedEnvironments(
            env_fns, workers, mode, joins_infos=False, method=start_method, restart=restart, timeout=timeout
        )
        envs = cls.__new__(cls)
        try:
            envs._adopt(hosted, *hosted.description[:2])
        except BaseException:
            hosted.close()
            raise
        return envs

    def _adopt(self, envs: BaseEnvironments, observation_space: Any, action_space: Any) -> None:
        self._envs, self.num_workers = envs, envs.workers
        self.waiting = self.closed = self._was_reset = False
        super().__init__(self._envs.count, observation_space, action_space)

    def reset(self) -> Any:
        """Resets all environments, and returns their observations. Their infos go to `reset_infos`."""
        self._envs.start_reset(
            [True] * self.num_envs, self._seeds, [options or None for options in self._options]
        )
        outcome = self._envs.outcome()
        self.reset_infos = [{} for _ in range(self.num_envs)]
        for report in outcome.reports:
            self.reset_infos[report.env] = report.value
        self._reset_seeds()
        self._reset_options()
        self.waiting, self._was_reset = False, True
        return outcome.observations

    def step_async(self, actions: Any) -> None:
        """Starts a step with `actions`, one for each environment."""
        if not self._was_reset:
            raise gymnasium.error.ResetNeeded("the environments must be reset before a step")
        if len(actions) != self.num_envs:
            raise ValueError(f"{self.num_envs} environments need as many actions, but got {len(actions)}")
        self._envs.settle()
        is_raw = type(actions) is np.ndarray and actions.dtype.kind in "biuf"
        self._envs.start_step(actions if is_raw else list(actions))
        self.waiting = True

    def step_wait(self) -> Any:
        """Waits for the step, and returns the observations, rewards, dones and infos."""
        if not self.waiting or self._envs.native.is_idle():
            problem = "`step_wait` needs `step_async` first, with no other call in between"
            raise gymnasium.error.NoAsyncCallError(problem, "step")
        observations, rewards, terminated, truncated, faults, reports, _ = self._envs.outcome()
        self.waiting, dones = False, terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for env in np.flatnonzero(dones).tolist():
            self.reset_infos[env] = {}
        for report in reports:
            (self.reset_infos if report.is_reset else infos)[report.env] = report.value
        for info, is_cut in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = is_cut
        for env in np.flatnonzero(dones).tolist():
            infos[env]["terminal_observation"] = self._envs.final(env)
            if faults is not None and faults[env]:
                infos[env]["fault"] = True
        return observations, rewards, dones, infos

    def close(self) -> None:
        """Closes the environments, and ends the workers."""
        self._envs.shut_down()
        self.closed = True

    def get_images(self) -> Sequence[Any]:
        """Each environment's frame. Their render mode must be "rgb_array"."""
        if self.render_mode != "rgb_array":
            warnings.warn(f"images need the render mode 'rgb_array', not {self.render_mode!r}", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has the attribute `attr_name`."""
        return all(self._envs.call(_has, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Reads the attribute `attr_name` in the environments at `indices`, or in all."""
        return self._envs.call(_get, attr_name, envs=self._get_indices(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets `attr_name` to `value` in the environments at `indices`, or in all.

        An environment that is rebuilt gets the value again.
        """
        envs = [range(self.num_envs)[env] for env in self._get_indices(indices)]
        self._envs.set(setattr, attr_name, dict.fromkeys(envs, value))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls a method in the environments at `indices`, or in all. Returns their results.

        The method `method_name` is given `method_args` and `method_kwargs`.
        """
        call = client.get_or_call
        return self._envs.call(call, method_name, method_args, method_kwargs, envs=self._get_indices(indices))

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        """Whether each of the environments at `indices`, or of all, is inside a `wrapper_class`."""
        return self._envs.call(is_wrapped, wrapper_class, envs=self._get_indices(indices))

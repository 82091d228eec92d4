"""`VectorEnv`, and the ways to make one."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from .._common.public import public
from . import misuse
from .client import Environments, describe, worker_count
from .first_ready import FirstReady
from .spaces import Codec
from .vector_interface import VectorInterface


@public
class VectorEnv(VectorInterface):
    """Gymnasium's `AsyncVectorEnv`, with several environments to each worker process.

    The arguments up to `max_concurrency` are Gymnasium's. After a restart, `infos["fault"]` says which
    episodes it has cut off.

    Args:
        env_fns: A function for each environment, which makes it.
        shared_memory: Whether observations of a fixed size travel in shared memory. Others are pickled.
        copy, daemon: Have no effect. Results are always copies, and environments may start processes.
        context: "fork", "spawn" or "forkserver".
        worker: Must be None.
        observation_mode: "same", "different", or a pair of the batched and the single observation space.
        autoreset_mode: When an episode that has ended is reset, as a `gymnasium.vector.AutoresetMode`.
        max_concurrency: A limit on the number of workers.
        num_workers: The number of processes. The default is this rank's share of the cores. If the functions
            share something that cannot be copied, each environment gets a process of its own.
        restart: Whether to rebuild an environment that raises, crashes or hangs, in place of raising. Its
            episode then ends with a truncation, as do those of any others in a worker that died.
        timeout: The seconds that one environment may take to be built, reset, stepped or called.
        batch_size: With this, `recv` returns so many environments as soon as they are ready, and `send` gives
            them their actions. `reset` and `step` then do the same, as in EnvPool.

    Example:
        >>> import gymnasium
        >>> envs = ringfeed.VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4, num_workers=2)
        >>> observations, infos = envs.reset(seed=0)
        >>> observations, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
        >>> observations.shape, rewards
        ((4, 4), array([1., 1., 1., 1.]))
        >>> envs.close()
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        restart: bool = False,
        timeout: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        misuse.check_arguments(worker, max_concurrency, observation_mode)
        self.env_fns, self.shared_memory, self.copy = list(env_fns), shared_memory, copy
        self.context, self.daemon, self.observation_mode = context, daemon, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        workers = worker_count(num_workers, min(len(self.env_fns), max_concurrency or len(self.env_fns)), 1)
        self.batch_size = misuse.checked_batch_size(batch_size, len(self.env_fns))
        envs = (FirstReady if batch_size else Environments).start(
            self.env_fns, workers, self.autoreset_mode.value, method=context, restart=restart, timeout=timeout
        )
        self.num_workers = envs.workers
        try:
            self._adopt(envs, envs.call(describe))
            envs.observe(Codec(self.single_observation_space, is_shared=shared_memory, converts=True))
        except BaseException:
            envs.close()
            raise

    @staticmethod
    def native(
        id: str,
        num_envs: int,
        *,
        num_workers: int = 0,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        restart: bool = False,
        batch_size: int | None = None,
    ) -> "VectorEnv":
        """Makes environments that are written in Rust. They do not render, and take no reset options.

        Args:
            id: "CartPole-v1", "Acrobot-v1", "MountainCar-v0" or "Pendulum-v1".
            num_envs: The number of environments.
            num_workers: The number of processes. With 0 they run in this one, since a step takes less time
                than waking a worker.
            autoreset_mode, restart, batch_size: As for `VectorEnv`.
            max_episode_steps: The steps after which an episode is truncated. The default is Gymnasium's.

        Example:
            >>> envs = ringfeed.VectorEnv.native("CartPole-v1", 1024)
            >>> envs.reset(seed=0)[0].shape
            (1024, 4)
            >>> envs.close()
        """
        from .built_in import BuiltIn

        return BuiltIn(
            id, num_envs, num_workers, AutoresetMode(autoreset_mode), max_episode_steps, restart, batch_size
        )

    @staticmethod
    def concatenate(
        env_fns: Sequence[Callable[[], Any]],
        *,
        autoreset_mode: str | AutoresetMode | None = None,
        context: str | None = None,
        restart: bool = False,
        timeout: float | None = None,
    ) -> "VectorEnv":
        """Runs a whole vector environment in each worker, and presents all their environments as one.

        Args:
            env_fns: A function for each worker, which makes anything with Gymnasium's vector interface,
                such as ALE's `AtariVectorEnv` or one of EnvPool's.
            autoreset_mode: The default is their own. `SAME_STEP` works for any that can be reset in part.
            context, restart, timeout: As for `VectorEnv`, but for each vector environment as a whole.

        Example:
            >>> import gymnasium
            >>> envs = ringfeed.VectorEnv.concatenate([lambda: gymnasium.make_vec("CartPole-v1", 32)] * 2)
            >>> envs.reset(seed=0)[0].shape
            (64, 4)
            >>> envs.close()
        """
        from .concatenated import Concatenated

        mode = None if autoreset_mode is None else AutoresetMode(autoreset_mode)
        workers = worker_count(len(env_fns), len(env_fns), 1)
        return Concatenated(env_fns, workers, mode, method=context, restart=restart, timeout=timeout)

    @staticmethod
    def multi_agent(
        env_fns: Sequence[Callable[[], Any]],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        context: str | None = None,
        num_workers: int | None = None,
        restart: bool = False,
        timeout: float | None = None,
    ) -> "VectorEnv":
        """Runs PettingZoo's parallel environments, with a row for each of each one's `possible_agents`.

        `infos["agent_mask"]` says which agents the next step will move. The others' actions are ignored.

        Args:
            env_fns: A function for each environment, which makes it. All agents need the same spaces.
            autoreset_mode: When an environment whose agents have all gone is reset. It cannot be disabled.
            context, num_workers, restart, timeout: As for `VectorEnv`.
        """
        from .concatenated import MultiAgent

        mode = AutoresetMode(autoreset_mode)
        return MultiAgent(env_fns, num_workers, mode, method=context, restart=restart, timeout=timeout)

    @staticmethod
    def env_spec(id: str | EnvSpec, wrappers: Sequence[Callable[[Any], Any]] = (), **options: Any) -> EnvSpec:
        """The spec from which `gymnasium.make_vec` makes a `VectorEnv`.

        Args:
            id: A registered environment, or its spec.
            wrappers: What each single environment is wrapped in, from the inside out.
            **options: The arguments of `VectorEnv`.

        Example:
            >>> import gymnasium
            >>> spec = ringfeed.VectorEnv.env_spec("CartPole-v1", restart=True)
            >>> envs = gymnasium.make_vec(spec, num_envs=4)
            >>> isinstance(envs, ringfeed.VectorEnv)
            True
            >>> envs.close()
        """
        from .registration import vector_spec

        return vector_spec(id, wrappers, options)

"""`VectorEnv`: Gymnasium's vector interface to the environment workers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space, iterate

from .._common.public import public
from .client import Environments, StepResult, describe, get_or_call, worker_count
from .infos import batch_infos
from .spaces import ARRAY_SPACES, Codec
from .worker import EnvReport

T = TypeVar("T")


def _set_wrapper_attr(env: Any, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


@public
class VectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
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
    ) -> None:
        if worker is not None:
            raise ValueError("a custom `worker` speaks AsyncVectorEnv's pipes, which ringfeed does not have")
        if max_concurrency is not None and max_concurrency < 1:
            raise ValueError(f"max_concurrency must be positive or None, but got {max_concurrency}")
        if not isinstance(observation_mode, tuple) and observation_mode not in ("same", "different"):
            raise ValueError(
                f"observation_mode must be 'same', 'different' or two spaces, but got {observation_mode}"
            )
        self.env_fns, self.shared_memory, self.copy = list(env_fns), shared_memory, copy
        self.context, self.daemon, self.observation_mode = context, daemon, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        workers = worker_count(num_workers, min(len(self.env_fns), max_concurrency or len(self.env_fns)), 1)
        envs = Environments.start(
            self.env_fns, workers, self.autoreset_mode.value, method=context, restart=restart, timeout=timeout
        )
        self.num_workers = envs.workers
        try:
            self._adopt(envs, envs.call(describe))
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
    ) -> "VectorEnv":
        """Makes environments that are written in Rust. They do not render, and take no reset options.

        Args:
            id: "CartPole-v1", "Acrobot-v1", "MountainCar-v0" or "Pendulum-v1".
            num_envs: The number of environments.
            num_workers: The number of processes. With 0 they run in this one, since a step takes less time
                than waking a worker.
            autoreset_mode, restart: As for `VectorEnv`.
            max_episode_steps: The steps after which an episode is truncated. The default is Gymnasium's.

        Example:
            >>> envs = ringfeed.VectorEnv.native("CartPole-v1", 1024)
            >>> envs.reset(seed=0)[0].shape
            (1024, 4)
            >>> envs.close()
        """
        from .built_in import BuiltIn

        return BuiltIn(id, num_envs, num_workers, AutoresetMode(autoreset_mode), max_episode_steps, restart)

    def _adopt(self, envs: Environments, descriptions: list[tuple[Any, ...]]) -> None:
        """Takes the spaces from `descriptions`, which has an entry for each environment, or one for all."""
        observation_spaces, action_spaces, (metadata, *_), (self.render_mode, *_) = zip(
            *descriptions, strict=True
        )
        self._envs, self.num_envs, mode = envs, envs.count, self.observation_mode
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = observation_spaces[0], action_spaces[0]
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        if isinstance(mode, tuple):
            self.observation_space, self.single_observation_space = mode
        elif mode == "same":
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        else:
            self.observation_space = batch_differing_spaces(observation_spaces)
        single = self.single_observation_space
        for env, (observations, actions) in enumerate(zip(observation_spaces, action_spaces, strict=True)):
            if not (
                observations == single if mode == "same" else is_space_dtype_shape_equiv(observations, single)
            ):
                raise RuntimeError(
                    f"environment {env} has the observation space {observations}, not {single}"
                )
            if actions != self.single_action_space:
                raise RuntimeError(
                    f"environment {env} has the action space {actions}, not {self.single_action_space}"
                )
        envs.observe(Codec(single, is_shared=self.shared_memory, converts=True))
        self._takes_arrays = isinstance(self.action_space, ARRAY_SPACES)
        self._pending: str | None = None
        self._needs_reset = np.ones(self.num_envs, np.bool_)
        self._may_step = False

    @property
    def restarts(self) -> int:
        """How many workers have been replaced."""
        return self._envs.native.restarts()

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each environment's generator."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    def _begin(self, call: str) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"cannot {call}, because the environments are closed")
        if self._pending and call != "reset":
            remedy = f"finish it with `{self._pending}_wait`, or reset"
            raise AlreadyPendingCallError(
                f"cannot {call} while a {self._pending} is pending; {remedy}", self._pending
            )

    def _end(self, call: str, wait: Callable[[float | None], T], timeout: float | None) -> T:
        if self._pending != call:
            raise NoAsyncCallError(f"`{call}_wait` needs `{call}_async` first", call)
        try:
            return wait(timeout)
        finally:
            # After an interrupt or a timeout, it can be waited for again.
            self._pending = None if self._envs.native.is_idle() else call

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the environments, and returns their observations and infos.

        Args:
            seed: A list with a seed or None for each environment, or a number to which each adds its index.
            options: Goes to each environment. Booleans under "reset_mask" choose which are reset.
        """
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(
        self, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Starts a `reset` with `seed` and `options`, and drops any job that is under way."""
        self._begin("reset")
        count = self.num_envs
        if isinstance(seed, int | np.integer):
            seed = list(range(seed, seed + count))
        seeds = [None] * count if seed is None else list(seed)
        if len(seeds) != count or any(seed is not None and not 0 <= seed < 2**64 for seed in seeds):
            raise ValueError(f"seed must be a number from 0 to 2**64, or a list of {count}, but got {seed}")
        self._mask = np.ones(count, np.bool_)
        if options and "reset_mask" in options:
            options = dict(options)
            self._mask = _checked_mask(options.pop("reset_mask"), count)
        self._start_reset(seeds, options)
        # A step or a reset that is dropped has moved environments on, and the caller has not seen how.
        self._needs_reset |= self._mask | (self._pending == "step")
        self._pending, self._may_step = "reset", False

    def _start_reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> None:
        self._envs.start_reset(self._mask.tolist(), seeds, [options] * self.num_envs)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Waits for `reset_async`, and returns what `reset` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`, and may be called again.
        """
        outcome = self._end("reset", self._envs.outcome, timeout)
        self._needs_reset &= ~self._mask
        self._may_step = not self._needs_reset.any()
        return outcome.observations, self._batched(outcome.reports)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps each environment with its part of `actions`.

        Returns:
            The observations, rewards, terminations, truncations and infos, which are the caller's to keep.

        Raises:
            gymnasium.error.ResetNeeded: An environment has to be reset first.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Starts a `step` with `actions`."""
        self._begin("step")
        if not self._may_step:
            raise ResetNeeded(
                f"environments {np.flatnonzero(self._needs_reset).tolist()} must be reset before a step"
            )
        self._envs.settle()
        self._start_step(actions)
        self._pending = "step"

    def _start_step(self, actions: Any) -> None:
        is_raw = (
            self._takes_arrays
            and type(actions) is np.ndarray
            and actions.dtype.kind in "biuf"
            and actions.size
        )
        actions = actions if is_raw else list(iterate(self.action_space, actions))
        if len(actions) != self.num_envs:
            raise ValueError(f"{self.num_envs} environments need as many actions, but got {len(actions)}")
        self._envs.start_step(actions)

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Waits for `step_async`, and returns what `step` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`, and may be called again.
        """
        try:
            outcome = self._end("step", self._envs.outcome, timeout)
        except NoAsyncCallError:
            raise
        except BaseException:
            if not self._pending:
                # Some environments have moved on, and the caller has not seen how.
                self._needs_reset, self._may_step = np.ones(self.num_envs, np.bool_), False
            raise
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._needs_reset = outcome.terminated | outcome.truncated
            self._may_step = not self._needs_reset.any()
        return *outcome[:4], self._infos(outcome)

    def _infos(self, outcome: StepResult) -> dict[str, Any]:
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            infos = batch_infos(self._with_finals(outcome), self.num_envs)
        else:
            infos = self._batched(outcome.reports) if outcome.reports else {}
        if outcome.faults is not None:
            infos["fault"], infos["_fault"] = outcome.faults, outcome.faults.copy()
        return infos

    def _batched(self, reports: list[EnvReport]) -> dict[str, Any]:
        return batch_infos(((report.env, report.value) for report in reports), self.num_envs)

    def _with_finals(self, outcome: StepResult) -> list[tuple[int, dict[str, Any]]]:
        finals = {
            env: {"final_obs": self._envs.final(env), "final_info": {}}
            for env in np.flatnonzero(outcome.terminated | outcome.truncated).tolist()
        }
        infos = list(finals.items())
        for report in outcome.reports:
            if report.env in finals and not report.is_reset:
                finals[report.env]["final_info"] = report.value
            else:
                infos.append((report.env, report.value))
        return infos

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls each environment's method `name` with `args` and `kwargs`, or reads that attribute."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Starts a `call` of `name` with `args` and `kwargs`."""
        self._begin("call")
        if name in ("reset", "step", "close"):
            raise ValueError(f"use `{name}` itself, and not `call`")
        self._envs.start_call(get_or_call, dict.fromkeys(range(self.num_envs), (name, args, kwargs)))
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Waits for `call_async`, and returns each environment's result.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`, and may be called again.
        """
        return tuple(self._end("call", self._envs.results, timeout).values())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each environment's attribute `name`. One that is callable is called, as in Gymnasium."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute in each environment, and again in one that is rebuilt.

        Args:
            name: The attribute.
            values: A list or a tuple with a value for each environment, or else one value for all.
        """
        self._begin("set_attr")
        self._envs.set(_set_wrapper_attr, name, dict(enumerate(self._one_each(values))))

    def _one_each(self, values: Any) -> Sequence[Any]:
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"{self.num_envs} environments need as many values, but got {len(values)}")
        return values  # type: ignore[no-any-return]

    def render(self) -> tuple[Any, ...]:
        """Each environment's frame."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        """Closes the environments and ends the workers. `close` calls it.

        Args:
            timeout: The seconds after which workers that are still busy are killed.
            terminate: Whether to kill them at once.
        """
        if hasattr(self, "_envs"):
            self._envs.shut_down(0 if terminate else timeout)


def _checked_mask(mask: Any, count: int) -> Any:
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError("options['reset_mask'] must be a NumPy array of booleans")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"options['reset_mask'] must have shape ({count},) and a true entry, but got {mask}")
    return mask.copy()

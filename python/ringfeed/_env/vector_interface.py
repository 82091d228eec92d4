"""Gymnasium's vector interface to the environment workers, with EnvPool's methods for first-ready steps."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.error import ClosedEnvironmentError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space, iterate

from . import misuse
from .base_client import BaseEnvironments, StepResult
from .client import get_or_call
from .first_ready import FirstReady
from .infos import batch_infos
from .spaces import ARRAY_SPACES
from .worker import EnvReport

T = TypeVar("T")


def _set_wrapper_attr(env: Any, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


class VectorInterface(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """The methods of `VectorEnv`. A subclass sets the attributes below, starts workers and calls `_adopt`."""

    autoreset_mode: AutoresetMode
    observation_mode: Any
    batch_size: int | None = None

    def _adopt(self, envs: BaseEnvironments, descriptions: list[tuple[Any, ...]]) -> None:
        """Takes the spaces from `descriptions`, which has an entry for each environment, or one for all."""
        observation_spaces, action_spaces, (metadata, *_), (self.render_mode, *_) = zip(
            *descriptions, strict=True
        )
        self._envs, self.num_envs, mode = envs, envs.count, self.observation_mode
        self._rows = self.batch_size or envs.count
        """The rows of a step's result."""
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = observation_spaces[0], action_spaces[0]
        if isinstance(mode, tuple):
            self.observation_space, self.single_observation_space = mode
        misuse.check_observation_spaces(
            observation_spaces, self.single_observation_space, may_differ=mode != "same"
        )
        misuse.check_action_spaces(action_spaces)
        self.action_space = batch_space(self.single_action_space, self._rows)
        if mode == "different" and not self.batch_size:
            self.observation_space = batch_differing_spaces(observation_spaces)
        elif not isinstance(mode, tuple):
            self.observation_space = batch_space(self.single_observation_space, self._rows)
        self._takes_arrays = isinstance(self.action_space, ARRAY_SPACES)
        self._may_be_plain = self.autoreset_mode is AutoresetMode.NEXT_STEP
        self._pending: str | None = None
        self._needs_reset = np.ones(self.num_envs, np.bool_)
        self._may_step = False
        self._was_awaited = False
        """Whether a wait for the pending job has begun."""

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

    def _check_open(self) -> None:
        if self.closed:
            raise misuse.closed(self)

    def _begin(self, method: str) -> None:
        self._check_open()
        if self._pending:
            raise misuse.already_pending(method, self._pending)

    def _end(self, call: str, wait: Callable[[float | None], T], timeout: float | None) -> T:
        self._check_open()
        if self._pending != call:
            raise misuse.not_pending(call)
        self._was_awaited = True
        try:
            result = wait(timeout)
        except BaseException as error:
            # After an interrupt or a timeout, it can be waited for again.
            self._pending = None if self._envs.native.is_idle() else call
            if type(error) is multiprocessing.TimeoutError and self._pending:
                error.args = (misuse.timed_out(f"{call}_wait", timeout),)
            raise
        self._pending, self._was_awaited = None, False
        return result

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the environments, and returns their observations and infos.

        Args:
            seed: A list with a seed or None for each environment, or a number to which each adds its index.
            options: Goes to each environment. Booleans under "reset_mask" choose which are reset.
        """
        self._reset(seed, options)
        if not self.batch_size:
            return self.reset_wait()
        observations, *_, infos = self.recv()
        return observations, infos

    def reset_async(
        self, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Starts a `reset` with `seed` and `options`. It drops a job whose wait has timed out."""
        self._check_lock_step()
        if not self._was_awaited:
            self._begin("reset_async")
        self._reset(seed, options)

    def _reset(self, seed: Any, options: dict[str, Any] | None) -> None:
        self._check_open()
        seeds = self._seeds(seed)
        self._mask, options = misuse.split_options(options, self.num_envs)
        if self.batch_size and not self._mask.all():
            # Only a reset of all drops a pending call, whose results would otherwise pass for infos.
            self._begin("reset")
        self._start_reset(seeds, options)
        # A step or a reset that is dropped has moved environments on, and the caller has not seen how.
        self._needs_reset |= self._mask | (self._pending == "step")
        self._pending, self._may_step, self._was_awaited = None if self.batch_size else "reset", False, False

    def _seeds(self, seed: Any) -> list[int | None]:
        return misuse.checked_seeds(seed, self.num_envs)

    def _start_reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> None:
        self._envs.start_reset(self._mask.tolist(), seeds, [options] * self.num_envs)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Waits for `reset_async`, and returns what `reset` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`, and may be called again.
        """
        outcome = self._end("reset", self._envs.outcome, timeout)
        self._needs_reset &= ~self._mask
        self._may_step = not self._needs_reset.any()
        return outcome.observations, self._reset_infos(outcome)

    def _reset_infos(self, outcome: StepResult) -> dict[str, Any]:
        return self._batched(outcome.reports)

    def step(self, actions: Any, env_ids: Any = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Steps each environment with its part of `actions`. With a `batch_size`, it is `send` and `recv`.

        Args:
            actions: A batch of actions.
            env_ids: As for `send`.

        Returns:
            The observations, rewards, terminations, truncations and infos, which are the caller's to keep.

        Raises:
            gymnasium.error.ResetNeeded: An environment has to be reset first.
        """
        if self.batch_size or env_ids is not None:
            self.send(actions, env_ids)
            return self.recv()
        self.step_async(actions)
        self._was_awaited = True
        if self._may_be_plain and (result := self._envs.plain_step()):
            self._pending, self._was_awaited = None, False
            return result
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Starts a `step` with `actions`."""
        self._begin("step_async")
        if not self._may_step:
            self._check_lock_step()
            raise ResetNeeded(
                f"environments {np.flatnonzero(self._needs_reset).tolist()} must be reset before a step"
            )
        self._envs.settle()
        self._envs.start_step(self._checked_actions(actions, self.num_envs))
        self._pending, self._was_awaited = "step", False

    def _checked_actions(self, actions: Any, count: int) -> Any:
        """An array of numbers with a row for each of `count` environments, or else a list of actions."""
        is_raw = (
            self._takes_arrays
            and type(actions) is np.ndarray
            and actions.dtype.kind in "biuf"
            and actions.size
        )
        if not is_raw:
            space = self.action_space if count == self._rows else batch_space(self.single_action_space, count)
            actions = list(iterate(space, actions))
        if len(actions) != count:
            raise ValueError(f"{count} environments need as many actions, but got {len(actions)}")
        return actions

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Waits for `step_async`, and returns what `step` does.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`, and may be called again.
        """
        try:
            outcome = self._end("step", self._envs.outcome, timeout)
        except (NoAsyncCallError, ClosedEnvironmentError):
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

    def _check_lock_step(self) -> None:
        if self.batch_size:
            raise ValueError("environments with a batch_size have `async_reset`, `send` and `recv` instead")

    def _first_ready(self, method: str) -> FirstReady:
        self._begin(method)
        if not isinstance(self._envs, FirstReady):
            raise ValueError(f"`{method}` needs environments that were made with a batch_size")
        return self._envs

    def async_reset(
        self, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Starts to reset environments that have a `batch_size`. `recv` returns their first observations.

        `seed` and `options` are those of `reset`. A "reset_mask" may choose only environments that have been
        received. Without one, whatever has not been received is dropped.
        """
        self._first_ready("async_reset")
        self._reset(seed, options)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Starts a step of some environments, and returns at once.

        Args:
            actions: A batch with an action for each.
            env_ids: Their numbers. The default is those that were received last.

        Raises:
            gymnasium.error.AlreadyPendingCallError: One of them has not been received since its last action.
        """
        envs = self._first_ready("send")
        chosen = envs.checked(envs.received if env_ids is None else env_ids)
        if len(chosen):
            envs.send(self._checked_actions(actions, len(chosen)), chosen)

    def recv(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Waits for the first `batch_size` environments to be ready, and returns what `step` does for them.

        `infos["env_id"]` has their numbers. After `timeout` seconds it raises `multiprocessing.TimeoutError`,
        and may be called again.
        """
        envs, resets_itself = self._first_ready("recv"), self.autoreset_mode is not AutoresetMode.DISABLED
        outcome = envs.receive(self._rows, timeout, resets_itself=resets_itself)
        infos = self._infos(outcome)
        infos["env_id"], infos["_env_id"] = envs.received.copy(), np.ones(self._rows, np.bool_)
        return *outcome[:4], infos

    def _infos(self, outcome: StepResult) -> dict[str, Any]:
        if outcome.infos is not None:
            return outcome.infos
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            infos = batch_infos(self._with_finals(outcome), self._rows)
        else:
            infos = self._batched(outcome.reports) if outcome.reports else {}
        if outcome.faults is not None:
            infos["fault"], infos["_fault"] = outcome.faults, outcome.faults.copy()
        return infos

    def _batched(self, reports: list[EnvReport]) -> dict[str, Any]:
        return batch_infos(((report.env, report.value) for report in reports), self._rows)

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
        self._begin("call_async")
        misuse.check_callable(name)
        self._envs.start_call(get_or_call, dict.fromkeys(range(self._envs.members), (name, args, kwargs)))
        self._pending, self._was_awaited = "call", False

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
        self._envs.set(_set_wrapper_attr, name, dict(enumerate(misuse.one_each(values, self._envs.members))))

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

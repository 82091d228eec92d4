"""What `VectorEnv` and `sb3.VecEnv` share: the trainer's side of the environment workers."""

import itertools
import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from multiprocessing import util
from time import monotonic
from typing import Any, Self

import numpy as np
import numpy.typing as npt
from gymnasium.vector.utils import CloudpickleWrapper

from .._common.bootstrap import start
from .._common.cores import cores
from .._common.failure import Failure
from .._common.pickling import NestedPickle
from .._common.start_method import start_method
from .._common.warning import warn
from .._native import EnvClient, WorkerGroup
from .base_client import BaseEnvironments, StepResult
from .env_fns import separate
from .global_generators import Origin
from .spaces import Codec
from .worker import CALL, Action, EnvConfig, EnvReport, Message, PythonEnvs, Settings, remember

_POOLS = itertools.count()


def worker_count(workers: int | None, envs: int, least: int) -> int:
    if envs < 1:
        raise ValueError("there must be at least one environment")
    if workers is not None and workers < least:
        raise ValueError(f"num_workers must be at least {least}, but got {workers}")
    return min(cores() if workers is None else workers, envs)


def _pack(**fields: Any) -> bytes:
    return pickle.dumps(NestedPickle(tuple(Message(**fields))))


PICKLED_STEP = _pack(has_pickled_actions=True)


def _close(envs: EnvClient, relay: Any) -> None:
    envs.close()
    if relay:
        relay.join(0)


class Environments(BaseEnvironments):
    """Single environments, several to each worker."""

    def __init__(self, envs: EnvClient, count: int, workers: int, relay: Any = None) -> None:
        self.native, self.count, self.members, self.workers = envs, count, count, workers
        # Unlike atexit's, this runs before multiprocessing waits for its children at exit.
        self.close = self._finalizer = util.Finalize(self, _close, (envs, relay), exitpriority=10)
        self._codec: Codec | None = None
        self._settings: Settings = {}
        self._layouts: dict[Any, bytes] = {}
        self._queued_reset: tuple[list[bool], list[int | None], bytes] | None = None
        # The observations that came pickled: each environment's latest, and the last step's final ones.
        self._latest: dict[int, Any] = {}
        self._finals: dict[int, Any] = {}
        self._reward_shape: tuple[int, ...] = ()
        self._set_up()

    @staticmethod
    def depth_for(count: int, workers: int) -> int:
        """The most jobs that a worker has at once."""
        return 1

    @classmethod
    def start(
        cls,
        makers: Sequence[Callable[[], Any]],
        workers: int,
        mode: str,
        *,
        method: str | None,
        restart: bool,
        timeout: float | None,
    ) -> Self:
        """Starts the workers. If only a fork can copy what the functions share, each gets its own worker."""
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds or None, but got {timeout}")
        for maker in makers:
            if not callable(maker):
                raise TypeError(
                    "env_fns needs a function for each environment, such as `lambda: gymnasium.make(id)`, "
                    f"but one of them is of type {type(maker).__name__}"
                )
        count, origin = len(makers), Origin.of_this_process(next(_POOLS))
        method = method or start_method()
        # Any other method pickles each function by itself.
        if method == "fork" and workers < count:
            separated = separate(makers)
            makers, workers = (separated, workers) if separated else (makers, count)
        config = EnvConfig([CloudpickleWrapper(maker) for maker in makers], origin, mode == "SameStep")
        depth = cls.depth_for(count, workers)
        group = WorkerGroup.environments(workers, depth, timeout or 0)
        relay = start(group, PythonEnvs, config, method)
        return cls(EnvClient(group, count, mode, restart, depth), count, workers, relay)

    def _set_up(self) -> None:
        self.native.set_up(pickle.dumps(NestedPickle((self._codec, self._settings))))

    def observe(self, codec: Codec) -> None:
        """Says what observations are, before the first reset."""
        self._codec = codec
        self.native.observe(codec.size)
        self._set_up()

    def settle(self) -> None:
        self._queued_reset = None
        if not self.native.is_idle():
            self.notes()

    def start_reset(self, mask: list[bool], seeds: Sequence[int | None], options: list[Any] | None) -> None:
        reset = self._reset_order(mask, seeds, options)
        if self.native.is_idle():
            self._queued_reset = None
            self.native.reset(*reset)
        else:
            self._queued_reset = reset

    def _reset_order(
        self, mask: list[bool], seeds: Sequence[int | None], options: list[Any] | None
    ) -> tuple[list[bool], list[int | None], bytes]:
        return mask, list(seeds), b"" if options is None else _pack(options=options, codec=self._codec)

    def start_step(self, actions: npt.NDArray[Any] | list[Any]) -> None:
        if isinstance(actions, list):
            return self.native.step(self._pickled_rows(actions), PICKLED_STEP)
        return self.native.step(actions, self._layout_of(actions))

    def _layout_of(self, actions: npt.NDArray[Any]) -> bytes:
        if (key := (actions.dtype, actions.shape[1:])) not in self._layouts:
            self._layouts[key] = _pack(layout=(actions.dtype.str, actions.shape[1:]))
        return self._layouts[key]

    def _pickled_rows(self, actions: list[Any]) -> npt.NDArray[np.uint8]:
        """Rows of equal length, over which each worker's own actions are spread as one padded pickle."""
        shares = [actions[start:end] for start, end in self.native.shares()]
        pickles = [(pickle.dumps(NestedPickle(share)), len(share)) for share in shares]
        row = max(-(-len(data) // envs) for data, envs in pickles)
        return np.frombuffer(b"".join(data.ljust(row * envs) for data, envs in pickles), np.uint8)

    def start_call(
        self, action: Action, arguments: dict[int, tuple[Any, ...]], is_setting: bool = False
    ) -> None:
        self.settle()
        mask = [env in arguments for env in range(self.count)]
        distinct = {id(own): own for own in arguments.values()}
        pickles = {key: pickle.dumps(NestedPickle(own)) for key, own in distinct.items()}
        pickled = {env: pickles[id(own)] for env, own in arguments.items()}
        self.native.call(mask, CALL + pickle.dumps(NestedPickle((action, pickled, is_setting))))

    def set(self, action: Action, name: Any, values: dict[int, Any]) -> None:
        # One value for all is sent once.
        pairs = {id(value): (name, value) for value in values.values()}
        self.start_call(action, {env: pairs[id(value)] for env, value in values.items()}, is_setting=True)
        self.results()
        remember(self._settings, action, name, deepcopy(values))
        self._set_up()

    def results(self, timeout: float | None = None) -> dict[int, Any]:
        return {report.env: report.value for report in self._reports(timeout)}

    def notes(
        self, timeout: float | None = None, count: int | None = None
    ) -> tuple[list[bytes], tuple[str, int | None] | None]:
        """Waits for the jobs, or until `count` environments are ready, and returns the workers' notes.

        Also returns the text and the environment of the first failure that no restart has dealt with.
        """
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            is_done, (notes, warnings, error) = self.native.wait(
                deadline and deadline - monotonic(), None if self._queued_reset else count
            )
            for warning in warnings:
                warn(warning)
            if is_done and self._queued_reset:
                reset, self._queued_reset = self._queued_reset, None
                self.native.reset(*reset)
            elif is_done:
                return notes, error
            elif deadline is not None and monotonic() >= deadline:
                raise multiprocessing.TimeoutError(f"the environments have not answered in {timeout} seconds")

    def _reports(self, timeout: float | None) -> list[EnvReport]:
        return self._reports_in(*self.notes(timeout))

    @staticmethod
    def _reports_in(notes: list[bytes], error: tuple[str, int | None] | None) -> list[EnvReport]:
        reports: list[EnvReport] = []
        failures: list[tuple[Failure, int | None]] = []
        for own_reports, own_failures in map(pickle.loads, notes):
            reports += [EnvReport(*pickle.loads(report)) for report in own_reports]
            failures += own_failures
        for failure, env in reversed(failures):
            # A restart has dealt with any other.
            if env is None or (error and env == error[1]):
                raise failure.exception()
        if error:
            raise RuntimeError(error[0])
        return sorted(reports, key=lambda report: report.env) if len(notes) > 1 else reports

    def plain_step(self) -> tuple[Any, Any, Any, Any, dict[str, Any]] | None:
        codec = self._codec
        if self._reward_shape or not (codec and codec.size):
            return None
        columns = self.native.plain_step(rows := codec.empty(self.count))
        return columns and (codec.batch(rows), columns[0], columns[1], columns[2], {})

    def outcome(self, timeout: float | None = None) -> StepResult:
        reports, codec = self._reports(timeout), self._codec
        assert codec
        rewards, terminated, truncated, faults = self.native.outcomes()
        if reports or self._latest or self._finals or self._reward_shape:
            self._keep_observations(reports, () if faults is None else np.flatnonzero(faults).tolist())
            rewards = self._with_vectors(rewards, reports)
        if not codec.size:
            batch = codec.stack([self._latest.get(env) for env in range(self.count)])
            return StepResult(batch, rewards, terminated, truncated, faults, reports)
        self.native.observations(rows := codec.empty(self.count))
        batch = self._with_latest(codec, rows) if self._latest else codec.batch(rows)
        return StepResult(batch, rewards, terminated, truncated, faults, reports)

    def _keep_observations(self, reports: list[EnvReport], faulted: Iterable[int]) -> None:
        assert self._codec
        self._finals = {env: self._latest[env] for env in faulted if env in self._latest}
        if self._codec.size:
            # Only SB3's come both ways, and there every job gives each environment a new one.
            self._latest = {}
        for report in reports:
            if report.has_observation:
                (self._finals if report.is_final else self._latest)[report.env] = report.observation

    def _with_latest(self, codec: Codec, rows: npt.NDArray[Any]) -> Any:
        latest, envs = self._latest, range(self.count)
        return codec.stack(
            [latest[env] if env in latest else codec.single(rows[env : env + 1]) for env in envs]
        )

    def _with_vectors(
        self, numbers: npt.NDArray[np.float64], reports: list[EnvReport]
    ) -> npt.NDArray[np.float64]:
        """The rewards. Once one has had several numbers, a single one, as of a reset, stands for all."""
        vectors = {report.env: report.reward for report in reports if report.reward is not None}
        self._reward_shape = next((vector.shape for vector in vectors.values()), self._reward_shape)
        if not self._reward_shape:
            return numbers
        return np.stack(
            [vectors.get(env, np.full(self._reward_shape, number)) for env, number in enumerate(numbers)]
        )

    def final(self, env: int) -> Any:
        assert self._codec
        if env in self._finals:
            return self._finals[env]
        self.native.last(env, rows := self._codec.empty(1))
        return self._codec.single(rows)

    def shut_down(self, timeout: float | None = None) -> None:
        self._queued_reset = None
        try:
            if self._finalizer.still_active():
                self._close_envs(timeout)
        except multiprocessing.TimeoutError:
            self.native.terminate()
        except RuntimeError as error:
            warn(f"while closing: {error}")
        finally:
            self.close()

    def _close_envs(self, timeout: float | None) -> None:
        if timeout is None:
            if self.native.is_idle():
                self.call(close_env)
            return
        deadline = monotonic() + timeout
        self.notes(timeout)
        # With no time left, the workers close their environments as they end.
        if monotonic() < deadline:
            self.start_call(close_env, dict.fromkeys(range(self.count), ()))
            self.results(deadline - monotonic())


def close_env(env: Any) -> None:
    env.close()
    # The worker would close it again as it ends.
    env.close = lambda: None


def get_or_call(env: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*arguments, **keywords) if callable(found) else found


def describe(env: Any) -> tuple[Any, ...]:
    return env.observation_space, env.action_space, env.metadata, env.render_mode

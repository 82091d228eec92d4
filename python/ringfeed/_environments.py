"""What `VectorEnv` and `sb3.VecEnv` share: the trainer's side of a pool of environments."""

import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from multiprocessing import util
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from gymnasium.vector.utils import CloudpickleWrapper, concatenate, create_empty_array

from ._failure import Failure
from ._herd import CALL, Action, Entry, Herd, Message, Settings
from ._life import start, warn
from ._native import Envs, Pool, cores
from ._pickling import Parted
from ._spaces import Codec

Flags = npt.NDArray[np.bool_]


class Outcome(NamedTuple):
    observations: Any
    rewards: npt.NDArray[np.float64]
    terminated: Flags
    truncated: Flags
    faults: Flags | None
    entries: list[Entry]


def worker_count(workers: int | None, envs: int, least: int) -> int:
    if envs < 1:
        raise ValueError("there must be at least one environment")
    if workers is not None and workers < least:
        raise ValueError(f"num_workers must be at least {least}, but got {workers}")
    return min(cores() if workers is None else workers, envs)


def _pack(**fields: Any) -> bytes:
    return pickle.dumps(Parted(tuple(Message(**fields))))


def _close(envs: Envs, relay: Any) -> None:
    envs.close()
    if relay:
        relay.join(0)


class Environments:
    """Each `start_` method begins a job, and one of the waiting methods ends it."""

    def __init__(self, envs: Envs, count: int, relay: Any = None) -> None:
        self.native, self.count = envs, count
        # Unlike atexit's, this runs before multiprocessing waits for its children at exit.
        self.close = util.Finalize(self, _close, (envs, relay), exitpriority=10)
        self._codec: Codec | None = None
        self._settings: Settings = {}
        self._layouts: dict[Any, bytes] = {}
        self._set_up()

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
    ) -> "Environments":
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds or None, but got {timeout}")
        pool = Pool("env", "environment", workers, workers, timeout or 0)
        relay = start(pool, Herd, [CloudpickleWrapper(maker) for maker in makers], method)
        return cls(Envs(pool, len(makers), mode, restart), len(makers), relay)

    def _set_up(self) -> None:
        self.native.set_up(pickle.dumps(Parted((self._codec, self._settings))))

    def observe(self, space: Any, is_shared: bool = True) -> None:
        """Says what observations are, before the first reset."""
        self._space, self._codec = space, Codec(space, is_shared)
        self._latest: list[Any] = [None] * self.count
        self._finals: dict[int, Any] = {}
        self.native.observe(self._codec.size)
        self._set_up()

    def settle(self) -> None:
        """Finishes a job that an interrupt has left, and drops its result."""
        while not self.native.is_idle():
            self.native.wait()

    def start_reset(self, mask: list[bool], seeds: Sequence[int | None], options: list[Any]) -> None:
        self.settle()
        self.native.reset(mask, list(seeds), _pack(options=options, codec=self._codec))

    def start_step(self, actions: npt.NDArray[Any] | list[Any]) -> None:
        """An array of numbers has a row for each environment, and travels as it is."""
        if isinstance(actions, list):
            return self.native.step(None, _pack(actions=actions))
        if (key := (actions.dtype, actions.shape)) not in self._layouts:
            self._layouts[key] = _pack(layout=(actions.dtype.str, actions.shape[1:]))
        return self.native.step(actions, self._layouts[key])

    def start_call(
        self, action: Action, arguments: dict[int, tuple[Any, ...]], is_setting: bool = False
    ) -> None:
        self.settle()
        mask = [env in arguments for env in range(self.count)]
        self.native.call(mask, CALL + pickle.dumps(Parted((action, arguments, is_setting))))

    def call(self, action: Action, *arguments: Any, envs: Iterable[int] | None = None) -> list[Any]:
        """Returns `action(env, *arguments)` for each of `envs`, or for all."""
        chosen = [range(self.count)[env] for env in (range(self.count) if envs is None else envs)]
        self.start_call(action, dict.fromkeys(chosen, arguments))
        results = self.results()
        return [results[env] for env in chosen]

    def set(self, action: Action, name: str, values: dict[int, Any]) -> None:
        """Does `action(env, name, value)` now, and again whenever an environment is rebuilt."""
        self.start_call(action, {env: (name, value) for env, value in values.items()}, is_setting=True)
        self.results()
        self._settings.setdefault((action, name), {}).update(deepcopy(values))
        self._set_up()

    def results(self, timeout: float | None = None) -> dict[int, Any]:
        return {entry.env: entry.value for entry in self._entries(timeout)}

    def notes(self, timeout: float | None = None) -> tuple[list[bytes], str | None]:
        """Waits for the job. Returns the workers' notes, and the first failure that no restart dealt with."""
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            is_done, (notes, warnings, error) = self.native.wait()
            for warning in warnings:
                warn(warning)
            if is_done:
                return notes, error
            if deadline is not None and monotonic() > deadline:
                raise multiprocessing.TimeoutError(f"the environments have not answered in {timeout} seconds")

    def _entries(self, timeout: float | None) -> list[Entry]:
        notes, error = self.notes(timeout)
        entries: list[Entry] = []
        failures: list[Failure] = []
        for own_entries, own_failures in map(pickle.loads, notes):
            entries += map(Entry._make, own_entries)
            failures += own_failures
        for failure in reversed(failures):
            # A restart has dealt with any other, but it never covers a call or what cannot be sent.
            if (
                failure.place.endswith("a call")
                or failure.place.startswith("sending")
                or (error or "").startswith(failure.place)
            ):
                raise failure.exception()
        if error:
            raise RuntimeError(error)
        return sorted(entries, key=lambda entry: entry.env) if len(notes) > 1 else entries

    def outcome(self, timeout: float | None = None) -> Outcome:
        entries, codec = self._entries(timeout), self._codec
        assert codec
        if codec.size:
            self.native.observations(rows := codec.empty(self.count))
            return Outcome(codec.batch(rows), *self.native.outcomes(), entries)
        for env, _, _, observation in entries:
            self._finals[env], self._latest[env] = self._latest[env], observation
        empty: Any = create_empty_array(self._space, self.count)
        batch = concatenate(self._space, deepcopy(self._latest), empty)
        return Outcome(batch, *self.native.outcomes(), entries)

    def final(self, env: int) -> Any:
        """The last observation of an episode that the last step has ended and reset."""
        assert self._codec
        if not self._codec.size:
            return self._finals[env]
        self.native.last(env, rows := self._codec.empty(1))
        return self._codec.single(rows)

    def shut_down(self) -> None:
        """Gives each environment as long as it needs to close, unless one is in the middle of something."""
        try:
            if self.close.still_active() and self.native.is_idle():
                self.call(close_env)
        except RuntimeError as error:
            warn(f"while closing: {error}")
        finally:
            self.close()


def close_env(env: Any) -> None:
    env.close()
    # The worker closes what is left as it ends.
    env.close = lambda: None


def get_or_call(env: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*arguments, **keywords) if callable(found) else found


def describe(env: Any) -> tuple[Any, ...]:
    return env.observation_space, env.action_space, env.metadata, env.render_mode

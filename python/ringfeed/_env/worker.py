"""A worker's Python environments. Rust's `EnvWorker` decides when each is built, reset and stepped."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._common.failure import Failure
from .._common.pickling import NestedPickle
from .._native import StateSwitch, WorkerHandle
from .global_generators import GlobalGenerators, Origin
from .spaces import Codec, MisfitError, to_reward

CALL = b"call"
"""Begins a call's message, which then has the action, each one's pickled arguments, and whether it sets."""
Action = Callable[..., Any]
"""A function of an environment and more arguments."""
Settings = dict[tuple[Action, Any], dict[int, Any]]
"""What `set_attr` has done, by the function that did it, the name and the environment."""
_NUMBERS = frozenset([float, int, np.float64, np.float32, np.int64])


def remember(settings: Settings, action: Action, name: Any, values: dict[int, Any]) -> None:
    """Adds a setting. They are repeated in the order in which they were last made."""
    settings[action, name] = settings.pop((action, name), {}) | values


class EnvConfig(NamedTuple):
    """What every worker is given as it starts."""

    makers: Sequence[Callable[[], Any]]
    origin: Origin
    resets_at_once: bool
    """Whether an episode's end and the next one's beginning are in one step."""


class Message(NamedTuple):
    """The details of a step or a reset."""

    layout: tuple[str, tuple[int, ...]] | None = None
    """Step: the type and shape of each action among the job's rows."""
    has_pickled_actions: bool = False
    """Step: whether the job's rows hold one pickle, of the list of this worker's actions."""
    options: list[Any] | None = None
    """Reset: each environment's options."""
    codec: Codec | None = None


class EnvReport(NamedTuple):
    """What a reset, a step or a call gave besides the shared columns."""

    env: int
    is_reset: bool
    value: Any
    """The info, or the call's result."""
    reward: npt.NDArray[np.float64] | None = None
    """A reward of several numbers."""
    has_observation: bool = False
    """Whether the observation is here, and not in the shared column."""
    observation: Any = None
    is_final: bool = False
    """Whether that observation ends an episode that is reset in the same step."""


class _OwnActions:
    """Copies each action as it is taken, since several may be one object or hold the same one."""

    def __init__(self, actions: list[Any]) -> None:
        self._actions = actions

    def __getitem__(self, place: int) -> Any:
        action = self._actions[place]
        return action if type(action) in _NUMBERS else deepcopy(action)


class PythonEnvs:
    """The environments of one worker. `python_envs.rs` calls its public methods."""

    def __init__(self, load_config: Callable[[], EnvConfig]) -> None:
        self._load_config = load_config
        self._config: EnvConfig | None = None
        self._envs: dict[int, Any] = {}
        self._reports: list[bytes] = []
        self._failures: list[tuple[Failure, int | None]] = []
        """Each failure with the environment whose restart would deal with it, or None if none would."""
        self._unreset: set[int] = set()
        self._call: Any = None
        self._raw, self._message = b"", Message()

    def serve(self, handle: WorkerHandle, crash_stack: str | None) -> None:
        self._generators = GlobalGenerators()
        self._switch = self._generators.switch
        try:
            handle.serve_envs(self, crash_stack)
        finally:
            for env in list(self._envs):
                self._discard(env)

    def _discard(self, env: int) -> None:
        self._switch(env)
        with suppress(Exception):
            self._envs.pop(env).close()

    def init(self, setup: bytes) -> None:
        self._settings: Settings
        codec, self._settings = pickle.loads(setup)
        self._use(codec)

    def _use(self, codec: Codec) -> None:
        """Sets the codec, which is None until the trainer has seen the spaces."""
        self._codec = codec
        if codec:
            self._plain, self._blank = codec.plain(), np.zeros(codec.size, np.uint8)

    def open(self, message: bytes, rows: bytes) -> Any:
        """Returns the job's actions, if it is a step."""
        self._reports, self._failures = [], []
        if message.startswith(CALL):
            # It is unpickled in `call`, where a failure is the call's own.
            self._raw, self._message, self._call = message, Message(), None
        elif message != self._raw or not self._message.layout:
            self._raw, self._message = message, Message(*pickle.loads(message))
            if self._message.options:
                self._generators.are_gpus_seeded = False
            if self._message.codec:
                self._use(self._message.codec)
        if layout := self._message.layout:
            actions = np.frombuffer(bytearray(rows), layout[0])
            return list(actions.reshape(-1, *layout[1]) if layout[1] else actions)
        return _OwnActions(pickle.loads(rows)) if self._message.has_pickled_actions else None

    def stepping(self) -> tuple[StateSwitch, dict[int, Any], Any, frozenset[type]]:
        """What Rust needs to step the environments, and to know the results that it can take as they are."""
        return self._generators.states, self._envs, self._plain, _NUMBERS

    def build(self, env: int) -> None:
        self._discard(env)
        self._config = self._config or self._load_config()
        self._resets_at_once = self._config.resets_at_once
        with self._generators.building(env, self._config.origin):
            self._envs[env] = self._config.makers[env]()
        for (action, name), values in self._settings.items():
            if env in values:
                action(self._envs[env], name, deepcopy(values[env]))
        if self._codec:
            self._unreset.add(env)

    def reset(self, env: int, seed: int | None) -> npt.NDArray[Any]:
        self._switch(env)
        self._unreset.discard(env)
        keywords: dict[str, Any] = {}
        if seed is not None:
            self._generators.seed(env, seed)
            keywords["seed"] = seed
        if self._message.options and self._message.options[env] is not None:
            keywords["options"] = deepcopy(self._message.options[env])
        seen, info = self._envs[env].reset(**keywords)
        self._generators.notice_torch()
        if info or type(seen) is not np.ndarray or (seen.dtype, seen.shape) != self._plain:
            return self._enter(env, True, seen, info, None)
        return seen

    def enter_step(self, env: int, result: Any) -> tuple[npt.NDArray[Any], float, bool, bool]:
        """Takes what an environment's `step` returned, if that needs more than the shared columns."""
        seen, reward, terminated, truncated, info = result
        reward, terminated, truncated = to_reward(reward), bool(terminated), bool(truncated)
        number, vector = (reward, None) if isinstance(reward, float) else (0.0, reward)
        is_plain = type(seen) is np.ndarray and (seen.dtype, seen.shape) == self._plain
        if self._resets_at_once and (terminated or truncated) and not is_plain:
            # It joins no batch, so it stays just as the environment returned it.
            self._send(env, False, dict(info or {}), vector, True, seen, True)
            return self._blank, number, terminated, truncated
        return self._enter(env, False, seen, info, vector), number, terminated, truncated

    def _enter(self, env: int, is_reset: bool, seen: Any, info: Any, reward: Any) -> npt.NDArray[Any]:
        row, rest = self._codec.encode(seen)
        if info or row is None or reward is not None:
            self._send(env, is_reset, dict(info or {}), reward, row is None, rest)
        return self._blank if row is None else row

    def _send(self, env: int, *fields: Any) -> None:
        """Pickles an `EnvReport` now, since a reset or another environment may change the same objects."""
        try:
            self._reports.append(_dumps((env, *fields)))
        except Exception as error:
            self._failures.append((Failure(f"sending the info or result of environment {env}", error), None))

    def call(self, env: int) -> None:
        self._switch(env)
        try:
            self._call = self._call or pickle.loads(self._raw.removeprefix(CALL))
            action, arguments, is_setting = self._call
            # Each environment gets objects of its own, which it may keep or change.
            own = pickle.loads(arguments[env])
            if env in self._unreset:
                # It has been rebuilt behind the caller's back, who may want to render it.
                self._envs[env].reset()
                self._unreset.discard(env)
            self._send(env, False, action(self._envs[env], *own))
        except BaseException as error:
            self._failures.append((_failure(f"environment {env} in a call", error), None))
            return
        if is_setting:
            name, value = pickle.loads(arguments[env])
            remember(self._settings, action, name, {env: value})

    def fail(self, env: int, place: str, error: BaseException) -> str:
        """Keeps an exception for the trainer, and returns what Rust is to say after `place`."""
        failure = _failure(place, error)
        self._failures.append((failure, None if isinstance(error, MisfitError) else env))
        return f"raised {type(failure.error).__name__}: {failure.message}"

    def note(self) -> bytes:
        return pickle.dumps((self._reports, self._failures)) if self._reports or self._failures else b""


def _failure(place: str, error: BaseException) -> Failure:
    return Failure(place, error if isinstance(error, Exception) else RuntimeError(repr(error)))


def _dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception:
        # This also finds classes that were defined in a function.
        return pickle.dumps(NestedPickle(value))

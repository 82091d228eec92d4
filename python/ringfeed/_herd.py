"""A worker's Python environments. The Rust keeper decides when each is built, reset and stepped."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ._failure import Failure
from ._native import Station
from ._pickling import Parted
from ._spaces import NO_ROW, Codec

Action = Callable[..., Any]
"""A function of an environment and more arguments."""
Settings = dict[tuple[Action, str], dict[int, Any]]
"""What `set_attr` has done, by the function that did it, the name and the environment."""


class Message(NamedTuple):
    """A job's details. It uses the fields of its kind."""

    layout: tuple[str, tuple[int, ...]] | None = None
    """Step: the type and shape of each action among the job's rows."""
    actions: list[Any] | None = None
    """Step: actions that are no array."""
    options: list[Any] | None = None
    """Reset: each environment's."""
    codec: Codec | None = None
    action: Action | None = None
    """Call: what to do, with each environment's `arguments`."""
    arguments: dict[int, tuple[Any, ...]] | None = None
    is_setting: bool = False


class Entry(NamedTuple):
    """What a reset, a step or a call gave besides the shared columns."""

    env: int
    is_reset: bool
    value: Any
    """The info, or the call's result."""
    observation: Any = None


class Herd:
    def __init__(self, plan: Callable[[], Any]) -> None:
        self._plan, self._makers = plan, None
        self._envs: dict[int, Any] = {}
        self._entries: list[tuple[Any, ...]] = []
        self._failures: list[Failure] = []
        self._raw, self._message = b"", Message()

    def serve(self, station: Station, last_words: str | None) -> None:
        if torch := sys.modules.get("torch"):
            # More threads would hang, if the trainer had used its OpenMP pool before the fork.
            torch.set_num_threads(1)
        try:
            station.keep(self, last_words)
        finally:
            for env in list(self._envs):
                self._discard(env)

    def _discard(self, env: int) -> None:
        with suppress(Exception):
            self._envs.pop(env).close()

    def found(self, first: int, setup: bytes) -> None:
        self._first = first
        self._codec: Codec
        self._settings: Settings
        self._codec, self._settings = pickle.loads(setup)

    def open(self, message: bytes, rows: bytes) -> None:
        if message != self._raw or not self._message.layout:
            self._raw, self._message = message, Message(*pickle.loads(message))
            self._codec = self._message.codec or self._codec
        if layout := self._message.layout:
            self._actions: Any = np.frombuffer(bytearray(rows), layout[0])
            if layout[1]:
                self._actions = self._actions.reshape(-1, *layout[1])
        elif self._message.actions:
            self._actions = self._message.actions[self._first :]

    def build(self, env: int) -> None:
        self._discard(env)
        self._makers = self._makers or self._plan()
        self._envs[env] = self._makers[env]()
        for (action, name), values in self._settings.items():
            if env in values:
                action(self._envs[env], name, values[env])

    def reset(self, env: int, seed: int | None) -> npt.NDArray[Any]:
        keywords = {} if seed is None else {"seed": seed}
        if self._message.options and self._message.options[env] is not None:
            keywords["options"] = self._message.options[env]
        return self._enter(env, True, *self._envs[env].reset(**keywords))

    def step(self, env: int) -> tuple[npt.NDArray[Any], float, bool, bool]:
        seen, reward, terminated, truncated, info = self._envs[env].step(self._actions[env - self._first])
        if info or type(seen) is not np.ndarray or (seen.dtype, seen.shape) != self._codec.plain:
            seen = self._enter(env, False, seen, info)
        return seen, reward, bool(terminated), bool(truncated)

    def _enter(self, env: int, is_reset: bool, observation: Any, info: dict[str, Any]) -> npt.NDArray[Any]:
        if not self._codec.size:
            self._entries.append((env, is_reset, dict(info), observation))
            return NO_ROW
        row = self._codec.row(observation)
        if info:
            # A copy, because a reset in the same job may change the same dict.
            self._entries.append((env, is_reset, dict(info), None))
        return row

    def call(self, env: int) -> None:
        action, arguments = self._message.action, self._message.arguments
        assert action and arguments
        try:
            self._entries.append((env, False, action(self._envs[env], *arguments[env]), None))
        except Exception as error:
            self.fail(f"environment {env} in a call", error)
            return
        if self._message.is_setting:
            name, value = arguments[env]
            self._settings.setdefault((action, name), {})[env] = value

    def fail(self, place: str, error: BaseException) -> str:
        failure = Failure(place, error if isinstance(error, Exception) else RuntimeError(repr(error)))
        self._failures.append(failure)
        return str(failure).removeprefix(f"{place} ")

    def note(self) -> bytes:
        entries, failures = self._entries, self._failures
        if not (entries or failures):
            return b""
        self._entries, self._failures = [], []
        with suppress(Exception):
            return pickle.dumps((entries, failures))
        try:
            # This also finds classes that were defined in a function.
            return pickle.dumps(Parted((entries, failures)))
        except Exception as error:
            return pickle.dumps(
                ([], [Failure("sending the infos or results of a worker's environments", error)])
            )

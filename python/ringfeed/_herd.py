"""A worker's Python environments. The Rust keeper decides when each is built, reset and stepped."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ._failure import Failure
from ._native import Station
from ._pickling import Parted
from ._spaces import NO_ROW, Codec

CALL = b"call"
"""Begins a call's message, which then has the action, each environment's arguments, and whether it sets."""
Action = Callable[..., Any]
"""A function of an environment and more arguments."""
Settings = dict[tuple[Action, str], dict[int, Any]]
"""What `set_attr` has done, by the function that did it, the name and the environment."""


class Message(NamedTuple):
    """The details of a step or a reset."""

    layout: tuple[str, tuple[int, ...]] | None = None
    """Step: the type and shape of each action among the job's rows."""
    actions: list[Any] | None = None
    """Step: actions that are no array."""
    options: list[Any] | None = None
    """Reset: each environment's."""
    codec: Codec | None = None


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
        self._unreset: set[int] = set()
        self._call: Any = None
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
        self._entries, self._failures = [], []
        if message.startswith(CALL):
            # It is unpickled in `call`, where a failure is the call's own.
            self._raw, self._message, self._call = message, Message(), None
        elif message != self._raw or not self._message.layout:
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
                action(self._envs[env], name, deepcopy(values[env]))
        if self._codec:
            self._unreset.add(env)

    def reset(self, env: int, seed: int | None) -> npt.NDArray[Any]:
        self._unreset.discard(env)
        keywords = {} if seed is None else {"seed": seed}
        if self._message.options and self._message.options[env] is not None:
            keywords["options"] = self._message.options[env]
        return self._enter(env, True, *self._envs[env].reset(**keywords))

    def step(self, env: int) -> tuple[npt.NDArray[Any], float, bool, bool]:
        seen, reward, terminated, truncated, info = self._envs[env].step(self._actions[env - self._first])
        if info or type(seen) is not np.ndarray or (seen.dtype, seen.shape) != self._codec.plain:
            # A reset in the same job may change the same objects.
            seen = self._enter(
                env, False, *(deepcopy((seen, info)) if terminated or truncated else (seen, info))
            )
        return seen, reward, bool(terminated), bool(truncated)

    def _enter(self, env: int, is_reset: bool, observation: Any, info: dict[str, Any]) -> npt.NDArray[Any]:
        if not self._codec.size:
            self._entries.append((env, is_reset, dict(info), observation))
            return NO_ROW
        row = self._codec.row(observation)
        if info:
            self._entries.append((env, is_reset, dict(info), None))
        return row

    def call(self, env: int) -> None:
        try:
            self._call = self._call or pickle.loads(self._raw.removeprefix(CALL))
            action, arguments, is_setting = self._call
            own = arguments[env]
            if env in self._unreset:
                # It has been rebuilt behind the caller's back, who may want to render it.
                self._envs[env].reset()
                self._unreset.discard(env)
            self._entries.append(
                (env, False, action(self._envs[env], *(deepcopy(own) if is_setting else own)), None)
            )
        except BaseException as error:
            self.fail(f"environment {env} in a call", error)
            return
        if is_setting:
            self._settings.setdefault((action, own[0]), {})[env] = own[1]

    def fail(self, place: str, error: BaseException) -> str:
        failure = Failure(place, error if isinstance(error, Exception) else RuntimeError(repr(error)))
        self._failures.append(failure)
        return str(failure).removeprefix(f"{place} ")

    def note(self) -> bytes:
        entries, failures = self._entries, self._failures
        if not (entries or failures):
            return b""
        with suppress(Exception):
            return pickle.dumps((entries, failures))
        try:
            # This also finds classes that were defined in a function.
            return pickle.dumps(Parted((entries, failures)))
        except Exception as error:
            return pickle.dumps(
                ([], [Failure("sending the infos or results of a worker's environments", error)])
            )

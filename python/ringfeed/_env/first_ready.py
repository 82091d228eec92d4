"""The trainer's side of environments that are stepped one by one, and received as they become ready."""

import multiprocessing
import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

from .._common.pickling import NestedPickle
from .base_client import Flags, StepResult
from .client import PICKLED_STEP, Environments
from .worker import EnvReport

Numbers = npt.NDArray[np.int32]

_WAITING, _SENT, _ENDED = range(3)
"""An environment waits for an action, is yet to be received, or waits for a reset."""
# Each job under way takes a slot.
_MOST_JOBS = 4096


class FirstReady(Environments):
    """Environments whose jobs overlap. A row of a result is a place in its batch, and not an environment."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._states = np.full(self.count, _ENDED, np.int8)
        self._is_started = False
        """Whether all have been reset, and nothing has gone wrong since."""
        self._held = defaultdict[int, list[EnvReport]](list)
        """The reports of the environments that are yet to be received."""
        self.received: Numbers = np.empty(0, np.int32)
        """The environments of the last batch."""

    @staticmethod
    def depth_for(count: int, workers: int) -> int:
        return min(-(-count // workers), max(2, _MOST_JOBS // workers))

    def _check_started(self) -> None:
        if not self._is_started:
            raise ResetNeeded("call `async_reset` for all environments first, and again after an error")

    def start_reset(self, mask: list[bool], seeds: Sequence[int | None], options: list[Any] | None) -> None:
        """Resets all environments whatever they are doing, or some that have been received."""
        if all(mask):
            self._is_started = False
            self._held.clear()
            super().start_reset(mask, seeds, options)
        else:
            self._check_started()
            self._check_received(np.flatnonzero(mask))
            self._is_started = False
            self.native.reset(*self._reset_order(mask, seeds, options))
        self._states[mask], self._is_started = _SENT, True

    def _check_received(self, envs: npt.NDArray[np.int64]) -> None:
        if busy := envs[self._states[envs] == _SENT].tolist():
            raise AlreadyPendingCallError(
                f"environments {busy} are not waiting; `recv` has yet to return their last step or reset",
                "step",
            )

    def checked(self, env_ids: Any) -> npt.NDArray[np.int64]:
        """The numbers of environments that may be sent an action."""
        self._check_started()
        envs = np.asarray(env_ids)
        if envs.ndim != 1 or (envs.size and envs.dtype.kind not in "iu"):
            raise ValueError(f"env_ids must be a list or an array of whole numbers, but got {env_ids!r}")
        envs = envs.astype(np.int64)
        # As unsigned numbers, negative ones are too large.
        if envs.size and envs.view(np.uint64).max() >= self.count:
            raise ValueError(f"env_ids must be from 0 to {self.count - 1}, but got {envs.tolist()}")
        if self._states[envs].any():
            self._check_received(envs)
            raise ResetNeeded(
                f"environments {envs[self._states[envs] == _ENDED].tolist()} must be reset first"
            )
        if len(set(envs.tolist())) < len(envs):
            raise ValueError(f"env_ids names an environment twice: {envs.tolist()}")
        return envs

    def send(self, actions: npt.NDArray[Any] | list[Any], envs: npt.NDArray[np.int64]) -> None:
        """Starts a step of `envs`, which have been `checked`."""
        if isinstance(actions, list):
            pickles = [pickle.dumps(NestedPickle([action])) for action in actions]
            row = max(map(len, pickles), default=0)
            rows = np.frombuffer(b"".join(data.ljust(row) for data in pickles), np.uint8)
            message = PICKLED_STEP
        else:
            rows, message = actions, self._layout_of(actions)
        self._is_started = False
        try:
            self.native.send(envs, rows, message)
        except ValueError:
            # The actions were refused before any was sent.
            self._is_started = True
            raise
        self._states[envs], self._is_started = _SENT, True

    def _hold(self, timeout: float | None, count: int | None) -> None:
        """Waits until `count` environments are ready, or all, and keeps their reports."""
        was_started, self._is_started = self._is_started, False
        try:
            notes = self.notes(timeout, count)
        except multiprocessing.TimeoutError:
            self._is_started = was_started
            raise
        # This raises an environment's own error, which may be a `TimeoutError` too.
        for report in self._reports_in(*notes):
            self._held[report.env].append(report)
        self._is_started = was_started

    def settle(self) -> None:
        """Lets the jobs finish. Their results stay for `receive`, unless those have been given up."""
        if self._is_started:
            self._hold(None, None)
        else:
            self._queued_reset = None
            self.notes()

    def shut_down(self, timeout: float | None = None) -> None:
        self._is_started = False
        super().shut_down(timeout)

    def receive(self, count: int, timeout: float | None, *, resets_itself: bool) -> StepResult:
        """The results of the first `count` environments that are ready, which become `received`."""
        self._check_started()
        if (sent := np.count_nonzero(self._states == _SENT)) < count:
            problem = (
                f"`recv` would wait for ever for {count} environments, since {sent} have been sent anything"
            )
            raise NoAsyncCallError(problem, "step")
        self._hold(timeout, count)
        self._is_started, codec = False, self._codec
        assert codec
        rows = codec.empty(count) if codec.size else np.empty(0, np.uint8)
        self.received, (rewards, terminated, truncated, faults) = self.native.take(count, rows)
        reports: list[EnvReport] = []
        if self._held or self._latest or self._finals or self._reward_shape:
            reports = self._reports_of_batch(faults)
            rewards = self._with_vectors(rewards, reports)
        batch = codec.batch(rows) if codec.size else codec.stack([self._latest[env] for env in self.received])
        self._states[self.received] = (
            _WAITING if resets_itself else np.where(terminated | truncated, _ENDED, _WAITING)
        )
        self._is_started = True
        return StepResult(batch, rewards, terminated, truncated, faults, reports)

    def _reports_of_batch(self, faults: Flags | None) -> list[EnvReport]:
        """Takes the received environments' reports and observations, and numbers the reports by row."""
        own = [
            (row, report)
            for row, env in enumerate(self.received.tolist())
            for report in self._held.pop(env, ())
        ]
        self._keep_observations(
            [report for _, report in own], () if faults is None else self.received[faults].tolist()
        )
        return [report._replace(env=row) for row, report in own]

    def final(self, env: int) -> Any:
        return super().final(int(self.received[env]))

"""What `VectorEnv.native` returns."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from .._native import EnvClient
from . import misuse
from .client import Environments, worker_count
from .first_ready import FirstReady
from .spaces import Codec
from .vector_env import VectorEnv


class _LockStep(Environments):
    def start_step(self, actions: Any) -> None:
        self.native.step(actions, b"")


class _FirstReady(FirstReady):
    def _layout_of(self, actions: Any) -> bytes:
        return b""


class BuiltIn(VectorEnv):
    """The environments that are written in Rust. They have only the attribute `state`, and no options."""

    _envs: Environments

    def __init__(
        self,
        id: str,
        count: int,
        workers: int,
        mode: AutoresetMode,
        limit: int | None,
        restart: bool,
        batch_size: int | None,
    ) -> None:
        if limit is not None and limit < 1:
            raise ValueError(f"max_episode_steps must be positive or None, but got {limit}")
        self.autoreset_mode, self.observation_mode, self.shared_memory = mode, "same", True
        self.num_workers = worker_count(workers, count, 0)
        self.batch_size = misuse.checked_batch_size(batch_size, count)
        client, id = EnvClient.built_in(id, count, self.num_workers, mode.value, restart, limit)
        envs = (_FirstReady if batch_size else _LockStep)(client, count, self.num_workers)
        with gymnasium.make(id) as model:
            self._adopt(envs, [(model.observation_space, model.action_space, {}, None)])
            envs.observe(Codec(model.observation_space, is_shared=True, converts=True))
            self.spec = model.spec

    def _start_reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> None:
        if options:
            raise ValueError(
                f"the built-in environments take no options but reset_mask, and got {list(options)}"
            )
        self._envs.start_reset(self._mask.tolist(), seeds, None)

    def _checked_actions(self, actions: Any, count: int) -> Any:
        """Rust checks their number and their values."""
        return np.asarray(actions, np.float32)

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        self._start_state(name, b"")

    def _start_state(self, name: str, states: bytes) -> None:
        self._begin("call_async")
        if name != "state":
            raise AttributeError(f"the built-in environments have only the attribute 'state', not {name!r}")
        self._envs.settle()
        self._envs.native.call([True] * self.num_envs, states)
        self._pending = "call"

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        notes, error = self._end("call", self._envs.notes, timeout)
        if error:
            raise RuntimeError(error[0])
        rows = np.frombuffer(b"".join(notes)).reshape(self.num_envs, -1)
        return tuple(rows[rows[:, 0].argsort(), 1:])

    def set_attr(self, name: str, values: Any) -> None:
        shape = self.num_envs, len(self.get_attr(name)[0])
        self._start_state(
            name, np.array(misuse.one_each(values, self.num_envs), np.float64).reshape(shape).tobytes()
        )
        self.call_wait()

    def close_extras(self, timeout: float | None = None, terminate: bool = False, **_: Any) -> None:
        if hasattr(self, "_envs"):
            self._envs.close()

"""A whole vector environment in a worker, where it takes the place of a single environment.

Its episode never ends. Its observation is the rows of its own environments, and all else that they return is
its info.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from .._common.proxy import Proxy
from . import vector_libraries
from .base_client import Flags
from .client import get_or_call
from .infos import single_info
from .packed_columns import packed
from .spaces import Codec, MisfitError, batch_of
from .worker import Action


class Description(NamedTuple):
    """What the trainer has to know about a hosted vector environment."""

    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    num_envs: int
    mode: AutoresetMode
    members: int
    """The number of results that a call has."""
    fixed_seeds: list[int] | None
    """The seeds of a kind that takes them only as it is made."""


class ResetOrder(NamedTuple):
    """The options of a hosted vector environment's reset."""

    mask: Flags
    seeds: list[int | None]
    options: dict[str, Any] | None


class Ending(NamedTuple):
    """An episode that a step has ended, and the next one that it has begun."""

    final_observation: Any
    final_info: dict[str, Any]
    info: dict[str, Any]


class _Whole(Proxy):
    """Stands for the members of a vector environment that does not show them."""

    __slots__ = ()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._wrapped if hasattr(self._wrapped, name) else _owner(self._wrapped, name), name)

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._wrapped, name) or hasattr(_owner(self._wrapped, name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(_owner(self._wrapped, name), name, value)


def _owner(env: Any, name: str) -> Any:
    """The outermost wrapper that has the attribute itself, or else what is inside them all."""
    while env is not env.unwrapped and "env" in vars(env):
        if name in vars(env) or hasattr(type(env), name):
            return env
        env = env.env
    return env.unwrapped


def whole(env: Any) -> Any:
    return _Whole(env)


class Hosted:
    """A vector environment, with the methods that `PythonEnvs` calls."""

    def __init__(self, make: Callable[[], Any], core: int | None) -> None:
        """It keeps this process to `core`, with the threads that `make` starts."""
        if core is not None:
            with suppress(OSError):
                os.sched_setaffinity(0, [core])
        self._envs = envs = make()
        if not hasattr(envs, "single_observation_space"):
            raise MisfitError(f"the function must make a vector environment, but has made {envs!r}")
        if vector_libraries.is_first_ready(envs):
            raise MisfitError(
                "a hosted vector environment has to step all its environments; give it no batch_size"
            )
        self._count = envs.num_envs
        self._codec = Codec(envs.single_observation_space, is_shared=True, converts=True)
        self._own_mode = self.mode = AutoresetMode(
            envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        """The mode of the environments, and the one that the caller sees."""
        self.first = 0
        """The number of its first environment among all."""
        self._rows: Any = None
        self._unseen: Flags | None = None
        """The environments whose episodes began behind the caller's back, or None before the first reset."""

    def describe(self) -> Description:
        envs = self._envs
        shown = envs.single_observation_space, envs.single_action_space, envs.metadata, envs.render_mode
        members = len(getattr(envs.unwrapped, "envs", range(self._count)))
        return Description(*shown, self._count, self._own_mode, members, vector_libraries.fixed_seeds(envs))

    def shift_seeds(self) -> None:
        """Makes its fixed seeds those that its environments would have in one larger vector environment."""
        seeds = vector_libraries.fixed_seeds(self._envs) or []
        self._envs = vector_libraries.with_fixed_seeds(self._envs, [seed + self.first for seed in seeds])

    def reset(
        self, *, seed: int | None = None, options: ResetOrder | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """A `seed` with no other is for rebuilt environments. With no arguments, it only prepares a call."""
        everyone = np.ones(self._count, np.bool_)
        mask, seeds, own_options = options or (everyone, [None] * self._count, None)
        if self._unseen is not None:
            self._unseen &= ~mask
        elif options or seed is not None:
            # Environments that were rebuilt have no episode that could go on.
            self._unseen, mask = ~mask, everyone
        if seed is not None and all(own is None for own in seeds):
            # Some libraries take no seed of more than 31 bits.
            seeds = [seed % 2**30 + row for row in range(self._count)]
        infos = self._reset(mask, seeds, own_options)
        return self._rows, {"infos": infos, "mask": mask}

    def _reset(self, mask: Flags, seeds: list[int | None], options: dict[str, Any] | None) -> dict[str, Any]:
        before = None if mask.all() else deepcopy(self._rows)
        self._envs, seen, infos = vector_libraries.reset(self._envs, mask, seeds, options)
        if before is not None and vector_libraries.returns_only_reset_rows(self._envs):
            chosen = np.flatnonzero(mask).tolist()
            for row, own in zip(chosen, self._codec.rows_of(seen, len(chosen)), strict=True):
                before[row] = own
            self._rows, infos = before, vector_libraries.spread(infos, mask)
        else:
            self._rows = self._codec.rows_of(seen, self._count)
            if before is not None and not all(
                _is_same(before, self._rows, row) for row in np.flatnonzero(~mask).tolist()
            ):
                raise MisfitError(
                    f"a {type(self._envs).__name__} has changed environments that its reset_mask left out, "
                    "so it cannot be reset in part, and needs its own autoreset mode"
                )
        return vector_libraries.renumbered(self._envs, infos, self.first)

    def step(self, actions: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._unseen is not None and self._unseen.any():
            raise RuntimeError("it was rebuilt during a partial reset, which has cut off its other episodes")
        if isinstance(actions, list):
            space = self._envs.single_action_space
            actions = batch_of(space, actions)
        seen, rewards, terminated, truncated, infos = self._envs.step(actions)
        self._rows = self._codec.rows_of(seen, self._count)
        results: dict[str, Any] = {
            "rewards": np.asarray(rewards, np.float64),
            "terminated": np.asarray(terminated, np.bool_),
            "truncated": np.asarray(truncated, np.bool_),
            "infos": vector_libraries.renumbered(self._envs, infos, self.first),
        }
        if (
            self.mode is AutoresetMode.SAME_STEP
            and (ended := results["terminated"] | results["truncated"]).any()
        ):
            # A reset may write to the same arrays.
            results = deepcopy(results)
            results["endings"] = self._endings(ended, results["infos"])
        elif columns := packed(results, self._count):
            results = {"packed": columns}
        return self._rows, 0.0, False, False, results

    def _endings(self, ended: Flags, infos: dict[str, Any]) -> dict[int, Ending]:
        rows = np.flatnonzero(ended).tolist()
        if self._own_mode is not AutoresetMode.SAME_STEP:
            finals = [deepcopy(self._codec.single_of(self._rows, row)) for row in rows]
            begun = self._reset(ended, [None] * self._count, None)
            return {
                row: Ending(final, single_info(infos, row), single_info(begun, row))
                for row, final in zip(rows, finals, strict=True)
            }
        if "final_obs" not in infos:
            raise MisfitError(
                "a vector environment that resets in the same step must give infos['final_obs']"
            )
        finals, final_infos = infos.pop("final_obs"), infos.pop("final_info", {})
        infos.pop("_final_obs", None)
        infos.pop("_final_info", None)
        return {
            row: Ending(finals[row], single_info(final_infos, row), single_info(infos, row)) for row in rows
        }

    def apply(self, action: Action, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Returns `action(member, *arguments)` for the members with these numbers."""
        if (members := getattr(self._envs.unwrapped, "envs", None)) is not None:
            return {member: action(members[member], *deepcopy(own)) for member, own in arguments.items()}
        first = next(iter(arguments.values()))
        if not all(own is first or data_equivalence(own, first) for own in arguments.values()):
            raise ValueError(f"a {type(self._envs).__name__} cannot give its environments different values")
        if len(arguments) < self._count and action in (setattr, get_or_call):
            raise ValueError(
                f"a {type(self._envs).__name__} cannot change or call only some of its environments"
            )
        result = action(whole(self._envs), *first)
        is_each = first[:1] == ("render",) and isinstance(result, tuple) and len(result) == self._count
        return {member: result[member] if is_each else result for member in arguments}

    def close(self) -> None:
        self._envs.close()


def _is_same(before: Any, after: Any, row: int) -> bool:
    if isinstance(before, list):
        return data_equivalence(before[row], after[row], exact=True)
    return bool(before[row].tobytes() == after[row].tobytes())

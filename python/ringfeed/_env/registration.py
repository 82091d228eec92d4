"""The spec from which `gymnasium.make_vec` makes a `VectorEnv`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from .vector_env import VectorEnv

Wrappers = Sequence[Callable[[Any], Any]]


def _single(spec: EnvSpec, wrappers: Wrappers, arguments: dict[str, Any]) -> Any:
    env = gymnasium.make(spec, **arguments)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def _vector(
    spec: EnvSpec, wrappers: Wrappers, options: dict[str, Any], num_envs: int, **arguments: Any
) -> Any:
    return VectorEnv([partial(_single, spec, wrappers, arguments)] * num_envs, **options)


def vector_spec(id: str | EnvSpec, wrappers: Wrappers, options: dict[str, Any]) -> EnvSpec:
    # This is how `make_vec` reads an id, which may lack a version or name a module to import.
    spec = deepcopy(id if isinstance(id, EnvSpec) else gymnasium.envs.registration._find_spec(id))
    entry_point = partial(_vector, spec, tuple(wrappers), options)
    # `make_vec` adds its arguments to the `kwargs`, which the single environment's spec must not share.
    return replace(spec, kwargs=dict(spec.kwargs), vector_entry_point=entry_point, additional_wrappers=())

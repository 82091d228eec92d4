"""Where ALE's and EnvPool's vector environments depart from the ways of Gymnasium's own."""

import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from .spaces import MisfitError

Flags = npt.NDArray[np.bool_]

_SEEDS = 2**31
"""The number of seeds that ALE and EnvPool take."""


def _is_of(envs: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(envs.unwrapped, getattr(sys.modules[module], name))


def _is_ale(envs: Any) -> bool:
    return _is_of(envs, "ale_py.vector_env", "AtariVectorEnv")


def _is_envpool(envs: Any) -> bool:
    return _is_of(envs, "envpool.python.envpool", "EnvPoolMixin")


def is_first_ready(envs: Any) -> bool:
    if _is_envpool(envs):
        return bool(envs.unwrapped.is_async)
    return getattr(envs.unwrapped, "batch_size", None) not in (None, envs.num_envs)


def returns_only_reset_rows(envs: Any) -> bool:
    return _is_envpool(envs)


def fixed_seeds(envs: Any) -> list[int] | None:
    """EnvPool takes its seeds as it is made, and has the same ones by default in every process."""
    if not _is_envpool(envs):
        return None
    config = envs.unwrapped.config
    return list(config["env_seed"] or range(config["seed"], config["seed"] + envs.num_envs))


def with_fixed_seeds(envs: Any, seeds: list[int]) -> Any:
    """`envs` with a new EnvPool inside its wrappers, or that pool if there are none."""
    old = envs.unwrapped
    new = type(old)(type(old.spec)(old.spec.config._replace(seed=seeds[0], env_seed=seeds)))
    vars(new).update((name, value) for name, value in vars(old).items() if name.startswith("_render_"))
    old.close()
    if envs is old:
        return new
    wrapper = envs
    while wrapper.env is not old:
        wrapper = wrapper.env
    wrapper.env = new
    return envs


def reset(
    envs: Any, mask: Flags, seeds: list[int | None], options: dict[str, Any] | None
) -> tuple[Any, Any, Any]:
    """Resets the chosen environments. Returns `envs` or its successor, the observations and the infos."""
    if not mask.all():
        options = {**(options or {}), "reset_mask": mask}
    chosen: list[Any] = [seed for seed, is_chosen in zip(seeds, mask, strict=True) if is_chosen]
    seed: Any = seeds
    if all(own is None for own in chosen):
        seed = None
    elif _is_ale(envs):
        seed = np.array([-1 if own is None else own % _SEEDS for own in chosen])
    elif _is_envpool(envs):
        if not mask.all() or None in chosen:
            raise MisfitError("EnvPool can seed only all of its environments at once")
        envs, seed = with_fixed_seeds(envs, [own % _SEEDS for own in chosen]), None
    elif seeds[0] is not None and seeds == list(range(seeds[0], seeds[0] + len(seeds))):
        # Every vector environment takes one number, and only some take a list.
        seed = seeds[0]
    return envs, *envs.reset(seed=seed, options=options)


def spread(infos: dict[str, Any], mask: Flags) -> dict[str, Any]:
    """Infos of the chosen environments alone, with rows for the others too."""
    spread_out: dict[str, Any] = {}
    for key, column in infos.items():
        if isinstance(column, dict):
            spread_out[key] = spread(column, mask)
        else:
            spread_out[key] = np.zeros_like(column, shape=(len(mask), *column.shape[1:]))
            spread_out[key][mask] = column
    return spread_out


def renumbered(envs: Any, infos: dict[str, Any], first: int) -> dict[str, Any]:
    """ALE and EnvPool give each environment's number, which has to be its number among all."""
    if first and "env_id" in infos and (_is_ale(envs) or _is_envpool(envs)):
        infos = infos | {"env_id": infos["env_id"] + first}
        if "players" in infos:
            infos["players"] = infos["players"] | {"env_id": infos["players"]["env_id"] + first}
    return infos

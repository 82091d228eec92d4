"""The errors for wrong arguments and wrong orders of calls.

Programs and tests match on Gymnasium's types and messages, so these have the same, and may add a remedy.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv


def check_arguments(worker: Any, max_concurrency: Any, observation_mode: Any) -> None:
    if worker is not None:
        raise ValueError("a custom `worker` speaks AsyncVectorEnv's pipes, which ringfeed does not have")
    if max_concurrency is not None and not isinstance(max_concurrency, int | np.integer):
        raise ValueError(f"`max_concurrency` must be an integer or None, got {type(max_concurrency)}.")
    if max_concurrency is not None and max_concurrency < 1:
        raise ValueError(f"`max_concurrency` must be a positive or None, got {max_concurrency}.")
    if isinstance(observation_mode, tuple) and len(observation_mode) == 2:
        if not all(isinstance(space, Space) for space in observation_mode):
            kinds = " and ".join(str(type(space)) for space in observation_mode)
            raise TypeError(f"Expected both elements of observation_mode to be Spaces, got {kinds}")
    elif observation_mode not in ("same", "different"):
        raise ValueError(
            "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single and batch "
            f"observation space, actual got {observation_mode}"
        )


def checked_batch_size(batch_size: int | None, count: int) -> int | None:
    if batch_size is not None and not 1 <= operator.index(batch_size) <= count:
        raise ValueError(f"batch_size must be from 1 to the {count} environments, but got {batch_size}")
    return batch_size


def check_observation_spaces(spaces: Sequence[Any], single: Any, *, may_differ: bool) -> None:
    for env, space in enumerate(spaces):
        if is_space_dtype_shape_equiv(space, single) if may_differ else space == single:
            continue
        problem = (
            "AsyncVectorEnv(..., observation_mode='different' or custom space) however the sub-environment's "
            "observation spaces do not share a common shape and dtype."
            if may_differ
            else "AsyncVectorEnv(..., observation_mode='same') however some of the sub-environments "
            "observation spaces are not equivalent. If this is intentional, use "
            "`observation_mode='different'` instead."
        )
        raise RuntimeError(f"environment {env} has the observation space {space}, not {single}. {problem}")


def check_action_spaces(spaces: Sequence[Any]) -> None:
    for env, space in enumerate(spaces):
        if space != spaces[0]:
            raise RuntimeError(
                f"Some environments have an action space different from `{spaces[0]}`. In order to batch "
                f"actions, the action spaces from all environments must be equal. "
                f"Environment {env} has {space}."
            )


def checked_seeds(seed: Any, count: int) -> list[int | None]:
    """A seed or None for each of `count` environments."""
    if isinstance(seed, int | np.integer):
        seed = range(seed, seed + count)
    seeds = [None] * count if seed is None else list(seed)
    if len(seeds) != count:
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={count} "
            f"but got length={len(seeds)}."
        )
    if wrong := [own for own in seeds if own is not None and not 0 <= own < 2**64]:
        raise ValueError(f"a seed must be a number from 0 to below 2**64, but got {wrong[0]}")
    return seeds


def split_options(options: dict[str, Any] | None, count: int) -> tuple[npt.NDArray[np.bool_], Any]:
    """Which of `count` environments are to be reset, and the options that they get."""
    if not options or "reset_mask" not in options:
        return np.ones(count, np.bool_), options
    options, name = dict(options), "`options['reset_mask']`"
    mask = options.pop("reset_mask")
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (count,):
        raise ValueError(f"{name} must have shape `({count},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not mask.any():
        raise ValueError(
            f"{name} must contain a boolean array with at least one True value, got reset_mask={mask}"
        )
    return mask.copy(), options


def one_each(values: Any, count: int) -> Sequence[Any]:
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise ValueError(
            "Values must be a list or tuple with length equal to the number of environments. "
            f"Got `{len(values)}` values for {count} environments."
        )
    return values


def check_callable(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")


def closed(envs: Any) -> Exception:
    return ClosedEnvironmentError(f"Trying to operate on `{type(envs).__name__}`, after a call to `close()`.")


def already_pending(method: str, pending: str) -> Exception:
    problem = f"Calling `{method}` while waiting for a pending call to `{pending}` to complete."
    return AlreadyPendingCallError(f"{problem} Call `{pending}_wait`, or `reset`.", pending)


def not_pending(call: str) -> Exception:
    return NoAsyncCallError(f"Calling `{call}_wait` without any prior call to `{call}_async`.", call)


def timed_out(method: str, timeout: float | None) -> str:
    return f"The call to `{method}` has timed out after {timeout} second(s)."

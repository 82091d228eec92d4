"""`ringfeed.VectorEnv` beside Gymnasium's vector environments and EnvPool, with random actions."""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import ale_py
import envpool
import gymnasium
import numpy as np
from common import medians
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import ringfeed

gymnasium.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
warnings.filterwarnings("ignore", ".*precision lowered")
Makers = dict[str, Callable[[], Any]]


def in_python(id: str, count: int) -> Makers:
    makers = [partial(gymnasium.make, id)] * count
    kinds = {"AsyncVectorEnv": AsyncVectorEnv, "SyncVectorEnv": SyncVectorEnv, "ringfeed": ringfeed.VectorEnv}
    return {name: partial(kind, makers) for name, kind in kinds.items()}


def built_in(count: int) -> Makers:
    return {
        "EnvPool": partial(envpool.make_gymnasium, "CartPole-v1", num_envs=count),
        "Gymnasium's NumPy version": partial(gymnasium.make_vec, "CartPole-v1", count, "vector_entry_point"),
        "ringfeed": partial(ringfeed.VectorEnv.native, "CartPole-v1", count),
    }


WORKLOADS: dict[str, tuple[int, Makers]] = {
    "python-16": (16, in_python("CartPole-v1", 16)),
    "python-64": (64, in_python("CartPole-v1", 64)),
    "pong-8": (8, in_python("ALE/Pong-v5", 8)),
    "built-in-64": (64, built_in(64)),
    "built-in-1024": (1024, built_in(1024)),
}


def rate(envs: Any, actions: list[Any]) -> float:
    """Steps a second, over at least half a second."""
    started, steps = time.perf_counter(), 0
    while time.perf_counter() - started < 0.5:
        for action in actions:
            steps += len(envs.step(action)[0])
    return steps / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for name in options.workloads:
        count, makers = WORKLOADS[name]
        pools = {method: make() for method, make in makers.items()}
        actions = list(
            np.random.default_rng(0).integers(pools["ringfeed"].single_action_space.n, size=(50, count))
        )
        for envs in pools.values():
            envs.reset()
        rates = medians(
            {method: partial(rate, envs, actions) for method, envs in pools.items()}, options.rounds
        )
        figures = "; ".join(f"{method} {rate:,.0f}" for method, rate in rates.items())
        print(f"{name}: {figures}; {rates.pop('ringfeed') / max(rates.values()):.2f}× the better", flush=True)
        for envs in pools.values():
            envs.close()


if __name__ == "__main__":
    main()

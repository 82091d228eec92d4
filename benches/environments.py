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


def hosted_pong(count: int) -> Makers:
    """Both libraries skip and stack four frames of 84 × 84 grey pixels by default."""
    half = partial(ale_py.AtariVectorEnv, "pong", count // 2, num_threads=1)
    ale = partial(ale_py.AtariVectorEnv, "pong", count, num_threads=2)
    pool = partial(envpool.make_gymnasium, "Pong-v5", num_envs=count, num_threads=2)
    return {
        "ALE": ale,
        "ALE, pinned": partial(ale, thread_affinity_offset=0),
        "EnvPool": pool,
        "EnvPool, pinned": partial(pool, thread_affinity_offset=0),
        "ringfeed": partial(ringfeed.VectorEnv.concatenate, [half] * 2),
    }


class Sleeping(gymnasium.Env[Any, Any]):
    """3% of its steps take 20 ms, and the rest 1 ms."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, [4]), gymnasium.spaces.Discrete(2)

    def reset(self, **arguments: Any) -> Any:
        super().reset(**arguments)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        time.sleep(0.02 if self.np_random.random() < 0.03 else 0.001)
        return np.zeros(4, np.float32), 0.0, False, False, {}


def rate_with_policy(envs: Any) -> float:
    """Steps a second, under a policy that computes for 0.1 ms for each environment."""
    observations, _ = envs.reset()
    started, steps, actions = time.perf_counter(), 0, np.zeros(len(observations), np.int64)
    while (now := time.perf_counter()) < started + 2:
        while time.perf_counter() < now + 0.0001 * len(actions):
            pass
        steps += len(envs.step(actions)[0])
    return steps / (time.perf_counter() - started)


def first_ready(rounds: int) -> None:
    sizes = {"lock-step": None, "first-ready": 8}
    pools = {
        name: ringfeed.VectorEnv([Sleeping] * 32, num_workers=16, batch_size=size)
        for name, size in sizes.items()
    }
    rates = medians({name: partial(rate_with_policy, envs) for name, envs in pools.items()}, rounds)
    figures = "; ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
    print(f"first-ready: {figures}; {rates['first-ready'] / rates['lock-step']:.2f}×", flush=True)
    for envs in pools.values():
        envs.close()


WORKLOADS: dict[str, tuple[int, Makers]] = {
    "python-16": (16, in_python("CartPole-v1", 16)),
    "python-64": (64, in_python("CartPole-v1", 64)),
    "pong-8": (8, in_python("ALE/Pong-v5", 8)),
    "hosted-pong-8": (8, hosted_pong(8)),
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
    names = [*WORKLOADS, "first-ready"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    for name in options.workloads:
        if name == "first-ready":
            first_ready(options.rounds)
            continue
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

"""The time until the last 100 episodes of CartPole-v1 have a mean return of 475, beside Stable-Baselines3."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from common import COMMAND, summary
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

MAX_STEPS = 1_000_000
Result = tuple[float, int, bool]
"""Seconds, steps, and whether the target was reached."""


class Target(BaseCallback):
    is_reached = False

    def _on_step(self) -> bool:
        episodes = self.model.ep_info_buffer or ()
        if self.locals["dones"].any() and len(episodes) == 100:
            self.is_reached = sum(episode["r"] for episode in episodes) >= 47_500
        return not self.is_reached


def peer(algorithm: str, seed: int) -> Result:
    """With 8 environments in its own process, and one thread. Imports are not timed."""
    torch.set_num_threads(1)
    started, envs = time.perf_counter(), make_vec_env("CartPole-v1", 8, seed)
    if algorithm == "a2c":
        model: A2C | PPO = A2C("MlpPolicy", envs, seed=seed)
    else:
        model = PPO("MlpPolicy", envs, 1e-3, 32, 256, 20, gamma=0.98, gae_lambda=0.8, seed=seed)
    model.learn(MAX_STEPS, target := Target())
    return time.perf_counter() - started, model.num_timesteps, target.is_reached


def ours(command: list[str], seed: int) -> Result:
    """The whole command, from its start to its exit."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        figures = summary([*command, f"--seed={seed}", f"--max-steps={MAX_STEPS}", "--out", folder, "--json"])
        return time.perf_counter() - started, int(figures["steps"]), bool(figures["reached_target"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peer-seeds", type=int, default=3)
    options = parser.parse_args()
    methods: dict[str, Callable[[int], Result]] = {
        f"SB3 {name}": partial(peer, name) for name in ("a2c", "ppo")
    }
    commands = {
        "built in": [COMMAND, "rl"],
        "Gymnasium's": [sys.executable, "-m", "ringfeed", "rl", "--gymnasium"],
    }
    for origin, command in commands.items():
        methods |= {
            f"{name}, {origin}": partial(ours, [*command, "--algo", name])
            for name in ("a2c", "ppo", "impala")
        }
    results: dict[str, list[Result]] = {name: [] for name in methods}
    for seed in range(options.seeds):
        for name, method in methods.items():
            if seed < options.peer_seeds or not name.startswith("SB3"):
                results[name].append(method(seed))
    seconds = {name: statistics.median(result[0] for result in own) for name, own in results.items()}
    best = min(seconds["SB3 a2c"], seconds["SB3 ppo"])
    print("| Method | Seconds | Steps | Seeds that reach 475 | Against SB3's better |\n|---|---|---|---|---|")
    for name, own in results.items():
        steps, reached = statistics.median(result[1] for result in own), sum(result[2] for result in own)
        cells = f"{seconds[name]:.2f} | {steps:,.0f} | {reached} of {len(own)} | {best / seconds[name]:.1f}×"
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()

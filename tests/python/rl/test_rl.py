"""The estimators against TorchRL's, and `ringfeed rl` on Gymnasium's environments."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers.command import metrics, weights
from helpers.processes import ENVIRONMENT, run
from ringfeed import _native

COMMAND = [sys.executable, "-m", "ringfeed", "rl", "--out", "run", "--json"]


def test_advantages_and_v_trace_equal_torchrls():
    from torchrl.objectives.value import functional

    # Importing it sets the start method for the whole process.
    multiprocessing.set_start_method("fork", force=True)
    torch.manual_seed(0)
    rewards, values, next_values, now, then = torch.randn(5, 40, 6, 1)
    terminated, truncated = torch.rand(2, 40, 6, 1) < 0.1
    done = terminated | truncated
    next_values[:-1] = torch.where(done[:-1], next_values[:-1], values[1:])
    steps = tuple(
        column.flatten().tolist() for column in (rewards, values, next_values, terminated, truncated)
    )
    columns = values, next_values, rewards, done, terminated

    def assert_close(mine, theirs):
        torch.testing.assert_close(torch.tensor(mine), theirs.flatten(), atol=1e-5, rtol=1e-5)

    for decay in (0.9, 1.0):
        expected, _ = functional.generalized_advantage_estimate(0.97, decay, *columns, time_dim=0)
        assert_close(_native.advantages(steps, 6, 0.97, decay), expected)

    advantages, targets = _native.v_trace(steps, 6, 0.97, (now - then).exp().flatten().tolist())
    # TorchRL gives each episode's estimates exactly when it gets that episode alone.
    expected = torch.empty(2, 40, 6, 1)
    for env in range(6):
        ends = sorted({40, *(done[:, env, 0].nonzero().flatten() + 1).tolist()})
        for start, end in zip([0, *ends], ends, strict=False):
            own = [column[start:end, env] for column in (now, then, *columns)]
            expected[:, start:end, env] = torch.stack(functional.vtrace_advantage_estimate(0.97, *own))
    assert_close(advantages, expected[0])
    assert_close(targets, expected[1])


def test_gymnasiums_cart_pole_gives_the_built_in_ones_run():
    summary = json.loads(
        run([*COMMAND, "CartPole-v1", "--gymnasium", "--algo", "a2c", "--max-steps", 9600]).stdout
    )
    built_in = json.loads(run([*COMMAND, "--overwrite", "--algo", "a2c", "--max-steps", 9600]).stdout)
    assert [summary[key] for key in ("steps", "episodes", "mean_return")] == [
        built_in[key] for key in ("steps", "episodes", "mean_return")
    ]


BANDIT = """
import gymnasium, numpy as np
from helpers.faults import first_time
from helpers.faults import segfault

class Bandit(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(side=gymnasium.spaces.Discrete(2))
    action_space = gymnasium.spaces.Box(-1, 1, (2, 1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return {"side": self.side}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        if first_time("raised"):
            raise KeyError("once")
        if first_time("crashed"):
            segfault()
        return {"side": self.side}, 100 * float(action[self.side, 0]), False, False, {}

class Broken(Bandit):
    def step(self, action):
        raise KeyError("always")

gymnasium.register("Bandit-v0", Bandit, reward_threshold=270)
gymnasium.register("Broken-v0", Broken)
"""
QUIRKS = """
import gymnasium, numpy as np, random

class Noisy(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Box(0, 3, (1,), np.int64)

    def __init__(self):
        self.bias = random.random()

    def reset(self, *, seed=None, options=None):
        return np.random.rand(1), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.random.rand(1), action + self.bias, random.random() < 0.2, False, {}

class Scaled(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(side=gymnasium.spaces.Box(0, 255, (), np.uint8))

    def reset(self, *, seed=None, options=None):
        return {"side": 0.5}, {}

ONLY = Noisy()
gymnasium.register("Noisy-v0", Noisy, disable_env_checker=True)
gymnasium.register("Scaled-v0", Scaled, disable_env_checker=True)
gymnasium.register("Only-v0", lambda: ONLY, disable_env_checker=True)
"""


@pytest.mark.parametrize("algorithm", ["a2c", "ppo", "impala"])
def test_any_id_with_continuous_actions_is_learnt_through_faults(algorithm):
    Path("bandit.py").write_text(BANDIT)
    done = run([*COMMAND, "bandit:Bandit-v0", "--algo", algorithm, "--time-limit", 3, "--clip-reward", 200])
    summary = json.loads(done.stdout)
    assert summary["reached_target"] and 270 <= summary["mean_return"] <= 300 and summary["restarts"] == 1
    assert "SIGSEGV" in done.stderr and weights()["log_std"].shape == (2,)
    assert metrics()[-1]["episodes"] == summary["episodes"]


def test_global_draws_follow_the_seed_at_any_worker_count():
    def mean_return(seed, workers):
        options = ["--seed", seed, "--workers", workers, "--envs", 4, "--max-steps", 512, "--overwrite"]
        return json.loads(run([*COMMAND, "quirks:Noisy-v0", *options]).stdout)["mean_return"]

    Path("quirks.py").write_text(QUIRKS)
    assert mean_return(1, 1) == mean_return(1, 3) != mean_return(2, 3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["Nowhere-v0"], 2, "cannot use `Nowhere-v0`"),
        (["quirks:Scaled-v0"], 1, "uint8, which cannot hold"),
        (["quirks:Only-v0", "--workers", "1"], 1, "gives the same environment twice"),
        (["bandit:Broken-v0"], 1, "in step failed: KeyError: 'always'"),
        (["bandit:Broken-v0", "--algo", "a2c"], 1, "in step failed: KeyError: 'always'"),
    ],
)
def test_an_environment_that_cannot_be_used_is_an_error(arguments, status, message):
    Path("bandit.py").write_text(BANDIT)
    Path("quirks.py").write_text(QUIRKS)
    done = subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env=ENVIRONMENT, timeout=120
    )
    assert done.returncode == status and message in done.stderr.split("error: ", 1)[1]

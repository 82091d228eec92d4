"""`ringfeed rl` on the built-in environments."""

import json
import random
import shutil
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from helpers.command import history, last_logged, metadata, metrics, model_bytes, refusal, ringfeed, weights
from helpers.paths import ROOT
from helpers.waiting import eventually

ALGORITHMS = ["a2c", "ppo", "impala"]
ENDLESS = ["--target-return", 1000, "--max-steps", 10**12]


def rl(*arguments, out="run"):
    return json.loads(ringfeed("rl", *arguments, "--out", out, "--json").stdout)


def greedy_return(game, folder="run"):
    """The stored policy's mean return in Gymnasium, computed from the documented file alone."""
    tensors, env, total = weights(folder), gymnasium.make(game), 0
    for seed in range(10):
        (x, _), is_over = env.reset(seed=seed), False
        while not is_over:
            for layer in range(len(metadata(folder)["hidden"]) + 1):
                x = (np.maximum(x, 0) if layer else x) @ tensors[f"layers.{layer}.weight"].T + tensors[
                    f"layers.{layer}.bias"
                ]
            x, reward, terminated, truncated, _ = env.step(x if "log_std" in tensors else x.argmax())
            total, is_over = total + reward, terminated or truncated
    return total / 10


@pytest.mark.usefixtures("on_one_core")
@pytest.mark.parametrize(
    ("game", "algorithm", "target"),
    [("CartPole-v1", "a2c", 475), ("CartPole-v1", "ppo", 475), ("Pendulum-v1", "ppo", -200)],
)
def test_nine_of_ten_seeds_reach_the_target_with_a_policy_that_works_in_gymnasium(game, algorithm, target):
    summaries = [rl(game, "--algo", algorithm, "--seed", seed, out=seed) for seed in range(10)]
    assert sum(summary["mean_return"] >= target and summary["reached_target"] for summary in summaries) >= 9
    assert np.median([greedy_return(game, str(seed)) for seed in range(3)]) > target - 50
    assert history("0")[-1]["mean_return"] == summaries[0]["mean_return"]


@pytest.mark.usefixtures("on_one_core")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nine_of_ten_seeds_reach_the_target_while_environment_workers_are_killed(start, algorithm):
    chance, summaries = random.Random(0), []
    for seed in range(10):
        run = start(
            "--algo", algorithm, "--seed", seed, "--workers", 4, "--max-steps", 10**7, out=seed, command="rl"
        )
        # No run can reach the target, 100 episodes that average 475, in fewer steps.
        for step in sorted(chance.sample(range(1, 100 * 475), 5)):
            if not run.reaches_step(step):
                break
            if victim := run.processes().get(f"rf:env-{chance.randrange(4)}"):
                run.send(victim, signal.SIGKILL)
        summaries.append(run.finish())
    assert sum(summary["reached_target"] for summary in summaries) >= 9
    assert sum(summary["restarts"] for summary in summaries) >= 20


@pytest.mark.parametrize("algorithm", ["a2c", "ppo"])
def test_a_seed_gives_one_model_at_any_worker_count(algorithm):
    for workers in (0, 1, 3):
        rl("pendulum", "--algo", algorithm, "--max-steps", 9000, "--workers", workers, out=workers)
    assert model_bytes("0") == model_bytes("1") == model_bytes("3")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_process_may_be_killed_and_ctrl_c_resumes(start, algorithm):
    run = start("--algo", algorithm, *ENDLESS, command="rl").wait_for_step(2000)
    roles = run.processes().keys() - {"rf:supervisor"}
    more = {"rf:inference", "rf:prefetch-0"} if algorithm == "impala" else set()
    assert roles == {"rf:env-0", "rf:learner-0", "rf:logger"} | more
    for role in sorted(roles):
        run.send(eventually(lambda role=role: run.processes().get(role)), signal.SIGKILL)
        run.wait_for_step(last_logged()["step"] + 10_000)
    run.send(run.owner.pid, signal.SIGINT)
    stopped = run.finish(130)
    assert (stopped["status"], stopped["restarts"]) == ("interrupted", len(roles))
    assert "rl --resume --out run" in run.errors.read_text()

    resumed = rl("--resume", "--max-steps", stopped["steps"] + 5000)
    assert resumed["status"] == "finished" and 5000 <= resumed["steps"] - stopped["steps"] < 5000 + 2048
    steps = [line["step"] for line in history()]
    assert steps == sorted(set(steps)) and steps[-1] == resumed["steps"]
    if algorithm == "impala":
        assert (
            all(step % 256 == 0 for step in steps) and 0 < np.median([line["lag"] for line in metrics()]) < 10
        )


def test_a_time_limit_truncates_and_clipping_changes_only_what_is_learnt():
    assert rl("MountainCar-v0", "--time-limit", 7, "--max-steps", 2048)["mean_return"] == -7
    plain, clipped = (
        rl("pendulum", "--max-steps", 2048, "--time-limit", 9, *more, out=len(more))
        for more in ([], ["--clip-reward", 1])
    )
    assert plain["mean_return"] == clipped["mean_return"] < -9 and model_bytes("0") != model_bytes("2")


def test_bad_settings_and_the_wrong_kind_of_run_are_refused():
    for arguments, message in [
        (["Pong-v5"], "Python package"),
        (["--gymnasium"], "Python package"),
        (["--gamma", 2], "--gamma must be from 0 to 1"),
        (["--envs", 0], "--envs must be at least 1"),
        (["--lr", "nan"], "learning rate"),
        (["--resume"], "no run under runs/"),
    ]:
        assert message in refusal("rl", *arguments)
    assert not Path("runs").exists()
    rl("--max-steps", 1)
    assert "cannot resume with algo" in refusal("rl", "--resume", "--out", "run", "--algo", "a2c")
    assert "cannot resume with env" in refusal("rl", "acrobot", "--resume", "--out", "run")
    assert "`ringfeed rl`" in refusal("train", "--resume", "--out", "run")
    assert "`ringfeed rl`" in refusal("predict", "run", "run/config.toml")


def test_a_run_of_format_1_still_resumes():
    shutil.copytree(ROOT / "tests/fixtures/rl-v1", "run")
    before = history()
    assert rl("--resume", "--max-steps", 6000)["episodes"] > before[-1]["episodes"]
    assert history()[: len(before)] == before

"""`VectorEnv` with a `batch_size`, against each environment stepped alone by Gymnasium."""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

import ringfeed
from helpers.envs import SPACES, Random, assert_equivalent, row_of
from helpers.faults import fail, first_time, hang, segfault
from helpers.paths import ROOT
from helpers.processes import process_named, run
from helpers.waiting import eventually


def follow(envs, alone, batches, check=assert_equivalent):
    """Plays `envs`, and checks each row against the one of `alone` that is given the same actions."""
    space, is_disabled = envs.single_action_space, envs.autoreset_mode is AutoresetMode.DISABLED
    space.seed(0)

    def begun(env, **arguments):
        seen, infos = alone[env].reset(**arguments)
        return seen, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), infos

    expected, counts = [begun(env, seed=5 + env) for env in range(envs.num_envs)], Counter()
    envs.async_reset(seed=5)
    for _ in range(batches):
        result = envs.recv()
        ids = result[4].pop("env_id")
        del result[4]["_env_id"]
        counts.update(ids.tolist())
        for row, env in enumerate(ids):
            check(row_of(envs, result, row), row_of(alone[env], expected[env], 0))
        ended = (result[2] | result[3]) & is_disabled
        if ended.any():
            envs.async_reset(options={"reset_mask": np.isin(np.arange(envs.num_envs), ids[ended])})
            for env in ids[ended]:
                expected[env] = begun(env)
        # They are sent in another order than they came in.
        going = ids[~ended][::-1]
        actions = [space.sample() for _ in going]
        for env, action in zip(going, actions, strict=True):
            expected[env] = alone[env].step(concatenate(space, [action], create_empty_array(space, 1)))
        if actions:
            envs.send(concatenate(space, actions, create_empty_array(space, len(actions))), going)
    envs.close()
    return counts


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("space", SPACES)
def test_each_trajectory_depends_only_on_its_seed_and_its_actions(space, mode):
    make = partial(Random, SPACES[space])
    envs = ringfeed.VectorEnv([make] * 7, autoreset_mode=mode, num_workers=2, batch_size=3)
    follow(envs, [SyncVectorEnv([make], autoreset_mode=mode) for _ in range(7)], 25)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("workers", [0, 2])
def test_built_in_environments_follow_gymnasiums(workers, mode):
    def check(mine, theirs):
        np.testing.assert_allclose(mine[0], theirs[0], atol=1e-4)
        assert mine[1:4] == theirs[1:4] and mine[4].keys() == theirs[4].keys()

    envs = ringfeed.VectorEnv.native("CartPole-v1", 9, num_workers=workers, autoreset_mode=mode, batch_size=4)
    make = partial(gymnasium.make, "CartPole-v1")
    counts = follow(envs, [SyncVectorEnv([make], autoreset_mode=mode) for _ in range(9)], 90, check)
    # With no workers, all are ready at once, and take turns.
    assert workers or min(counts.values()) >= 30


def held_at(moment, name="go"):
    return partial(Random, trouble=lambda now: now == moment and eventually(Path(name).exists))


def test_a_finished_environment_does_not_wait_for_a_slower_one_in_its_worker():
    envs = ringfeed.VectorEnv([Random, held_at(1), Random], num_workers=1, batch_size=1)
    envs.async_reset(seed=0)
    assert [envs.recv()[4]["env_id"][0] for _ in range(3)] == [0, 1, 2]
    envs.send(np.zeros((3, 2, 3)), [2, 1, 0])
    assert envs.recv()[4]["env_id"].tolist() == [2]
    with pytest.raises(multiprocessing.TimeoutError):
        envs.recv(timeout=0.02)
    Path("go").touch()
    assert [envs.recv()[4]["env_id"][0] for _ in range(2)] == [1, 0]


def test_ready_environments_take_turns_and_calls_lose_nothing():
    envs = ringfeed.VectorEnv([Random] * 6, num_workers=3, batch_size=2)
    _, infos = envs.reset(seed=0)
    received = infos["env_id"].tolist()
    envs.set_attr("bonus", 1000)
    for _ in range(2):
        received += envs.step(envs.action_space.sample())[4]["env_id"].tolist()
    assert sorted(received) == list(range(6))
    assert (envs.step(envs.action_space.sample())[1] > 1000).all()


def test_misuse_is_refused_and_changes_nothing():
    envs = ringfeed.VectorEnv([Random] * 4, num_workers=2, batch_size=2)
    with pytest.raises(ResetNeeded):
        envs.recv()
    envs.async_reset(seed=0)
    ids, actions = envs.recv()[4]["env_id"], envs.action_space.sample()
    others = np.setdiff1d(range(4), ids)
    for error, message, misuse in [
        (AlreadyPendingCallError, "not waiting", lambda: envs.send(actions, others)),
        (
            AlreadyPendingCallError,
            "not waiting",
            lambda: envs.async_reset(None, {"reset_mask": np.arange(4) != ids[0]}),
        ),
        (ValueError, "twice", lambda: envs.send(actions, ids[[0, 0]])),
        (ValueError, "from 0 to 3", lambda: envs.send(actions, [-1, 4])),
        (ValueError, "whole numbers", lambda: envs.send(actions, [True, False])),
        (ValueError, "as many actions", lambda: envs.send(actions[:1], ids)),
        (ValueError, "async_reset", lambda: envs.step_async(actions)),
        (ValueError, "from 1 to the 1", lambda: ringfeed.VectorEnv([Random], batch_size=2)),
        (ValueError, "made with a batch_size", ringfeed.VectorEnv.native("CartPole-v1", 1).recv),
    ]:
        with pytest.raises(error, match=message):
            misuse()
    assert envs.recv()[4]["env_id"].tolist() == others.tolist()
    with pytest.raises(NoAsyncCallError, match="for ever"):
        envs.recv()
    envs.send(actions, ids)
    assert envs.recv()[4]["env_id"].tolist() == ids.tolist()


def test_after_an_error_a_reset_drops_what_was_under_way():
    failing = partial(Random, trouble=lambda now: now == 1 and first_time("once") and fail())
    envs = ringfeed.VectorEnv([Random, failing, Random, Random], num_workers=2, batch_size=2)
    envs.reset(seed=0)
    with pytest.raises(KeyError, match="environment 1 in step"):
        for _ in range(10_000):
            envs.step(envs.action_space.sample())
    with pytest.raises(ResetNeeded):
        envs.recv()
    follow(envs, [SyncVectorEnv([Random]) for _ in range(4)], 10)


class Clock(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.observation_space = fault, gymnasium.spaces.Box(0, np.inf, [1])

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        if self.time == 3 and self.fault and first_time("fault"):
            self.fault()
        return np.full(1, self.time, np.float32), 1.0, False, False, {}


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("fault", [fail, segfault, hang, "kill"])
def test_with_restart_each_lost_episode_is_cut_off_once(fault, shared_memory):
    makers = [Clock, partial(Clock, None if fault == "kill" else fault), *[Clock] * 4]
    options = {"restart": True, "timeout": 1 if fault is hang else None, "shared_memory": shared_memory}
    envs = ringfeed.VectorEnv(makers, num_workers=2, batch_size=2, autoreset_mode="SameStep", **options)
    times, faults, since = np.full(6, -1.0), Counter(), Counter()
    lost = [1] if fault is fail else [0, 1, 2]
    envs.async_reset()
    while not all(since[env] > 5 for env in lost):
        seen, _, _, truncated, infos = envs.recv()
        ids = infos["env_id"]
        for row in np.flatnonzero(truncated):
            assert infos["fault"][row] and infos["final_obs"][row] == times[ids[row]]
        assert (seen[:, 0] == np.where(truncated, 0, times[ids] + 1)).all()
        times[ids] = seen[:, 0]
        faults.update(ids[truncated].tolist())
        since.update(env for env in ids.tolist() if faults[env])
        envs.send([0, 0])
        if fault == "kill" and times.min() > 0 and first_time("fault"):
            os.kill(process_named("rf:env-0").pid, signal.SIGKILL)
    assert faults == dict.fromkeys(lost, 1)


def test_actions_of_any_number_of_rows_fit_a_space_of_no_fixed_size():
    envs = ringfeed.VectorEnv([partial(Random, SPACES["text"])] * 2, batch_size=2)
    envs.reset(seed=0)
    for env, action in enumerate(iterate(envs.action_space, envs.action_space.sample())):
        envs.send({"words": (action["words"],), "box": action["box"][None]}, [env])
    assert envs.recv()[1].all()


@pytest.mark.long
def test_the_example_learns_cartpole():
    printed = run([sys.executable, ROOT / "examples/ppo_first_ready.py"]).stdout
    assert "solved" in printed.splitlines()[-1]


def test_an_environments_own_timeout_error_is_a_failure():
    class Impatient(Random):
        def step(self, action):
            raise multiprocessing.TimeoutError("its own")

    envs = ringfeed.VectorEnv([Impatient], batch_size=1)
    envs.reset()
    with pytest.raises(multiprocessing.TimeoutError, match="its own"):
        envs.step(envs.action_space.sample())
    with pytest.raises(ResetNeeded):
        envs.recv()


def test_a_partial_reset_is_refused_during_a_call():
    envs = ringfeed.VectorEnv([Random] * 2, batch_size=2, num_workers=1)
    envs.reset()
    envs.call_async("metadata")
    with pytest.raises(AlreadyPendingCallError):
        envs.reset(options={"reset_mask": np.array([True, False])})
    assert len(envs.call_wait()) == 2

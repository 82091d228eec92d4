"""`VectorEnv` against Gymnasium's `SyncVectorEnv`, and `sb3.VecEnv` against Stable-Baselines3's own."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

import ringfeed
from helpers.envs import BOX, FORKED, SPACES, Random, assert_equivalent, trajectory
from helpers.faults import fail, first_time, hang, segfault
from helpers.processes import is_alive, live_processes, process_named, role, run, script
from helpers.waiting import eventually


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("space", SPACES)
def test_trajectories_equal_sync_vector_envs_and_kept_ones_never_change(space, mode):
    makers = [partial(Random, SPACES[space])] * 5
    expected = trajectory(SyncVectorEnv(makers, autoreset_mode=mode))
    for options in ({"num_workers": 1, "shared_memory": False}, {"num_workers": 3, "copy": False}):
        assert_equivalent(trajectory(ringfeed.VectorEnv(makers, autoreset_mode=mode, **options)), expected)


def test_vector_wrappers_and_differing_spaces_work():
    def wrapped(kind):
        envs = gymnasium.wrappers.vector.NormalizeObservation(
            kind([partial(gymnasium.make, "Pendulum-v1")] * 3)
        )
        return gymnasium.wrappers.vector.DictInfoToList(gymnasium.wrappers.vector.ClipAction(envs))

    assert_equivalent(trajectory(wrapped(ringfeed.VectorEnv), 210), trajectory(wrapped(SyncVectorEnv), 210))

    def bounded(high):
        env = Random()
        env.observation_space = spaces.Box(0, high, (2, 3))
        return env

    makers = [partial(bounded, 1), partial(bounded, 2)]
    with pytest.raises(RuntimeError, match="environment 1 has the observation space"):
        ringfeed.VectorEnv(makers)
    mine, theirs = (
        kind(makers, observation_mode="different") for kind in (ringfeed.VectorEnv, SyncVectorEnv)
    )
    assert mine.observation_space == theirs.observation_space
    assert_equivalent(trajectory(mine), trajectory(theirs))


def test_attributes_calls_and_misuse():
    class Here(Random):
        def where(self):
            return role()

        def close(self):
            time.sleep(0.1)
            with open("closed", "a") as file:
                file.write("x")

    envs = ringfeed.VectorEnv([Here] * 7, num_workers=3)
    assert [envs.call("where").count(f"rf:env-{worker}") for worker in range(3)] == [3, 2, 2]
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(envs.action_space.sample())
    envs.reset(seed=3)
    envs.set_attr("bonus", list(range(7)))
    assert envs.call("scaled", 2, offset=1) == tuple(range(1, 15, 2)) and envs.render() == ("0 steps",) * 7
    assert envs.np_random_seed == tuple(range(3, 10))
    for error, message, misuse in [
        (AttributeError, "environment . in a call", lambda: envs.get_attr("absent")),
        (ValueError, "length equal", lambda: envs.set_attr("bonus", [1])),
        (ValueError, "as many actions", lambda: envs.step(np.zeros((2, 2, 3)))),
        (ValueError, "seeds", lambda: envs.reset(seed=[1])),
        (TypeError, "reset_mask", lambda: envs.reset(options={"reset_mask": [True] * 7})),
        (gymnasium.error.NoAsyncCallError, "step_async", envs.step_wait),
    ]:
        with pytest.raises(error, match=message):
            misuse()
    assert envs.get_attr("bonus") == tuple(range(7))
    envs.close()
    assert Path("closed").read_text() == "x" * 7
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.reset()


def test_a_wait_can_time_out_and_go_on():
    envs = ringfeed.VectorEnv([partial(Random, trouble=lambda at: at == 1 and eventually(Path("go").exists))])
    envs.reset()
    envs.step_async(envs.action_space.sample())
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.1)
    with pytest.raises(gymnasium.error.AlreadyPendingCallError):
        envs.step(envs.action_space.sample())
    Path("go").touch()
    assert envs.step_wait()[1] > 0


FAULTS = {"raise": fail, "crash": segfault, "hang": hang}


def troubled(action, moment, is_once=False):
    def trouble(at):
        if at == moment and (not is_once or first_time("trouble")):
            action()

    return [Random, Random, Random, partial(Random, trouble=trouble)]


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("moment", "phase"), [("build", "its constructor"), ("reset", "reset"), (1, "step")])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_names_the_environment_the_phase_and_the_stack(fault, moment, phase, restart):
    with pytest.raises(
        KeyError if fault == "raise" else RuntimeError, match=f"environment 3 in {phase}"
    ) as caught:
        timeout = 0.7 if fault == "hang" else None
        envs = ringfeed.VectorEnv(
            troubled(FAULTS[fault], moment), num_workers=2, timeout=timeout, restart=restart
        )
        envs.reset()
        for _ in range(100):
            envs.step(envs.action_space.sample())
    assert "in trouble" in str(caught.value) and ("SIGSEGV" in str(caught.value)) == (fault == "crash")


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("fault", [*FAULTS, "kill"])
def test_with_restart_lost_environments_report_a_fault_and_go_on_with_their_settings(fault, mode):
    action = FAULTS.get(fault, lambda: None)
    options = {"autoreset_mode": mode, "restart": True, "timeout": 1 if fault == "hang" else None}
    envs = ringfeed.VectorEnv(troubled(action, 1, is_once=True), num_workers=2, **options)
    envs.set_attr("bonus", [1, 2, 3, 4])
    before, _ = envs.reset(seed=0)
    if fault == "kill":
        process_named("rf:env-1").kill()
    with pytest.warns(RuntimeWarning, match="env-1|environment 3"):
        observations, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
    lost = np.array([False, False, fault != "raise", True])
    assert (
        (infos["fault"] == lost).all()
        and truncated[lost].all()
        and not (terminated | (rewards != 0))[lost].any()
    )
    last = np.stack(infos["final_obs"][lost]) if mode is AutoresetMode.SAME_STEP else observations[lost]
    assert (last == before[lost]).all()
    if mode is AutoresetMode.DISABLED:
        envs.reset(options={"reset_mask": terminated | truncated})
    assert "fault" not in envs.step(envs.action_space.sample())[4]
    assert envs.get_attr("bonus") == (1, 2, 3, 4) and envs.restarts == (fault != "raise")
    seeds = envs.np_random_seed
    assert len(set(seeds)) == 4 and [seed != env for env, seed in enumerate(seeds)] == lost.tolist()


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_without_restart_a_killed_worker_is_an_error_and_a_reset_goes_on():
    envs = ringfeed.VectorEnv([Random] * 4, num_workers=2)
    expected, _ = envs.reset(seed=0)
    process_named("rf:env-0").kill()
    with pytest.raises(RuntimeError, match=r"env-0 died of SIGKILL.*environments 0 to 1"):
        envs.step(envs.action_space.sample())
    assert (envs.reset(seed=0)[0] == expected).all()


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_any_number_of_faults_is_borne_if_good_steps_come_between(mode):
    def make():
        env = Random(trouble=lambda at: at == 2 and (env.tasks.clear() or fail()))
        env.tasks = []
        return gymnasium.wrappers.OrderEnforcing(env)

    envs, faults = ringfeed.VectorEnv([make], restart=True, autoreset_mode=mode), 0
    envs.set_attr("tasks", [[1, 2]])
    envs.reset(seed=0)
    while faults < 25:
        faults += "fault" in envs.step(envs.action_space.sample())[4]
        assert envs.render()[0].endswith("steps") and envs.get_attr("tasks") == ([1, 2],)


def test_a_call_that_cannot_be_read_or_exits_harms_no_environment():
    envs = ringfeed.VectorEnv(
        [partial(Random, trouble=lambda at: at == "exit" and sys.exit())] * 2, num_workers=1
    )
    envs.reset(seed=0)

    class Late:
        pass

    with pytest.raises(pickle.UnpicklingError):
        envs.set_attr("bonus", Late())
    with pytest.raises(RuntimeError, match="SystemExit"):
        envs.call("trouble", "exit")
    assert "fault" not in envs.step(envs.action_space.sample())[4] and envs.np_random_seed == (0, 1)


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_helpers_end_with_their_environment(ending):
    class Helped(Random):
        def __init__(self):
            super().__init__()
            self.helper = subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    envs = ringfeed.VectorEnv([Helped] * 2, num_workers=1)
    helpers = envs.get_attr("helper")
    assert all(map(is_alive, helpers))
    envs.close() if ending == "close" else process_named("rf:env-0").kill()
    eventually(lambda: not any(map(is_alive, helpers)))


def test_spawned_workers_take_lambdas():
    source = """
        import gymnasium
        if __name__ == "__main__":
            envs = ringfeed.VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 3, context="spawn")
            print(envs.reset(seed=0)[0].shape, envs.step(np.ones(3, int))[1])
    """
    assert run(script(source, with_torch=False)).stdout == "(3, 4) [1. 1. 1.]\n"


GAMES = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"]


@pytest.mark.parametrize("game", GAMES)
def test_the_built_in_games_equal_gymnasiums_step_for_step_from_the_same_states(game):
    mine, theirs = ringfeed.VectorEnv.native(game, 8), SyncVectorEnv([partial(gymnasium.make, game)] * 8)
    assert (mine.observation_space, mine.action_space) == (theirs.observation_space, theirs.action_space)
    seeds, ends = [0, 1, 2**32 - 1, 2**32, 2**63 + 5, 7, 8, 9], np.zeros(2)
    np.testing.assert_allclose(mine.reset(seed=seeds)[0], theirs.reset(seed=seeds)[0], atol=1e-6)
    theirs.action_space.seed(0)
    for _ in range(1100):
        states, actions = theirs.get_attr("state"), theirs.action_space.sample()
        if game in GAMES[1:3]:
            # Half of them push with the motion, which reaches the goal and the walls.
            actions[:4] = [2 * (state[-1] > 0) for state in states[:4]]
        mine.set_attr("state", states)
        expected = theirs.step(actions)[:4]
        for own, other in zip(mine.step(actions), expected, strict=False):
            assert own.dtype == other.dtype
            np.testing.assert_allclose(own, other, atol=1e-6)
        ends += np.sum(expected[2:], axis=1)
    assert (ends > 0).tolist() == [game != "Pendulum-v1", game != "CartPole-v1"]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_built_in_trajectories_equal_gymnasiums_at_any_worker_count(mode):
    def played(envs):
        envs.reset(seed=1)
        seen, chance = [], np.random.default_rng(0)
        for _ in range(60):
            seen.append(envs.step(chance.integers(2, size=5)))
            if mode is AutoresetMode.DISABLED and (ended := seen[-1][2] | seen[-1][3]).any():
                envs.reset(options={"reset_mask": ended})
        return seen

    makers = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=20)] * 5
    expected = played(SyncVectorEnv(makers, autoreset_mode=mode))
    for workers in (0, 2):
        envs = ringfeed.VectorEnv.native(
            "cartpole", 5, num_workers=workers, autoreset_mode=mode, max_episode_steps=20
        )
        assert data_equivalence(played(envs), expected) and len(live_processes()) == workers + bool(workers)
    with pytest.raises(ValueError, match="whole number below 2, not 2"):
        envs.reset(), envs.step([0, 1, 2, 0, 0])
    with pytest.raises(ValueError, match="not built in"):
        ringfeed.VectorEnv.native("Pong", 1)


@pytest.mark.parametrize("space", ["box", "flat dict"])
def test_sb3s_steps_and_attributes_equal_its_own(space):
    def played(kind):
        def make():
            env = Random(BOX if space == "box" else spaces.Dict(a=BOX, b=spaces.Discrete(3)))
            # SubprocVecEnv adds to the step's info, which the reset would then clear.
            env.action_space, env.observe = BOX, lambda: vars(env).update(info={}) or Random.observe(env)
            return gymnasium.wrappers.TransformReward(env, float)

        envs, chance = kind([make] * 3), np.random.default_rng(0)
        envs.seed(4)
        envs.set_options([{"steps": 5}, {}, {}])
        seen = [envs.reset(), envs.env_method("scaled", 2, offset=3, indices=[2, 0])]
        for _ in range(30):
            seen += [envs.step(chance.random((3, 2, 3))), envs.get_attr("steps")]
        envs.set_attr("extra", 5, indices=1)
        wrappers = [envs.env_is_wrapped(wrapper) for wrapper in (Monitor, gymnasium.wrappers.TransformReward)]
        seen += [envs.get_attr("extra", 1), envs.has_attr("extra"), envs.has_attr("bonus"), wrappers]
        envs.close()
        return seen

    assert_equivalent(played(ringfeed.sb3.VecEnv), played(FORKED))


@pytest.mark.parametrize(
    ("algorithm", "game"), [(partial(PPO, n_steps=64), "CartPole-v1"), (SAC, "Pendulum-v1")]
)
def test_sb3_learns_the_same_weights_as_on_its_own_environments(algorithm, game):
    def weights(kind):
        envs = VecNormalize(make_vec_env(game, 3, seed=0, vec_env_cls=kind))
        model = algorithm("MlpPolicy", envs, seed=0, policy_kwargs={"net_arch": [8]}).learn(640)
        envs.close()
        assert len(model.ep_info_buffer) >= 3
        return model.policy.parameters_to_vector()

    np.testing.assert_array_equal(weights(ringfeed.sb3.VecEnv), weights(FORKED))


def test_a_fault_lets_sb3_bootstrap():
    envs = make_vec_env(
        "CartPole-v1", 2, vec_env_cls=ringfeed.sb3.VecEnv, vec_env_kwargs={"restart": True, "num_workers": 2}
    )
    before = envs.reset()
    os.kill(process_named("rf:env-1").pid, signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="env-1"):
        _, _, dones, infos = envs.step(np.zeros(2, int))
    assert dones.tolist() == [False, True] and infos[1]["fault"] and infos[1]["TimeLimit.truncated"]
    assert (infos[1]["terminal_observation"] == before[1]).all() and "fault" not in infos[0]

"""Hosted vector environments, against one of the same kind that has all their environments."""

import copy
import os
import signal
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import ringfeed
from helpers.envs import BOX, SPACES, Random, assert_equivalent, trajectory
from helpers.faults import fail, first_time, hang, segfault
from helpers.processes import is_alive, process_named
from helpers.waiting import eventually
from ringfeed.sb3 import VecEnv

concatenate = ringfeed.VectorEnv.concatenate
SAME_STEP = AutoresetMode.SAME_STEP


def vectors(counts, make=Random, **options):
    return [partial(SyncVectorEnv, [make] * count, **options) for count in counts]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("space", SPACES)
def test_trajectories_equal_those_of_one_sync_vector_env(space, mode):
    make, counts = partial(Random, SPACES[space]), (3, 3) if mode is SAME_STEP else (1, 3, 2)
    mine = concatenate(vectors(counts, make, autoreset_mode=mode, copy=False))
    assert mine.metadata["autoreset_mode"] is mode
    assert_equivalent(trajectory(mine), trajectory(SyncVectorEnv([make] * 6, autoreset_mode=mode)))


@pytest.mark.parametrize("space", ["box", "text"])
@pytest.mark.parametrize(
    ("own", "mode"), [("NextStep", "SameStep"), ("Disabled", "SameStep"), ("NextStep", "Disabled")]
)
def test_another_autoreset_mode_is_made_of_partial_resets(own, mode, space):
    make = partial(Random, SPACES[space])
    mine = concatenate(vectors((2, 3), make, autoreset_mode=own, copy=False), autoreset_mode=mode)
    assert_equivalent(trajectory(mine), trajectory(SyncVectorEnv([make] * 5, autoreset_mode=mode)))


def test_what_cannot_be_hosted_is_refused():
    same = vectors([2], autoreset_mode=SAME_STEP)
    for error, message, makers, options in [
        (ValueError, "must make a vector environment", [Random], {}),
        (ValueError, "different autoreset modes", same + vectors([2]), {}),
        (ValueError, "SameStep cannot have NextStep", same, {"autoreset_mode": "NextStep"}),
        (ValueError, "no batch_size", [partial(ale_py.AtariVectorEnv, "pong", 2, batch_size=1)], {}),
        (
            RuntimeError,
            "observation space",
            vectors([1]) + vectors([1], partial(Random, SPACES["discrete"])),
            {},
        ),
    ]:
        with pytest.raises(error, match=message):
            concatenate(makers, **options)


def test_a_vector_that_ignores_the_mask_is_found_out():
    envs = concatenate([partial(gymnasium.make_vec, "CartPole-v1", 3)] * 2, restart=True)
    assert np.array_equal(envs.reset(seed=1)[0][3:], gymnasium.make_vec("CartPole-v1", 3).reset(seed=4)[0])
    envs.reset(options={"reset_mask": np.arange(6) < 3})
    with pytest.raises(ValueError, match="cannot be reset in part"):
        envs.reset(options={"reset_mask": np.arange(6) < 2})
    assert envs.get_attr("gravity") == (9.8,) * 6
    with pytest.raises(ValueError, match="different values"):
        envs.set_attr("gravity", list(range(6)))


def played(envs, steps):
    chance = np.random.default_rng(0)
    results = [envs.reset(seed=3)]
    for step in range(steps):
        results.append(envs.step(chance.integers(2, size=envs.num_envs)))
        if step == 5:
            results.append(envs.reset(options={"reset_mask": np.array([False, True, True, False])})[:1])
    return results


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_environments_give_what_one_of_them_does(mode):
    make = partial(
        ale_py.AtariVectorEnv, "breakout", autoreset_mode=mode, max_num_frames_per_episode=100, noop_max=9
    )
    mine, theirs, ended = concatenate([partial(make, 2)] * 2), make(4), 0
    for own, expected in zip(played(mine, 40), played(theirs, 40), strict=True):
        *columns, infos = own if len(own) > 1 else (*own, {})
        assert all(map(np.array_equal, columns, expected))
        for key, column in (expected[-1] if infos else {}).items():
            rows = np.flatnonzero(own[2] | own[3]) if key == "final_obs" else range(4)
            assert all(np.array_equal(infos[key][row], column[row]) for row in rows), key
        ended += len(own) == 5 and own[3].sum()
    assert ended


def test_envpools_environments_follow_the_seed_and_differ_without_one():
    import envpool

    make = partial(envpool.make_gymnasium, "CartPole-v1", num_threads=1)
    mine = concatenate([partial(make, num_envs=2)] * 2)
    assert np.array_equal(mine.reset()[0], make(num_envs=4).reset()[0])
    with pytest.warns(UserWarning, match="ignored"):
        expected = played(make(num_envs=4, seed=3), 40)
    for own, theirs in zip(played(mine, 40), expected, strict=True):
        if len(own) == 1:
            assert np.array_equal(own[0][1:3], theirs[0])
        else:
            assert all(map(np.array_equal, own[:-1], theirs[:-1]))
            assert own[-1]["env_id"].tolist() == own[-1]["players"]["env_id"].tolist() == [0, 1, 2, 3]
    mine.close()
    envs = VecEnv.concatenate([partial(make, num_envs=2)] * 2)
    envs.reset()
    ends = [
        info for _ in range(30) for info in envs.step(np.zeros(4, int))[3] if "terminal_observation" in info
    ]
    with pytest.raises(ValueError, match="only some"):
        envs.set_attr("mark", 1, [0])
    envs.close()
    assert len(ends) >= 8 and all(abs(info["terminal_observation"][2]) > 0.2 for info in ends)


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("fault", "space"), [(fail, "text"), (segfault, "dict"), (hang, "box")])
def test_a_failed_vector_is_rebuilt_with_its_settings_and_the_others_go_on(fault, space, mode):
    class Endless(Random):
        def step(self, action):
            seen, _, _, _, info = super().step(action)
            return seen, self.bonus, False, False, info

    good = partial(Endless, SPACES[space])
    bad = partial(good, trouble=lambda now: now == 2 and first_time("fault") and fault())
    makers = vectors([3], good, autoreset_mode=mode) + vectors([2], bad, autoreset_mode=mode)
    envs = concatenate(makers, restart=True, timeout=1 if fault is hang else None)
    envs.set_attr("bonus", [1, 2, 3, 4, 5])
    envs.reset(seed=0)
    before = list(
        gymnasium.vector.utils.iterate(envs.observation_space, envs.step(envs.action_space.sample())[0])
    )
    seen, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
    assert truncated.tolist() == infos["fault"].tolist() == [False] * 3 + [True] * 2 and not terminated.any()
    last = (
        infos["final_obs"]
        if mode is SAME_STEP
        else list(gymnasium.vector.utils.iterate(envs.observation_space, seen))
    )
    assert_equivalent(list(last[3:]), before[3:])
    if mode is AutoresetMode.DISABLED:
        envs.reset(options={"reset_mask": truncated})
    elif mode is AutoresetMode.NEXT_STEP:
        assert envs.step(envs.action_space.sample())[1].tolist() == [1, 2, 3, 0, 0]
    assert rewards.tolist() == [1, 2, 3, 0, 0]
    assert envs.step(envs.action_space.sample())[1].tolist() == [1, 2, 3, 4, 5]
    assert envs.get_attr("steps")[2:] == (4 if mode is AutoresetMode.NEXT_STEP else 3, 1, 1)


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_a_vector_that_dies_before_a_partial_reset_still_reports_its_lost_episodes():
    envs = concatenate(vectors([2, 2]), restart=True)
    envs.reset(seed=0)
    os.kill(pid := process_named("rf:env-1").pid, signal.SIGKILL)
    eventually(lambda: not is_alive(pid))
    envs.reset(options={"reset_mask": np.arange(4) == 2})
    assert envs.step(envs.action_space.sample())[4]["fault"].tolist() == [False, False, True, True]


@pytest.mark.parametrize("own", ["NextStep", "SameStep"])
def test_sb3_sees_what_its_own_vector_env_gives(own):
    def play(envs):
        envs.seed(4)
        BOX.seed(0)
        envs.set_attr("bonus", 7, [1, 3])
        results = [envs.reset(), envs.env_method("scaled", 2, indices=[3, 0])]
        for _ in range(30):
            seen, rewards, dones, infos = envs.step(np.stack([BOX.sample() for _ in range(5)]))
            results.append((seen, rewards.astype(float), dones, [plain(info) for info in infos]))
        return results

    def plain(info):
        return {
            key: int(value) if key in ("steps", "TimeLimit.truncated") else value
            for key, value in info.items()
        }

    class Copying(Random):
        """SB3's own would write to an info that the next reset clears."""

        def step(self, action):
            return copy.deepcopy(super().step(action))

    mine = VecEnv.concatenate(vectors((2, 3), autoreset_mode=own))
    assert_equivalent(play(mine), play(DummyVecEnv([Copying] * 5)))


@pytest.mark.parametrize("rebuilder", ["call", "reset"])
def test_a_later_partial_reset_does_not_hide_lost_episodes(rebuilder):
    class Known(Random):
        pid = staticmethod(os.getpid)

    envs, options = concatenate(vectors([2], Known), restart=True), {"reset_mask": np.array([True, False])}
    envs.reset(seed=0)
    os.kill(envs.call("pid")[0], signal.SIGKILL)
    with pytest.warns(Warning):
        envs.call("pid") if rebuilder == "call" else envs.reset(options=options)
        envs.reset(options=options)
        assert envs.step(envs.action_space.sample())[4]["fault"][1]
    assert "fault" not in envs.step(envs.action_space.sample())[4]


def test_attributes_of_a_vectors_wrappers_are_read_and_set():
    def make():
        wrappers, inner = gymnasium.wrappers.vector, gymnasium.make_vec("CartPole-v1", 2)
        return wrappers.ClipReward(wrappers.NormalizeObservation(inner), 0, 1)

    envs = concatenate([make])
    assert envs.get_attr("update_running_mean") == (True, True)
    envs.set_attr("update_running_mean", False)
    assert envs.get_attr("update_running_mean") == (False, False)


def test_ale_takes_a_seed_of_32_bits():
    concatenate([partial(ale_py.AtariVectorEnv, "pong", 1, num_threads=1)]).reset(seed=2**32 - 1)


def test_envpool_takes_a_seed_of_32_bits():
    envs = concatenate([partial(pytest.importorskip("envpool").make_gymnasium, "CartPole-v1", num_envs=2)])
    assert np.array_equal(envs.reset(seed=2**31 + 5)[0], envs.reset(seed=5)[0])

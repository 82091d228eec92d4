"""The types and shapes of what environments return, the episodes around a fault, and time-outs."""

import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import ringfeed
from helpers.envs import FORKED, assert_equivalent
from helpers.faults import first_time, segfault
from helpers.processes import is_alive, process_named
from helpers.waiting import eventually

ASYNC = partial(AsyncVectorEnv, context="fork")
BYTES, FLOATS = spaces.Box(0, 255, (2,), np.uint8), spaces.Box(-np.inf, np.inf, (2,))
ACTIONS = np.zeros(2, int)


class Fixed(gymnasium.Env):
    """Its episodes have two steps, which give `seen`, `reward` and `info`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=FLOATS, seen=(0, 0), reward=1.0, info=None, first=None):
        self.observation_space, self.seen, self.reward, self.info = space, seen, reward, info or {}
        self.first = seen if first is None else first

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.first, {}

    def step(self, action):
        self.steps += 1
        return self.seen, self.reward, self.steps == 2, False, dict(self.info)


def play(envs, steps=3):
    seen = [envs.reset(), *(envs.step(ACTIONS) for _ in range(steps))]
    envs.close()
    return seen


MISFITS = {
    "fractions": (BYTES, np.float32([0.25, 0.5])),
    "too large": (BYTES, np.array([300, 1])),
    "negative": (BYTES, np.int8([-1, 1])),
    "not a number": (BYTES, np.array([np.nan, 1])),
    "overflow": (FLOATS, np.array([1e300, 1])),
    "rounded integer": (FLOATS, np.array([2**24 + 1, 1])),
    "none": (FLOATS, [None, 1.0]),
    "discrete": (spaces.Discrete(3), 1.5),
    "nested": (spaces.Dict(a=spaces.Tuple([FLOATS, BYTES])), {"a": ([0, 0], [0.5, 0.5])}),
    "other size": (FLOATS, np.float32([1, 2, 3])),
    "transposed": (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2), np.float32)),
}


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("case", MISFITS)
def test_an_observation_that_its_space_cannot_hold_is_refused_even_with_restart(case):
    space, seen = MISFITS[case]
    makers = [partial(Fixed, space, seen, first=space.sample())] * 2
    for shared_memory in (True, False):
        envs = ringfeed.VectorEnv(makers, shared_memory, num_workers=1, restart=True)
        envs.reset()
        with pytest.raises(ValueError, match=r"environment . in step: .*(cannot hold|but its space has)"):
            envs.step(ACTIONS)
        envs.close()


FITS = {
    "doubles": (FLOATS, np.array([0.1, np.inf])),
    "whole floats": (BYTES, np.array([3.0, 255.0])),
    "list": (BYTES, [1, 2]),
    "extra axis": (FLOATS, np.float32([[1, 2]])),
    "flat": (spaces.Box(0, 9, (2, 3)), np.arange(6, dtype=np.float32)),
    "scalar": (spaces.Box(0, 9, (1,)), 0.5),
    "discrete": (spaces.Discrete(3), 2),
    "discrete array": (spaces.Discrete(3), np.array([2])),
    "nested": (spaces.Dict(a=FLOATS, b=spaces.Discrete(3)), {"a": np.array([[0.1, 2]]), "b": 1, "more": "x"}),
}


@pytest.mark.parametrize("case", FITS)
def test_observations_and_final_ones_are_those_of_async_vector_env(case):
    makers, mode = [partial(Fixed, *FITS[case])] * 2, AutoresetMode.SAME_STEP
    expected = play(ASYNC(makers, autoreset_mode=mode))
    for shared_memory in (True, False):
        envs = ringfeed.VectorEnv(makers, shared_memory, num_workers=1, autoreset_mode=mode)
        assert_equivalent(play(envs), expected)


@pytest.mark.parametrize("case", ["fractions", "too large", "other size", "doubles", "extra axis", "nested"])
def test_sb3s_observations_are_those_of_subproc_vec_env(case):
    space, seen = (MISFITS | FITS)[case]
    makers = [partial(Fixed, space, seen)] * 2
    if case in ("fractions", "doubles"):
        # Observations of the space's own type come between.
        makers = [partial(Fixed, space, seen, first=space.sample()), partial(Fixed, space, space.sample())]
    assert_equivalent(play(ringfeed.sb3.VecEnv(makers, num_workers=1)), play(FORKED(makers)))


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_sb3s_last_good_observation_is_not_cast_either():
    envs = ringfeed.sb3.VecEnv(
        [partial(Fixed, BYTES, [0.5, 0.5], first=[0, 1])] * 2, num_workers=1, restart=True
    )
    envs.reset(), envs.step(ACTIONS)
    process_named("rf:env-0").kill()
    seen, *_, infos = envs.step(ACTIONS)
    assert (
        seen.tolist() == [[0, 1]] * 2 and [info["terminal_observation"] for info in infos] == [[0.5, 0.5]] * 2
    )


@pytest.mark.parametrize(
    "reward", [np.array([2.5]), np.float32([[2.5]]), [2.5], torch.tensor([2.5]), np.float16(2.5)]
)
def test_a_reward_of_one_number_may_have_any_shape(reward):
    makers = [partial(Fixed, reward=reward), Fixed]
    rewards = [step[1].tolist() for step in play(ringfeed.VectorEnv(makers, num_workers=1))[1:]]
    assert rewards == [[2.5, 1], [2.5, 1], [0, 0]]
    assert play(ringfeed.sb3.VecEnv(makers, num_workers=1))[1][1].tolist() == [2.5, 1]


def test_rewards_of_several_numbers_are_stacked():
    makers = [partial(Fixed, reward=np.array([1.0, 2, own])) for own in (3, 4)]
    *mine, last = play(ringfeed.VectorEnv(makers))
    assert_equivalent(mine, play(ASYNC(makers), 2))
    assert last[1].tolist() == [[0, 0, 0]] * 2
    assert_equivalent(play(ringfeed.sb3.VecEnv(makers)), play(FORKED(makers)))


def test_infos_are_gymnasiums_unless_it_would_change_a_value():
    def infos(kind, pairs):
        makers = [partial(Fixed, info={key: pair[env] for key, pair in pairs.items()}) for env in (0, 1)]
        return play(kind(makers), 1)[1][4]

    kept = {
        "numbers": (0.5, 1),
        "whole": (1, 2.0),
        "flags": (np.True_, np.False_),
        "arrays": (np.float32([0.5, np.nan]), np.array([1, 2])),
        "words": (np.array(["ab"]), np.array(["c"])),
        "objects": (None, 3),
        "nested": ({"a": 1}, {"b": "x"}),
    }
    np.testing.assert_equal(mine := infos(ringfeed.VectorEnv, kept), theirs := infos(SyncVectorEnv, kept))
    assert all(mine[key].dtype == theirs[key].dtype for key in kept if key != "nested")
    changed = {
        "fraction": (0, 0.5),
        "count": (False, 7),
        "precise": (np.float32(1), 0.1),
        "huge": (1, 2**70),
        "missing": (1.0, None),
        "arrays": (np.uint8([1]), np.array([300])),
        "words": (np.array(["a"]), np.array(["bc"])),
        "lengths": (np.zeros(2), np.ones(1)),
        "mixed": ({"a": 1}, 2),
    }
    mine = infos(ringfeed.VectorEnv, changed)
    np.testing.assert_equal({key: tuple(mine[key]) for key in changed}, changed)


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("fault", ["kill", "kill twice", "kill and call", "crash in reset", "raise in reset"])
def test_a_fault_between_episodes_adds_none(fault):
    class Fragile(Fixed):
        def reset(self, *, seed=None, options=None):
            if Path("ended").exists() and fault.endswith("reset") and first_time("failed"):
                segfault() if fault.startswith("crash") else {}["no such level"]
            return super().reset()

    def kill():
        restarts = envs.unwrapped.restarts
        process_named("rf:env-0").kill()
        eventually(lambda: envs.unwrapped.restarts > restarts and process_named("rf:env-0"))

    envs = RecordEpisodeStatistics(ringfeed.VectorEnv([Fragile] * 2, num_workers=1, restart=True))
    envs.reset(), envs.step(ACTIONS)
    if fault == "kill twice":
        kill()
    assert ("fault" in envs.step(ACTIONS)[4]) == (fault == "kill twice")
    Path("ended").touch()
    if fault.startswith("kill"):
        kill()
    if fault == "kill and call":
        assert envs.unwrapped.get_attr("steps") == (0, 0)
    assert not any("fault" in envs.step(ACTIONS)[4] for _ in range(3))
    assert list(envs.length_queue) == [2] * 4


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_a_kill_cuts_off_only_the_episodes_that_are_under_way():
    envs = ringfeed.VectorEnv([Fixed] * 2, num_workers=1, restart=True)
    envs.reset(), envs.step(ACTIONS), envs.reset(options={"reset_mask": np.array([False, True])})
    assert envs.step(ACTIONS)[2].tolist() == [True, False]
    process_named("rf:env-0").kill()
    *_, truncated, infos = envs.step(ACTIONS)
    assert truncated.tolist() == infos["fault"].tolist() == [False, True]


class Waiting(Fixed):
    """Each of its methods waits while there is a file of that name."""

    def wait(self, name):
        while Path(name).exists():
            time.sleep(0.005)
        return os.getpid()

    def reset(self, *, seed=None, options=None):
        self.wait("reset")
        return super().reset()

    def step(self, action):
        self.wait("step")
        return super().step(action)

    def close(self):
        self.wait("close")
        Path("closed").touch()


@pytest.mark.parametrize(("call", "timeout"), [("reset", 0.02), ("step", 0.02), ("step", 0), ("call", 0.02)])
def test_a_wait_times_out_even_if_the_answer_is_near(call, timeout):
    class Slow(Waiting):
        def wait(self, name):
            time.sleep(0.15 if name == call else 0)

    def times_out():
        getattr(envs, f"{call}_async")(*{"reset": [], "step": [ACTIONS], "call": ["wait", "call"]}[call])
        try:
            getattr(envs, f"{call}_wait")(timeout)
        except multiprocessing.TimeoutError:
            return True
        return False

    envs = ringfeed.VectorEnv([Slow] * 2, num_workers=2)
    envs.reset()
    # On a busy machine, the answer may be there before the wait begins.
    eventually(times_out)
    assert len(getattr(envs, f"{call}_wait")(60)) == (5 if call == "step" else 2)


def test_a_reset_after_a_stuck_step_keeps_its_timeout():
    envs = ringfeed.VectorEnv([partial(Waiting, first=(7, 7))] * 2, num_workers=1)
    envs.reset()
    Path("step").touch()
    envs.step_async(ACTIONS)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.02)
    envs.reset_async()
    with pytest.raises(multiprocessing.TimeoutError):
        envs.reset_wait(0.02)
    Path("step").unlink()
    assert envs.reset_wait()[0].tolist() == [[7, 7]] * 2 and envs.get_attr("steps") == (0, 0)


@pytest.mark.parametrize(
    ("stuck", "options"),
    [("close", {"timeout": 0.1}), ("step", {"timeout": 0.1}), ("step", {"terminate": True})],
)
def test_close_kills_what_is_still_busy_at_its_timeout(stuck, options):
    envs = ringfeed.VectorEnv([Waiting] * 2, num_workers=2)
    pids = envs.call("wait", "nothing")
    envs.reset()
    Path(stuck).touch()
    envs.step_async(ACTIONS)
    envs.close(**options)
    # A worker that had only been asked to stop would go on now, and close its environment.
    Path(stuck).unlink()
    eventually(lambda: not any(map(is_alive, pids)))
    assert envs.closed and not Path("closed").exists()


def test_close_with_a_timeout_finishes_a_pending_step_and_closes():
    envs = ringfeed.VectorEnv([Waiting] * 2)
    envs.reset()
    envs.step_async(ACTIONS)
    envs.close(timeout=60)
    assert Path("closed").exists()


def test_sb3_refuses_to_wait_for_a_step_that_a_call_has_dropped():
    envs = ringfeed.sb3.VecEnv([Fixed] * 2)
    envs.reset(), envs.step_async(ACTIONS), envs.get_attr("steps")
    with pytest.raises(gymnasium.error.NoAsyncCallError):
        envs.step_wait()

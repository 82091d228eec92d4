"""PettingZoo's parallel environments, against the same ones stepped by hand."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import ringfeed
from helpers.envs import assert_equivalent, row_of
from helpers.faults import first_time, segfault

AGENTS = ["red", "green", "late"]
SEEN = spaces.Dict(place=spaces.Box(0, 1000, [2]), mood=spaces.Discrete(3))
BLANK = {"mood": np.int64(0), "place": np.zeros(2, np.float32)}


class Arena(ParallelEnv):
    """Agents leave at random, and one joins in the second step."""

    metadata, render_mode, possible_agents = {"name": "arena"}, None, AGENTS

    def __init__(self, trouble=None):
        self.trouble, self.chance, self.bonus = trouble, np.random.default_rng(), 0

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observe(self):
        draw = self.chance
        return {
            agent: {"place": draw.random(2, np.float32), "mood": draw.integers(3)} for agent in self.agents
        }

    def reset(self, seed=None, options=None):
        self.chance = self.chance if seed is None else np.random.default_rng(seed)
        self.agents, self.time = AGENTS[:2], 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        if self.trouble:
            self.trouble(self)
        self.agents = self.agents + AGENTS[2:] * (self.time == 2)
        rewards = {agent: self.bonus + actions.get(agent, 9) for agent in self.agents}
        terminated = {agent: self.chance.random() < 0.25 for agent in self.agents}
        truncated = dict.fromkeys(self.agents, self.time == 6)
        seen, infos = self.observe(), {agent: {"time": self.time} for agent in self.agents} | {"common": {}}
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return seen, rewards, terminated, truncated, infos


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_rows_are_the_agents_and_the_mask_says_who_acts(mode):
    envs, arenas = ringfeed.VectorEnv.multi_agent([Arena] * 3, num_workers=2, autoreset_mode=mode), []
    assert (envs.num_envs, envs.possible_agents) == (9, AGENTS)
    seen, infos = envs.reset(seed=7)
    for number in range(3):
        arenas.append(Arena())
        assert np.array_equal(seen["place"][3 * number], arenas[-1].reset(7 + number)[0]["red"]["place"])
    assert infos["agent_mask"].tolist() == [True, True, False] * 3
    for _ in range(40):
        actions = envs.action_space.sample()
        result = envs.step(actions)
        for number, arena in enumerate(arenas):
            own = {agent: actions[3 * number + AGENTS.index(agent)] for agent in arena.agents}
            last, rewards, terminated, truncated, infos = (
                arena.step(own) if own else (arena.reset()[0], {}, {}, {}, {})
            )
            seen = arena.reset()[0] if mode is AutoresetMode.SAME_STEP and not arena.agents else last
            for row, agent in enumerate(AGENTS, 3 * number):
                observation, *numbers, info = row_of(envs, result, row)
                assert_equivalent(observation, seen.get(agent, BLANK))
                assert numbers == [part.get(agent, 0) for part in (rewards, terminated, truncated)]
                assert info["agent_mask"] == (agent in arena.agents)
                if mode is AutoresetMode.SAME_STEP and any(numbers[1:]):
                    assert_equivalent(info["final_obs"], last[agent])
                    assert info["final_info"] == infos[agent]
                else:
                    assert "final_obs" not in info
                    assert info.get("time") == (infos.get(agent, {}) if seen is last else {}).get("time")


def test_calls_seeds_and_partial_resets_go_by_environment():
    envs = ringfeed.VectorEnv.multi_agent([Arena] * 2, num_workers=1)
    envs.set_attr("bonus", [10, 20])
    first = envs.reset(seed=[5, 5])[0]["place"]
    assert np.array_equal(first[:3], first[3:]) and envs.get_attr("bonus") == (10, 20)
    _, rewards, _, _, infos = envs.step(np.ones(6, int))
    assert rewards.tolist() == [11, 11, 0, 21, 21, 0]
    seen, after = envs.reset(seed=4, options={"reset_mask": np.arange(6) >= 3})
    assert np.array_equal(seen["place"][3:], first[3:]) and envs.get_attr("time") == (1, 0)
    assert after["agent_mask"].tolist() == [*infos["agent_mask"][:3], True, True, False]
    with pytest.raises(ValueError, match="all of an environment's agents"):
        envs.reset(options={"reset_mask": np.arange(6) == 1})


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_crash_cuts_off_the_agents_that_were_there(mode):
    crashing = partial(Arena, lambda _: first_time("crash") and segfault())
    envs = ringfeed.VectorEnv.multi_agent([Arena, crashing], num_workers=2, restart=True, autoreset_mode=mode)
    envs.reset(seed=0)
    _, _, _, truncated, infos = envs.step(np.zeros(6, int))
    assert truncated.tolist() == infos["fault"].tolist() == [False] * 3 + [True, True, False]
    if mode == "NextStep":
        assert not infos["agent_mask"][3:].any()
        infos = envs.step(np.zeros(6, int))[4]
    assert infos["agent_mask"][3:].tolist() == [True, True, False]


def test_what_has_no_rows_is_refused():
    class Uneven(Arena):
        def action_space(self, agent):
            return spaces.Discrete(len(agent))

    for message, make in [("pad them", Uneven), ("parallel environment", lambda: parallel_to_aec(Arena()))]:
        with pytest.raises(ValueError, match=message):
            ringfeed.VectorEnv.multi_agent([make])


def test_an_agent_that_has_gone_ends_only_once():
    class Lingering(Arena):
        def step(self, actions):
            self.agents = AGENTS[:2]
            seen, self.agents = self.observe(), ["green"]
            return seen, {"red": 1, "green": 1}, {"red": True, "green": False}, {}, {}

    envs = ringfeed.VectorEnv.multi_agent([Lingering])
    for _ in range(2):
        envs.reset()
        assert envs.step(envs.action_space.sample())[2].tolist() == [True, False, False]
        seen, rewards, terminated, *_ = envs.step(envs.action_space.sample())
        assert rewards.tolist() == [0, 1, 0] and not terminated.any() and not seen["place"][0].any()

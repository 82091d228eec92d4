"""Environments that share a worker behave as they do in processes of their own."""

import copy
import multiprocessing
import random
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

import ringfeed
from helpers.envs import FORKED, assert_equivalent
from helpers.processes import process_named, run
from ringfeed._env import generator_memory

ASYNC = partial(AsyncVectorEnv, context="fork")


def draws():
    """One normal draw leaves a spare one in each generator."""
    return np.array([random.gauss(0, 1), np.random.randn(), torch.randn(()).item()])


class Noise(gymnasium.Env):
    """It draws from the global generators only at a reset, and from step `first` on."""

    observation_space, action_space = spaces.Box(-9, 9, (3,), np.float64), spaces.Discrete(2)

    def __init__(self, first=0, seeds_itself=False):
        self.first, self.seeds_itself, self.steps = first, seeds_itself, 0

    def reset(self, *, seed=None, options=None):
        if self.seeds_itself and seed is not None:
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return draws(), {}

    def step(self, action):
        self.steps += 1
        seen = draws() if self.steps >= self.first else np.zeros(3)
        return seen, 0.0, bool(seen[0] > 1), False, {}

    def draw(self):
        return draws()


def play(envs, seed, steps=20):
    """The observations as `[time, environment, generator]`."""
    seen = [envs.reset(seed=seed)[0]]
    seen += [envs.step(np.zeros(envs.num_envs, int))[0] for _ in range(steps)]
    return np.array([*seen, envs.call("draw")])


def played(kind, makers, seed, steps=20, **options):
    envs = kind(makers, **options)
    seen = play(envs, seed, steps)
    envs.close()
    return seen


def is_distinct(values):
    return len(np.unique(values)) == np.size(values)


@pytest.mark.parametrize("first", [0, 15])
def test_global_draws_differ_and_follow_the_seed_at_any_worker_count(first):
    observed = partial(played, ringfeed.VectorEnv, [partial(Noise, first)] * 4)
    expected = observed(0, num_workers=4)
    assert is_distinct(expected[first:])
    for workers in (1, 3):
        np.testing.assert_array_equal(observed(0, num_workers=workers), expected)
    # Environment n gets the seed plus n.
    np.testing.assert_array_equal(observed(1, num_workers=2)[:, :3], expected[:, 1:])


@pytest.mark.parametrize("is_layout_known", [True, False])
def test_environments_that_seed_the_global_generators_draw_as_in_gymnasium(is_layout_known, monkeypatch):
    def unknown(window, expected):
        raise generator_memory.UnknownLayout

    if not is_layout_known:
        monkeypatch.setattr(generator_memory, "_find", unknown)
    makers = [partial(Noise, seeds_itself=True)] * 3
    np.testing.assert_array_equal(
        played(ringfeed.VectorEnv, makers, 7, num_workers=1), played(ASYNC, makers, 7)
    )


def test_the_quick_way_to_switch_generators_works_with_the_installed_libraries():
    numpy = np.random.RandomState(bits := np.random.MT19937())
    with torch.random.fork_rng(devices=[]):
        memories = generator_memory.of_torch(torch)
    memories += generator_memory.of_python(random.Random()) + generator_memory.of_numpy(numpy, bits)
    assert [len(memory) for memory in memories] == [2544, 2500, 2500, 16]


def test_without_a_seed_environments_and_pools_differ_and_the_trainers_generators_are_untouched():
    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draws()
    seed()
    assert is_distinct([played(ringfeed.VectorEnv, [Noise] * 3, None, 2, num_workers=2) for _ in range(2)])
    assert (draws() == expected).all()


def test_constructors_draws_differ_and_follow_the_trainers_numpy_and_torch():
    def make():
        env = Noise()
        env.drawn = draws()
        return env

    def drawn(seed, workers):
        np.random.seed(seed), torch.manual_seed(seed)
        return np.array(ringfeed.VectorEnv([make] * 3, num_workers=workers).get_attr("drawn"))[:, 1:]

    assert is_distinct([drawn(0, 1), drawn(1, 1)]) and (drawn(0, 1) == drawn(0, 3)).all()


def test_sb3s_seed_decides_the_global_draws():
    def starts(seed, workers):
        envs = ringfeed.sb3.VecEnv([Noise] * 3, num_workers=workers)
        envs.seed(seed)
        seen = [envs.reset(), envs.step(np.zeros(3, int))[0]]
        envs.close()
        return np.array(seen)

    assert is_distinct([starts(0, 1), starts(9, 1)]) and (starts(0, 1) == starts(0, 3)).all()


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("fault", ["kill", "raise"])
def test_rebuilt_environments_draw_anew_and_still_follow_the_seed(fault):
    class Failing(Noise):
        def step(self, action):
            if action:
                raise KeyError("as asked")
            return draws(), 0.0, False, False, {}

    def after_a_fault(envs):
        before = play(envs, 0, 2)
        if fault == "kill":
            process_named("rf:env-0").kill()
        assert envs.step(np.full(2, fault == "raise"))[4]["fault"].all()
        return np.array([*before, *(envs.step(np.zeros(2, int))[0] for _ in range(3))])

    envs = ringfeed.VectorEnv([Failing] * 2, num_workers=1, restart=True)
    first = after_a_fault(envs)
    assert is_distinct(first)
    np.testing.assert_array_equal(after_a_fault(envs), first)


def test_torch_is_not_imported_unless_an_environment_does_so():
    Path("script.py").write_text("""
import sys, gymnasium, numpy as np, ringfeed

class Late(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 1, ())

    def reset(self, seed=None, options=None):
        return 0, {"has_torch": "torch" in sys.modules}

    def load(self):
        import torch

    def step(self, action):
        return sys.modules["torch"].rand(()).item(), 0, False, False, {}

envs = ringfeed.VectorEnv([Late] * 3, num_workers=1)
assert not envs.reset(seed=0)[1]["has_torch"].any() and "torch" not in sys.modules
envs.call("load")
envs.reset(seed=[4, 5, 4])
first, other, same = envs.step(np.zeros(3))[0]
print(first == same != other)
""")
    assert run([sys.executable, "script.py"]).stdout == "True\n"


class Holder(gymnasium.Env):
    """It is no wrapper, and cannot be pickled."""

    def __init__(self, inner):
        self.simulators, self.lock = {"main": inner}, threading.Lock()
        self.observation_space, self.action_space = inner.observation_space, inner.action_space

    def reset(self, *, seed=None, options=None):
        return self.simulators["main"].reset(seed=seed)

    def step(self, action):
        return self.simulators["main"].step(action)


SHARERS = {
    "itself": lambda env: env,
    "wrapped": lambda env: gymnasium.wrappers.TransformReward(env, lambda _: env.unwrapped.state[0]),
    "held": Holder,
}


@pytest.mark.parametrize("sharer", SHARERS)
def test_functions_that_share_an_environment_give_separate_ones(sharer):
    def steps(envs):
        if isinstance(envs, gymnasium.vector.VectorEnv):
            envs.reset(seed=0)
        else:
            envs.seed(0), envs.reset()
        seen = [envs.step(np.array([0, 1, 0, 1]))[:3] for _ in range(15)]
        envs.close()
        return seen

    makers = [partial(SHARERS[sharer], gymnasium.make("CartPole-v1"))] * 4
    assert_equivalent(steps(ringfeed.VectorEnv(makers, num_workers=2)), steps(ASYNC(makers)))
    assert_equivalent(steps(ringfeed.sb3.VecEnv(makers, num_workers=1)), steps(FORKED(makers)))


class Game:
    def __init__(self, size=1):
        self.board = np.zeros(size)
        self.corner, self.moves = self.board[:1], list(range(1000))

    def advance(self):
        self.board[0] += 1
        self.moves[0] += 1
        return np.array([self.corner[0], self.moves[0]])


class Playing(gymnasium.Env):
    observation_space = action_space = spaces.Box(0, 99, (2,), np.float64)

    def __init__(self, game, *others):
        self.game, self.others = game, others

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        action *= 2
        return self.game.advance() + action, 0.0, False, False, {}


def first_step(makers, action=0.0):
    """The observations, and the number of workers when two were asked for."""
    envs = ringfeed.VectorEnv(makers, num_workers=2)
    envs.reset()
    seen = envs.step([np.full(2, action)] * len(makers))[0]
    envs.close()
    return seen.tolist(), envs.num_workers


@pytest.mark.parametrize("size", [1, 100_000])
def test_each_environment_has_its_own_copy_of_what_its_function_refers_to(size):
    game = Game(size)
    env = Playing(game)
    for makers in (
        [lambda: Playing(game)] * 4,
        [partial(Playing, game) for _ in range(4)],
        [lambda: copy.copy(env)] * 4,
        [lambda own=Playing(game): own for _ in range(4)],  # noqa: B008
    ):
        assert first_step(makers) == ([[1, 1]] * 4, 2)


def test_neighbours_do_not_share_an_action():
    assert first_step([lambda: Playing(Game())] * 4, 3.0) == ([[7, 7]] * 4, 2)


def test_what_processes_share_stays_shared_and_each_constructor_runs_once():
    count, raw, queue = multiprocessing.Value("i"), multiprocessing.RawArray("d", 2), multiprocessing.Queue()
    view, tensor, private = np.frombuffer(raw)[1:], torch.zeros(1).share_memory_(), torch.zeros(100_000)
    table = np.zeros(100_000)
    table.flags.writeable = False

    def make():
        with count.get_lock():
            count.value += 1
            raw[0] += 1
            view[0] += 1
            tensor.add_(1)
        queue.put((private.add_(1)[0].item(), table.ctypes.data))
        return Playing(Game())

    assert first_step([make] * 4) == ([[1, 1]] * 4, 2)
    assert [count.value, *raw, tensor.item()] == [4] * 4
    assert [queue.get(timeout=60) for _ in range(4)] == [(1, table.ctypes.data)] * 4


def test_only_what_is_shared_and_cannot_be_copied_takes_a_worker_each():
    def uncopyable():
        game = Game()
        game.levels = (level for level in range(3))
        return game

    assert first_step([partial(Playing, uncopyable())] * 4) == ([[1, 1]] * 4, 4)
    settings = {}
    assert first_step([partial(Playing, uncopyable(), settings) for _ in range(4)]) == ([[1, 1]] * 4, 2)


def test_a_scripts_globals_are_copied_unless_its_classes_use_them():
    Path("script.py").write_text("""
import gymnasium, ringfeed

moves, settings = [], {}

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, moves):
        moves.append(0)
        self.seen = len(moves), settings["rank"], level

def load(rank):
    global level
    level = 10 * rank

def make(rank):
    settings["rank"] = rank
    load(rank)
    assert level == 10 * rank
    return Env(moves)

makers = [lambda rank=rank: make(rank) for rank in range(3)]
print(*ringfeed.VectorEnv(makers, num_workers=1).get_attr("seen"))
""")
    assert run([sys.executable, "script.py"]).stdout == "(1, 0, 0) (1, 1, 10) (1, 2, 20)\n"


def test_the_gpus_are_seeded_once_for_each_seeded_reset(monkeypatch):
    class Counting(Noise):
        def seedings(self):
            return len(seeds)

    seeds = []
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    envs = ringfeed.VectorEnv([Counting] * 5, num_workers=1)
    envs.reset(seed=0), envs.reset(), envs.reset(seed=0)
    assert envs.call("seedings") == (3,) * 5


class Reusing(gymnasium.Env):
    """All instances write into the same observation, reward and info."""

    observation_space, action_space = spaces.Dict(x=spaces.Box(0, 99, (1,))), spaces.Discrete(2)
    seen, info = {"x": np.zeros(1, np.float32)}, {"nested": {"x": np.zeros(1)}, "list": []}

    def show(self):
        self.seen["x"][:] = self.info["nested"]["x"][:] = self.info["list"][:] = [self.count]
        return self.seen

    def reset(self, *, seed=None, options=None):
        self.count = self.start = self.start if seed is None else 10 * seed
        self.popped = (options or {}).pop("level", None)
        return self.show(), self.info

    def step(self, action):
        self.count += 1
        return self.show(), 0.0, self.count == self.start + 2, False, self.info

    def extend(self, items):
        items.append(self.start)
        return items


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_results_hold_what_each_environment_returned_as_it_was_then(mode, shared_memory):
    def assert_holds(info, counts):
        assert info["nested"]["x"].tolist() == info["list"].tolist() == counts

    envs = ringfeed.VectorEnv([Reusing] * 2, shared_memory, num_workers=1, autoreset_mode=mode)
    seen, info = envs.reset(seed=1, options={"level": 3})
    assert seen["x"].tolist() == [[10], [20]] and envs.get_attr("popped") == (3, 3)
    assert_holds(info, [[10], [20]])
    assert [own["x"][0] for own in envs.call("show")] == [10, 20]
    assert envs.call("extend", [0]) == ([0, 10], [0, 20])
    assert_holds(envs.step(np.zeros(2, int))[4], [[11], [21]])
    seen, *_, info = envs.step(np.zeros(2, int))
    if mode is AutoresetMode.SAME_STEP:
        assert_holds(info, [[10], [20]])
        seen, info = {"x": np.array([own["x"] for own in info["final_obs"]])}, info["final_info"]
    assert seen["x"].tolist() == [[12], [22]]
    assert_holds(info, [[12], [22]])


def test_sb3s_infos_hold_what_each_environment_returned_as_it_was_then():
    envs = ringfeed.sb3.VecEnv([Reusing] * 2, num_workers=1)
    envs.seed(1), envs.reset()
    assert [info["list"] for info in envs.step(np.zeros(2, int))[3]] == [[11], [21]]
    infos = envs.step(np.zeros(2, int))[3]
    assert [(info["list"], info["terminal_observation"]["x"][0]) for info in infos] == [
        ([12], 12),
        ([22], 22),
    ]
    assert [info["list"] for info in envs.reset_infos] == [[10], [20]]

"""`VectorEnv` under `make_vec`, under Gymnasium's vector wrappers, and under misuse."""

import multiprocessing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector

import ringfeed
from helpers.envs import SPACES, Random, assert_equivalent
from helpers.waiting import eventually


def play(envs, convert=lambda actions: actions):
    envs.action_space.seed(0)
    results = [envs.reset(seed=2)] + [envs.step(convert(envs.action_space.sample())) for _ in range(12)]
    envs.close()
    return results


def test_make_vec_makes_one_with_the_arguments_and_wrappers_and_again_from_its_spec():
    own, arguments = [wrappers.TimeAwareObservation], {"num_envs": 3, "g": 2.0, "max_episode_steps": 5}
    spec = ringfeed.VectorEnv.env_spec("Pendulum-v1", own, autoreset_mode="SameStep", num_workers=2)
    mine = gymnasium.make_vec(spec, **arguments)
    again = gymnasium.make_vec(mine.spec)
    assert type(mine) is type(again) is ringfeed.VectorEnv and again.num_workers == 2
    options = {"wrappers": own, "vector_kwargs": {"autoreset_mode": "SameStep"}}
    expected = play(gymnasium.make_vec("Pendulum-v1", vectorization_mode="sync", **options, **arguments))
    assert_equivalent([play(mine), play(again)], [expected, expected])


IMAGE = spaces.Box(0, 255, (6, 8, 3), np.uint8)
WRAPPERS = {
    "VectorizeTransformObservation": (SPACES["box"], wrappers.FlattenObservation),
    "VectorizeTransformAction": (SPACES["box"], wrappers.ClipAction),
    "VectorizeTransformReward": (SPACES["box"], partial(wrappers.TransformReward, func=np.sqrt)),
    "TransformObservation": (SPACES["box"], np.negative),
    "FilterObservation": (SPACES["dict"], ["a"]),
    "FlattenObservation": (SPACES["dict"],),
    "GrayscaleObservation": (IMAGE,),
    "ResizeObservation": (IMAGE, (3, 4)),
    "ReshapeObservation": (IMAGE, (48, 3)),
    "RescaleObservation": (SPACES["box"], np.float32(0), np.float32(1)),
    "DtypeObservation": (IMAGE, np.float32),
    "TransformAction": (SPACES["box"], np.negative),
    "RescaleAction": (SPACES["box"], np.float32(0), np.float32(1)),
    "TransformReward": (SPACES["box"], np.sqrt),
    "ClipReward": (SPACES["box"], 0, 1),
    "ArrayConversion": (SPACES["box"], np, np),
}
# These need what the tests do not install: JAX, a screen or a video encoder.
LEFT_OUT = {"JaxToNumpy", "JaxToTorch", "HumanRendering", "RecordVideo"}


@pytest.mark.parametrize("name", sorted(set(vector.__all__) - LEFT_OUT))
def test_a_vector_wrapper_gives_what_it_does_on_sync_vector_env(name):
    def wrapped(envs):
        results = play(getattr(vector, name)(envs, *arguments), convert)
        for infos in (result[-1] for result in results if name == "RecordEpisodeStatistics"):
            infos.get("episode", {}).pop("t", None)
        return [
            [np.asarray(part) if hasattr(part, "numpy") else part for part in result] for result in results
        ]

    def convert(actions):
        return __import__("torch").from_numpy(actions) if name == "NumpyToTorch" else actions

    class Plain(Random):
        def observe(self):
            seen = super().observe()
            self.info.clear()
            return seen

    space, *arguments = WRAPPERS.get(name, (SPACES["box"],))
    makers = [partial(Plain if name in ("NumpyToTorch", "ArrayConversion") else Random, space)] * 4
    expected = wrapped(SyncVectorEnv(makers))
    assert_equivalent(wrapped(ringfeed.VectorEnv(makers)), expected)
    assert_equivalent(
        wrapped(ringfeed.VectorEnv.concatenate([partial(SyncVectorEnv, makers[:2])] * 2)), expected
    )


def during(call, then):
    def misuse(envs):
        getattr(envs, f"{call}_async")(
            *{"step": [envs.action_space.sample()], "call": ["steps"]}.get(call, [])
        )
        then(envs)

    return misuse


def masked(mask):
    return lambda envs: envs.reset(options={"reset_mask": mask})


def closed(then):
    return lambda envs: (envs.close(), then(envs))


MISUSES = {
    "seeds": lambda envs: envs.reset(seed=[1]),
    "mask type": masked([True, True]),
    "mask shape": masked(np.ones(3, bool)),
    "mask dtype": masked(np.ones(2)),
    "mask empty": masked(np.zeros(2, bool)),
    "reset_wait": lambda envs: envs.reset_wait(),
    "step_wait": lambda envs: envs.step_wait(),
    "call_wait": lambda envs: envs.call_wait(),
    "reset in step": during("step", lambda envs: envs.reset_async()),
    "step in reset": during("reset", lambda envs: envs.step_async(envs.action_space.sample())),
    "call in step": during("step", lambda envs: envs.call_async("steps")),
    "set_attr in call": during("call", lambda envs: envs.set_attr("steps", 1)),
    "step_wait in reset": during("reset", lambda envs: envs.step_wait()),
    "values": lambda envs: envs.set_attr("steps", [1, 2, 3]),
    "call of step": lambda envs: envs.call("step"),
    "closed reset": closed(lambda envs: envs.reset()),
    "closed wait": closed(lambda envs: envs.step_wait()),
    "timeout": lambda envs: (Path("hold").touch(), during("step", lambda envs: envs.step_wait(0.01))(envs)),
}
ARGUMENTS = {
    "max_concurrency": {"max_concurrency": 0},
    "max_concurrency type": {"max_concurrency": 1.5},
    "observation_mode": {"observation_mode": "alike"},
    "observation_mode pair": {"observation_mode": (1, 2)},
}


def error_of(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


def assert_same_error(mine, theirs):
    assert type(mine) is type(theirs)
    assert str(theirs).replace("`AsyncVectorEnv`", "`VectorEnv`") in str(mine)
    assert getattr(mine, "name", None) == getattr(theirs, "name", None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises_gymnasiums_error(misuse):
    def error_under(kind):
        envs = kind([partial(Random, trouble=lambda _: eventually(lambda: not Path("hold").exists()))] * 2)
        envs.reset()
        error = error_of(lambda: MISUSES[misuse](envs))
        Path("hold").unlink(missing_ok=True)
        envs.close(terminate=True)
        return error

    assert_same_error(error_under(ringfeed.VectorEnv), error_under(AsyncVectorEnv))


@pytest.mark.parametrize("case", [*ARGUMENTS, "observations", "shapes", "actions"])
def test_wrong_arguments_raise_gymnasiums_error(case):
    def other():
        env = Random()
        setattr(env, "action_space" if case == "actions" else "observation_space", spaces.Box(0, 1, [7]))
        return env

    options = (
        {"observation_mode": (SPACES["box"], SPACES["box"])} if case == "shapes" else ARGUMENTS.get(case, {})
    )
    errors = [
        error_of(partial(kind, [Random, other], **options)) for kind in (ringfeed.VectorEnv, AsyncVectorEnv)
    ]
    for process in multiprocessing.active_children():
        process.kill()
    assert_same_error(*errors)

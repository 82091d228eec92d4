"""What the tests of vector environments compare with, and how."""

from functools import partial

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.vec_env import SubprocVecEnv

FORKED = partial(SubprocVecEnv, start_method="fork")


def assert_equivalent(mine, theirs):
    if isinstance(theirs, dict):
        assert mine.keys() == theirs.keys()
        mine, theirs = [mine[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list | tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        for pair in zip(mine, theirs, strict=True):
            assert_equivalent(*pair)
    else:
        assert data_equivalence(mine, theirs, exact=True), (mine, theirs)

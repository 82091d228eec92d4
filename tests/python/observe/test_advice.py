"""What `top` recommends for the command's runs."""

import os

import pytest

from helpers.command import verdict
from helpers.pictures import photo_folder

ONE_CORE = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
SLOW_IMAGES = ["--epochs", 10**6, "--batch-size", 2, "--test-fraction", 0, "--hidden", 4]


@pytest.mark.parametrize("cache", [[], ["--cache", "1kB"]])
def test_neither_a_cache_that_is_on_nor_workers_beyond_the_cores_are_recommended(start, cache):
    data = photo_folder(count=4, width=1600, height=1200)
    run = start(data, *SLOW_IMAGES, "--transform", "center-crop=4", "--workers", 1, *cache, prefix=ONE_CORE)
    advice = verdict(run.wait_for_step(1).owner.pid, "reading")["advice"]
    assert "--workers" not in advice and ("--cache" in advice) == (not cache)


def test_a_strategy_threads_and_a_batch_size_that_cannot_be_raised_are_not_recommended(start):
    flags = ["--epochs", 10**6, "--strategy", "sync", "--learners", 1, "--batch-size", 2000, "--hidden", 64]
    run = start(*flags, prefix=ONE_CORE).wait_for_step(1)
    assert verdict(run.owner.pid, "learner")["advice"] == "The data keeps up. Use a smaller model."

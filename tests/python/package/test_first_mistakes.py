"""A newcomer's wrong argument is refused at once, with what to pass instead."""

import gymnasium
import pytest
from torchvision import datasets, transforms

import ringfeed

MISTAKES = {
    "not the loader": lambda: ringfeed.compile(ringfeed.DataLoader(range(4))),
    "explain takes a data set": lambda: ringfeed.explain(ringfeed.DataLoader(range(4))),
    "but got Compose": lambda: ringfeed.compile(transforms.Compose([])),
    "but got 'photos'": lambda: ringfeed.compile("photos"),
    "but got <class": lambda: ringfeed.compile(datasets.ImageFolder),
    "a function for each environment.*str": lambda: ringfeed.VectorEnv("CartPole-v1"),
    "a function for each environment.*TimeLimit": lambda: ringfeed.VectorEnv([gymnasium.make("CartPole-v1")]),
    "length should be an integer": lambda: ringfeed.Mix([range(4)], length=1e3),
    "as batch_sampler": lambda: ringfeed.DataLoader(
        range(2), sampler=ringfeed.LengthGroupedSampler([1, 2], 8)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_error_says_what_to_pass(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()

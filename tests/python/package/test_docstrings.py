"""`help()` is enough to use each public name."""

import inspect
import re
import sys

import pytest

from helpers.processes import run
from scripts.run_examples import NAMES, members


def missing_arguments(value):
    """The arguments that the docstring neither lists nor mentions as code."""
    assert value.__doc__, value
    listed = re.findall(r"^ +\**([\w, ]+): ", value.__doc__, re.MULTILINE)
    named = {*", ".join(listed).split(", "), *re.findall(r"`(\w+)`", value.__doc__), "self", "_"}
    return set(inspect.signature(value).parameters) - named if callable(value) else set()


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_and_its_methods_describe_each_argument(name):
    assert not missing_arguments(NAMES[name])
    assert re.search(r"Example:\n.*>>> ", NAMES[name].__doc__, re.DOTALL)
    for method, member in members(NAMES[name]):
        assert not missing_arguments(member), method


def test_the_examples_give_what_they_show():
    run([sys.executable, "-m", "scripts.run_examples"])

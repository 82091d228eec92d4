"""The features together. RINGFEED_TOGETHER_CASES turns this into the long test."""

import os

import pytest

from helpers.together import PROMISES, check_together


@pytest.mark.parametrize("seed", range(int(os.environ.get("RINGFEED_TOGETHER_CASES", len(PROMISES)))))
def test_a_drawn_combination_resumes_as_the_docs_say(seed):
    check_together(seed, ["local"])

"""The features together, with workers on Ray before the resume, or after it, or both."""

import os

import pytest

from helpers.together import check_together

ENGINES = [["ray"], ["ray", "local"], ["local", "ray"]]


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("case", range(int(os.environ.get("RINGFEED_TOGETHER_CASES", 6))))
def test_a_drawn_combination_resumes_as_the_docs_say(case):
    check_together(7 * case + 1, ENGINES[case % 3])

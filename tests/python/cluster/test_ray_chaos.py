"""The loader and the pool on Ray, while the processes on their nodes are killed and suspended at random."""

import os
import sys
from pathlib import Path

import pytest

from helpers.chaos import with_random_faults
from helpers.paths import SCRIPTS


@pytest.mark.parametrize("part", ["loader", "pool"])
def test_chaos_changes_no_result(cluster, part):
    command = [sys.executable, SCRIPTS / "under_chaos.py", "on_ray", part, cluster.address]
    with with_random_faults(command, "progress", root=os.getpid()):
        Path("enough").touch()

import gc
import time

import pytest
import torch  # noqa: F401

import ringfeed
from helpers.nodes import Nodes, is_offline, node_name, reservations
from helpers.waiting import eventually


@pytest.fixture(scope="package")
def nodes():
    if not is_offline():
        pytest.skip(
            "Ray reaches outward, so it is started only under bin/offline, which needs a network namespace"
        )
    nodes = Nodes()
    # The hosts import torch now, which on a busy machine would use up a test's patience.
    with ringfeed.Pool(engine="ray") as pool:
        eventually(
            lambda: set(pool.map(lambda _: time.sleep(0.1) or node_name(), range(6))) == set("abc"), limit=600
        )
    yield nodes
    nodes.close()


@pytest.fixture
def cluster(nodes):
    with nodes.restored():
        yield nodes
    gc.collect()
    eventually(lambda: not reservations(), limit=20)

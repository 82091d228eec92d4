import gc

import pytest

from helpers.nodes import Nodes, is_offline, reservations
from helpers.waiting import eventually


@pytest.fixture(scope="package")
def nodes():
    if not is_offline():
        pytest.skip(
            "Ray reaches outward, so it is started only under bin/offline, which needs a network namespace"
        )
    nodes = Nodes()
    yield nodes
    nodes.close()


@pytest.fixture
def cluster(nodes):
    with nodes.restored():
        yield nodes
    gc.collect()
    eventually(lambda: not reservations(), limit=20)

"""A Ray cluster on this machine, whose nodes are processes."""

import contextlib
import os
import socket
from pathlib import Path
from unittest import mock

import ray
from ray.cluster_utils import Cluster

from helpers.paths import TESTS
from helpers.processes import ENVIRONMENT
from helpers.waiting import eventually

CPUS = 2


def is_offline():
    """Whether this is what `bin/offline` runs."""
    has_only_loopback = [name for _, name in socket.if_nameindex()] == ["lo"]
    return has_only_loopback and (Path.home() / "ray_bootstrap_config.yaml").exists()


def node_name():
    """Says which node the caller runs on."""
    return os.environ.get("TEST_NODE", "")


class Nodes:
    """Three nodes called a, b and c. Each has a resource of its own name, and b has two GPUs on paper."""

    def __init__(self):
        assert is_offline()
        self._cluster, self._nodes = Cluster(), {}
        # A node that is killed is reported within seconds.
        checks = {"initial_delay_ms": 0, "period_ms": 500, "timeout_ms": 20_000, "failure_threshold": 3}
        settings = {f"health_check_{name}": value for name, value in checks.items()}
        # Ray's workers would otherwise get only the processor time that the other tests leave.
        settings["worker_niceness"] = 0
        self.add("a", include_dashboard=False, _system_config=settings)
        self.add("b", num_gpus=2, wait=False)
        self.add("c")
        self._cluster.wait_for_nodes()
        self.address = self._cluster.address
        ray.init(address=self.address, log_to_driver=False)

    def add(self, name, resources=(), variables=(), **options):
        path = os.pathsep.join([str(TESTS / "cluster"), ENVIRONMENT["PYTHONPATH"]])
        with mock.patch.dict(os.environ, {"TEST_NODE": name, "PYTHONPATH": path, **dict(variables)}):
            own = {name: 100, **dict(resources)}
            options = {"num_cpus": CPUS, "resources": own, "object_store_memory": 300 << 20} | options
            self._nodes[name] = self._cluster.add_node(**options)

    def remove(self, name, *, is_graceful=False):
        self._cluster.remove_node(self._nodes.pop(name), allow_graceful=is_graceful)

    def id_of(self, name):
        """What ringfeed's messages show of a node's id."""
        return self._nodes[name].node_id[:8]

    @contextlib.contextmanager
    def restored(self):
        """Removes the nodes that are added in here."""
        before = set(self._nodes)
        try:
            yield
        finally:
            for name in self._nodes.keys() - before:
                self.remove(name, is_graceful=True)
            eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == len(before))

    def close(self):
        ray.shutdown()
        self._cluster.shutdown()


def reservations():
    return [entry for entry in ray.util.placement_group_table().values() if entry["state"] != "REMOVED"]

"""Has Ray reserve resources for each worker, and finds out on which nodes.

Each worker has a placement group of its own. So Ray places as many as fit, places the others when a node
joins, places them again when a node is lost, and shows its autoscaler what is still wanted.
"""

import itertools
import os
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import ray
from ray.util import get_placement_group, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

# Ray places a group within this time, if there is room for it.
_SETTLING_SECONDS = 0.3
# A worker that starts on another's GPU or memory keeps them, so its own are waited for longer.
_SCARCE_SETTLING_SECONDS = 10

_serials = itertools.count()


class Needs(NamedTuple):
    """What each worker needs."""

    resources: dict[str, float]
    runtime_env: dict[str, Any]

    def are_scarce(self) -> bool:
        """Whether workers that share one reservation could run out of it, and not only take turns."""
        return bool(self.resources.keys() & {"GPU", "memory"})


class Node(NamedTuple):
    """A live node."""

    id: str
    name: str
    room: int
    """The workers that it could hold if it had no other work."""


class Reservation(NamedTuple):
    """Where a worker's resources are."""

    node: Node
    gpus: str | None = None
    is_borrowed: bool = False
    """Whether they are another loader's or pool's."""


def connection() -> tuple[str, str] | None:
    """What tells the program's connection to Ray from a later one, or None if it has none."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def check_joined() -> None:
    if not ray.is_initialized():
        raise RuntimeError(
            'engine="ray" needs a Ray cluster, and the program has joined none; call '
            'ray.init(address="auto") on one of its nodes, or ray.init() to start one on this machine'
        )


def live_nodes(needs: Needs) -> dict[str, Node]:
    nodes = {}
    for node in ray.nodes():
        if node["Alive"]:
            name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, id {node['NodeID'][:8]})"
            shares = (node["Resources"].get(kind, 0) / amount for kind, amount in needs.resources.items())
            # Ray counts resources to four decimal places.
            nodes[node["NodeID"]] = Node(node["NodeID"], name, int(round(min(shares), 4)))
    return nodes


def fitting(needs: Needs) -> int:
    """The workers that the cluster could hold. It is at least 1, which makes an autoscaler add a node."""
    check_joined()
    return max(1, sum(node.room for node in live_nodes(needs).values()))


class Reservations:
    """The reservations of one loader's or pool's workers."""

    def __init__(self, needs: Needs) -> None:
        self._needs, self._groups = needs, list[Any]()
        context = ray.get_runtime_context()
        self._job_prefix = f"ringfeed-{context.get_job_id()}-"
        self._prefix = f"{self._job_prefix}{context.get_worker_id()}-"
        self._gpus: dict[tuple[int, str], Future[str]] = {}
        settling = _SCARCE_SETTLING_SECONDS if needs.are_scarce() else _SETTLING_SECONDS
        self._settled, self._placed = time.monotonic() + settling, set[int]()
        self.of_worker: dict[int, Reservation] = {}
        if context.worker.mode == ray.WORKER_MODE:
            _start_janitor(self._prefix)

    @property
    def wanted(self) -> int:
        return len(self._groups)

    def is_complete(self) -> bool:
        return sum(not found.is_borrowed for found in self.of_worker.values()) == self.wanted

    def is_coming(self, worker: int) -> bool:
        """Whether a worker that has no reservation yet should wait for one."""
        return worker in self._placed or time.monotonic() < self._settled

    def want(self, workers: int) -> None:
        """Asks for more reservations, so that there are `workers` in all."""
        while self.wanted < workers:
            self._groups.append(
                placement_group([self._needs.resources], name=f"{self._prefix}{next(_serials)}")
            )

    def refresh(self) -> None:
        """Asks Ray where the reservations are now."""
        table, nodes = placement_group_table(), live_nodes(self._needs)
        borrowed = {worker: old for worker, old in self.of_worker.items() if old.is_borrowed}
        found = {worker: old for worker, old in borrowed.items() if old.node.id in nodes}
        self._placed = set()
        for worker, group in enumerate(self._groups):
            if node := _node_of(table.get(group.id.hex()), nodes):
                self._placed.add(worker)
                if reservation := self._reservation(worker, node):
                    found[worker] = reservation
        if not (found or self._placed) and time.monotonic() > self._settled:
            found = self._borrowed(table, nodes)
        self.of_worker = found

    def _reservation(self, worker: int, node: Node) -> Reservation | None:
        """It is None until the numbers of its GPUs are known, which only a task that has them can tell."""
        if "GPU" not in self._needs.resources:
            return Reservation(node)
        if (worker, node.id) not in self._gpus:
            strategy = PlacementGroupSchedulingStrategy(self._groups[worker])
            task = _visible_gpus.options(num_gpus=self._needs.resources["GPU"], scheduling_strategy=strategy)
            self._gpus[worker, node.id] = task.remote().future()
        answer = self._gpus[worker, node.id]
        if not answer.done():
            return None
        if isinstance(answer.exception(), ray.exceptions.WorkerCrashedError | ray.exceptions.NodeDiedError):
            del self._gpus[worker, node.id]
            return None
        return Reservation(node, answer.result())

    def _borrowed(self, table: dict[str, Any], nodes: dict[str, Node]) -> dict[int, Reservation]:
        """The reservations of the program's other loaders and pools, on any rank.

        A loader for validation would otherwise wait for ever for what the one for training keeps. Cores can
        be shared as they are on one machine, but memory and GPUs could run out.
        """
        if self._needs.are_scarce():
            return {}
        own = (entry for entry in table.values() if entry["name"].startswith(self._job_prefix))
        counts = Counter(filter(None, (_node_of(entry, nodes) for entry in own)))
        turns = ([node] * min(count, node.room) for node, count in counts.items())
        lenders = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*turns)))
        return dict(
            zip(range(self.wanted), (Reservation(node, is_borrowed=True) for node in lenders), strict=False)
        )

    def release(self) -> None:
        # Those that have no node go first, or they would be given what the others leave.
        for worker in sorted(range(self.wanted), key=self.of_worker.__contains__):
            remove_placement_group(self._groups[worker])


def _node_of(entry: dict[str, Any] | None, nodes: dict[str, Node]) -> Node | None:
    return nodes.get(entry["bundles_to_node_id"][0]) if entry and entry["state"] == "CREATED" else None


@ray.remote(num_cpus=0)  # type: ignore[untyped-decorator]
def _visible_gpus() -> str:
    return ",".join(map(str, ray.get_gpu_ids()))


@ray.remote(num_cpus=0, max_concurrency=2)
class _Janitor:
    """Removes a dead caller's reservations. Ray keeps a task's or an actor's until the whole job ends."""

    def __init__(self) -> None:
        # The caller may die before it has asked to be watched.
        self._patience = threading.Timer(600, os._exit, [0])
        self._patience.daemon = True
        self._patience.start()

    def never(self) -> None:
        threading.Event().wait()

    def watch(self, prefix: str, owned: list[Any]) -> None:
        """`owned` holds a reference of the caller's to what never comes, which fails as the caller dies."""
        self._patience.cancel()
        with suppress(ray.exceptions.RayError):
            ray.get(owned)
        for entry in placement_group_table().values():
            if entry["name"].startswith(prefix) and entry["state"] != "REMOVED":
                with suppress(ValueError):
                    remove_placement_group(get_placement_group(entry["name"]))
        ray.kill(ray.get_runtime_context().current_actor)


@cache
def _start_janitor(prefix: str) -> Any:
    # If it is lost with the caller's node, it is started again elsewhere, and finds the caller dead.
    janitor = _Janitor.options(  # type: ignore[attr-defined]
        lifetime="detached", scheduling_strategy="DEFAULT", max_restarts=-1, max_task_retries=-1
    ).remote()
    return janitor.watch.remote(prefix, [janitor.never.remote()])

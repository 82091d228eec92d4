"""How many cores this process may count on."""

import sys

from .. import _native


def cores() -> int:
    """This rank's share of the machine, and in a worker of Ray at most the CPUs that it was given."""
    # A program may have a module of its own that is called `ray`.
    ray = sys.modules["ray"] if "ray.runtime_context" in sys.modules else None
    if not (ray and ray.is_initialized()):
        return _native.cores()
    context = ray.get_runtime_context()
    # Ray Train gives a rank that has a GPU no CPU at all, unless the user asks for some.
    assigned = context.worker.mode == ray.WORKER_MODE and context.get_assigned_resources().get("CPU")
    return min(_native.cores(), max(1, int(assigned))) if assigned else _native.cores()

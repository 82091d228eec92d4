"""Which rank this process is, and how many there are."""

import os

from .._backend import backend
from .samplers import Samplers


def rank_and_world() -> tuple[int, int] | None:
    """The rank and world size of the process group or, before there is one, of the launcher's variables."""
    if group := backend.rank_and_world():
        return group
    rank, world = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    return (int(rank), int(world)) if rank and world else None


def own_rank() -> int:
    group = backend.rank_and_world()
    return group[0] if group else int(os.environ.get("RANK") or 0)


def world_size(samplers: Samplers) -> int | None:
    """The number of ranks that share the data, or None if nothing says so yet."""
    return samplers.ranks() or (rank_and_world() or (None, None))[1]

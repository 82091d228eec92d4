"""Chooses between `_torch` and `_numpy`, which define the same names."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or find_spec("torch"):
    from . import _torch as backend
else:
    from . import _numpy as backend

__all__ = ["backend", "get_worker_info"]


def get_worker_info() -> Any:
    """In a worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere, None."""
    return backend.worker_info()

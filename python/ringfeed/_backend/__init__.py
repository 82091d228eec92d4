"""Chooses between `with_torch` and `without_torch`, which define the same names."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or find_spec("torch"):
    from . import with_torch as backend
else:
    from . import without_torch as backend

__all__ = ["backend", "get_worker_info"]


def get_worker_info() -> Any:
    """In a worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere, None."""
    return backend.worker_info()

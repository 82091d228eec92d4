"""Chooses between `with_torch` and `without_torch`, which define the same names."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or find_spec("torch"):
    from . import with_torch as backend
else:
    from . import without_torch as backend

__all__ = ["backend", "get_worker_info"]


def get_worker_info() -> Any:
    """Tells a data set which worker it runs in. With torch installed, the result is that of torch's function.

    Returns:
        In a loader's worker, an object with its `id`, `num_workers`, `seed` and `dataset`. Elsewhere, None.

    Example:
        >>> class WorkerIds:
        ...     def __len__(self):
        ...         return 4
        ...
        ...     def __getitem__(self, index):
        ...         return ringfeed.get_worker_info().id
        >>> [batch.tolist() for batch in ringfeed.DataLoader(WorkerIds(), batch_size=2, num_workers=2)]
        [[0, 0], [1, 1]]
    """
    return backend.worker_info()

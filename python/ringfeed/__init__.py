"""ringfeed keeps a training loop fed on one Linux machine, and never loses the run."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._native import VERSION

__version__ = VERSION
# `VectorEnv` and `sb3` need other packages, so `import *` leaves them out.
__all__ = [
    "Bridge",
    "DataLoader",
    "ImageFolder",
    "Images",
    "LoaderStats",
    "Logger",
    "Parquet",
    "Pool",
    "PoolStatus",
    "Safetensors",
    "SharedList",
    "TarShards",
    "TokenFile",
    "WorkerDied",
    "get_worker_info",
    "patch_accelerate",
    "transforms",
]

if TYPE_CHECKING:
    from . import sb3 as sb3
    from . import transforms
    from ._accelerate import patch_accelerate
    from ._backend import get_worker_info
    from ._bridge import Bridge
    from ._datasets import ImageFolder, Images, Parquet, Safetensors, TarShards, TokenFile
    from ._loader import DataLoader
    from ._logger import Logger
    from ._pool import Pool, PoolStatus, WorkerDied
    from ._shared_list import SharedList
    from ._stats import LoaderStats
    from ._vector_env import VectorEnv as VectorEnv
else:
    # Importing NumPy or torch starts threads, and the `ringfeed` command must fork without any.
    _HOMES = {
        "Bridge": "._bridge",
        "DataLoader": "._loader",
        "LoaderStats": "._stats",
        "Logger": "._logger",
        "SharedList": "._shared_list",
        "VectorEnv": "._vector_env",
        "get_worker_info": "._backend",
        "patch_accelerate": "._accelerate",
    }
    _HOMES |= dict.fromkeys(["Pool", "PoolStatus", "WorkerDied"], "._pool")
    _HOMES |= dict.fromkeys(
        ["ImageFolder", "Images", "Parquet", "Safetensors", "TarShards", "TokenFile"], "._datasets"
    )

    def __getattr__(name: str) -> object:
        if name in ("sb3", "transforms"):
            return import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'ringfeed' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

"""ringfeed keeps a training loop fed, and never loses the run.

`DataLoader` replaces PyTorch's loader, and `VectorEnv` replaces Gymnasium's `AsyncVectorEnv`. Their workers
write to shared memory, and are replaced when they die. `help()` on any name gives its arguments and an
example, which needs only `import ringfeed`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

# It has to see the start method before the program or a library sets it.
from ._common import start_method as _start_method  # noqa: F401
from ._native import VERSION
from ._old_pickles import OldModules

__version__ = VERSION
# `import *` leaves out `VectorEnv`, `ray` and `sb3`, which need other packages, and `compile`, which Python
# has too.
__all__ = [
    "Bridge",
    "DataLoader",
    "DistributedSampler",
    "ImageFolder",
    "Images",
    "LengthGroupedSampler",
    "LoaderStats",
    "Logger",
    "Mix",
    "Pack",
    "PadCollator",
    "Parquet",
    "Pool",
    "PoolStatus",
    "Safetensors",
    "ShardSampler",
    "SharedList",
    "Storage",
    "TarShards",
    "Text",
    "TokenFile",
    "WorkerDied",
    "explain",
    "get_worker_info",
    "patch",
    "patch_accelerate",
    "transforms",
]

sys.meta_path.append(OldModules())

if TYPE_CHECKING:
    from . import ray as ray
    from . import sb3 as sb3
    from . import transforms
    from ._backend import get_worker_info
    from ._bridge import Bridge
    from ._compile.dataset import compile as compile
    from ._compile.explain import Explanation as Explanation
    from ._compile.explain import explain
    from ._datasets.distributed import DistributedSampler
    from ._datasets.formats import Parquet, Safetensors, TarShards, TokenFile
    from ._datasets.images import ImageFolder, Images
    from ._datasets.length_grouped import LengthGroupedSampler
    from ._datasets.mix import Mix
    from ._datasets.pack import Pack
    from ._datasets.padding import PadCollator
    from ._datasets.shard_sampler import ShardSampler
    from ._datasets.shared_list import SharedList
    from ._datasets.storage import Storage
    from ._datasets.text import Text
    from ._env.vector_env import VectorEnv as VectorEnv
    from ._integrations.accelerate import patch_accelerate
    from ._integrations.patch import patch
    from ._loader.loader import DataLoader
    from ._loader.stats import LoaderStats
    from ._log.logger import Logger
    from ._pool.executor import Pool
    from ._pool.manager import WorkerDied
    from ._pool.status import PoolStatus
else:
    # Importing NumPy or torch starts threads, and the `ringfeed` command must fork without any.
    # The names beyond `__all__` are classes that public methods return, which pickles find here.
    _NAMES = {
        "._backend": ["get_worker_info"],
        "._bridge": ["Bridge"],
        "._compile.dataset": ["compile"],
        "._compile.explain": ["Explanation", "StepReport", "explain"],
        "._datasets.distributed": ["DistributedSampler"],
        "._datasets.fields": ["Row"],
        "._datasets.formats": ["Parquet", "Safetensors", "TarShards", "TokenFile"],
        "._datasets.storage": ["Storage"],
        "._datasets.images": ["ImageFolder", "Images"],
        "._datasets.length_grouped": ["LengthGroupedSampler"],
        "._datasets.mix": ["Mix"],
        "._datasets.pack": ["Pack"],
        "._datasets.padding": ["PadCollator"],
        "._datasets.shard_sampler": ["ShardSampler"],
        "._datasets.shared_list": ["SharedList"],
        "._datasets.shuffler": ["Shuffler"],
        "._datasets.text": ["Text"],
        "._env.vector_env": ["VectorEnv"],
        "._integrations.accelerate": ["patch_accelerate"],
        "._integrations.patch": ["Patch", "patch"],
        "._integrations.patched_loader": ["_patched_loader_class"],
        "._loader.loader": ["DataLoader"],
        "._loader.stats": ["LoaderStats", "NodeStats", "SlowSample", "WorkerMemory"],
        "._log.logger": ["Logger"],
        "._pool.executor": ["Pool"],
        "._pool.manager": ["WorkerDied"],
        "._pool.status": ["NodeStatus", "PoolStatus", "WorkerStatus"],
    }
    _HOMES = {name: module for module, names in _NAMES.items() for name in names}

    def __getattr__(name: str) -> object:
        if name in ("ray", "sb3", "transforms"):
            return import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module 'ringfeed' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

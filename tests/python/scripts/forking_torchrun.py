"""`torchrun`, with ranks that are forks of it, so that their libraries are imported once.

The arguments are the libraries, with commas between them, and then torchrun's own, which name a module.
"""

import gc
import os
import runpy
import sys
from importlib import import_module

from helpers.cheap_forks import use_huge_pages

gc.disable()

import numpy as np  # noqa: E402
import torch.distributed.run  # noqa: E402


def run_rank(module, *arguments):
    # Ranks must not agree merely because they have inherited the same generators.
    np.random.seed()
    torch.seed()
    torch.set_num_threads(1)
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


libraries, *arguments = sys.argv[1:]
for library in libraries.split(","):
    import_module(library)
gc.freeze()
gc.enable()
use_huge_pages()
torch.distributed.run.run_script_path = run_rank
torch.distributed.run.main(["--start-method", "fork", "--run-path", *arguments])
# Unloading the libraries would take seconds.
os._exit(0)

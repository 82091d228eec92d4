"""Runs the torchrun example, and kills rank 1 at a given step of its first attempt."""

import os
import shutil
import signal
import sys
from pathlib import Path

from helpers.rank_records import Points, write

examples, name, fatal_step = sys.argv[1:]
sys.path.append(examples)
example = __import__("torchrun_resume")
rank, attempt, learn = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], example.learn


def learn_or_die(model, optimizer, batch, step):
    if (rank, attempt, str(step)) == ("1", "0", fatal_step):
        os.kill(os.getpid(), signal.SIGKILL)
    write(f"{name}-{attempt}", batch)
    learn(model, optimizer, batch, step)


example.learn, example.BATCH_SIZE = learn_or_die, 4
example.train(Points(), Path(name))
if rank == "0":
    shutil.copy(Path(name, "model.pt"), f"{name}-{attempt}.pt")

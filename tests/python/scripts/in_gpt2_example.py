"""Runs the GPT-2 example briefly, and kills rank 1 at a given step in each of torchrun's attempts."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path

from helpers.paths import ROOT
from helpers.rank_records import append

STEPS = 22


def train(name, fatal_step=None):
    sys.path.append(str(ROOT / "examples"))
    example = import_module("gpt2_elastic")
    learn = example.learn

    def learn_or_die(model, optimizer, batch, step):
        if (os.environ.get("RANK"), step) == ("1", fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)
        append(name, [step, batch["input_ids"].tolist()])
        learn(model, optimizer, batch, step)

    example.learn, example.STEPS = learn_or_die, STEPS
    try:
        example.train(Path(name.partition("-")[0]))
    finally:
        example.learn = learn


if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    train(f"{sys.argv[1]}-{attempt}", int(sys.argv[2 + attempt]))

"""Random kills and interrupts change neither a byte of the model nor a line of the metrics.

RINGFEED_CHAOS_KILLS and RINGFEED_CHAOS_SEED turn this into the long test.
"""

import collections
import os
import random
import shutil
import signal
import time

import pytest

from helpers.command import history, model_bytes, train
from helpers.processes import is_alive
from helpers.waiting import eventually

KILLS = int(os.environ.get("RINGFEED_CHAOS_KILLS", 100))
SEED = int(os.environ.get("RINGFEED_CHAOS_SEED", 0))
RECIPE = "--hidden 128,64 --epochs 100 --batch-size 50 --schedule plateau --plateau-factor 0.9 --log-every 3"
# The faults that end the command come in turn, so that even a short test has each of them.
ENDINGS = ["interrupt", "everything", "supervisor", "owner"]


def kill_workers(run, chance, tally):
    """Kills a few workers, sometimes two at once, and sometimes one that has only just started."""
    for _ in range(chance.randint(1, 12)):
        time.sleep(chance.choice([0, 0.002, 0.01, 0.04]) * chance.random())
        workers = sorted((role, pid) for role, pid in run.processes().items() if role != "rf:supervisor")
        for role, pid in chance.sample(workers, min(len(workers), chance.choice([1, 1, 1, 2]))):
            tally[role.rstrip("-0123456789")] += run.send(pid, signal.SIGKILL)
        if chance.random() < 0.2:
            run.owner.send_signal(signal.SIGUSR1)


def end(run, ending):
    """Returns the exit statuses that are right for this ending."""
    processes = run.processes()
    if ending == "interrupt":
        run.owner.send_signal(signal.SIGINT)
        return [130]
    if ending == "supervisor":
        for pid in {processes.get("rf:supervisor")} - {None}:
            run.send(pid, signal.SIGKILL)
        return [1]
    run.owner.kill()
    for pid in processes.values() if ending == "everything" else []:
        run.send(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, processes.values())), limit=2)
    return [-signal.SIGKILL]


@pytest.mark.parametrize("strategy", ["single", "sync --learners 3"])
def test_chaos_changes_nothing(start, strategy):
    recipe = f"{RECIPE} --strategy {strategy}".split()
    victims = ["rf:learner", "rf:logger", *["rf:prefetch"] * (strategy == "single")]
    train(*recipe, out="undisturbed")
    expected = model_bytes("undisturbed"), history("undisturbed")
    chance, tally, starts = random.Random(SEED), collections.Counter(), 0

    def is_enough():
        kills = sum(count for victim, count in tally.items() if victim.startswith("rf:"))
        return kills >= KILLS and all(tally[name] for name in [*ENDINGS, *victims])

    while not is_enough():
        status = None
        os.mkdir("run")
        while status != 0:
            machine = ["--workers", chance.randint(0, 3), "--threads", chance.randint(1, 2)]
            resume = [] if status is None else ["--resume"]
            run = start(*recipe, *machine, "--checkpoint-every", 0.05, *resume)
            eventually(lambda run=run: "rf:logger" in run.processes() or run.owner.poll() is not None)
            kill_workers(run, chance, tally)
            ending, starts = ENDINGS[starts % len(ENDINGS)], starts + 1
            allowed = [] if is_enough() else end(run, ending)
            run.owner.communicate(timeout=120)
            status = run.owner.returncode
            assert status in [0, *allowed], run.errors.read_text()
            assert status != 1 or "the supervisor was killed" in run.errors.read_text()
            tally[ending] += status != 0
        assert (model_bytes(), history()) == expected
        shutil.rmtree("run")
        tally["runs compared"] += 1
    print(dict(tally))

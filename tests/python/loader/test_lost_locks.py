"""Workers that die while they hold a lock of the user's."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ringfeed
from helpers.loaders import Made
from helpers.processes import ENVIRONMENT

PROGRAM = """
import multiprocessing, os, signal, sys, threading, time, warnings
import ringfeed

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def keep(given):
    global lock
    lock = given

def locked(should_die):
    with lock:
        if should_die:
            die()

def pool(lock, method="fork"):
    with ringfeed.Pool(2, method, keep, [lock], retries=0) as pool:
        pool.submit(locked, True).exception()
        return pool.submit(locked, False).result()

def spawned_pool():
    return pool(multiprocessing.get_context("spawn").Lock(), "spawn")

def managed_pool():
    with multiprocessing.Manager() as manager:
        return pool(manager.Lock())

def environments():
    import gymnasium
    def make():
        locked(False)
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), locked)
    keep(multiprocessing.RLock())
    envs = ringfeed.VectorEnv([make], restart=True)
    envs.reset()
    while True:
        envs.step([0])

def slow_holder(started):
    with lock:
        open(started, "w").close()
        time.sleep(12)

def innocent_death_beside_a_slow_holder():
    with ringfeed.Pool(2, "fork", keep, [multiprocessing.Lock()], retries=0) as pool:
        pool.submit(slow_holder, "started")
        while not os.path.exists("started"):
            time.sleep(0.01)
        pool.submit(die).exception()
        return pool.submit(locked, False).result()

def wait():
    lock.wait()

def innocent_death_before_a_late_event():
    event = multiprocessing.Event()
    with ringfeed.Pool(1, "fork", keep, [event], retries=0) as pool:
        pool.submit(die).exception()
        threading.Timer(12, event.set).start()
        return pool.submit(wait).result()

def innocent_death_before_the_program_holds_the_lock():
    keep(multiprocessing.Lock())
    with ringfeed.Pool(1, "fork", retries=0) as pool:
        pool.submit(die).exception()
        with lock:
            job = pool.submit(locked, False)
            time.sleep(12)
        return job.result()

def hold_through_a_death(pool, held, *arguments):
    with held:
        job = pool.submit(*arguments)
        pool.submit(die).exception()
        time.sleep(12)
    return job.result()

def innocent_death_while_the_program_holds_the_lock():
    keep(multiprocessing.Lock())
    with ringfeed.Pool(2, "fork", retries=0) as pool:
        list(pool.map(locked, [False] * 20))
        return hold_through_a_death(pool, lock, locked, False)

def put_and_die():
    lock.put(0)
    lock.close()
    lock.join_thread()
    die()

def put():
    lock.put(1)

def death_beside_a_full_queue():
    queue = multiprocessing.Queue(1)
    with ringfeed.Pool(1, "fork", keep, [queue], retries=0) as pool:
        pool.submit(put_and_die).exception()
        threading.Timer(12, queue.get).start()
        return pool.submit(put).result()

def new_managed_lock_after_a_loss():
    with multiprocessing.Manager() as manager:
        with ringfeed.Pool(1, "fork", keep, [manager.Lock()], retries=0) as pool:
            pool.submit(locked, True).exception()
        new = manager.Lock()
        with ringfeed.Pool(2, "fork", keep, [new], retries=0) as pool:
            return hold_through_a_death(pool, new, locked, False)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    try:
        print(globals()[sys.argv[1]]())
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.long
def test_a_lost_lock_is_an_error_that_names_the_death_and_a_long_wait_after_another_death_is_none():
    """The cases run at once, since each has to outlast the supervisor's patience."""
    expected = {
        "spawned_pool": "died of SIGKILL on job 0 while it held a lock",
        "managed_pool": "died of SIGKILL on job 0 while it held a lock",
        "environments": "env-0 died of SIGKILL on environment 0 while it held a lock",
        "innocent_death_beside_a_slow_holder": "None\n",
        "innocent_death_before_a_late_event": "None\n",
        "innocent_death_before_the_program_holds_the_lock": "None\n",
        "innocent_death_while_the_program_holds_the_lock": "None\n",
        "death_beside_a_full_queue": "None\n",
        "new_managed_lock_after_a_loss": "None\n",
    }
    Path("program.py").write_text(PROGRAM)
    options = {"stdout": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
    programs = {case: subprocess.Popen([sys.executable, "program.py", case], **options) for case in expected}
    try:
        for case, program in programs.items():
            assert expected[case] in program.communicate(timeout=180)[0], case
    finally:
        for program in programs.values():
            program.kill()


@pytest.mark.filterwarnings("ignore:.*was replaced")
def test_a_lost_lock_is_not_blamed_on_a_sample_and_fails_the_next_loader_too():
    def sample(index):
        with lock:
            if index == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return index

    lock = multiprocessing.Lock()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="prefetch-1 died of SIGKILL on sample 3 while it held a lock"):
            list(ringfeed.DataLoader(Made(8, sample), None, num_workers=2, timeout=2))


LOCKS = []


def use_the_lock():
    with LOCKS[-1]:
        return "used"


@pytest.mark.filterwarnings("ignore:.*was replaced")
def test_a_worker_that_is_killed_waiting_for_a_lock_is_not_taken_for_its_holder():
    lock = multiprocessing.Lock()
    with ringfeed.Pool(1, "fork", LOCKS.append, [lock], deadline=1, retries=0) as pool:
        with lock:
            for _ in range(2):
                assert "deadline" in str(pool.submit(use_the_lock).exception())
        assert pool.submit(use_the_lock).result() == "used"


@pytest.mark.filterwarnings("ignore:.*was replaced")
@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda: multiprocessing.Value("i"), "acquire"),
        (multiprocessing.Condition, "acquire"),
        (multiprocessing.Semaphore, "__enter__"),
    ],
    ids=["value", "condition", "semaphore"],
)
def test_a_lock_is_lost_however_it_was_taken(make, take):
    def sample(_):
        getattr(lock, take)()
        os.kill(os.getpid(), signal.SIGKILL)

    lock = make()
    with pytest.raises(RuntimeError, match="died of SIGKILL on sample 0 while it held a lock"):
        list(ringfeed.DataLoader(Made(1, sample), None, num_workers=1, timeout=2))

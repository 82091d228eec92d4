"""Real signals to a real trainer."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import ringfeed
from helpers.loaders import Made, Shards, draws, rows
from helpers.processes import is_alive, live_processes, started
from helpers.waiting import eventually


def signal_everyone(trainer, number):
    for process in [psutil.Process(trainer.pid), *psutil.Process(trainer.pid).children(recursive=True)]:
        process.send_signal(number)


def test_ctrl_c_interrupts_a_wait_once_and_iteration_goes_on():
    source = """
        def sample(index):
            while index == 3 and not os.path.exists("go"):
                open("stuck", "w").close()
                time.sleep(0.01)
            return index

        loader = ringfeed.DataLoader(Made(8, sample), None, num_workers=2)
        batches = iter(loader)
        seen = [next(batches) for _ in range(3)]
        try:
            print("waiting")
            next(batches)
        except KeyboardInterrupt:
            open("go", "w").close()
        print(seen + list(batches), loader.stats().restarts)
    """
    with started(source) as trainer:
        assert trainer.stdout.readline() == "waiting\n"
        eventually(Path("stuck").exists)
        signal_everyone(trainer, signal.SIGINT)
        assert trainer.communicate(timeout=60) == (f"{list(range(8))} 0\n", "")


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Made(24, draws), {"shuffle": True, "num_workers": 2}),
        (Made(24, lambda index: (index,)), {"shuffle": True}),
        (Shards([10, 14]), {"num_workers": 2}),
        (Shards([23], lambda index: (index,)), {}),
    ],
    ids=["map", "no workers", "iterable", "iterable, no workers"],
)
def test_an_interrupt_at_any_call_loses_no_batch_and_a_state_taken_there_is_exact(dataset, options):
    def make():
        return ringfeed.DataLoader(dataset, 2, generator=torch.Generator().manual_seed(0), **options)

    def interrupt(frame, event, _):
        """Python handles signals as functions start, and as calls to C return."""
        nonlocal countdown
        if event in ("call", "c_return") and os.getpid() == trainer and (countdown := countdown - 1) == 0:
            states.append((len(seen), loader.state_dict()))
            raise KeyboardInterrupt

    expected, trainer, states = rows(make()), os.getpid(), []
    for first in range(1, 300, 7):
        loader, seen = make(), []
        batches = iter(loader)
        for attempt in range(1000):
            countdown = first + attempt % 7 if attempt % 2 == 0 else -1
            sys.setprofile(interrupt)
            try:
                batch = batches.__next__()
                countdown = -1
                seen.append(batch)
            except KeyboardInterrupt:
                pass
            except StopIteration:
                countdown = -1
                break
            finally:
                sys.setprofile(None)
        assert rows(seen) == expected
    assert len(states) > 30
    # Most of the interrupts in one batch leave the same state, and each resume forks workers.
    for count, state in {pickle.dumps(moment): moment for moment in states[::5]}.values():
        if not state["finished"]:
            (loader := make()).load_state_dict(state)
            assert rows(loader) == expected[count:]


def test_a_ctrl_c_during_the_fork_is_not_swallowed():
    source = """
        libc = ctypes.CDLL(None)
        # Holds the trainer inside `fork` until a signal is pending, as a large process's page tables would.
        libc.__register_atfork(None, libc.getchar, None, None)
        loader = ringfeed.DataLoader(range(3), None, num_workers=1)
        try:
            iter(loader)
        except KeyboardInterrupt:
            print("interrupted")
    """
    with started(source) as trainer:
        eventually(lambda: live_processes(trainer.pid))
        trainer.send_signal(signal.SIGINT)
        assert trainer.communicate("\n", timeout=60) == ("interrupted\n", "")


def test_sigterm_to_every_process_runs_the_trainers_handler_once_while_batches_keep_coming():
    source = """
        states = []
        def handle(*_):
            print("handled")
            states.append(loader.state_dict())

        signal.signal(signal.SIGTERM, handle)
        loader = ringfeed.DataLoader(Made(10**9, lambda index: index), None, num_workers=2)
        after = 0
        for expected, batch in enumerate(loader):
            assert batch == expected
            if batch == 10:
                print("running")
            if (after := after + len(states)) == 1000:
                break
        print(loader.stats().restarts)
    """
    with started(source) as trainer:
        assert trainer.stdout.readline() == "running\n"
        signal_everyone(trainer, signal.SIGTERM)
        assert (trainer.stdout.read(), trainer.stderr.read()) == ("handled\n0\n", "")


def test_at_exit_a_busy_worker_finishes_its_sample():
    source = """
        import multiprocessing.util

        def sample(index):
            if index == 1:
                open("started", "w").close()
                while not os.path.exists("closed"):
                    time.sleep(0.01)
                time.sleep(1)
                open("finished", "w").close()
            return index

        batches = iter(ringfeed.DataLoader(Made(2, sample), num_workers=1))
        next(batches)
        while not os.path.exists("started"):
            time.sleep(0.01)
        # This runs at exit, after the loader has been closed.
        multiprocessing.util.Finalize(None, Path("closed").touch, exitpriority=1)
    """
    with started(source) as trainer:
        assert trainer.wait(60) == 0 and Path("finished").exists()


SLOW_IMPORT = """
import multiprocessing, subprocess, sys, time, ringfeed

if __name__ == "__main__":
    # Otherwise a newer Python imports this module in its own fork server, before there is any relay.
    multiprocessing.set_forkserver_preload([])
    # The relay reads its plan only after its imports, so a large one keeps the trainer waiting.
    ringfeed.Pool(1, sys.argv[1], len, [bytes(int(sys.argv[2]))]).submit(int).result()
else:
    subprocess.Popen(["sleep", "600"])
    print("importing", flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize(("method", "size"), [("spawn", 0), ("spawn", 1 << 20), ("forkserver", 0)])
def test_nothing_outlives_a_trainer_that_is_killed_while_its_relay_imports(method, size):
    Path("slow.py").write_text(SLOW_IMPORT)
    with subprocess.Popen([sys.executable, "slow.py", method, str(size)], stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"importing\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    # The resource tracker, the relay and its helper.
    assert len(family) >= 3
    eventually(lambda: not any(is_alive(process.pid) for process in family), limit=10)


def test_each_relay_opens_a_lifeline_of_its_own_once():
    """Some kernels signal all of a pipe's readers when one of them closes it."""

    def lifelines(pool):
        relay = psutil.Process(pool.submit(os.getppid).result()).ppid()
        files = [
            dict(line.split(":", 1) for line in path.read_text().splitlines()) | {"number": path.name}
            for path in Path(f"/proc/{relay}/fdinfo").iterdir()
        ]
        signalling = [file["number"] for file in files if int(file["flags"], 8) & os.O_ASYNC]
        return [os.readlink(f"/proc/{relay}/fd/{number}") for number in signalling]

    with ringfeed.Pool(1, "spawn") as first, ringfeed.Pool(1, "spawn") as second:
        [one], [other] = lifelines(first), lifelines(second)
    assert one != other


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_trainer_even_in_native_code(context, number):
    source = f"""
        def stuck(index):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.write(1, b"stuck\\n")
            # Holds the interpreter lock, and goes back to sleep after any signal.
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(lock)

        if __name__ == "__main__":
            logger = ringfeed.Logger("logs")
            list(ringfeed.DataLoader(Made(9, stuck), num_workers=2, multiprocessing_context="{context}"))
    """
    with started(source) as trainer:
        assert [trainer.stdout.readline() for _ in range(2)] == ["stuck\n"] * 2
        family = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
        assert len(live_processes(trainer.pid)) >= 5
        trainer.send_signal(number)
        assert trainer.wait(60) == -number
        eventually(lambda: not any(map(is_alive, family)), limit=10)
        assert not list(Path("/dev/shm").glob(f"ringfeed.board.{trainer.pid}.*"))
        assert trainer.stderr.read().count("KeyboardInterrupt") == (number == signal.SIGINT)

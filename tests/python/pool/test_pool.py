"""`ringfeed.Pool`, as an executor of `concurrent.futures`."""

import asyncio
import os
import pickle
import random
import signal
import threading
import time
from collections import deque
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from helpers.faults import first_time, segfault
from helpers.loaders import assert_same
from helpers.processes import live_processes, process_named, role, run, script, started
from helpers.waiting import eventually
from ringfeed import Pool, WorkerDied

pytestmark = pytest.mark.filterwarnings("ignore:ringfeed. worker")
either = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


def gated(name="gate"):
    Path("started").touch()
    return eventually(Path(name).exists)


@either
def test_lambdas_closures_and_the_standard_tools_work(threads):
    offset = 3

    class Point:
        def __init__(self, x):
            self.x = x

    with Pool(2, threads=threads) as pool:
        assert isinstance(pool, Executor)
        futures = [pool.submit(lambda x, by=0: Point(x + offset + by), x, by=10) for x in range(500)]
        assert sorted(future.result().x for future in as_completed(futures)) == list(range(13, 513))
        assert type(futures[0].result()) is Point
        for chunksize in (1, 7):
            assert list(pool.map(pow, range(50), range(60), chunksize=chunksize)) == [x**x for x in range(50)]
        assert pool.submit(role).result().startswith("rf:worker") != threads

        async def awaited():
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -4)

        assert asyncio.run(awaited()) == 4
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    assert not live_processes()


def test_arrays_arrive_whole_belong_to_their_holder_and_survive_a_retry_unchanged():
    def change(values):
        values["large"] += 1
        if first_time("died"):
            os.kill(os.getpid(), signal.SIGKILL)
        return values

    large = np.random.default_rng(0).random((1000, 1000))
    rest = [large[::3, 5], large.T, np.array(2), np.empty((0, 3)), np.array(["a"]), torch.ones(9).bfloat16()]
    with Pool(2, retries=1) as pool:
        results = [pool.submit(change, {"large": large + n, "rest": rest}).result() for n in range(30)]
    for number, result in enumerate(results):
        assert_same(result, {"large": large + number + 1, "rest": rest})
        result["large"][:] = 0


@either
def test_an_exception_keeps_its_type_its_fields_and_its_traceback(threads):
    class Odd(KeyError):
        def __init__(self, code, *, detail):
            super().__init__(f"code {code}")
            self.detail = detail

    def failing_job(error):
        raise error()

    with Pool(1, threads=threads) as pool:
        with pytest.raises(Odd, match="code 7") as caught:
            pool.submit(failing_job, lambda: Odd(7, detail=[1])).result()
        assert caught.value.detail == [1] and "in failing_job" in str(caught.getrepr(style="native"))
        assert pool.submit(open, "missing").exception().filename == "missing"
        assert type(pool.submit(failing_job, SystemExit).exception()) is SystemExit


def test_what_cannot_be_sent_fails_its_job_alone_and_is_named():
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    lock = threading.Lock()
    with Pool(1) as pool:
        for future, kind, words in [
            (pool.submit(max, 1, lock), pickle.PicklingError, "argument 1"),
            (pool.submit(dict, mutex=lock), pickle.PicklingError, "argument `mutex`"),
            (pool.submit(lambda: lock), pickle.PicklingError, "function"),
            (pool.submit(threading.Lock), pickle.PicklingError, "result, a lock"),
            (pool.submit(id, Unloadable()), pickle.UnpicklingError, "arguments"),
            (pool.submit(Unloadable), pickle.UnpicklingError, "result"),
        ]:
            assert type(future.exception()) is kind and words in str(future.exception())
        assert pool.submit(abs, -1).result() == 1


def test_a_job_that_keeps_dying_fails_with_its_history_after_three_retries():
    def doomed():
        with open("attempts", "a") as file:
            print(os.getpid(), file=file)
        time.sleep(60) if first_time("slow") else segfault()

    with Pool(2, deadline=2, retries=3) as pool:
        lost, others = pool.submit(doomed), pool.map(abs, range(300))
        assert list(others) == list(range(300))
        error = lost.exception()
        assert type(error) is WorkerDied and len(set(Path("attempts").read_text().split())) == 4
        assert ["deadline" in story for story in error.history] == [True, False, False, False]
        assert "SIGSEGV" in error.history[3] and all("in doomed" in story for story in error.history)
        assert pool.submit(abs, -1).result() == 1 and pool.status().retries == 3


def effect(number, fatal=(), deaths=1):
    """Notes its call. For each number in `fatal`, the first `deaths` calls then kill their worker."""
    with open("calls", "a") as file:
        print(number, file=file)
    if number in fatal and calls().count(number) <= deaths:
        os.kill(os.getpid(), signal.SIGKILL)
    return np.full([1, 100_000][number % 2], number)


def calls():
    return [int(line) for line in Path("calls").read_text().split()]


def test_by_default_a_job_runs_at_most_once_and_a_death_fails_it_alone():
    fatal = {3, 4, 40}
    with Pool(2) as pool:
        futures = [pool.submit(effect, number, fatal) for number in range(60)]
    assert sorted(calls()) == list(range(60)) and pool.status().retries == 0
    assert {number for number, future in enumerate(futures) if future.exception()} == fatal
    assert type(futures[3].exception()) is WorkerDied and "`retries`" in str(futures[3].exception())


def test_a_job_that_a_dead_worker_was_given_and_had_not_started_still_runs():
    statuses = []
    with Pool(1, on_status=statuses.append, status_every=0.001) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        worker.suspend()
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
        futures = [pool.submit(effect, number) for number in range(4)]
        # Between two statuses, the pool hands out what it can.
        eventually(lambda: sum(status.submitted == 5 for status in statuses) > 1)
        worker.kill()
    assert [future.result()[0] for future in futures] == calls() == [0, 1, 2, 3]


@pytest.mark.parametrize("fatal", [[0], [3], [5], [2, 4]], ids=str)
def test_a_death_in_a_chunk_fails_that_call_and_the_others_run_once(fatal):
    with Pool(1) as pool:
        results = pool.map(partial(effect, fatal=fatal), range(6), chunksize=6)
        assert [next(results)[-1] for _ in range(fatal[0])] == list(range(fatal[0]))
        with pytest.raises(WorkerDied, match="SIGKILL"):
            next(results)
    assert calls() == list(range(6))


def test_with_retries_only_the_fatal_calls_of_a_chunk_run_again_and_each_has_its_own_retries():
    with Pool(1, retries=2) as pool:
        results = list(pool.map(partial(effect, fatal=[0, 3, 4], deaths=2), range(6), chunksize=6))
        assert_same(results, [np.full([1, 100_000][number % 2], number) for number in range(6)])
        assert calls() == [0, 0, 0, 1, 2, 3, 3, 3, 4, 4, 4, 5] and pool.status().retries == 6
        with pytest.raises(WorkerDied) as caught:
            list(pool.map(partial(effect, fatal=[7], deaths=9), range(6, 9), chunksize=3))
    assert len(caught.value.history) == 3 and calls()[12:] == [6, 7, 7, 7, 8]


def test_a_call_that_passes_the_deadline_costs_its_chunk_no_other_call():
    def call(number):
        effect(number)
        if number == 2:
            time.sleep(600)

    with Pool(1, deadline=1.5) as pool, pytest.raises(WorkerDied, match="deadline"):
        list(pool.map(call, range(5), chunksize=5))
    assert calls() == list(range(5))


def test_a_function_that_always_dies_is_not_tried_on_a_whole_chunk_once_the_caller_has_its_error():
    with Pool(1) as pool, pytest.raises(WorkerDied):
        list(pool.map(partial(effect, fatal=range(1000)), range(1000), chunksize=1000))
    assert calls() == list(range(len(calls()))) and len(calls()) < 1000


@either
def test_an_exception_in_a_chunk_is_raised_in_its_place_and_the_other_calls_run(threads):
    with Pool(1, threads=threads) as pool:
        results = pool.map(lambda number: (effect(number), 6 // (2 - number))[1], range(4), chunksize=4)
        assert [next(results), next(results)] == [3, 6]
        with pytest.raises(ZeroDivisionError):
            next(results)
    assert calls() == [0, 1, 2, 3]


def test_a_waiting_job_has_its_arguments_as_they_were_submitted():
    settings, small, large = {}, np.zeros(1000), np.zeros((1000, 1000))
    with Pool(1) as pool:
        # More jobs than a worker is ever handed ahead.
        for _ in range(200):
            pool.submit(gated)
        futures = []
        for number in range(5):
            settings["rate"], small[7], large[3, 5] = number, number, number
            job = lambda settings, small, large: (settings["rate"], small[7], large.sum(), number)  # noqa: B023, E731
            futures.append(pool.submit(job, settings, small, large))
        overwritten = np.zeros((1000, 2000))[:, ::2]
        before = pool.submit(np.sum, overwritten)
        overwritten[1, 1] = 1
        after = pool.submit(np.sum, overwritten)
        Path("gate").touch()
    assert [future.result() for future in futures] == [(number,) * 4 for number in range(5)]
    assert (before.result(), after.result()) == (0, 1)


def test_jobs_share_the_copy_of_an_array_and_one_change_beyond_the_budget_is_refused():
    first, second = np.zeros(130 << 20, np.uint8), np.zeros(130 << 20, np.uint8)
    with Pool(1) as pool:
        for _ in range(200):
            pool.submit(gated)
        copied = [pool.submit(np.count_nonzero, first) for _ in range(2)]
        refused = pool.submit(np.count_nonzero, second)
        first[1] = second[1] = 1
        unchanged = pool.submit(np.count_nonzero, second)
        Path("gate").touch()
    assert [future.result() for future in (*copied, unchanged)] == [0, 0, 1]
    assert "submit a copy" in str(refused.exception())


def test_lambdas_see_an_initializers_changes_in_place_and_the_programs_to_what_it_only_read():
    source = """
        import types, numpy, torch

        state, table, given = types.SimpleNamespace(scale=1), numpy.zeros(100_000), [[1]]
        config, read, model = {"model": {"scale": 1}}, {"scale": 10}, torch.ones(3)

        def configure():
            config["model"]["scale"] = read["scale"] * len(model)

        def set_up(rows):
            state.scale = table[5] = rows[0][0] = 10
            configure()

        with ringfeed.Pool(1, None, set_up, [given]) as pool:
            print(*pool.submit(lambda: (state.scale, table[5], given, config["model"]["scale"])).result())
            read["scale"] = model[0] = 2
            print(*pool.submit(lambda: (read["scale"], model[0].item())).result())
    """
    assert run(script(source)).stdout == "10 10.0 [[10]] 30\n2 2.0\n"


def test_a_long_queue_of_large_arguments_is_not_copied_whole():
    text, resident = bytearray(16 << 20), lambda: psutil.Process().memory_info().rss
    with Pool(1) as pool:
        for _ in range(200):
            pool.submit(gated)
        before = resident()
        futures = [pool.submit(lambda text: text[0], text) for _ in range(30)]
        grown = resident() - before
        refused = pool.submit(len, changed := bytearray(text))
        changed[5] = 1
        Path("gate").touch()
    assert grown < 350 << 20 and [future.result() for future in futures] == [0] * 30
    assert "submit a copy" in str(refused.exception())


def test_workers_and_their_replacements_draw_different_numbers():
    def draw_and_die():
        with open("draws", "a") as file:
            print(random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item(), file=file)
        os.kill(os.getpid(), signal.SIGKILL)

    np.random.seed(0)
    torch.manual_seed(0)
    with Pool(2) as pool:
        wait([pool.submit(draw_and_die) for _ in range(4)])
    assert len(set(Path("draws").read_text().split())) == 12


def test_a_backup_that_outlives_its_jobs_worker_gives_the_result():
    def job():
        if first_time("original"):
            gated("backed up")
            os.kill(os.getpid(), signal.SIGKILL)
        Path("backed up").touch()
        return gated()

    with Pool(2, backups=True) as pool:
        for _ in range(5):
            pool.submit(int).result()
        future = pool.submit(job)
        eventually(lambda: Path("backed up").exists() and pool.status().in_flight == 0)
        Path("gate").touch()
        assert future.result()


@either
def test_a_backup_overtakes_a_straggler_and_its_failure_counts_for_nothing(threads):
    def straggle(number):
        if number == 9 and first_time("straggler"):
            gated()
        return number

    def fail_the_second_time():
        if not first_time("original"):
            Path("failed").touch()
            raise OSError
        gated("failed")
        time.sleep(0.2)
        return "original"

    with Pool(2, threads=threads, backups=True) as pool:
        assert list(pool.map(straggle, range(30), timeout=30)) == list(range(30))
        Path("gate").touch()
        assert pool.submit(fail_the_second_time).result() == "original"
        assert pool.status().backups >= 2


@either
def test_cancelling_status_and_shutdown_without_waiting(threads):
    statuses = []
    pool = Pool(1, threads=threads, on_status=statuses.append, status_every=0.01)
    running, handed_out, *queued = [pool.submit(gated) for _ in range(5)]
    eventually(Path("started").exists)
    assert running.running() and not handed_out.running()
    assert [future.cancel() for future in (running, handed_out, queued[0])] == [False, True, True]
    assert wait([handed_out, queued[0]]).done == {handed_out, queued[0]}
    eventually(lambda: statuses and str(statuses[-1]) == "2 of 5 done, 1 in flight")
    pool.shutdown(wait=False)
    time.sleep(0.1)
    Path("gate").touch()
    assert all(future.result() for future in [running, *queued[1:]])
    pool.shutdown()
    (worker,) = pool.status().workers
    assert worker.jobs == 3 and worker.median < worker.p95 >= 0.1


def test_cancel_futures_spares_the_running_job_and_terminate_does_not():
    pool = Pool(1)
    running, *rest = [pool.submit(gated) for _ in range(5)]
    eventually(Path("started").exists)
    pool.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in rest) and running.running()
    pool.terminate()
    assert not live_processes()
    with pytest.raises(CancelledError):
        running.result()


def test_a_dead_supervisor_breaks_the_pool_and_a_dropped_pool_finishes_its_jobs():
    with Pool(1) as pool:
        future = pool.submit(gated)
        eventually(Path("started").exists)
        process_named("rf:supervisor").kill()
        assert type(future.exception()) is BrokenExecutor
        with pytest.raises(BrokenExecutor, match="supervisor was killed"):
            pool.submit(int)
    assert Pool(1).submit(abs, -2).result() == 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_scripts_functions_see_what_the_initializer_set_and_exit_waits_for_jobs(method):
    source = f"""
        def set_up(value):
            global model
            model = tools["model"] = value

        model, tools = None, {{"model": None}}

        def use():
            return model

        if __name__ == "__main__":
            pool = ringfeed.Pool(2, "{method}", set_up, [7])
            assert pool.submit(use).result() == 7
            later = 3
            assert pool.submit(lambda: (model, tools["model"], later)).result() == (7, 7, 3)

            def use():
                return "redefined"

            assert pool.submit(use).result() == "redefined"
            assert "started" in ringfeed.Pool(1, None, int, ["x"]).submit(use).exception().__notes__[0]
            pool.submit(lambda: (time.sleep(0.5), print("last")))
    """
    assert run(script(source, with_torch=False)).stdout == "last\n"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("form", ["with ringfeed.Pool(2) as pool:", "for pool in [ringfeed.Pool(2)]:"])
def test_ctrl_c_and_kill_end_the_running_jobs(ending, form):
    source = f"""
        {form}
            list(pool.map(lambda _: (os.write(1, b"busy\\n"), time.sleep(600)), range(9)))
    """
    with started(source, with_torch=False) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["busy\n"] * 2
        os.killpg(process.pid, ending)
        assert process.communicate(timeout=60)[1].count("KeyboardInterrupt") == (ending == signal.SIGINT)


@pytest.mark.parametrize("options", [{"max_workers": 0}, {"deadline": 1, "threads": True}, {"retries": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Pool(**options)


def test_jobs_that_share_a_large_array_get_it_as_it_was_among_jobs_with_other_arrays():
    array, other, expected = np.zeros(100_000), np.full(100_000, 0.5), []
    with Pool(2) as pool:
        futures = []
        for number in range(60):
            array[number] = number % 7 == 0
            given = other if number % 5 == 0 else array
            futures.append(pool.submit(lambda array, text: (array.sum(), text), given, "x" * number))
            expected.append((given.sum(), "x" * number))
        assert [future.result() for future in futures] == expected


def test_two_threads_that_queue_jobs_at_the_same_moment_wake_the_pool():
    both_queued, wakes = threading.Barrier(2), []

    class Queue(deque):
        def append(self, job):
            super().append(job)
            both_queued.wait(20)

    with Pool(1) as pool, ThreadPoolExecutor(2) as threads:
        assert pool.submit(abs, 0).result() == 0
        manager, scheduler = pool._manager, pool._manager.scheduler
        # The pool's own thread takes nothing meanwhile, as if it slept.
        manager.scheduler = SimpleNamespace(wake=lambda: wakes.append(1), wants_more=lambda: False)
        manager._queue = Queue()
        futures = list(threads.map(lambda number: pool.submit(abs, -number), (1, 2)))
        manager.scheduler = scheduler
        assert wakes and [future.result() for future in futures] == [1, 2]


def test_a_function_sent_by_value_draws_from_the_workers_generators():
    from random import random

    from numpy.random import rand

    with Pool(1) as pool:
        draws = list(pool.map(lambda _: (random(), rand()), range(3)))
    assert len({draw for pair in draws for draw in pair}) == 6


def test_a_class_sent_by_value_comes_back_unchanged():
    with Pool(1) as pool:
        pool.submit(int).result()

        class Score:
            def home(self):
                return seen

        seen, method = [], Score.home
        result = pool.submit(Score).result()
    assert type(result) is Score and Score.home is method and result.home() is seen

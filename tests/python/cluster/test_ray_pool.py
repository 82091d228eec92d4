"""The pool on three nodes."""

import os
import signal
from collections import namedtuple
from concurrent.futures import BrokenExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch

import ringfeed
from helpers.faults import first_time, hang, segfault
from helpers.nodes import node_name
from helpers.processes import is_alive, live_processes
from helpers.waiting import eventually
from ringfeed import Pool, WorkerDied

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore:ringfeed")]
ON_B = ringfeed.ray.Engine(resources={"b": 1})


def meet(name, count):
    """Returns once `count` jobs are in here together."""
    Path(f"meeting-{name}").touch()
    eventually(lambda: len(list(Path().glob("meeting-*"))) >= count)
    return node_name()


def test_jobs_run_on_every_node_and_the_status_shows_each(cluster):
    with Pool(engine="ray") as pool:
        assert sorted(pool.map(meet, range(6), [6] * 6)) == list("aabbcc")
        assert list(pool.map(lambda number: number**2, range(3000))) == [n**2 for n in range(3000)]
        status = pool.status()
    assert sorted(node.name[-9:-1] for node in status.nodes) == sorted(map(cluster.id_of, "abc"))
    assert sum(node.jobs for node in status.nodes) == sum(worker.jobs for worker in status.workers) == 3006
    assert [node.workers for node in status.nodes] == [2] * 3 and str(status).count("node ") == 3
    assert not live_processes()


def test_arrays_classes_and_the_initializer_travel():
    @dataclass
    class Sum:
        values: np.ndarray
        tensor: torch.Tensor

    def start(value):
        os.environ["OFFSET"] = value

    large = np.arange(300_000.0)
    with Pool(3, initializer=start, initargs=["7"], engine="ray") as pool:
        job = lambda number: Sum(large + number + int(os.environ["OFFSET"]), torch.ones(2))  # noqa: E731
        for size in (1, 3):
            for number, result in enumerate(pool.map(job, range(9), chunksize=size)):
                result.values -= 7
                assert type(result) is Sum and np.array_equal(result.values, large + number)


def test_output_and_tracebacks_come_back_before_the_result(cluster, capsys):
    def job():
        print("héllo", end="")
        os.system("echo from a child >&2")
        raise KeyError("no such run")

    with Pool(1, engine=ON_B) as pool:
        error = pool.submit(job).exception()
        assert capsys.readouterr() == ("héllo", "from a child\n")
    assert type(error) is KeyError and "in job" in str(error.__cause__)
    assert cluster.id_of("b") in error.__notes__[0]


def test_a_module_that_a_node_lacks_is_an_error_that_names_the_node(cluster, monkeypatch, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "only_in_caller.py").write_text("def job(): pass")
    monkeypatch.syspath_prepend(tmp_path / "code")
    with (
        Pool(1, engine=ON_B) as pool,
        pytest.raises(Exception, match=f"(?s)only_in_caller.*{cluster.id_of('b')}"),
    ):
        pool.submit(__import__("only_in_caller").job).result()


def test_a_job_that_calls_ray_fails_instead_of_hanging():
    with Pool(1, engine=ON_B) as pool, pytest.raises(RuntimeError, match="cannot call Ray"):
        pool.submit(lambda: ray.get(ray.put(1))).result(60)


def test_a_job_may_have_a_loader_and_a_pool_of_its_own():
    Pair = namedtuple("Pair", "first second")

    def job():
        with Pool() as pool:
            pairs = list(pool.map(Pair, [1, 2], [3, 4]))
        return list(ringfeed.DataLoader(pairs, None, num_workers="auto"))

    with Pool(1, engine=ON_B) as pool:
        pairs = pool.submit(job).result()
    assert pairs == [(1, 3), (2, 4)] and type(pairs[0]) is Pair


def test_deaths_follow_retries_and_deadlines(cluster):
    with Pool(2, retries=1, deadline=2, engine=ON_B) as pool:
        once = pool.submit(lambda: segfault() if first_time("crash") else "second try")
        always, stuck = pool.submit(segfault), pool.submit(hang)
        assert once.result() == "second try"
        for job, word in [(always, "SIGSEGV"), (stuck, "in hang")]:
            history = job.exception().history
            assert len(history) == 2 and all(
                word in death and cluster.id_of("b") in death for death in history
            )
        assert pool.status().retries == 3


def test_a_death_in_a_chunk_repeats_no_finished_call():
    def call(number):
        assert number == 5 or first_time(number)
        return segfault() if number == 5 and first_time("crash") else number

    with Pool(2, retries=1, engine="ray") as pool:
        assert list(pool.map(call, range(12), chunksize=4)) == list(range(12))


def test_an_initializer_that_keeps_crashing_ends_the_pool(cluster):
    with (
        Pool(1, initializer=segfault, engine=ON_B) as pool,
        pytest.raises(BrokenExecutor, match=cluster.id_of("b")),
    ):
        pool.submit(int).result()


def test_a_slow_job_is_backed_up_on_another_node_and_the_loser_is_killed():
    def straggler():
        if first_time("slow"):
            Path("first").write_text(f"{node_name()} {os.getpid()}")
            hang()
        return node_name()

    with Pool(6, backups=True, engine="ray") as pool:
        eventually(lambda: len(set(pool.map(lambda _: node_name(), range(30)))) == 3)
        winner = pool.submit(straggler).result()
        loser, pid = Path("first").read_text().split()
        assert winner != loser and pool.status().backups >= 1
        eventually(lambda: not is_alive(int(pid)))


def test_long_jobs_after_short_ones_do_not_queue_behind_each_other():
    with Pool(6, engine="ray") as pool:
        eventually(lambda: len(set(pool.map(lambda _: node_name(), range(300)))) == 3)
        jobs = [
            pool.submit(meet, number // 6, 6) if number % 6 == 0 else pool.submit(int) for number in range(36)
        ]
        assert not wait(jobs, 50).not_done and not any(job.exception() for job in jobs)


def test_waiting_jobs_can_be_cancelled_and_terminate_kills_the_rest():
    pool = Pool(1, engine=ON_B)
    jobs = [
        pool.submit(lambda name: (Path(name).write_text(str(os.getpid())), hang()), name) for name in "xyz"
    ]
    pid = int(eventually(lambda: Path("x").exists() and Path("x").read_text()))
    assert [job.running() for job in jobs] == [True, False, False] and pool.status().in_flight == 1
    assert [job.cancel() for job in jobs] == [False, True, True]
    pool.terminate()
    assert not is_alive(pid) and jobs[0].cancelled() and not Path("y").exists()


def test_a_killed_host_costs_only_its_running_jobs():
    def host_pid():
        return next(parent.pid for parent in psutil.Process().parents() if parent.name().startswith("ray::"))

    with Pool(1, engine=ON_B) as pool:
        pid = pool.submit(host_pid).result()
        chunk = pool.map(lambda name: first_time(name) and hang(), "xyz", chunksize=3)
        later = pool.submit(node_name)
        eventually(Path("x").exists)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerDied, match="was lost"):
            next(chunk)
        assert later.result() == "b"
    # Nobody knows how far the chunk had got, so none of it may run again.
    assert not Path("y").exists()


@pytest.mark.long
def test_a_node_that_joins_is_used_and_its_jobs_are_retried_when_it_is_lost(cluster):
    def job(number):
        Path(f"{node_name()}-{number}").touch()
        eventually(lambda: node_name() != "d" and Path("go").exists(), limit=240)
        return number

    with Pool(retries=1, engine="ray") as pool:
        jobs = [pool.submit(job, number) for number in range(10)]
        eventually(lambda: pool.status().in_flight == 6)
        cluster.add("d")
        eventually(lambda: len(list(Path().glob("d-*"))) == 2, limit=240)
        lost = cluster.id_of("d")
        cluster.remove("d")
        Path("go").touch()
        assert [job.result() for job in jobs] == list(range(10))
        status = pool.status()
    assert status.retries == 2 and len(list(Path().glob("?-*"))) == 12
    assert not any(node.workers for node in status.nodes if lost in node.name)

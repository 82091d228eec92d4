"""Programs, actors and Ray Train's ranks as callers, and what they leave when they end."""

import os
import re
import signal
import sys

import pytest
import ray

import ringfeed
from helpers.nodes import reservations
from helpers.paths import ROOT
from helpers.processes import ENVIRONMENT, descendants, is_alive, live_processes, run, started
from helpers.waiting import eventually

pytestmark = pytest.mark.usefixtures("cluster")


def actors():
    names = descendants(os.getpid())
    return {pid for pid, name in names.items() if name.startswith(("ray::Host", "ray::_Janitor"))}


def is_left(hosts_before):
    return live_processes() or reservations() or actors() - hosts_before


@pytest.mark.long
def test_ctrl_c_keeps_the_place_and_kill_9_leaves_nothing(cluster):
    program = f"""
        import ray
        ray.init(address="{cluster.address}", log_to_driver=False)

        class Numbers:
            def __len__(self):
                return 400

            def __getitem__(self, index):
                time.sleep(0.01)
                return index

        engine = ringfeed.ray.Engine(num_cpus=0.5, resources=dict(b=1))
        loader, got, is_waiting = ringfeed.DataLoader(Numbers(), 2, num_workers=2, engine=engine), [], False

        def interrupt(*_):
            global interrupts
            if is_waiting:
                interrupts += 1
                raise KeyboardInterrupt

        interrupts, batches = 0, iter(loader)
        signal.signal(signal.SIGINT, interrupt)
        print("ready")
        while len(got) < 200:
            try:
                is_waiting = True
                batch = batches.__next__()
                is_waiting = False
                got.append(batch)
            except KeyboardInterrupt:
                is_waiting = False
        print(interrupts > 5 and torch.cat(got).tolist() == list(range(400)))
        signal.signal(signal.SIGINT, signal.SIG_IGN)

        def stay():
            maps = Path("/proc/self/maps").read_text().split()
            files = [name for name in maps if "/dev/shm/ringfeed" in name]
            print(subprocess.Popen(["sleep", "600"]).pid, *files)
            hang()

        ringfeed.Pool(1, engine=engine).submit(stay).result()
    """
    hosts = actors()
    with started(program) as caller:
        assert caller.stdout.readline() == "ready\n", caller.stderr.read()
        for _ in range(40):
            caller.send_signal(signal.SIGINT)
            eventually(iter([False] * 10 + [True]).__next__)
        assert caller.stdout.readline() == "True\n"
        helper, *files = caller.stdout.readline().split()
        assert is_left(hosts)
        caller.kill()
        eventually(lambda: not is_left(hosts) and not is_alive(helper))
        assert not any(map(os.path.exists, files))


@ray.remote(num_cpus=1)
class Caller:
    def start(self):
        self.pool = ringfeed.Pool(2, engine=ringfeed.ray.Engine(num_cpus=0.5, resources={"b": 1}))
        with ringfeed.Pool() as local:
            local.submit(int).result()
        return self.pool.submit(os.getpid).result(), os.getpid(), len(local.status().workers)


@pytest.mark.long
def test_an_actor_counts_on_its_own_cpus_and_leaves_nothing_when_it_is_killed():
    hosts = actors()
    caller = Caller.remote()
    _, pid, workers = ray.get(caller.start.remote())
    assert workers == 1 and len(reservations()) == 2
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_left(hosts))


@pytest.mark.long
def test_the_example_trains_two_ranks_on_their_own_shares(cluster, tmp_path):
    environment = ENVIRONMENT | {"RAY_ADDRESS": cluster.address, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}
    printed = run([sys.executable, ROOT / "examples/ray_train.py", tmp_path / "run"], env=environment).stdout
    figures = re.search(r"samples: (\d+), different: (\d+), loss: (\S+)", printed)
    assert figures[1] == figures[2] == "512" and float(figures[3]) < 0.01

"""Uses one part of the package until the file `enough` appears, and checks every result."""

import collections
import contextlib
import itertools
import json
import multiprocessing
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import ringfeed


def going():
    Path("progress").touch()
    return not Path("enough").exists()


def loader(engine="local"):
    class Rows:
        def __len__(self):
            return 3000

        def __getitem__(self, index):
            return index, np.full(500, index), np.random.rand()

    options = {"num_workers": 3, "timeout": 1, "persistent_workers": True, "engine": engine}
    batches = ringfeed.DataLoader(Rows(), 30, shuffle=True, **options)
    while going():
        seen = []
        for indices, rows, _ in batches:
            assert (indices == rows.T).all()
            seen += indices.tolist()
            going()
        assert sorted(seen) == list(range(3000))


def stalling_loader():
    """Its batches move between workers, are guessed across epochs, and meet a changing number of workers."""

    class Rows:
        def __len__(self):
            return 120

        def __getitem__(self, index):
            time.sleep(0.04 if index % 50 == 7 else 0.001)
            return index, np.full(5000, index), np.random.rand()

    class Quick(Rows):
        def __getitem__(self, index):
            return index, np.full(5000, index), np.random.rand()

    def make(dataset, **options):
        generator = torch.Generator().manual_seed(0)
        return ringfeed.DataLoader(dataset, 4, True, generator=generator, persistent_workers=True, **options)

    import torch

    # The calm loader's one worker is harmed too, but has nobody to swap batches with and is too quick to
    # guess.
    calm, stalling = make(Quick(), num_workers=1, timeout=1), make(Rows(), num_workers="auto", timeout=1)
    while going():
        for ours, expected in zip(stalling, calm, strict=True):
            assert all(map(torch.equal, ours, expected))
            going()


def stream():
    """A worker's successor goes on from the data set's own state."""
    import torch

    class Counting(torch.utils.data.IterableDataset):
        position = 0

        def __iter__(self):
            while self.position < 200:
                self.position += 1
                yield np.full(500, 1000 * ringfeed.get_worker_info().id + self.position)
            self.position = 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    batches = ringfeed.DataLoader(Counting(), 10, num_workers=3, timeout=1, persistent_workers=True)
    starts = [1000 * worker + position for position in range(1, 200, 10) for worker in range(3)]
    while going():
        for start, rows in zip(starts, batches, strict=True):
            assert (np.arange(start, start + 10) == rows.numpy().T).all()
            going()


def as_without_workers(make, kind=ringfeed.DistributedSampler, **options):
    """Every byte is that of a loader with no workers, also after a resume. `make` gives the data set."""
    from helpers.loaders import assert_same

    def loader_of(**options):
        dataset = make()
        return ringfeed.DataLoader(dataset, 4, sampler=kind(dataset), **options)

    calm, expected = loader_of(), []
    for epoch in range(3):
        calm.sampler.set_epoch(epoch)
        expected.append(list(calm))
    harmed = loader_of(**{"num_workers": 3, "timeout": 1, "persistent_workers": True} | options)
    for epoch in itertools.takewhile(lambda _: going(), itertools.count()):
        harmed.sampler.set_epoch(epoch % 3)
        batches = []
        if epoch % 10 == 9:
            batches += itertools.islice(harmed, 5)
            harmed.load_state_dict(harmed.state_dict())
        assert_same([*batches, *harmed], expected[epoch % 3])


def compiled():
    """Its workers start again for each epoch."""
    from helpers import together

    dataset = together.compiled(None)
    as_without_workers(lambda: dataset, persistent_workers=False)


def remote():
    """Its cache is too small, so its workers fetch, unpack and evict all the time."""
    from helpers.stores import Store, write_shards

    write_shards(shards=12, samples=4, size=100_000)
    write_shards("data/packed", shards=4, samples=4, size=50_000, suffix=".tar.gz")
    with Store() as store:
        # Its records would look like the loader's leak.
        store.requests = store.bodies = collections.deque(maxlen=1)
        urls = [f"{store.url}/part-{{00..11}}.tar", f"{store.url}/packed/part-{{00..03}}.tar.gz"]
        storage = ringfeed.Storage("cache", cache_bytes=3 << 20)
        as_without_workers(lambda: ringfeed.TarShards(urls, storage=storage), ringfeed.ShardSampler)


def packed_text():
    words = {str(number): number for number in range(100)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "0"}
    splitter = {"type": "WhitespaceSplit"}
    Path("tokenizer.json").write_text(
        json.dumps({"added_tokens": [], "pre_tokenizer": splitter, "model": model})
    )
    Path("text.txt").write_text("".join(f"{line % 99 + 1} " * (line % 70 + 1) + "\n" for line in range(500)))
    as_without_workers(lambda: ringfeed.Pack(ringfeed.Text("text.txt", "tokenizer.json"), 64, end_token=0))


def mixed_tables():
    import pyarrow as pa
    import pyarrow.parquet as pq

    for name, start in (("a", 0), ("b", 1000)):
        rows = [{"row": row, "values": [row] * 50} for row in range(start, start + 200)]
        pq.write_table(pa.Table.from_pylist(rows), f"{name}.parquet", row_group_size=30)
    as_without_workers(lambda: ringfeed.Mix([ringfeed.Parquet(f"{name}.parquet") for name in "ab"], [3, 1]))


def clock():
    import gymnasium

    class Clock(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, np.inf, [9]), gymnasium.spaces.Discrete(6)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.zeros(9, np.float32), {}

        def step(self, action):
            self.time += 1
            return (
                np.full(9, self.time, np.float32),
                float(action),
                self.time == 50,
                False,
                {"time": self.time},
            )

    return Clock()


def check_clocks(times, is_over, rows, result):
    """Each environment was sent its own number."""
    observations, rewards, terminated, truncated, infos = result
    expected = np.where(truncated, times[rows], np.where(is_over[rows], 0, times[rows] + 1))
    has_stepped = ~truncated & ~is_over[rows]
    assert (expected == observations.T).all() and (rewards == np.where(has_stepped, rows, 0)).all()
    assert (terminated == (expected == 50) & ~truncated).all()
    assert (infos.get("time", 0) == np.where(has_stepped, expected, 0)).all()
    times[rows], is_over[rows] = expected, terminated | truncated


def in_lock_step(envs):
    times, is_over, rows = envs.reset()[0][:, 0], np.zeros(6, bool), np.arange(6)
    while going():
        check_clocks(times, is_over, rows, envs.step(rows))


def environments():
    in_lock_step(ringfeed.VectorEnv([clock] * 6, num_workers=3, restart=True, timeout=1))


def hosted_environments():
    from gymnasium.vector import SyncVectorEnv

    makers = [lambda count=count: SyncVectorEnv([clock] * count) for count in (1, 2, 3)]
    in_lock_step(ringfeed.VectorEnv.concatenate(makers, restart=True, timeout=1))


def first_ready_environments():
    envs = ringfeed.VectorEnv([clock] * 6, num_workers=2, batch_size=2, restart=True, timeout=1)
    times, is_over = np.zeros(6), np.ones(6, bool)
    envs.async_reset()
    while going():
        result = envs.recv()
        check_clocks(times, is_over, rows := result[4]["env_id"], result)
        envs.send(rows, rows)


def pool(engine="local"):
    with ringfeed.Pool(3, deadline=1, retries=50, backups=True, engine=engine) as workers:
        while going():
            arrays = [np.arange(size) for size in [1, 10, 10_000, 100_000] * 5]
            for chunksize in (1, 3):
                negated = workers.map(lambda array: -array, arrays, chunksize=chunksize)
                assert all(
                    np.array_equal(*pair) for pair in zip(negated, map(np.negative, arrays), strict=True)
                )


def bridge(*addresses):
    def party(role, listen, peer):
        with ringfeed.Bridge(role, listen, peer, "chaos") as link, contextlib.suppress(LookupError):
            link.connect()
            while role == "follower" or going():
                number = link.start()
                link.send("x", expected := np.arange(number % 7 * 20_000) + number)
                assert np.array_equal(link.receive("x"), expected)
                link.commit()

    follower = multiprocessing.get_context("fork").Process(target=party, args=("follower", *addresses[::-1]))
    follower.start()
    party("leader", *addresses)
    follower.join()
    assert follower.exitcode == 0


def on_ray(part, address):
    import ray

    ray.init(address=address, log_to_driver=False)
    globals()[part]("ray")


warnings.simplefilter("ignore")
globals()[sys.argv[1]](*sys.argv[2:])

"""The same arguments give what PyTorch's loader gives."""

import inspect
import itertools
import multiprocessing
import pickle
import random
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from torch.utils import data

import ringfeed
from helpers.loaders import Made, Shards, assert_same, draws, rows
from helpers.processes import processes_end, role, run, script
from helpers.waiting import eventually

NUMBERS = Made(23, lambda index: (np.full(3, index, np.float32), int(index)))


class Eager:
    """Draws in `__iter__` itself, from two generators."""

    def __iter__(self):
        return iter(random.sample(torch.randperm(23).tolist(), 11))


class Endless:
    def __iter__(self):
        while True:
            yield int(torch.randint(23, ()))


class Restarting:
    def __iter__(self):
        self.rest = iter(range(7))
        return self

    def __next__(self):
        return next(self.rest)


class Batched(Made):
    def __getitems__(self, indices):
        return [(-index, len(indices)) for index in indices]


def seeded():
    return torch.Generator().manual_seed(5)


def pipe():
    return data.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()


CASES = {
    "defaults": lambda: {},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 5, "shuffle": True, "generator": seeded()},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(23), 17)},
    "eager sampler": lambda: {"batch_size": None, "sampler": Eager()},
    "its own iterator": lambda: {"batch_size": None, "sampler": Restarting()},
    "endless sampler": lambda: {"batch_size": 2, "sampler": Endless()},
    "tensor indices": lambda: {"batch_size": 2, "sampler": torch.arange(9)},
    "batch sampler": lambda: {"batch_sampler": [[3], (1, 2), range(5), np.array([4, 9])]},
    "tensor batches": lambda: {"batch_sampler": torch.arange(9).split(4)},
    "empty": lambda: {"dataset": [], "batch_size": 2},
    "string keys": lambda: {"dataset": {"a": 1.5, "b": 2.5}, "sampler": ["b", "a", "b"], "batch_size": 2},
    "collate_fn": lambda: {
        "batch_size": 4,
        "collate_fn": lambda samples: {"n": len(samples), "all": samples},
    },
    "getitems": lambda: {"dataset": Batched(9, None), "batch_size": 4, "shuffle": True},
    "subset": lambda: {"dataset": data.Subset(Batched(9, None), [8, 1, 5]), "batch_size": 2},
    "iterable": lambda: {"dataset": Shards([7, 2, 12], int), "batch_size": 3},
    "iterable, drop_last": lambda: {"dataset": Shards([7, 2, 12], int), "batch_size": 3, "drop_last": True},
    "iterable, unbatched": lambda: {"dataset": Shards([3, 0, 5], np.int32), "batch_size": None},
    "data pipe": lambda: {"dataset": pipe(), "batch_size": 3, "shuffle": True},
}
WORKERS = [{}, {"num_workers": 1, "prefetch_factor": 3}, {"num_workers": 3, "persistent_workers": True}]


def trace(kind, options):
    """Three epochs, the second cut short, with the trainer's own draws in between."""
    torch.manual_seed(1)
    random.seed(1)
    loader, seen = kind(**{"dataset": NUMBERS} | options), []
    for length in (30, 2, 30):
        batches = iter(loader)
        seen.append(torch.rand(1))
        seen += [(batch, torch.rand(1), random.random()) for batch in itertools.islice(batches, length)]
    return [*seen, torch.get_rng_state()]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_batches_and_the_trainers_random_stream_equal_pytorchs(case, workers):
    theirs = trace(data.DataLoader, CASES[case]() | workers)
    assert_same(trace(ringfeed.DataLoader, CASES[case]() | workers), theirs)


def test_the_arguments_and_attributes_are_pytorchs():
    mine, theirs = (inspect.signature(kind).parameters for kind in (ringfeed.DataLoader, data.DataLoader))
    assert [(p.name, p.kind, p.default) for p in mine.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
    loader = ringfeed.DataLoader[int](NUMBERS, 4, num_workers="auto")
    assert isinstance(loader, data.DataLoader) and all(hasattr(loader, name) for name in mine)
    assert type(loader.num_workers) is int and 1 <= loader.num_workers <= multiprocessing.cpu_count()
    assert len(loader) == len(iter(loader)) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"sampler": [1], "shuffle": True},
        {"batch_sampler": [[1]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"multiprocessing_context": "teleport", "num_workers": 1},
        {"dataset": Shards([1]), "shuffle": True},
        {"dataset": [None], "num_workers": 1},
        {"dataset": [np.zeros(1), np.zeros(2)], "batch_size": 2, "num_workers": 1},
        {"dataset": [(1,), (1, 2)], "batch_size": 2},
        {"dataset": [{"a": 1}, {"b": 1}], "batch_size": 2, "num_workers": 1},
        {"dataset": [np.array(["text"])], "num_workers": 1},
        {"worker_init_fn": lambda _: 1 / 0, "num_workers": 2},
    ],
    ids=lambda options: ",".join(options),
)
def test_errors_have_pytorchs_types(options):
    options = {"dataset": NUMBERS} | options
    with pytest.raises(Exception) as theirs:
        list(data.DataLoader(**options))
    with pytest.raises(theirs.type):
        list(ringfeed.DataLoader(**options))


def test_worker_info_and_an_iterables_draws_equal_pytorchs():
    def report(index):
        info = data.get_worker_info()
        return *draws(index), info.id, info.num_workers, info.seed, info.dataset.tag

    def tag(worker):
        data.get_worker_info().dataset.tag = 10 * worker

    def batches(kind):
        return rows(kind(Shards([5, 6], report), 2, num_workers=2, worker_init_fn=tag, generator=seeded()))

    assert batches(ringfeed.DataLoader) == batches(data.DataLoader)
    assert ringfeed.get_worker_info() is None


def test_out_of_order_delivery_passes_a_stuck_batch():
    def sample(index):
        if index == 0:
            eventually(Path("go").exists)
        return index

    batches = iter(ringfeed.DataLoader(Made(20, sample), None, num_workers=2, in_order=False))
    assert sorted(itertools.islice(batches, 19)) == list(range(1, 20))
    Path("go").touch()
    assert list(batches) == [0]


def test_with_no_workers_a_batch_of_indices_may_be_a_generator():
    batches = ringfeed.DataLoader(range(9), batch_sampler=[(index for index in (4, 2))])
    assert [batch.tolist() for batch in batches] == [[4, 2]]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [range(600), Shards([600, 0], int)], ids=["map", "iterable"])
def test_threads_that_share_an_iterator_get_every_batch_once(dataset, workers):
    batches = iter(ringfeed.DataLoader(dataset, None, num_workers=workers))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            shares = list(threads.map(list, [batches] * 3, timeout=120))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(itertools.chain(*shares)) == list(range(600))


def test_the_arguments_of_torchdatas_loader_are_taken():
    from torchdata.stateful_dataloader import StatefulDataLoader

    mine, theirs = (inspect.signature(kind).parameters for kind in (ringfeed.DataLoader, StatefulDataLoader))
    assert all((mine[name].kind, mine[name].default) == (p.kind, p.default) for name, p in theirs.items())


def test_two_iterators_of_one_loader_are_independent():
    loader = ringfeed.DataLoader(range(9), None, num_workers=2)
    assert list(zip(loader, loader, strict=True)) == [(index, index) for index in range(9)]


def test_a_running_loader_can_be_pickled():
    loader = ringfeed.DataLoader(range(5), None, num_workers=1, persistent_workers=True, on_error="skip")
    assert next(iter(loader)) == 0
    copy = pickle.loads(pickle.dumps(loader))
    assert (list(copy), copy.on_error) == (list(range(5)), "skip")


def test_workers_can_use_torch_after_the_trainers_threads_have():
    torch.set_num_threads(2)
    matrix = torch.ones(512, 512)
    (matrix @ matrix).exp().sum()
    dataset = Made(4, lambda _: ((matrix @ matrix).mean(), torch.get_num_threads(), role()))
    means, threads, roles = next(iter(ringfeed.DataLoader(dataset, 2, num_workers=2)))
    assert (means.tolist(), threads.tolist(), roles) == ([512, 512], [1, 1], ("rf:prefetch-0",) * 2)


def test_a_data_set_can_hold_multiprocessings_objects():
    with multiprocessing.Manager() as manager:
        cache, queue = manager.dict({-1: -1}), multiprocessing.Queue()
        dataset = Made(200, lambda index: queue.put(index) or cache.setdefault(index, index))
        assert list(ringfeed.DataLoader(dataset, None, num_workers=2)) == list(range(200))
        assert sorted(queue.get(timeout=30) for _ in range(200)) == list(range(200)) and len(cache) == 201


def test_workers_are_forked_until_the_program_itself_chooses_another_way():
    source = """
        import multiprocessing
        from multiprocessing import context

        # This is Python 3.14's default, in any version.
        context._default_context._default_context = multiprocessing.get_context("forkserver")
        import ringfeed

        def names():
            return list(ringfeed.DataLoader([0], num_workers=1, collate_fn=lambda _: "forked"))

        multiprocessing.Lock()
        print(multiprocessing.get_start_method(), names())
        multiprocessing.set_start_method("forkserver", force=True)
        try:
            names()
        except Exception as error:
            print("pickle" in str(error))
    """
    assert run([sys.executable, "-c", textwrap.dedent(source)]).stdout == "forkserver ['forked']\nTrue\n"


def test_spawned_workers_inherit_nothing_and_are_replaced():
    done = run(
        script("""
        import multiprocessing
        INHERITED = []

        class Fresh:
            def __init__(self, lock):
                self.lock, self.shared, self.names = lock, torch.arange(8), ringfeed.SharedList("abcdefgh")

            def __len__(self):
                return 8

            def __getitem__(self, index):
                with self.lock:
                    pass
                if index == 5 and first_time(os.getppid()):
                    os.kill(os.getpid(), signal.SIGKILL)
                return f"{self.names[index]}{self.shared[index]}{len(INHERITED)}"

        if __name__ == "__main__":
            INHERITED.append(1)
            for method in ("spawn", "forkserver", "fork"):
                dataset = Fresh(multiprocessing.get_context(method).Lock())
                options = dict(num_workers=2, multiprocessing_context=method, persistent_workers=True)
                loader = ringfeed.DataLoader(dataset, None, **options)
                print(*loader, loader.stats().restarts)
            multiprocessing.set_start_method("spawn", force=True)
            left_running = ringfeed.DataLoader(Fresh(multiprocessing.Lock()), None, num_workers=1)
            print(next(batches := iter(left_running)))
        """)
    )
    fresh, forked = "a00 b10 c20 d30 e40 f50 g60 h70 1", "a01 b11 c21 d31 e41 f51 g61 h71 1"
    assert done.stdout.splitlines() == [fresh, fresh, forked, "a00"]
    assert "Traceback" not in done.stderr


def test_a_notebook_can_define_its_data_set_in_a_cell(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    cells = [
        "import ringfeed, torch; torch.ones(999, 999).exp().sum()",
        "class Squares:\n  def __len__(self): return 4\n  def __getitem__(self, i): return i * i",
        "loader = ringfeed.DataLoader(Squares(), 2, num_workers=2, collate_fn=lambda s: torch.tensor(s))",
        "[batch.tolist() for batch in loader]",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, timeout=120)
    assert notebook.cells[-1].outputs[-1].data["text/plain"] == "[[0, 1], [4, 9]]"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_only_warns_without_a_gpu():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert list(ringfeed.DataLoader(range(3), None, num_workers=1, pin_memory=True)) == [0, 1, 2]
    assert processes_end()

"""The loader on three nodes, against the same loader with local workers."""

import os
import pickle
import signal
import threading
import time
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from random import random as imported_random

import numpy as np
import psutil
import pytest
import ray
import torch
from PIL import ImageFile
from torch.utils.data import TensorDataset, get_worker_info
from torchvision import datasets, transforms

import ringfeed
from helpers.faults import fail, failing, first_time, hang, kill_workers, segfault
from helpers.loaders import Made, assert_same, draws, lists, seed_all, through_a_file
from helpers.nodes import node_name
from helpers.pictures import halved, photo_folder
from helpers.processes import ENVIRONMENT
from helpers.stores import Store, assert_batches, write_shards
from helpers.waiting import eventually
from ringfeed import DataLoader

pytestmark = pytest.mark.usefixtures("cluster")
ON_B = ringfeed.ray.Engine(resources={"b": 1})


def epochs(dataset, count=2, **options):
    """Some epochs, the loader's state, and the trainer's next draw."""
    seed_all(1)
    loader = DataLoader(dataset, **{"batch_size": 4, "shuffle": True, "num_workers": 6} | options)
    return [list(loader) for _ in range(count)], loader.state_dict(), torch.rand(1)


def assert_as_local(dataset, **options):
    assert_same(epochs(dataset, engine="ray", **options), epochs(dataset, **options))


def seed_by_worker(worker):
    np.random.seed(get_worker_info().seed % 2**32 + 5)


class Counting:
    """Each worker counts its own samples, and has a generator."""

    def __init__(self):
        self.count, self.generator = 0, np.random.default_rng(3)

    def __len__(self):
        return 120

    def __getitem__(self, index):
        self.count += 1
        return index, get_worker_info().id, get_worker_info().num_workers, self.count, self.generator.random()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True, "worker_init_fn": seed_by_worker},
        {"batch_size": None, "num_workers": 2},
        {"num_workers": 9, "worker_init_fn": seed_by_worker},
    ],
)
def test_batches_draws_and_state_are_those_of_local_workers(options):
    assert_as_local(Made(100, draws), **options)


@pytest.mark.parametrize("workers", [6, 9])
def test_each_worker_keeps_its_number_and_its_memory_even_where_the_cluster_is_short(workers):
    assert_as_local(Counting(), num_workers=workers, persistent_workers=True)


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_a_worker_keeps_its_memory_when_its_reservation_comes_late():
    seen = []

    def sample(index):
        # The open job keeps the loader looking for its reservations.
        while index == 4 and not os.path.exists("go"):
            time.sleep(0.01)
        seen.append(None)
        return len(seen)

    taken = ray.util.placement_group([{"CPU": 2, name: 1} for name in "ac"])
    ray.get(taken.ready())
    loader = DataLoader(Made(16, sample), None, num_workers=4, prefetch_factor=2, engine="ray")
    batches = iter(loader)
    counts = [next(batches)]
    ray.util.remove_placement_group(taken)
    cluster = loader._tracker.recorder.group._cluster
    eventually(lambda: sum(len(link.reserved) for link in cluster.ready_links()) == 4)
    Path("go").touch()
    assert counts + list(batches) == [1 + index // 4 for index in range(16)]


def test_a_data_set_that_begins_to_count_late_still_gives_local_batches():
    seen = []

    def sample(index):
        time.sleep(0.002)
        if index >= 160:
            seen.append(index)
        return len(seen)

    assert_as_local(Made(240, sample), shuffle=False, count=1)


def test_spawned_workers_give_the_same():
    options = {"num_workers": 2, "worker_init_fn": seed_by_worker, "count": 1}
    engine = ringfeed.ray.Engine(resources={"b": 1})
    spawned = epochs(Made(16, draws), engine=engine, multiprocessing_context="spawn", **options)
    assert_same(spawned, epochs(Made(16, draws), **options))


def test_classes_and_generators_of_the_program_keep_their_meaning():
    Pair, Key = namedtuple("Pair", "number draw"), namedtuple("Key", "number")

    class Boxed:
        def __init__(self, pairs):
            self.pairs = pairs

        def home(self):
            return os.getpid(), here

    here, method = threading.get_ident(), Boxed.home
    dataset = Made(12, lambda key: Pair(key.number, imported_random()))
    options = {"sampler": list(map(Key, range(12))), "shuffle": None, "collate_fn": Boxed, "count": 1}
    (remote,), (local,) = (epochs(dataset, engine=engine, **options)[0] for engine in ("ray", "local"))
    assert [box.pairs for box in remote] == [box.pairs for box in local]
    assert {type(box) for box in remote} == {Boxed} and type(remote[0].pairs[0]) is Pair
    assert Boxed.home is method


@pytest.mark.parametrize("engines", [("ray", "local"), ("local", "ray")])
@pytest.mark.parametrize("is_elastic", [False, True])
def test_a_state_moves_between_the_engines(engines, is_elastic):
    def make(engine, workers):
        seed_all(0)
        dataset = Made(60, draws)
        order = {"sampler": ringfeed.DistributedSampler(dataset, 1, 0)} if is_elastic else {"shuffle": True}
        return DataLoader(dataset, 4, num_workers=workers, engine=engine, **order)

    expected, first = list(make("local", 1)), make(engines[0], 5)
    head = list(islice(first, 7))
    second = make(engines[1], 3)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same(head + list(second), expected)


def test_compiled_images_are_the_same_and_the_programs_settings_hold(monkeypatch):
    steps = [transforms.RandomResizedCrop(96), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    photos = datasets.ImageFolder(photo_folder(), transforms.Compose(steps))
    assert_as_local(ringfeed.compile(photos), count=1)
    assert_as_local(ringfeed.ImageFolder("photos", transform=transforms.Compose(steps)), count=1)
    (damaged := Path(photos.samples[0][0])).write_bytes(halved(damaged.read_bytes()))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_as_local(photos, count=1)


def test_remote_shards_are_read():
    contents = write_shards()
    with Store() as store:
        url = store.url + "/part-{00..03}.tar"
        shards = ringfeed.TarShards(url, storage=ringfeed.Storage(cache="cache"))
        assert_batches(DataLoader(shards, 4, shuffle=True, num_workers=6, engine="ray"), contents)


def test_a_batch_is_writable_and_outlives_its_loader():
    values = torch.arange(40 * 300_000.0).reshape(40, -1)
    # Of each batch, only a small view is kept.
    kept = [batch[0, 5:9] for (batch,) in DataLoader(TensorDataset(values), 1, num_workers=3, engine="ray")]
    kept[0] += 1
    assert_same(torch.stack(kept), torch.cat([values[:1, 5:9] + 1, values[1:, 5:9]]))


class Logged:
    """Writes down each time that it is unpickled."""

    def __init__(self, log):
        self.log, self.offset, self.shared = log, 0, torch.zeros(1).share_memory_()

    def __setstate__(self, state):
        vars(self).update(state)
        with open(self.log, "a") as file:
            print(node_name(), file=file)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return index + self.offset + int(self.shared)


def test_a_data_set_is_sent_once_to_each_node_and_again_when_it_changes(tmp_path):
    dataset = Logged(tmp_path / "log")
    loader = DataLoader(dataset, 1, num_workers=6, engine="ray")
    for _ in range(3):
        assert torch.cat(list(loader)).tolist() == list(range(60))
    assert sorted(dataset.log.read_text().split()) == ["a", "b", "c"]
    dataset.offset = 100
    assert next(iter(loader)) == 100


def test_persistent_workers_see_what_changes_between_epochs(tmp_path):
    dataset = Logged(tmp_path / "log")
    loader = DataLoader(dataset, 60, num_workers=2, persistent_workers=True, engine="ray")
    firsts = [int(next(iter(loader))[0])]
    dataset.offset = 100
    firsts.append(int(next(iter(loader))[0]))
    dataset.shared += 10
    assert [*firsts, int(next(iter(loader))[0])] == [0, 100, 110]


def test_a_mapped_file_is_opened_on_the_nodes_and_not_sent():
    np.save("table.npy", np.arange(600).reshape(100, 6))
    view = np.load("table.npy", mmap_mode="r")[90:10:-2, 1:4]
    dataset = Made(
        40, lambda index: (np.array(view[index]), "table.npy" in Path("/proc/self/maps").read_text())
    )
    values, are_mapped = next(iter(DataLoader(dataset, 40, num_workers=1, engine="ray")))
    assert_same(values.numpy(), np.array(view))
    assert are_mapped.all()


def test_loaders_that_take_turns_each_see_their_class_as_it_is_then():
    class Modal:
        def __len__(self):
            return 1

        def __getitem__(self, _):
            return self.mode

    loaders = {mode: DataLoader(Modal(), None, num_workers=1, engine=ON_B) for mode in ("train", "test")}
    for mode in ("train", "test", "train"):
        Modal.mode = mode
        assert list(loaders[mode]) == [mode]


def test_a_mapped_file_that_was_replaced_is_mapped_again():
    dataset = Made(1, None)
    loader = DataLoader(dataset, None, num_workers=1, engine=ON_B)
    for value in (1, 2):
        np.save("new.npy", [value])
        os.replace("new.npy", "table.npy")
        dataset.make = partial(np.take, np.load("table.npy", mmap_mode="r"))
        assert list(loader) == [value]


def test_loaders_with_equal_data_sets_each_watch_their_own_shared_tensors():
    tensors = [torch.zeros(1).share_memory_() for _ in range(2)]
    loaders = [DataLoader(own, None, num_workers=1, persistent_workers=True, engine=ON_B) for own in tensors]
    assert [list(loader) for loader in loaders] == [[0], [0]]
    tensors[1] += 5
    assert list(loaders[1]) == [5]


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError, match="sends the collate_fn to other machines"):
        iter(DataLoader(range(4), collate_fn=lambda _: lock, num_workers=1, engine="ray"))


def on_b(dataset, **options):
    return DataLoader(dataset, 4, num_workers=2, engine=ringfeed.ray.Engine(resources={"b": 1}), **options)


def test_an_error_has_its_type_and_names_the_sample_and_the_node(cluster):
    with pytest.raises(KeyError, match=rf"(?s)sample 9 on node .*{cluster.id_of('b')}.*no label.*in fail"):
        list(on_b(Made(12, failing(fail, [9]))))


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.parametrize("fault", [segfault, hang])
def test_a_crash_or_a_hang_names_the_sample_and_the_node(cluster, fault):
    where = rf"(?s)on node .*{cluster.id_of('b')}.*sample 9.*in {fault.__name__}"
    with pytest.raises(RuntimeError, match=where):
        list(on_b(Made(12, failing(fault, [9])), timeout=0.5 if fault is hang else 0))


@pytest.mark.filterwarnings("ignore:ringfeed")
def test_bad_samples_are_skipped_as_on_one_machine():
    def sample(index):
        return {3: fail, 17: segfault, 30: Path("nowhere").read_text}.get(index, lambda: index)()

    remote, local = (epochs(Made(40, sample), on_error="skip", engine=engine) for engine in ("ray", "local"))
    assert_same(remote, local)
    assert set(remote[1]["skipped"]) == {"sample 3", "sample 17", "sample 30"}


def test_a_file_that_only_a_node_lacks_is_an_error_even_when_skipping(cluster):
    Path("here.txt").write_text("5")
    dataset = Made(12, failing(lambda: Path(f"{node_name()}here.txt").read_text(), [9]))
    loader = on_b(dataset, on_error="skip")
    with pytest.raises(FileNotFoundError, match=f"sample 9 on node .*{cluster.id_of('b')}"):
        list(loader)
    assert not loader.stats().skipped


def test_a_module_that_a_node_lacks_is_an_error_that_names_the_node(cluster, monkeypatch, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "only_here.py").write_text("def double(index): return 2 * index")
    monkeypatch.syspath_prepend(tmp_path / "code")
    dataset = Made(4, __import__("only_here").double)
    with pytest.raises(ModuleNotFoundError, match=f"on node .*{cluster.id_of('b')}.*only_here"):
        list(on_b(dataset))
    path = {"PYTHONPATH": f"{tmp_path / 'code'}:{ENVIRONMENT['PYTHONPATH']}"}
    engine = ringfeed.ray.Engine(resources={"b": 1}, runtime_env={"env_vars": path})
    assert lists(DataLoader(dataset, 4, num_workers=1, engine=engine)) == [[0, 2, 4, 6]]


def test_workers_get_their_gpus_and_their_output_comes_back(capsys):
    def sample(index):
        print(f"reading {index}")
        # This binds each batch to its worker.
        get_worker_info()
        return os.environ["CUDA_VISIBLE_DEVICES"]

    engine = ringfeed.ray.Engine(num_gpus=1)
    seen = list(DataLoader(Made(4, sample), None, num_workers=2, engine=engine))
    assert set(seen) == {"0", "1"}
    assert set(capsys.readouterr().out.splitlines()) == {f"reading {index}" for index in range(4)}


def slowly(index):
    time.sleep(0.02)
    return index


def test_stats_show_each_node_and_count_killed_workers(cluster):
    loader = DataLoader(Made(48, slowly), 2, num_workers="auto", persistent_workers=True, engine="ray")
    epochs = []

    def stats_after_an_epoch():
        epochs.append(torch.cat(list(loader)).tolist())
        return loader.stats()

    # The first nodes begin before the others are ready, and a node's figures travel with its batches.
    eventually(lambda: len(stats_after_an_epoch().workers) == 6)
    stats = loader.stats()
    assert sorted(node.name[-9:-1] for node in stats.nodes) == sorted(map(cluster.id_of, "abc"))
    assert all(worker.rss > worker.private > 0 for worker in stats.workers)
    assert stats.slowest[0].seconds >= 0.02 and str(stats).count("node ") == 3
    kill_workers(loader)
    with pytest.warns(RuntimeWarning, match="on node .*SIGKILL"):
        eventually(lambda: stats_after_an_epoch().restarts == 6)
    assert epochs == len(epochs) * [list(range(48))]
    assert sum(node.batches for node in loader.stats().nodes) >= 24 * len(epochs)


def test_a_slow_node_gets_fewer_batches():
    def sample(_):
        time.sleep(0.2 if node_name() == "c" else 0.005)
        return node_name()

    counts = Counter(DataLoader(Made(300, sample), None, num_workers=6, engine="ray"))
    assert counts["c"] < 75


def test_a_second_loader_shares_what_the_first_has_reserved():
    training = DataLoader(range(12), 2, num_workers=6, persistent_workers=True, engine="ray")
    assert len(list(training)) == 6
    assert lists(DataLoader(range(4), 2, num_workers=2, engine="ray")) == [[0, 1], [2, 3]]


@pytest.mark.filterwarnings("ignore:ringfeed")
@pytest.mark.long
def test_a_node_that_joins_is_used_and_its_loss_costs_nothing(cluster):
    def sample(index):
        time.sleep(0 if node_name() == "d" else 0.01)
        if node_name() == "d" and first_time(f"d-{index}") and len(list(Path().glob("d-*"))) > 20:
            Path("d-is-stuck").touch()
            hang()
        return *draws(index), get_worker_info().num_workers

    def make(engine):
        seed_all(0)
        return DataLoader(
            Made(100_000, sample), 2, num_workers=8, worker_init_fn=seed_by_worker, engine=engine
        )

    def train():
        for batch in batches:
            got.append(batch)
            time.sleep(0.02)
            if is_replaced.is_set():
                return

    loader, is_replaced = make("ray"), threading.Event()
    batches = iter(loader)
    got = list(islice(batches, 20))
    with ThreadPoolExecutor() as threads:
        training = threads.submit(train)
        try:
            cluster.add("d")
            eventually(Path("d-is-stuck").exists, limit=240)
            cluster.remove("d")
        finally:
            is_replaced.set()
        training.result()
    got += islice(batches, 100)
    assert loader.stats().restarts == 2
    assert_same(got, list(islice(make("local"), len(got))))


def test_other_nodes_stand_in_for_one_that_falls_silent():
    def sample(index):
        if index >= 100 and first_time("frozen"):
            Path("frozen").write_text(str(host := psutil.Process().parent().ppid()))
            os.kill(host, signal.SIGSTOP)
        return index

    batches = iter(DataLoader(Made(300, sample), None, num_workers=6, engine="ray"))
    try:
        assert list(islice(batches, 200)) == list(range(200))
    finally:
        os.kill(int(Path("frozen").read_text()), signal.SIGCONT)
    assert list(batches) == list(range(200, 300))


def test_accelerate_keeps_the_engine():
    from accelerate.data_loader import prepare_data_loader

    loader = prepare_data_loader(on_b(Made(8, lambda _: ord(node_name()))), num_processes=2, process_index=0)
    assert lists(loader) == [[ord("b")] * 4]

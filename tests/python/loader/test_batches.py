"""What a batch is made of, and that it is its holder's."""

import collections
import io
import multiprocessing
import os
import pickle
import random
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map

import ringfeed
from helpers.loaders import Made, assert_same
from helpers.processes import run, script

Pair = collections.namedtuple("Pair", "left right")


class Picture(torch.Tensor):
    pass


LEAVES = [
    int,
    float,
    str,
    lambda n: n % 2 == 0,
    lambda n: str(n).encode(),
    lambda n: n if n % 2 else float(n),
    lambda n: np.float32(n) if n % 2 else np.float64(n),
    np.bool_,
    np.int16,
    np.float16,
    np.complex128,
    np.str_,
    *(lambda n, code=code: np.full((2, 3), n % 100, code) for code in "?bBhHiIlLqefdFD"),
    lambda n: np.array(n),
    lambda n: np.zeros((0, 4)),
    lambda n: np.full(2, n, np.int32 if n % 3 else np.float32),
    lambda n: np.arange(n, n + 24).reshape(2, 3, 4).transpose(2, 0, 1)[::2],
    lambda n: np.full(20_000, n, np.float32),
    torch.tensor,
    lambda n: torch.arange(n, n + 6.0).view(2, 3).T,
    lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    lambda n: torch.tensor([n]) if n % 3 else torch.tensor([n + 0.5]),
]


def structure(chance, depth=0):
    """A random function from an index to a sample."""
    if depth == 3 or chance.random() < 0.3 * depth:
        return chance.choice(LEAVES)
    parts = [structure(chance, depth + 1) for _ in range(chance.randrange(5))]
    wrap = chance.choice(
        [
            tuple,
            list,
            lambda values: {f"é{place}": value for place, value in enumerate(values)},
            lambda values: dict(enumerate(values)),
            lambda values: collections.OrderedDict(enumerate(values)),
            lambda values: Pair(values, 1),
        ]
    )
    return lambda index: wrap([part(index) for part in parts])


@pytest.mark.parametrize("workers", [0, 2])
def test_any_structure_is_collated_as_default_collate_does(workers):
    chance = random.Random(0)
    makers = LEAVES + [structure(chance) for _ in range(300)]
    dataset = Made(3 * len(makers), lambda index: makers[index // 3](index))
    assert_same(list(ringfeed.DataLoader(dataset, 3, num_workers=workers)), list(data.DataLoader(dataset, 3)))


@pytest.mark.parametrize("row", [16_383, 16_385, 100_003, 17_000_001])
def test_a_field_too_large_for_the_cache_arrives_whole_at_any_alignment(row):
    count = 17_000_001 // row
    values = np.random.default_rng(row).integers(256, size=(2 * count, row), dtype=np.uint8)
    batches = ringfeed.DataLoader(Made(len(values), values.__getitem__), count, num_workers=1)
    assert np.array_equal(torch.cat(list(batches)), values)


def test_a_handler_registered_with_default_collate_is_used(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, int, lambda batch, collate_fn_map: sum(batch))
    assert list(ringfeed.DataLoader([(1,), (2,)], 2, num_workers=1)) == [[3]]


def is_in_a_slot(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:ringfeed-slot" in line


def test_a_custom_batch_arrives_whole_with_its_arrays_in_the_slot():
    from transformers import BatchEncoding

    @dataclass
    class Local:
        weights: torch.Tensor

    def collate(samples):
        (length,) = samples
        ids = torch.arange(10_000 * length).view(length, -1)
        odd = [
            np.broadcast_to(np.arange(3), (2, 3)),
            np.frombuffer(b"abcd", "S2"),
            np.array([{}, None]),
            np.zeros(2, "i4,f8"),
            np.zeros(2, "datetime64[s]"),
            torch.ones(2, requires_grad=True),
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2).as_subclass(Picture),
            torch.eye(2).to_sparse(),
            torch.tensor([1j]).conj(),
            torch.ones(2, 3, dtype=torch.bfloat16).T,
        ]
        return BatchEncoding({"ids": ids, "first": ids[:, 0]}), Local(ids.bfloat16().repeat(1, 4)), odd

    lengths = [1, 40, 2, 300, 1]
    batches = list(ringfeed.DataLoader(lengths, num_workers=2, collate_fn=collate))
    for length, (encoding, local, odd) in zip(lengths, batches, strict=True):
        expected = collate([length])
        assert_same([encoding, local.weights, odd], [expected[0], expected[1].weights, expected[2]])
        assert type(local) is Local and is_in_a_slot(encoding["ids"]) and is_in_a_slot(local.weights)
        assert encoding["first"].untyped_storage().nbytes() == 8 * length
        assert all(array.flags.writeable for array in odd[:5])


def test_a_custom_batch_keeps_its_memory_format():
    images = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    (batch,) = ringfeed.DataLoader([0], num_workers=1, collate_fn=lambda _: images)
    assert batch.stride() == images.stride() and torch.equal(batch, images)


def wide(index):
    return np.full(50_000, index, np.float32), np.full(30_000, index, np.int32), index


def wide_loader(batches=60):
    return ringfeed.DataLoader(Made(batches, wide), num_workers=2)


def test_a_batch_can_be_changed_saved_and_queued():
    batches = iter(wide_loader())
    batch = next(batches)
    for field in batch:
        assert field.untyped_storage().nbytes() == field.nbytes
        field.fill_(-7)
    torch.save(batch[1], file := io.BytesIO())
    assert file.tell() < 1.05 * batch[1].nbytes
    queue = multiprocessing.Queue()
    queue.put(batch)
    assert all((fields[0] == fields[2]).all() for fields in batches)
    received = queue.get(timeout=30)
    assert all((field == -7).all() for field in (*batch, *received, torch.load(io.BytesIO(file.getvalue()))))


@pytest.mark.parametrize("is_retired", [False, True])
def test_after_a_fork_each_side_has_its_own_batch(is_retired):
    batches = iter(wide_loader())
    first, second, _ = (field.numpy() for field in next(batches))
    if is_retired:
        list(batches)
    has_written, may_look = multiprocessing.Event(), multiprocessing.Event()

    def child():
        first[0, 0] = 5
        has_written.set()
        assert may_look.wait(30) and first.sum() == 5 and not second.any()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    assert has_written.wait(30) and not first.any()
    first += 1
    second = None
    list(batches)
    may_look.set()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("field", [0, 1, 2])
def test_thousands_of_kept_fields_need_few_descriptors_and_little_more_memory_than_their_own(field):
    source = f"""
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        def in_use():
            mine = dict(line.split(":") for line in open("/proc/self/status"))
            return 1024 * int(mine["RssAnon"].split()[0]) + slot_bytes()

        def slot_bytes():
            total = 0
            for line in open("/proc/self/maps"):
                if "ringfeed-slot" in line:
                    start, end = (int(address, 16) for address in line.split()[0].split("-"))
                    pages = (ctypes.c_ubyte * ((end - start) // 4096))()
                    place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                    assert ctypes.CDLL(None).mincore(*place, pages) == 0
                    total += 4096 * sum(page & 1 for page in pages)
            return total

        sample = lambda index: (np.full(50_000, index, np.float32), np.full(30_000, index, np.int32), index)
        loader = ringfeed.DataLoader(Made(2000, sample), num_workers=2)
        before = in_use()
        kept = [batch[{field}] for batch in loader]
        del loader
        assert processes_end() and all((value.numpy() == index).all() for index, value in enumerate(kept))
        print(in_use() - before, sum(value.nbytes for value in kept))
    """
    grown, kept = map(int, run(script(source)).stdout.split())
    assert 0.9 * kept - 5e6 < grown < 1.1 * kept + 20e6


def test_large_batches_need_no_room_in_dev_shm():
    source = """
        dataset = Made(384, lambda index: torch.full((3, 224, 224), float(index)))
        for collate_fn in (None, lambda samples: torch.utils.data.default_collate(samples)):
            loader = ringfeed.DataLoader(dataset, 128, num_workers=2, collate_fn=collate_fn)
            print([int(batch[-1, -1, -1, -1]) for batch in loader], loader.stats().restarts)
    """
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace here")
    assert run(small + script(source)).stdout == "[127, 255, 383] 0\n" * 2


def test_a_shared_list_behaves_as_a_list():
    items = ["a/é.jpg", {"boxes": [1, 2]}, None, b"", (1.5, 2)]
    shared = ringfeed.SharedList(iter(items))
    assert list(shared) == items and shared[-1] == items[-1] and shared[3:0:-2] == items[3:0:-2]
    assert shared[np.int64(1)] == shared[torch.tensor(1)] == items[1] and None in shared
    assert list(pickle.loads(pickle.dumps(shared))) == items
    assert list(ringfeed.SharedList()) == []
    with pytest.raises(IndexError, match="5"):
        shared[5]


def test_a_shared_list_does_not_grow_the_workers_as_a_list_does():
    def growth(paths):
        def read_all(_):
            before = psutil.Process().memory_full_info().uss
            assert sum(len(paths[index]) for index in range(len(paths))) == 38 * len(paths)
            return psutil.Process().memory_full_info().uss - before

        # Pages that only one process has touched count as its own.
        assert all(paths)
        return max(ringfeed.DataLoader(Made(2, read_all), None, num_workers=2))

    paths = [os.path.join("/data/train/class", f"{index:016}.jpg") for index in range(1_000_000)]
    assert growth(ringfeed.SharedList(paths)) < 5e6 < 50e6 < growth(paths)

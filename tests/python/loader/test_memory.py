"""Loaders and pools within a process's memory, mappings and descriptors."""

from pathlib import Path

import numpy as np
import psutil
import pytest

import ringfeed
from helpers.loaders import Made
from helpers.processes import live_processes, run, script, slot_bytes
from helpers.waiting import eventually

LARGE = 48 << 20


def slot_mappings(pid="self"):
    """The start, the length and the inode of each slot that a process has mapped."""
    lines = (
        line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "ringfeed-slot" in line
    )
    bounds = ((*(int(address, 16) for address in line[0].split("-")), line[4]) for line in lines)
    return [(start, end - start, inode) for start, end, inode in bounds]


def shared_bytes_of_workers():
    return sum(
        1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("RssShmem:")[1].split()[0])
        for process in live_processes()
    )


@pytest.mark.parametrize(
    "call",
    [(np.ones, LARGE, np.uint8), (bytes, LARGE), (len, np.ones(LARGE, np.uint8))],
    ids=["array", "pickle", "argument"],
)
def test_a_pool_gives_back_the_memory_of_one_large_job(call):
    with ringfeed.Pool(2) as pool:
        pool.submit(*call).result()
        eventually(lambda: slot_bytes() < LARGE / 8 and shared_bytes_of_workers() < LARGE / 8)


def test_a_loaders_slots_shrink_after_several_large_batches():
    sample = lambda index: np.full(LARGE if index < 3 else 100_000, index, np.uint8)  # noqa: E731
    batches = iter(ringfeed.DataLoader(Made(200, sample), num_workers=2, prefetch_factor=2))
    for index in range(100):
        assert next(batches)[0, -1] == index
        if index == 3:
            assert slot_bytes() > 2 * LARGE
    assert slot_bytes() < LARGE / 8 and shared_bytes_of_workers() < LARGE / 8


def test_batches_whose_sizes_vary_keep_their_slots():
    sizes = np.random.default_rng(0).permutation([3 << 20, 1 << 20, 200_000, 70_000, 10] * 40)
    seen, earlier = set(), {inode for *_, inode in slot_mappings()}
    dataset = Made(200, lambda index: np.ones(sizes[index], np.uint8))
    for _ in ringfeed.DataLoader(dataset, num_workers=2, prefetch_factor=2):
        seen |= {inode for *_, inode in slot_mappings()}
    # Six are under way, one is held, and the first large one may be taken for an outlier.
    assert len(seen - earlier) <= 10


def test_workers_let_go_of_the_slots_that_the_trainer_has_kept():
    dataset = Made(60, lambda index: np.full(100_000, index, np.uint8))
    loader = ringfeed.DataLoader(dataset, num_workers=3, prefetch_factor=2, persistent_workers=True)
    kept = list(loader)
    held = {
        inode for start, _, inode in slot_mappings() if start in {batch.data_ptr() for batch in kept[:20]}
    }
    assert len(held) == 20
    eventually(
        lambda: (
            not any(inode in held for process in live_processes() for *_, inode in slot_mappings(process.pid))
        )
    )


def test_results_too_large_to_have_many_of_do_not_fail_later_small_ones():
    files = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    # Forty slots of this size would not fit, however much memory there is.
    size = min([psutil.virtual_memory().available, *limits]) // 40
    with ringfeed.Pool(2) as pool:
        # There are two, so that neither is an outlier.
        large = [pool.submit(np.zeros, size, np.uint8).result() for _ in range(2)]
        assert list(pool.map(abs, range(3000))) == list(range(3000)) and large[1].size == size


def test_results_can_be_kept_when_few_mappings_are_left():
    if (limit := int(Path("/proc/sys/vm/max_map_count").read_text())) > 2_000_000:
        pytest.skip("the limit on mappings is too high to reach")
    source = f"""
        import mmap

        make = lambda index: np.full(20_000, index, np.float32)
        loader = ringfeed.DataLoader(Made(700, make), None, num_workers=1, persistent_workers=True)
        with ringfeed.Pool(1) as pool:
            pool.submit(int).result(), next(iter(loader))
            left = {limit} - len(open("/proc/self/maps").readlines())
            others = [mmap.mmap(-1, 4096) for _ in range(left - 600)]
            for results in (pool.map(make, range(700)), loader):
                kept = list(results)
                assert [int(result[-1]) for result in kept] == list(range(700))
                del kept
            del others
    """
    run(script(source))


def test_a_deep_prefetch_and_many_pools_fit_a_hard_limit_on_descriptors_and_the_error_names_it():
    source = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        make = lambda index: np.full([10, 30_000, 400_000][index % 3], index, np.int32)
        loader = ringfeed.DataLoader(Made(400, make), None, num_workers=2, prefetch_factor=150)
        assert all(np.array_equal(batch, make(index)) for index, batch in enumerate(list(loader)))
        assert processes_end()

        pools = []
        try:
            while True:
                pools.append(pool := ringfeed.Pool(1))
                inputs = [make(index) for index in range(30)]
                assert_same(list(pool.map(np.negative, inputs)), [-array for array in inputs])
        except OSError as error:
            print(len(pools), error)
    """
    count, message = run(script(source)).stdout.split(" ", 1)
    assert int(count) > 10 and "limit of 128 open files" in message and "ulimit -n" in message


def test_a_low_soft_limit_on_descriptors_is_raised_once_it_is_near():
    source = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 512))
        pools = [ringfeed.Pool(1, threads=True) for _ in range(30)]
        assert pools[0].submit(abs, -1).result() == 1
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (64, 512)
        assert [pool.submit(abs, -1).result() for pool in pools] == [1] * 30
    """
    run(script(source, with_torch=False))

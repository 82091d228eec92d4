"""The cache of blocks, unpacked shards and indices."""

import contextlib
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ringfeed
from helpers.command import ringfeed as command
from helpers.processes import forked
from helpers.stores import assert_batches, cached_bytes, write_shards
from helpers.texts import letters, write_lines
from helpers.waiting import eventually

LIMIT = 4 << 20


def data_bytes():
    return sum(file.stat().st_size for file in Path("data").iterdir())


def entries(kind):
    return {file: file.stat().st_ino for file in Path(".cache").glob(f"*/*/*.{kind}")}


def reading(store, limit=LIMIT):
    """A script that prints the sum of all bytes of four shards."""
    return forked(f"""
        storage = ringfeed.Storage(cache_bytes={limit})
        shards = ringfeed.TarShards("{store.url}/part-{{00..03}}.tar", storage=storage)
        print(sum(sum(b"".join(batch["bin"])) for batch in ringfeed.DataLoader(shards, 4)))
    """)


def test_ranks_that_start_together_fetch_each_byte_once_and_a_later_run_fetches_none(store):
    total = sum(b"".join(write_shards()))
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(reading(store)) for _ in range(3)]
        assert [int(rank.stdout.read()) for rank in ranks] == [total] * 3
    assert sum(store.bodies) == data_bytes()
    store.bodies.clear()
    with reading(store) as later:
        assert int(later.stdout.read()) == total and store.bodies == []
    (own,) = Path(".cache").iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [own, *own.rglob("*")]} == {0}


def test_the_cache_is_whole_after_kills_at_any_request(store):
    total, limit, draw = sum(b"".join(write_shards())), 300_000, random.Random(0)
    for _ in range(8):
        due = len(store.requests) + draw.randrange(5, 30)
        store.fault = lambda _, due=due: "silence" if len(store.requests) > due else None
        with reading(store, limit) as victim:
            eventually(lambda due=due: len(store.requests) > due)
            os.kill(victim.pid, signal.SIGKILL)
        assert cached_bytes() <= limit
    store.fault = lambda _: None
    assert entries("draft")
    with reading(store, limit) as survivor:
        assert int(survivor.stdout.read()) == total
    assert cached_bytes() <= limit and not entries("draft")


@pytest.mark.parametrize("limit", [0, 20_000])
def test_a_cache_with_no_room_costs_only_speed(store, limit):
    contents, storage = write_shards(), ringfeed.Storage(cache_bytes=limit)
    shards = ringfeed.TarShards(f"{store.url}/part-{{00..03}}.tar", storage=storage)
    assert_batches(ringfeed.DataLoader(shards, 8), contents)
    assert cached_bytes() <= limit


def test_a_full_disk_costs_only_speed_and_leaves_the_cache_whole(store):
    total = sum(b"".join(write_shards()))
    Path("disk").mkdir()
    if subprocess.run(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "disk"], capture_output=True
    ).returncode:
        pytest.skip("no file system can be mounted here")
    source = f"""if True:
        import os, sys
        sys.modules["torch"] = None
        import ringfeed
        def total():
            storage = ringfeed.Storage("disk", {LIMIT})
            shards = ringfeed.TarShards("{store.url}/part-{{00..03}}.tar", storage=storage)
            print(sum(sum(sample["bin"]) for sample in shards))
        total()
        os.system("rm disk/*/*/*.block; cat /dev/zero > disk/other")
        total()
        os.remove("disk/other")
        total()
    """
    mounted = 'mount -t tmpfs -o size=200k none disk && exec "$0" -c "$1"'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", mounted, sys.executable, source], capture_output=True, text=True
    )
    assert done.stdout.split() == [str(total)] * 3, done.stderr
    assert "going on without the cache" in done.stderr


def test_a_cache_that_is_deleted_damaged_or_unusable_changes_no_sample(store, capfd):
    contents, url = write_shards(), f"{store.url}/part-{{00..03}}.tar"
    shards = ringfeed.TarShards(url)
    shutil.rmtree(".cache")
    assert_batches(ringfeed.DataLoader(shards, 8), contents)
    ringfeed.TarShards(url)
    assert len(entries("block")) == 4 and entries("index")
    for file in entries("block") | entries("index"):
        os.truncate(file, file.stat().st_size // 2)
    assert_batches(ringfeed.DataLoader(ringfeed.TarShards(url), 8), contents)
    assert capfd.readouterr().err == ""
    unusable = ringfeed.Storage("data/part-00.tar/cache")
    assert_batches(ringfeed.DataLoader(ringfeed.TarShards(url, storage=unusable), 8), contents)
    assert capfd.readouterr().err.count("going on without the cache") == 1


def test_the_batches_to_come_are_fetched_before_they_are_read(store):
    Path("data").mkdir()
    np.save("data/tokens.npy", np.arange(1 << 18))
    windows = ringfeed.TokenFile(f"{store.url}/tokens.npy", 4096, storage=ringfeed.Storage(cache_bytes=LIMIT))
    before = len(store.requests)
    # No answer comes, so a reader by itself would get no further than its first block.
    store.fault = lambda _: "silence"
    batches = iter(
        ringfeed.DataLoader(windows, 2, sampler=range(10, 60, 5), num_workers=1, prefetch_factor=4)
    )
    eventually(lambda: len({request.headers["Range"] for request in store.requests[before:]}) > 8)
    store.fault = lambda _: None
    store.closing.set()
    assert np.concatenate(list(batches))[:, 0].tolist() == [4096 * window for window in range(10, 60, 5)]


def compress(kind):
    for file in sorted(Path("data").iterdir()):
        with pa.output_stream(f"{file}.{kind}", {"gz": "gzip", "zst": "zstd"}[kind]) as packed:
            packed.write(file.read_bytes())
        file.unlink()


@pytest.mark.parametrize("kind", ["gz", "zst"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_compressed_shards_are_unpacked_once(store, kind, is_remote):
    contents, root = write_shards(), "s3://bucket" if is_remote else "data"
    compress(kind)
    shards = ringfeed.TarShards(root, storage=store.storage())
    unpacked = entries("unpacked")
    store.bodies.clear()
    for again in (shards, ringfeed.TarShards(root, storage=store.storage())):
        assert_batches(ringfeed.DataLoader(again, 4, shuffle=True, num_workers=2), contents)
    assert len(unpacked) == 4 and entries("unpacked") == unpacked and store.bodies == []
    assert shards._native.content_digest() == ringfeed.TarShards("data")._native.content_digest()


def test_compressed_shards_pass_through_a_cache_that_holds_only_some():
    contents = write_shards(shards=6, suffix=".tgz")
    shards = ringfeed.TarShards("data", storage=ringfeed.Storage(cache_bytes=500_000))
    assert_batches(ringfeed.DataLoader(shards, 4, num_workers=2), contents)
    assert cached_bytes() <= 500_000
    with pytest.raises(OSError, match=r"part-00.tgz: .*does not fit into 100000 bytes; raise `cache_bytes`"):
        ringfeed.TarShards("data", storage=ringfeed.Storage("small", 100_000))
    write_shards("large", 1, 1, 1_500_000, ".tgz")
    with pytest.raises(OSError, match="does not fit"):
        ringfeed.TarShards("large", storage=ringfeed.Storage("small", (1 << 20) + 4096))


def test_a_compressed_shard_that_is_cut_short_or_changes_skips_no_sample():
    write_shards(suffix=".tar.gz")
    shards, file = ringfeed.TarShards("data"), Path("data/part-01.tar.gz")
    os.truncate(file, 100_000)
    with pytest.raises(ValueError, match=r"part-01.tar.gz: it is damaged or cut short"):
        ringfeed.TarShards("data")
    shutil.rmtree(".cache")
    with pytest.raises(OSError, match=r"part-01.tar.gz.*has changed"):
        list(ringfeed.DataLoader(shards, 4, on_error="skip"))


def test_the_index_of_local_shards_is_stored_mapped_and_never_stale():
    contents = write_shards(shards=5, size=120_000)
    first, stored = ringfeed.TarShards("data"), entries("index")
    second = ringfeed.TarShards("data")
    assert len(stored) == 6 and entries("index") == stored
    assert any(file.name in Path("/proc/self/maps").read_text() for file in stored)
    unstored = ringfeed.TarShards("data", storage=ringfeed.Storage("none", 0))
    assert (
        len({(one._native.fingerprint(), one._native.content_digest()) for one in (first, second, unstored)})
        == 1
    )
    assert_batches(ringfeed.DataLoader(second, 8), contents)

    file = Path("data/part-04.tar")
    with tarfile.open(file) as tar:
        members, times = [(one, tar.extractfile(one).read()) for one in tar], file.stat()
    with tarfile.open(file, "w") as tar:
        for member, content in reversed(members):
            tar.addfile(member, pa.BufferReader(content))
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    third = ringfeed.TarShards("data")
    assert third[32]["bin"] == contents[39] and len(entries("index").items() - stored.items()) == 2


def test_the_command_shows_the_cache_and_clears_what_no_program_needs(store):
    contents = write_shards()
    shards = ringfeed.TarShards(f"{store.url}/part-{{00..03}}.tar")
    write_lines("text.jsonl", ["a b"])
    text = ringfeed.Text("text.jsonl", letters())

    def usage(*arguments):
        return json.loads(command("cache", "--json", *arguments).stdout)

    before = usage()
    assert (
        data_bytes() <= before["blocks"] <= data_bytes() + 4 * 4096 and before["indices"] and before["tokens"]
    )
    assert "remote files" in command("cache", ".cache").stdout
    cleared = usage("--clear")
    assert (cleared["blocks"], cleared["indices"], cleared["tokens"]) == (0, 0, before["tokens"])
    assert_batches(ringfeed.DataLoader(shards, 8), contents)
    assert text[0].tolist() == [1, 2]
    del text
    assert usage("--clear")["tokens"] == 0
    assert "typo" in command("cache", "typo", status=2).stderr
    os.makedirs("pets/cat")
    assert "holds no cache" in command("cache", "pets", status=2).stderr and os.listdir("pets") == ["cat"]


@pytest.mark.filterwarnings("error:ringfeed")
def test_a_shuffle_by_shards_fetches_each_byte_about_once_and_has_the_local_order(store):
    contents = write_shards(shards=24)
    storage = ringfeed.Storage(cache_bytes=data_bytes() // 3)
    shards = ringfeed.TarShards(f"{store.url}/part-{{00..23}}.tar", storage=storage)
    store.bodies.clear()
    batches = list(
        ringfeed.DataLoader(
            shards, 4, sampler=ringfeed.ShardSampler(shards, shards=3), num_workers=2, prefetch_factor=2
        )
    )
    assert_batches(batches, contents)
    assert sum(store.bodies) < 1.1 * data_bytes()
    local = ringfeed.ShardSampler(ringfeed.TarShards("data"), shards=3)
    assert [label for batch in batches for label in batch["label"].tolist()] == list(local)
    with pytest.warns(RuntimeWarning, match="mix fewer shards"):
        iter(ringfeed.DataLoader(shards, 4, sampler=ringfeed.ShardSampler(shards, shards=12)))


def test_a_shuffle_by_shards_is_not_recommended_for_data_that_has_none(store):
    Path("data").mkdir(exist_ok=True)
    np.arange(50_000, dtype=np.uint16).tofile("data/tokens.bin")
    storage = ringfeed.Storage(cache_bytes=50_000)
    tokens = ringfeed.TokenFile(f"{store.url}/tokens.bin", 8, dtype=np.uint16, storage=storage)
    with pytest.warns(RuntimeWarning, match="a full shuffle") as warned:
        iter(ringfeed.DataLoader(ringfeed.Pack(tokens, 8, end_token=None), 2, shuffle=True))
    assert not any("ShardSampler" in str(warning.message) for warning in warned)


def test_a_suspended_run_holds_up_no_other(store):
    total, faults = sum(b"".join(write_shards())), iter(["silence"])
    store.fault = lambda request: next(faults, None) if request.method == "GET" else None
    with reading(store) as suspended:
        eventually(lambda: any(request.method == "GET" for request in store.requests))
        os.kill(suspended.pid, signal.SIGSTOP)
        try:
            with reading(store) as other:
                assert int(other.stdout.read()) == total
        finally:
            store.closing.set()
            os.kill(suspended.pid, signal.SIGCONT)
        assert int(suspended.stdout.read()) == total


@pytest.mark.filterwarnings("error:ringfeed")
def test_the_cache_works_on_while_a_suspended_process_holds_its_ledger():
    contents = write_shards(shards=6, suffix=".tgz")
    shards = ringfeed.TarShards("data", storage=ringfeed.Storage(cache_bytes=500_000))
    (ledger,) = Path(".cache").glob("*/*/ledger")
    with forked(f"""
        import fcntl, os, signal
        fcntl.flock(os.open("{ledger}", os.O_RDWR), fcntl.LOCK_EX)
        print("locked", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    """) as suspended:
        try:
            suspended.stdout.readline()
            assert_batches(ringfeed.DataLoader(shards, 4, num_workers=2), contents)
        finally:
            suspended.kill()
    assert cached_bytes() <= 500_000


def test_after_a_power_cut_only_the_blocks_that_lost_bytes_are_fetched_again(store):
    contents = write_shards()
    shards = ringfeed.TarShards(f"{store.url}/part-{{00..03}}.tar")
    for number, block in enumerate(entries("block")):
        # A block ends with the boot that wrote it, and a checksum.
        content = bytearray(block.read_bytes())
        content[-16:-8] = b"previous"
        if number == 0:
            content[4096:8192] = bytes(4096)
        block.write_bytes(content)
    store.bodies.clear()
    assert_batches(ringfeed.DataLoader(shards, 8), contents)
    assert len(store.bodies) == 1 and not any(b"previous" in block.read_bytes() for block in entries("block"))

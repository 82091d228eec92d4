"""`ShardSampler`: which shards are open, who reads them, and resuming."""

import pickle
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from torch.utils.data import ConcatDataset, Subset

import ringfeed
from helpers.loaders import through_a_file
from helpers.pictures import write_shard
from ringfeed import ShardSampler


def tokens(sizes, first=0):
    """One file for each size. The samples are the numbers from `first` on."""
    paths = [f"{first}-{number:04}.bin" for number in range(len(sizes))]
    for path, size, end in zip(paths, sizes, first + np.cumsum(sizes), strict=True):
        np.arange(end - size, end, dtype=np.uint32).tofile(path)
    return ringfeed.TokenFile(paths, 1, dtype=np.uint32)


def order(sampler, epoch=0):
    sampler.set_epoch(epoch)
    return list(sampler)


def fetches(shards, room):
    """The places at which a cache with `room` for so many of the latest shards lacks one."""
    cache, places = {}, []
    for place, shard in enumerate(shards):
        if cache.pop(shard, None) is None:
            places.append(place)
        cache[shard] = True
        if len(cache) > room:
            del cache[next(iter(cache))]
    return places


def values(batches):
    return [value for batch in batches for value in batch.flatten().tolist()]


@pytest.mark.parametrize("shards", [1, 5, 16])
def test_uneven_and_empty_shards_give_each_sample_once_and_are_fetched_about_once(shards):
    sizes = np.random.default_rng(0).integers(0, 80, 200) * (np.arange(200) % 7 > 0)
    sampler, files = ShardSampler(tokens(sizes), shards=shards), np.repeat(range(200), sizes)
    epochs = [order(sampler, epoch) for epoch in range(2)]
    for rows in epochs:
        assert sorted(rows) == list(range(sum(sizes)))
        assert len(fetches(files[rows], 2 * shards)) < np.count_nonzero(sizes) + 2 * shards
        assert np.mean(np.diff(rows[::shards]) == 1) < 0.1
    assert (
        epochs[0]
        == order(sampler)
        != epochs[1]
        != order(ShardSampler(sampler.dataset, seed=1, shards=shards))
    )


@pytest.mark.parametrize("rows", [3, 40])
def test_fewer_shards_than_asked_for_are_shuffled_too(rows):
    sampler = ShardSampler(tokens([rows]))
    epochs = [order(sampler, epoch) for epoch in range(20)]
    assert all(sorted(epoch) == list(range(rows)) for epoch in epochs)
    assert len({epoch[0] for epoch in epochs}) >= min(rows, 10)


def test_equal_shards_are_mixed_evenly_and_enter_one_at_a_time():
    files = np.array(order(ShardSampler(tokens([64] * 64), shards=8))) // 64
    assert all(8 <= len(set(batch)) <= 9 for batch in files.reshape(-1, 16)[:-4])
    assert all(later - earlier > 48 for earlier, later in pairwise(fetches(files, 16)[8:]))


def test_the_order_is_the_crates_and_stays_as_stored_states_expect_it():
    assert order(ShardSampler(tokens([50] * 40), seed=3, shards=4))[:8] == [
        1744,
        144,
        490,
        1923,
        1743,
        125,
        498,
        1907,
    ]


@pytest.mark.parametrize("ranks", [2, 4, 16])
def test_each_rank_reads_shards_of_its_own(ranks):
    data = tokens([10] * 250)
    shares = [order(ShardSampler(data, ranks, rank, pad=False)) for rank in range(ranks)]
    assert shares == [order(ShardSampler(data))[rank::ranks] for rank in range(ranks)]
    assert sum(len({row // 10 for row in share}) for share in shares) < 250 + 16


def test_accelerates_ranks_read_shards_of_their_own_and_pad_as_it_expects():
    from accelerate.data_loader import prepare_data_loader

    data = tokens([20] * 40 + [3])
    whole, shares = order(ShardSampler(data, shards=4)), []
    for rank in range(2):
        loader = ringfeed.DataLoader(data, 4, sampler=ShardSampler(data, shards=4))
        shares.append(values(prepare_data_loader(loader, None, 2, rank)))
    assert [share[:-4] for share in shares] == [whole[0:800:2], whole[1:800:2]]
    assert (shares[0][-4:] + shares[1][-4:])[:3] == whole[800:]


def test_shards_that_several_machines_would_read_are_warned_of(monkeypatch):
    data = tokens([10] * 4)
    for name, value in {"RANK": "0", "WORLD_SIZE": "32", "LOCAL_WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(RuntimeWarning, match="2 ranks read each shard.*multiple of 32"):
        list(ShardSampler(data))


def test_a_state_resumes_on_other_ranks_with_workers_and_needs_the_same_shards():
    data = tokens([13, 0, 40, 7, 25, 35])

    def loader(rank, ranks, size, shards=4, **options):
        sampler = ShardSampler(data, ranks, rank, 5, shards=shards)
        sampler.set_epoch(options.pop("epoch", 0))
        return ringfeed.DataLoader(data, size, sampler=sampler, **options)

    whole, first = order(loader(0, 1, 1).sampler, 2), loader(1, 2, 6, num_workers=2, epoch=2)
    assert values(islice(first, 3)) == whole[1:36:2]
    state = through_a_file(first.state_dict())
    for rank in range(3):
        (resumed := loader(rank, 3, 7, num_workers=rank)).load_state_dict(state)
        assert values(resumed) == whole[36 + rank :: 3]
    with pytest.raises(ValueError, match=r"shards=4.*shards=8"):
        loader(0, 2, 6, shards=8).load_state_dict(state)


def test_persistent_workers_and_a_pickled_sampler_give_the_same_epochs():
    sampler = ShardSampler(tokens([9] * 10), shards=3)
    loader = ringfeed.DataLoader(sampler.dataset, 8, sampler=sampler, num_workers=2, persistent_workers=True)
    assert b"ringfeed._" not in (pickled := pickle.dumps(sampler))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert values(loader) == order(pickle.loads(pickled), epoch)


def test_a_file_of_every_format_is_a_shard():
    for file in range(6):
        write_shard(f"{file}.tar", [(f"{file}-{row}.cls", b"0") for row in range(10)])
        pq.write_table(pa.table({"x": range(10)}), f"{file}.parquet", 3)
        save_file({"x": np.zeros(10)}, f"{file}.safetensors")
    expected = order(ShardSampler(tokens([10] * 6), shards=2))
    for data in (
        ringfeed.TarShards("*.tar"),
        ringfeed.Parquet("*.parquet"),
        ringfeed.Safetensors("*.safetensors"),
    ):
        assert order(ShardSampler(data, shards=2)) == expected


def test_one_huge_file_is_cut_into_shards_and_its_last_batch_is_computed():
    with open("huge.bin", "wb") as file:
        file.truncate(1 << 33)
    data = ringfeed.TokenFile("huge.bin", 4, dtype=np.uint16)
    for part in (data, Subset(data, range(5, len(data), 2))):
        sampler = ShardSampler(part, len(part) // 1024 + 1, 0)
        assert len(set(sampler)) == 1024
    rows = list(islice(ShardSampler(data), 4000))
    assert len(set(rows)) == 4000 and len({row * 8 >> 26 for row in rows}) == 16


def test_subsets_and_joined_data_sets_keep_their_shards():
    joined = ConcatDataset([tokens([30] * 10), tokens([30] * 10, 300)])
    assert order(ShardSampler(joined, shards=3)) == order(ShardSampler(tokens([30] * 20), shards=3))
    chosen = range(45, 590, 3)
    orders = [
        order(ShardSampler(Subset(joined, kind(chosen)), shards=3))
        for kind in (lambda same: same, list, np.array)
    ]
    assert orders[0] == orders[1] == orders[2] and sorted(orders[0]) == list(range(len(chosen)))
    assert len(fetches([chosen[row] // 30 for row in orders[0]], 6)) < 19 + 6


def test_a_mix_keeps_its_proportions_and_its_shards_and_goes_on_in_each_source():
    sources = [tokens([40] * 60), tokens([40] * 10, 4000), range(8000, 8050)]
    mix = ringfeed.Mix(sources, [6, 3, 1], 1000)
    sampler = ShardSampler(mix, shards=4)
    drawn = np.array([int(mix[index]) for epoch in range(4) for index in order(sampler, epoch)])
    assert all(abs(np.sum(stretch < 4000) - 60) <= 8 for stretch in drawn.reshape(-1, 100))
    expected = Counter([*range(2400), *[*range(4000, 4400)] * 3, *[*range(8000, 8050)] * 8])
    assert Counter(drawn.tolist()) == expected
    assert len(fetches(drawn[drawn < 4000] // 40, 8)) < 60 + 8
    first_rank = drawn[:1000:4]
    assert len(set(first_rank[first_rank < 4000] // 40)) <= 5


def test_what_has_no_usable_shards_is_refused_with_the_reason():
    data = tokens([5, 5])
    with pytest.raises(TypeError, match="range has no shards"):
        ShardSampler(range(10))
    for dataset, reason in [
        (Subset(data, [3, 1]), "sort them"),
        (Subset(data, [-1]), "from 0 to below 10"),
        (ConcatDataset([data, range(3)]), "part 1 has none"),
        (Subset(ringfeed.Mix([data]), range(3)), "one mix"),
        (ringfeed.Mix([ringfeed.Mix([data])]), "one mix"),
    ]:
        with pytest.raises(ValueError, match=reason):
            ShardSampler(dataset)
    with pytest.raises(ValueError, match="shards should be"):
        ShardSampler(data, shards=0)


def test_a_large_parquet_table_is_decoded_about_once_however_many_shards_are_mixed():
    """Its texts come to 393 MB, so the blocks that all lanes read from would not fit in memory."""
    texts = [f"{number:4}" * 2048 for number in range(2)]
    for file in range(24):
        rows = np.arange(2000) + 2000 * file
        columns = {"text": pa.DictionaryArray.from_arrays(rows % 2, texts), "row": rows}
        pq.write_table(pa.table(columns), f"{file:02}.parquet")

    def reads():
        return int(Path("/proc/self/io").read_text().split()[5])

    rows = order(ShardSampler(data := ringfeed.Parquet("*.parquet"), shards=24))
    assert sorted(rows) == list(range(48_000))
    # A spawned worker gets such a copy.
    data, before = pickle.loads(pickle.dumps(data)), reads()
    for row in rows[:4800]:
        assert data[row] == {"text": texts[row % 2], "row": row}
    assert reads() - before < 500

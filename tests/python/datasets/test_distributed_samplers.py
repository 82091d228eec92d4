"""`DistributedSampler` and `LengthGroupedSampler` on their own. `loader/test_elastic.py` resumes them."""

from itertools import chain, islice, product

import numpy as np
import pytest
import torch

from helpers.loaders import Streamed
from ringfeed import DistributedSampler, LengthGroupedSampler


def test_it_splits_as_torchs_does():
    for length, ranks, drop_last in product([0, 1, 2, 7, 12, 5000], [1, 3, 5], [False, True]):
        whole = list(DistributedSampler(range(length), 1, 0, seed=4))
        assert sorted(whole) == list(range(length))
        for rank in range(ranks):
            theirs = torch.utils.data.DistributedSampler(range(length), ranks, rank, False, 4, drop_last)
            ours = DistributedSampler(range(length), ranks, rank, False, 4, drop_last)
            assert (list(ours), len(ours), ours.total_size) == (list(theirs), len(theirs), theirs.total_size)
            ours.shuffle = True
            assert list(ours) == [whole[position] for position in theirs]


def test_without_padding_each_sample_comes_exactly_once():
    for length, ranks, shuffle in product([0, 2, 10, 11], [1, 3, 4], [False, True]):
        samplers = [
            DistributedSampler(range(length), ranks, rank, shuffle, pad=False) for rank in range(ranks)
        ]
        assert sorted(chain(*samplers)) == list(range(length))
        assert list(map(len, samplers)) == [len(list(sampler)) for sampler in samplers]


def test_the_order_of_a_trillion_samples_depends_on_the_seed_and_the_epoch_alone():
    def start(seed, epoch):
        sampler = DistributedSampler(range(10**12), 8, 5, seed=seed)
        sampler.set_epoch(epoch)
        return tuple(islice(sampler, 20))

    assert start(0, 1) == start(0, 1) and len({start(0, 0), start(0, 1), start(1, 0), start(-1, 0)}) == 4


def test_the_ranks_are_those_of_the_launcher_when_it_is_used(monkeypatch):
    sampler = DistributedSampler(range(6), shuffle=False)
    assert list(sampler) == list(range(6))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (list(sampler), sampler.rank, sampler.num_replicas) == ([1, 4], 1, 3)


def lengths(count=3000):
    return np.random.default_rng(0).lognormal(4, 1, count).astype(int).clip(0, 1000)


def epoch_of(sizes, budget, ranks, epoch=0, **options):
    samplers = [LengthGroupedSampler(sizes, budget, ranks, rank, **options) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
    return [batch for step in zip(*samplers, strict=True) for batch in step]


@pytest.mark.parametrize("ranks", [1, 2, 7])
@pytest.mark.parametrize("multiple", [1, 8])
def test_grouped_batches_have_each_sample_once_within_the_budget(ranks, multiple):
    padded = -(-lengths() // multiple) * multiple
    epochs = [epoch_of(lengths(), 2000, ranks, epoch, pad_to_multiple_of=multiple) for epoch in range(2)]
    for batches in epochs:
        assert sorted(chain(*batches)) == list(range(3000))
        tokens = [len(batch) * padded[batch].max() for batch in batches]
        assert max(tokens) <= 2000 and padded.sum() > 0.95 * sum(tokens) and np.mean(tokens) > 0.85 * 2000
        longest = [padded[batch].max() for batch in batches]
        assert abs(np.corrcoef(longest, range(len(batches)))[0, 1]) < 0.3
    first, second = ({*map(frozenset, batches)} for batches in epochs)
    assert len(first) == len(second) > 4 * len(first & second)
    assert epochs[0] == epoch_of(lengths().tolist(), 2000, ranks, pad_to_multiple_of=multiple)
    assert epochs[0] != epoch_of(lengths(), 2000, ranks, seed=1, pad_to_multiple_of=multiple)


def test_grouped_samples_are_repeated_only_if_there_are_too_few_for_the_ranks():
    assert epoch_of([1] * 5, 100, 4, shuffle=False) == [[0], [1], [2], [3, 4]]
    assert epoch_of([9, 9, 9], 9, 2, shuffle=False) == [[0], [1], [2], [0]]
    assert epoch_of([], 9, 2) == []


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: DistributedSampler(range(4), 2, 2), ValueError, "below num_replicas=2, but got 2"),
        (lambda: DistributedSampler(range(4), 0), ValueError, "below num_replicas=0"),
        (lambda: list(DistributedSampler(range(4), 2)), ValueError, "pass rank"),
        (lambda: DistributedSampler(range(4), seed=None), TypeError, "seed should be an integer"),
        (lambda: DistributedSampler(Streamed(list)), TypeError, "map-style"),
        (lambda: LengthGroupedSampler([3, 11], 10), ValueError, "sample 1 has 11 tokens"),
        (lambda: LengthGroupedSampler([9], 10, pad_to_multiple_of=8), ValueError, "sample 0 has 9 tokens"),
        (lambda: LengthGroupedSampler([3, -1], 10), ValueError, "sample 1 has the length -1"),
        (lambda: LengthGroupedSampler([[3], [1]], 10), TypeError, "one integer for each sample"),
        (lambda: LengthGroupedSampler([[3], [1, 2]], 10), TypeError, "one integer for each sample"),
        (lambda: LengthGroupedSampler([3], 0), ValueError, "max_tokens=0"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(make, kind, message):
    with pytest.raises(kind, match=message):
        make()

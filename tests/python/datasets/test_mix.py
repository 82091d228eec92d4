"""`Mix`: its proportions, its passes through each source, and its batches."""

import copy
import pickle
from collections import Counter
from itertools import chain

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import ringfeed
from helpers.loaders import Made, Streamed, assert_same, through_a_file
from helpers.pictures import photo_folder
from ringfeed import DataLoader, DistributedSampler, Mix, transforms

SIZES, WEIGHTS, LENGTH = [900, 70, 250], [0.5, 0.3, 0.2], 600


def tagged(sizes=SIZES):
    """Sources whose samples are their own number and their row."""
    return [[(number, row) for row in range(size)] for number, size in enumerate(sizes)]


def samples_of(loader):
    return [sample for batch in loader for sample in zip(*map(torch.Tensor.tolist, batch), strict=True)]


def assert_proportions_hold(samples, weights, slack):
    """In every stretch of `samples`, each source is within `slack` of its share."""
    for number, weight in enumerate(weights):
        ahead = np.cumsum([0, *((source == number) - weight for source, _ in samples)])
        assert np.ptp(ahead) <= slack, number


def assert_whole_passes(samples, sizes):
    for number, size in enumerate(sizes):
        rows = [row for source, row in samples if source == number]
        passes = [rows[start : start + size] for start in range(0, len(rows), size)]
        assert all(len(set(one)) == len(one) for one in passes), number
        assert set(passes[0]) == set(range(size)) and passes[0] != passes[1], number


def test_read_in_order_it_keeps_its_proportions_and_repeats_a_source_only_after_all_of_it():
    mix = Mix(tagged(), WEIGHTS, 4000)
    samples = list(mix)
    assert len(samples) == len(mix) == 4000 and mix[-1] == samples[-1]
    assert mix.counts == [2000, 1200, 800] == [Counter(one for one, _ in samples)[n] for n in range(3)]
    assert mix.passes == [2000 / 900, 1200 / 70, 800 / 250] and "30.0% from 17.1 passes" in repr(mix)
    assert [mix.locate(index) for index in range(4000)] == samples
    assert_proportions_hold(samples, WEIGHTS, 4)
    assert_whole_passes(samples, SIZES)
    assert list(Mix(tagged(), WEIGHTS, 4000, seed=1)) != samples


def by_sampler(mix, epoch, seed=0, ranks=3):
    samplers = [DistributedSampler(mix, ranks, rank, seed=seed) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return [mix[index] for step in zip(*samplers, strict=True) for index in step]


@pytest.mark.parametrize("way", ["sampler", "here", "workers", "persistent"])
def test_shuffled_epochs_keep_the_proportions_and_go_on_where_the_last_one_stopped(way):
    mix = Mix(tagged(), WEIGHTS, LENGTH)
    workers = {"num_workers": 2 * (way != "here"), "persistent_workers": way == "persistent"}
    loader = DataLoader(mix, 100, shuffle=True, **workers)
    epochs = [by_sampler(mix, epoch) if way == "sampler" else samples_of(loader) for epoch in range(4)]
    assert epochs[0] != list(mix) and sorted(epochs[0]) == sorted(mix)
    samples = [sample for epoch in epochs for sample in epoch]
    assert_proportions_hold(samples, WEIGHTS, 4)
    assert_whole_passes(samples, SIZES)


def test_the_samplers_seed_changes_the_order_and_each_rank_gets_every_source():
    mix = Mix(tagged([500, 500]))
    first, second = (by_sampler(mix, 0, seed, ranks=2) for seed in (0, 1))
    assert sorted(first) == sorted(second) == sorted(chain(*tagged([500, 500])))
    assert sum(one == other for one, other in zip(first, second, strict=True)) < 10
    assert 200 < sum(source for source, _ in first[::2]) < 300


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [2, 6, None])
def test_a_shuffled_mix_resumes_in_the_right_epoch(workers, done):
    def loader():
        generator = torch.Generator().manual_seed(0)
        mix = Mix(tagged(), WEIGHTS, LENGTH)
        return DataLoader(mix, 100, shuffle=True, num_workers=workers, generator=generator)

    whole, states, samples = loader(), {}, []
    samples_of(whole)
    for number, batch in enumerate(whole, 1):
        samples += samples_of([batch])
        states[number] = whole.state_dict()
    states[None] = whole.state_dict()
    (resumed := loader()).load_state_dict(through_a_file(states[done]))
    assert done is None or samples_of(resumed) == samples[100 * done :]
    assert samples_of(resumed) == samples_of(whole)


def test_by_default_it_is_just_long_enough_for_every_sample():
    assert sorted(Mix(tagged([5, 0, 9]))) == list(chain(*tagged([5, 0, 9])))
    assert Mix(tagged([70, 30]), [0.7, 0.3]).passes == [1, 1]
    assert Mix(tagged([10, 30, 7]), np.array([3, 1, 0])).counts == [90, 30, 0]


def test_a_mix_of_mixes_reaches_every_sample_of_its_sources():
    first, second, third = tagged([40, 10, 30])
    mix = Mix([Mix([first, second], [1, 1], 10), third], [1, 1], 20)
    assert_whole_passes([one for epoch in range(16) for one in by_sampler(mix, epoch, ranks=1)], [40, 10, 30])


def test_it_needs_no_table_of_its_rows():
    mix = Mix([range(10**11), range(-(10**9), 0)], [0.9, 0.1], 5 * 10**11)
    samples = [mix[index] for index in range(4 * 10**11, 4 * 10**11 + 1000)]
    assert len(set(samples)) == 1000 and sum(sample < 0 for sample in samples) == 100


def token_files(lengths=(8, 8)):
    for number, length in enumerate(lengths):
        np.arange(1000 * number, 1000 * number + 400, dtype=np.uint16).tofile(f"{number}.bin")
        yield ringfeed.TokenFile(f"{number}.bin", length, dtype="uint16")


def photo_folders():
    crop = [transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip()]
    steps = {"a": crop, "b": [transforms.CenterCrop(16)], "c": crop}
    return [ringfeed.ImageFolder(photo_folder(name, 6), own) for name, own in steps.items()]


def tensors():
    parts = [TensorDataset(torch.rand(size, 3), torch.arange(size)) for size in (9, 5, 20)]
    return [ConcatDataset(parts[:2]), Subset(parts[2], range(3, 11))]


def tables():
    return [
        datasets.Dataset.from_dict({"ids": [[n, row] for row in range(9)]}).with_format("torch")
        for n in (0, 1)
    ]


def nested():
    first, second = token_files()
    return [Mix([Subset(first, [3, 4, 9]), second], [1, 2], 7), ringfeed.compile(first)]


@pytest.mark.parametrize("make", [token_files, photo_folders, tensors, tables, nested])
def test_rust_makes_the_batches_that_torch_collates(make, monkeypatch):
    sources = list(make())
    mix = Mix(sources, range(1, len(sources) + 1), 50)
    batches = [[*range(start, start + 10)] for start in (0, 40, 10**12 + 5)]
    torch.manual_seed(0)
    expected = list(torch.utils.data.DataLoader(mix, batch_sampler=batches))
    assert ringfeed.explain(mix).batches_in_rust
    monkeypatch.setattr("ringfeed._loader.fetch.Fetcher.fetch", None)
    torch.manual_seed(0)
    assert_same(list(DataLoader(mix, batch_sampler=batches)), expected)
    in_workers = list(DataLoader(mix, batch_sampler=batches, num_workers=1))
    if make is photo_folders:
        in_workers, expected = ([labels for _, labels in loaded] for loaded in (in_workers, expected))
    assert_same(in_workers, expected)


def test_sources_that_rust_cannot_join_are_collated_as_in_torch():
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader(Mix(list(token_files([8, 9]))), 8))
    mix = Mix([next(token_files()), Made(30, lambda index: torch.full((8,), -index))])
    assert_same(list(DataLoader(mix, 8, num_workers=1)), list(torch.utils.data.DataLoader(mix, 8)))


def test_a_copy_has_the_same_samples():
    mix = Mix(list(token_files()), [1, 3], 30, seed=-5)
    for twin in (pickle.loads(pickle.dumps(mix)), copy.deepcopy(mix)):
        assert_same(list(twin), list(mix))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([],), ValueError, "no data sets"),
        (([[], []],), ValueError, "no source has both"),
        (([[1], [2]], [1]), ValueError, "1 weights for 2 data sets"),
        (([[1], [2]], {0: 0.5, 1: 0.5}), TypeError, "weights should be a list"),
        (([[1], [2]], [1, -1]), ValueError, "source 1 has the weight -1"),
        (([[1], [2]], [float("nan"), 1]), ValueError, "source 0 has the weight NaN"),
        (([[1], []], [1, 1]), ValueError, "source 1 has no samples"),
        (([[1], [2]], [1, 1e-9], 100), ValueError, "source 1 would get none of the mix's 100 samples"),
        (([[1], [2]], [1, 1e-300]), ValueError, "give it a length"),
        (([[1]], None, 0), ValueError, "at least 1"),
        (([[1]], None, -3), ValueError, "at least 1"),
        (([[1]], None, 10**12), ValueError, "below 10"),
        (([[1]], None, 1e6), TypeError, "integer"),
        (([[1], Streamed(list)],), TypeError, "source 1 is a Streamed"),
        ((range(4),), TypeError, "a list of data sets"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(arguments, kind, message):
    with pytest.raises(kind, match=message):
        Mix(*arguments)


@pytest.mark.parametrize("index", [3, -4, 10**12 + 3, 10**18 + 3, 10**30])
def test_an_index_out_of_range_is_an_index_error(index):
    with pytest.raises(IndexError, match=f"no sample {index} among 3"):
        Mix([range(3)])[index]

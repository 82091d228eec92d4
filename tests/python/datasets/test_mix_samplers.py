"""A `Mix` whose epoch has only a part of a source, under samplers that are not ringfeed's."""

import pytest
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import ringfeed


def short_mix():
    return ringfeed.Mix([range(30), range(100, 105)], [2, 1], 15)


@pytest.mark.parametrize("make", [RandomSampler, lambda mix: DistributedSampler(mix, 2, 0)])
def test_a_shuffle_that_would_never_reach_some_samples_is_refused(make):
    with pytest.raises(ValueError, match=r"same 33\.3% of source 0.*ringfeed\.DistributedSampler"):
        iter(ringfeed.DataLoader(mix := short_mix(), sampler=make(mix)))
    whole = ringfeed.Mix([range(4)])
    assert list(ringfeed.DataLoader(whole, sampler=make(whole)))


def test_an_evaluation_may_have_the_same_samples_each_time():
    sampler = DistributedSampler(mix := short_mix(), 1, 0, shuffle=False)
    assert list(ringfeed.DataLoader(mix, sampler=sampler)) == list(DataLoader(mix))


@pytest.mark.parametrize("kind", [DataLoader, ringfeed.DataLoader])
def test_under_accelerate_the_trainers_sampler_reaches_every_sample(kind):
    from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    given = kind(mix := short_mix(), 5, sampler=RandomSampler(mix))
    loader = accelerator.prepare(given)
    epochs = [[batch.tolist() for batch in loader] for _ in range(3)]
    drawn = [value for epoch in epochs for batch in epoch for value in batch]
    assert sorted(value for value in drawn if value < 100) == list(range(30))
    loader.set_epoch(1)
    assert [batch.tolist() for batch in skip_first_batches(loader, 1)] == epochs[1][1:]
    assert type(given.batch_sampler.sampler) is RandomSampler

"""Loaders whose sampler resumes on any number of ranks. The ranks take turns in this process."""

import random
from itertools import chain, islice

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, Subset, default_collate
from torchvision import transforms as vision
from torchvision.datasets import CIFAR10, ImageFolder

import ringfeed
from helpers.faults import fail, failing, kill_workers
from helpers.loaders import Made, WithGetitems, assert_same, draws, rows, seed_all, through_a_file
from helpers.pictures import photo_folder
from helpers.processes import run, script
from ringfeed import DataLoader, DistributedSampler, LengthGroupedSampler, Mix, transforms


def ranks_of(dataset, ranks, size, sampler=None, **options):
    samplers = [DistributedSampler(dataset, ranks, rank, **(sampler or {})) for rank in range(ranks)]
    return [DataLoader(dataset, size, sampler=sampler, **options) for sampler in samplers]


def steps_of(loaders, count=None):
    """Each step's batches. The ranks are seeded differently, and must end together."""
    iterators = []
    for loader in loaders:
        seed_all(random.SystemRandom().randrange(1 << 30))
        iterators.append(iter(loader))
    return list(islice(zip(*iterators, strict=True), count))


def resumed(loaders, saver):
    for loader in loaders:
        loader.load_state_dict(through_a_file(saver.state_dict()))
    return loaders


def global_batches(steps):
    """Each step's samples, as sorted tuples."""
    return [sorted(chain(*(zip(*batch, strict=True) for batch in rows(step)))) for step in steps]


def indices(steps):
    return [index for step in steps for batch in step for index in batch.tolist()]


def test_an_undisturbed_epoch_has_the_batches_of_torchs_loader():
    chance = random.Random(0)
    for _ in range(100):
        length, ranks, size = chance.randrange(40), chance.randint(1, 5), chance.choice([None, 1, 2, 5])
        options = {name: chance.random() < 0.5 for name in ("shuffle", "drop_last", "pad")}
        drop_last = bool(size and chance.random() < 0.5)
        for ours in ranks_of(range(length), ranks, size, options, drop_last=drop_last):
            theirs = torch.utils.data.DataLoader(
                range(length), size, sampler=ours.sampler, drop_last=drop_last
            )
            assert_same(list(ours), list(theirs))


def test_however_often_the_ranks_and_the_batch_size_change_no_sample_is_lost_or_repeated():
    chance = random.Random(1)
    for _ in range(60):
        length, seen, saver = chance.randint(30, 90), [], None
        for count in (1, chance.randint(0, 2), None):
            ranks, size = (
                (1, chance.randint(1, 9)) if saver is None else (chance.randint(2, 3), chance.randint(2, 3))
            )
            loaders = ranks_of(range(length), ranks, size)
            seen += indices(steps_of(resumed(loaders, saver) if saver else loaders, count))
            saver = chance.choice(loaders)
        assert sorted(seen) == list(range(length))


def test_only_ranks_that_would_fall_out_of_step_repeat_a_sample():
    (first,) = ranks_of(range(9), 1, 7, {"shuffle": False})
    steps_of([first], 1)
    assert indices(steps_of(resumed(ranks_of(range(9), 3, 4, {"shuffle": False}), first))) == [7, 8, 0]
    unpadded = resumed(ranks_of(range(9), 3, 4, {"shuffle": False, "pad": False}), first)
    assert [indices([loader]) for loader in unpadded] == [[7], [8], []]
    assert not steps_of(resumed(ranks_of(range(9), 2, 2, {"shuffle": False}, drop_last=True), first))


class Keeping:
    """It draws from generators of its own, one of which it makes when it is first read."""

    def __init__(self):
        self.kept = np.random.default_rng()

    def __len__(self):
        return 45

    def __getitem__(self, index):
        if not hasattr(self, "late"):
            self.late = random.Random()
        return *draws(index), self.kept.random(), self.late.random()


def hugging_face():
    def noisy(batch):
        return {"index": batch["index"], "noise": torch.rand(len(batch["index"]), dtype=torch.float64)}

    return Subset(datasets.Dataset.from_dict({"index": range(45)}).with_transform(noisy), range(45))


def as_tuples(samples):
    samples = [tuple(sample.values()) if isinstance(sample, dict) else sample for sample in samples]
    return default_collate(samples)


def built_in():
    crop = [transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()]
    return ringfeed.ImageFolder(photo_folder(count=45, width=40, height=30), crop)


def compiled():
    recipe = vision.Compose([vision.RandomResizedCrop(8), vision.RandomHorizontalFlip(), vision.ToTensor()])
    return ringfeed.compile(ImageFolder(photo_folder(count=45, width=40, height=30), recipe))


def recognised():
    dataset = object.__new__(CIFAR10)
    recipe = vision.Compose([vision.RandomCrop(8), vision.RandomHorizontalFlip(), vision.ToTensor()])
    pixels = np.random.default_rng(0).integers(256, size=(45, 32, 32, 3), dtype=np.uint8)
    vars(dataset).update(data=pixels, targets=list(range(45)), transform=recipe, target_transform=None)
    return dataset


def mixed():
    return Mix([built_in(), ringfeed.ImageFolder("photos", [transforms.CenterCrop(8)])], [2, 1], 45)


IN_RUST = [built_in, compiled, recognised, mixed]


@pytest.mark.parametrize("make", [Keeping, lambda: WithGetitems(45, draws), hugging_face, *IN_RUST])
def test_with_the_same_global_batch_size_any_ranks_and_workers_get_the_same_samples_and_draws(make):
    def loaders(ranks, workers, seed=5, **options):
        options = ({} if make in IN_RUST else {"collate_fn": as_tuples}) | options
        return ranks_of(make(), ranks, 12 // ranks, {"seed": seed}, num_workers=workers, **options)

    def two_epochs(loaders):
        first = steps_of(loaders)
        for loader in loaders:
            loader.sampler.set_epoch(loader.sampler.epoch + 1)
        return global_batches(first + steps_of(loaders))

    whole, stopped = (
        loaders(3, 0),
        loaders(3, 1, worker_init_fn=lambda _: seed_all(random.SystemRandom().randrange(99))),
    )
    for loader in whole + stopped:
        loader.sampler.set_epoch(2)
    expected = two_epochs(whole)
    assert len(expected) == 8 and sorted(chain(*expected[:4])) != sorted(chain(*expected[4:]))
    assert global_batches(steps_of(stopped, 1)) == expected[:1]
    for others in (loaders(1, 2, seed=0, persistent_workers=True), loaders(1, 0, collate_fn=as_tuples)):
        assert two_epochs(resumed(others, stopped[2])) == expected[1:]
    assert global_batches(steps_of(resumed(loaders(2, 0), stopped[1]))) == expected[1:4]
    assert make not in IN_RUST or ringfeed.explain(make(), 1).batches_in_rust


def test_the_draws_of_neighbouring_positions_and_of_each_generator_are_unrelated():
    (batch,) = ranks_of(Made(4000, draws), 1, 4000)[0]
    values = torch.stack(batch[1:]).numpy()
    assert np.abs(np.corrcoef([*values[:, 1:], *values[:, :-1]]) - np.eye(6)).max() < 0.06
    assert np.abs(np.sort(values) - np.linspace(0, 1, 4000)).max() < 0.03


def test_the_order_and_the_draws_stay_as_stored_states_expect_them():
    mix = Mix([Made(50, draws), Made(7, lambda index: draws(-index))], [2, 1], 30, seed=1)
    (loader,) = ranks_of(mix, 1, 6, {"seed": 2})
    loader.sampler.set_epoch(3)
    indices, *values = next(iter(loader))
    assert indices.tolist() == [-6, 26, 49, -4, 38, 10]
    assert [round(value[5].item(), 6) for value in values] == [0.229728, 0.820936, 0.287009]
    assert next(iter(LengthGroupedSampler([3, 1, 2] * 9, 9, seed=2))) == [13, 19, 10, 7, 25, 1]


def test_without_torch_the_batches_are_the_same_at_any_world_size():
    source = """
        sys.modules["torch"] = None

        def rest(dataset, ranks, state=None, **options):
            samplers = [ringfeed.DistributedSampler(dataset, ranks, rank) for rank in range(ranks)]
            loaders = [ringfeed.DataLoader(dataset, 4 // ranks, sampler=one, **options) for one in samplers]
            for loader in loaders:
                loader.load_state_dict(state) if state else next(iter(loader))
            return loaders, loaders[-1].state_dict()

        crop = [ringfeed.transforms.RandomResizedCrop(8)]
        photos = ringfeed.Mix([ringfeed.ImageFolder("photos", crop)] * 2)
        _, state = rest(photos, 2)
        (alone,), _ = rest(photos, 1, state, num_workers=1)
        one_by_one, _ = rest(photos, 2, state, collate_fn=list)
        for (images, _), first, second in zip(alone, *one_by_one, strict=True):
            assert (images == [image for pair in zip(first, second) for image, _ in pair]).all()
        print(len(alone), type(ringfeed.PadCollator()([[1], [2, 3]])["input_ids"]).__name__)
    """
    photo_folder(count=6, width=40, height=30)
    assert run(script(source, with_torch=False)).stdout == "3 ndarray\n"


def test_with_no_workers_the_loops_own_generators_are_left_alone():
    batches = iter(ranks_of(Made(8, draws), 1, 2, collate_fn=draws)[0])
    seed_all(0)
    expected = draws(0)
    seed_all(0)
    assert next(batches)[1:] != next(batches)[1:] and draws(0) == expected


def test_a_data_set_that_draws_nothing_is_still_asked_for_whole_batches():
    class Sized(Made):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert indices(steps_of(ranks_of(Sized(6, None), 1, 3))) == [3] * 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_skipped_sample_and_a_killed_worker_change_no_other_samples_draws(workers):
    expected = set(chain(*global_batches(steps_of(ranks_of(Made(40, draws), 1, 8)))))
    torn = Made(40, failing(fail, [7], draws))
    loaders = ranks_of(torn, 1, 5, num_workers=workers, on_error="skip", in_order=False)
    batches = iter(loaders[0])
    steps = [(next(batches),)]
    kill_workers(loaders[0])
    samples = set(chain(*global_batches(steps + [(batch,) for batch in batches])))
    assert len(samples) == 40 and [sample[0] for sample in expected - samples] == [7]


def test_a_resume_deep_in_a_trillion_samples_reads_only_what_it_delivers():
    mix = Mix([range(10**11), range(-(10**9), 0)], [3, 1], 9 * 10**11)
    sampler = DistributedSampler(mix, 10**10, 0)
    first = DataLoader(mix, 8, sampler=sampler)
    steps_of([first], 9)
    expected = [mix[index] for index in islice(sampler, 72, 73)]
    assert indices(steps_of(resumed(ranks_of(mix, 1, 4), first), 1))[:1] == expected


def test_length_grouped_batches_resume_on_any_number_of_ranks():
    lengths = np.random.default_rng(0).integers(1, 30, 150)

    def loaders(ranks, workers=0):
        samplers = [LengthGroupedSampler(lengths, 100, ranks, rank, seed=3) for rank in range(ranks)]
        return [DataLoader(Made(150, draws), batch_sampler=one, num_workers=workers) for one in samplers]

    expected = steps_of(whole := loaders(3))
    assert [[batch[0].tolist() for batch in rank] for rank in zip(*expected, strict=True)] == [
        list(loader.batch_sampler) for loader in whole
    ]
    for done in (2, len(expected) - 1):
        begun = steps_of(stopped := loaders(3), done)
        assert_same(steps_of(resumed(loaders(3), stopped[1])), expected[done:])
        rest = steps_of(resumed(loaders(2, workers=1), stopped[2]))
        assert sorted(chain(*global_batches(begun + rest))) == sorted(chain(*global_batches(expected)))


def test_a_set_epoch_after_loading_begins_that_epoch():
    steps_of(stopped := ranks_of(range(12), 2, 2), 1)
    (loader,) = resumed(ranks_of(range(12), 1, 4), stopped[1])
    loader.sampler.set_epoch(1)
    assert indices(steps_of([loader])) == list(loader.sampler)


class Reversed(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


def other_loaders():
    mix = Mix([range(6), range(6)], [1, 2], 12)
    yield mix, DistributedSampler(mix, 1, 0, shuffle=False), "shuffle=False"
    yield range(12), torch.utils.data.DistributedSampler(range(12), 1, 0), "sampler=None"
    for other, message in [
        (Mix([range(6)] * 2, [2, 1], 12), "a Mix"),
        (Mix([range(6)] * 2, [1, 2], 15), "len"),
    ]:
        yield other, DistributedSampler(other, 1, 0), message


@pytest.mark.parametrize(("dataset", "sampler", "message"), list(other_loaders()))
def test_a_state_is_refused_where_the_order_would_differ(dataset, sampler, message):
    steps_of(ours := ranks_of(Mix([range(6), range(6)], [1, 2], 12), 1, 2), 1)
    steps_of([other := DataLoader(dataset, 2, sampler=sampler)], 1)
    for loader, saver in ((other, ours[0]), (ours[0], other)):
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(saver.state_dict())


def test_inside_an_unknown_batch_sampler_it_resumes_only_on_as_many_ranks():
    def loader(ranks):
        return DataLoader(
            range(20), batch_sampler=Reversed(DistributedSampler(range(20), ranks, 0), 3, False)
        )

    steps_of([stopped := loader(2)], 1)
    assert indices(steps_of(resumed([loader(2)], stopped))) == indices(steps_of([loader(2)]))[3:]
    with pytest.raises(ValueError, match="world_size"):
        resumed([loader(1)], stopped)

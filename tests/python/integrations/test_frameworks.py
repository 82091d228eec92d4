"""Two ranks on gloo. The programs are in `scripts/`. Each leaves a record of every step of every rank."""

import sys
from itertools import chain, product
from pathlib import Path

import pytest
import torch

import ringfeed
from helpers.loaders import Made, assert_same, draws, rows, seed_all
from helpers.paths import ROOT
from helpers.processes import run, script
from helpers.rank_records import SAMPLES, global_batches, read, samples, shuffled_stream

BATCHES = SAMPLES // 2 // 4
GPT2 = "transformers.models.gpt2.modeling_gpt2"


def torchrun(program, *arguments, restarts=0, preload=()):
    """With libraries to `preload`, the ranks are forks of a launcher that has imported those."""
    options = ["--standalone", "--nproc-per-node", 2, "--max-restarts", restarts]
    if preload:
        launcher = ["scripts.forking_torchrun", ",".join(preload), *options]
    else:
        launcher = ["torch.distributed.run", *options, "-m"]
    return run([sys.executable, "-m", *launcher, f"scripts.{program}", *arguments])


def assert_whole_epochs(name, epochs, workers=frozenset({0, 1})):
    """ringfeed's workers made every batch, each epoch saw each sample once, and no two epochs are alike."""
    ranks = read(name)
    assert {worker for steps in ranks for step in steps for worker in step["worker"]} == workers
    assert [len(steps) for steps in ranks] == [epochs * BATCHES] * 2
    orders = [
        [index for steps in ranks for step in steps[epoch * BATCHES :][:BATCHES] for index in step["index"]]
        for epoch in range(epochs)
    ]
    assert all(sorted(order) == list(range(SAMPLES)) for order in orders)
    assert len(set(map(tuple, orders))) == epochs
    noise = [value for steps in ranks for step in steps for value in step["noise"]]
    assert len(set(noise)) == len(noise)


def assert_resumes(name, whole, done):
    """The run that resumed after `done` steps had the same samples and draws, and the same result."""
    assert samples(name) == [steps[done:] for steps in samples(whole)], name
    assert_same(torch.load(f"{name}.pt"), torch.load(f"{whole}.pt"))


def assert_covered(count):
    """In each run that only records indices, every epoch has every sample once, in an order of its own."""
    names = {file.stem for file in Path().glob("cover-*")}
    assert len(names) == count
    for name in names:
        epochs = [first + second for first, second in zip(*read(name), strict=True)]
        assert all(sorted(epoch) == list(range(SAMPLES)) for epoch in epochs), name
        assert len(set(map(tuple, epochs))) == len(epochs) > 1, name


@pytest.mark.long
def test_the_torchrun_example_resumes_after_a_rank_is_killed():
    torchrun("in_torchrun", ROOT / "examples", "calm", 0)
    assert_whole_epochs("calm-0", 3)
    torchrun("in_torchrun", ROOT / "examples", "killed", 13, restarts=1, preload=["torch._dynamo"])
    assert_resumes("killed-1", "calm-0", 10)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_the_gpt2_example_is_killed_on_two_ranks_and_ends_the_same_on_one():
    from scripts.in_gpt2_example import STEPS, train

    def rows(name):
        steps = zip(*read(name), strict=False)
        return {step[0][0]: sorted(row for _, batch in step for row in batch) for step in steps}

    train("calm")
    with pytest.raises(AssertionError, match="SIGKILL"):
        torchrun("in_gpt2_example", "killed", 8, 13, restarts=1, preload=[GPT2])
    train("killed-2")
    calm = rows("calm")
    for attempt, steps in enumerate([range(1, 8), range(6, 13), range(11, STEPS + 1)]):
        assert rows(f"killed-{attempt}") == {step: calm[step] for step in steps}
    assert_same(*(torch.load(f"{name}/checkpoint.pt")["model"] for name in ("killed", "calm")), atol=3e-4)


def assert_changes_ranks(done, grown_after):
    """After `done` steps of two ranks, one had the same batches. After one rank, two had the same samples."""
    whole, alone = global_batches("elastic"), global_batches("alone")
    assert_whole_epochs("elastic", len(whole) // BATCHES, workers={0})
    assert global_batches("shrunk") == whole[done:]
    assert sorted(chain(*alone[:grown_after], *global_batches("grown"))) == sorted(chain(*whole))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_lightning_fits_resumes_and_predicts():
    from scripts.in_lightning import fit_elastic

    fit_elastic("alone", 4, devices=1)
    torchrun("in_lightning", preload=["lightning"])
    fit_elastic("shrunk", 8, f"elastic-{BATCHES + 2}.ckpt", devices=1)
    assert_changes_ranks(BATCHES + 2, 17)
    for workers in ("fresh", "persistent"):
        assert_whole_epochs(workers, 3)
        assert_resumes(f"{workers}-middle", workers, BATCHES + 2)
        assert_resumes(f"{workers}-last", workers, 2 * BATCHES)
        assert_resumes(f"{workers}-end", workers, 2 * BATCHES)
    assert_covered(8)
    assert_whole_epochs("stream", 3)
    assert_resumes("stream-middle", "stream", BATCHES + 2)
    assert_whole_epochs("predict", 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batches", [BATCHES, BATCHES - 2])
def test_lightning_on_one_device_loses_no_epoch_after_a_last_batch(batches):
    from scripts.in_lightning import fit

    options = {"devices": 1, "limit": batches, "generator": torch.Generator()}
    fit("whole", **options)
    fit("resumed", checkpoint=f"whole-{2 * batches}.ckpt", **options)
    assert_resumes("resumed", "whole", 2 * batches)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_reading_ahead_costs_a_stream_no_batch():
    from scripts.in_lightning import stream

    stream("whole", shuffled_stream(), devices=1)
    for checkpoint, done in [(1, 1), (11, 11), (12, 12), ("end0", 12), (13, 13)]:
        stream(f"after-{checkpoint}", shuffled_stream(), f"whole-{checkpoint}.ckpt", devices=1)
        assert_resumes(f"after-{checkpoint}", "whole", done)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_lightning_resumes_combined_loaders_of_different_lengths(mode):
    from lightning.pytorch.utilities import CombinedLoader

    from scripts.in_lightning import Line, trainer

    class Pairs(Line):
        def training_step(self, batch):
            seen.append(batch)
            return self.layer(torch.ones(2))

    def fit(name, checkpoint=None):
        loaders = [ringfeed.DataLoader(range(length), None) for length in (2, 5)]
        trainer(1).fit(Pairs(name), CombinedLoader(loaders, mode), ckpt_path=checkpoint)
        return seen[:], seen.clear()

    seen = []
    whole, _ = fit("whole")
    for done in (2, 3, 5):
        assert fit("resumed", f"whole-{done}.ckpt")[0] == whole[done:]


@pytest.mark.long
def test_accelerate_and_the_trainer_use_ringfeed_and_resume():
    from scripts.elastic_accelerate import rest_by_skipping, two_epochs

    two_epochs("alone", 3)
    torchrun("in_accelerate", preload=["transformers.trainer"])
    two_epochs("shrunk", 8, "elastic")
    rest_by_skipping("skipped", 8)
    assert_changes_ranks(BATCHES + 2, SAMPLES // 3 + 2)
    assert global_batches("skipped") == global_batches("shrunk")
    for name in ("stateful", "skipping", "trainer"):
        assert_whole_epochs(name, 3)
        assert_resumes(f"{name}-middle", name, BATCHES + 2)
        assert_resumes(f"{name}-last", name, 2 * BATCHES)
    assert_resumes("workerless-middle", "workerless", BATCHES + 2)
    assert_resumes("workerless-last", "workerless", 2 * BATCHES)
    assert_whole_epochs("iterable", 1)
    assert_covered(15)
    assert_resumes("trainer-stream-middle", "trainer-stream", 2)
    for name in ("dispatched", "sharded"):
        for epoch in (slice(BATCHES), slice(BATCHES, None)):
            indices = [index for steps in read(name) for step in steps[epoch] for index in step["index"]]
            assert sorted(indices) == list(range(SAMPLES))
        assert read(f"{name}-middle") == [steps[BATCHES + 2 :] for steps in read(name)]


def test_a_loader_without_workers_resumes_with_the_draws_that_accelerate_had_read_ahead():
    from accelerate import Accelerator, DataLoaderConfiguration

    def steps(kind, *, resumes):
        seed_all(resumes)
        config = DataLoaderConfiguration(use_stateful_dataloader=kind is ringfeed.DataLoader)
        accelerator = Accelerator(cpu=True, dataloader_config=config)
        loader = accelerator.prepare(kind(Made(12, draws), 2))
        if resumes:
            accelerator.load_state("saved")
        for step, batch in enumerate(loader):
            yield rows([batch]), torch.rand(1).item()
            if step == 2 and not resumes:
                accelerator.save_state("saved")

    expected = list(steps(torch.utils.data.DataLoader, resumes=False))
    assert list(steps(ringfeed.DataLoader, resumes=False)) == expected
    assert list(steps(ringfeed.DataLoader, resumes=True)) == expected[3:]


def test_a_checkpoint_loads_although_the_ranks_have_written_over_each_other(monkeypatch):
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared():
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)
        )
        return accelerator, accelerator.prepare(ringfeed.DataLoader(range(6), 2))

    def save_beside_another_rank(value, path, save=torch.save, **options):
        save(value, path, **options)
        if Path(path).name == "dl_state_dict.bin":
            Path(path).write_bytes(Path(path).read_bytes()[100:])

    accelerator, loader = prepared()
    next(batches := iter(loader))
    monkeypatch.setattr(torch, "save", save_beside_another_rank)
    accelerator.save_state("checkpoint")
    accelerator, loader = prepared()
    accelerator.load_state("checkpoint")
    assert_same(list(loader), list(batches))


@pytest.mark.parametrize("length", [3, 16, 21, 26])
def test_ringfeeds_sampler_gives_the_batches_that_accelerate_would_cut_from_it(length):
    from accelerate.data_loader import prepare_data_loader

    for rank, splits, is_even, drop_last, pad in product(range(3), *[[False, True]] * 4):
        sampler = ringfeed.DistributedSampler(range(length), pad=pad)
        loader = ringfeed.DataLoader(range(length), 6, sampler=sampler, drop_last=drop_last)
        shard = prepare_data_loader(loader, None, 3, rank, splits, even_batches=is_even)
        assert [batch.tolist() for batch in shard] == list(shard.batch_sampler)
        assert shard.batch_sampler.even_batches == (is_even and pad)


def test_the_frameworks_are_patched_when_they_are_imported_after_the_loader_was_made():
    source = """
        loader = ringfeed.DataLoader(range(8), 2, on_error="skip", snapshot_every_n_steps=5)
        from accelerate import Accelerator
        prepared = Accelerator(cpu=True).prepare(loader).base_dataloader
        print(type(prepared) is ringfeed.DataLoader, prepared.on_error, prepared.snapshot_every_n_steps)
    """
    assert run(script(source)).stdout == "True skip 5\n"


def test_a_loader_that_a_framework_rebuilds_still_chooses_its_window_and_its_workers():
    source = """
        import accelerate
        from lightning.pytorch.utilities.data import _update_dataloader
        from helpers.reads import Slow

        loader = ringfeed.DataLoader(Slow(3000, int, 0.02), num_workers="auto")
        prepared = accelerate.Accelerator(cpu=True).prepare(loader)
        for rebuilt in (prepared, _update_dataloader(loader, range(3000))):
            stats = (rebuilt.stats() for step, _ in enumerate(rebuilt) if step % 50 == 0)
            assert any(seen.working > loader.num_workers for seen in stats)
            assert rebuilt._ringfeed_automatic == {"num_workers": "auto", "prefetch_factor": None}
    """
    run(script(source))

"""`ringfeed.patch`, with torch's class, its subclasses and the libraries that build their own loader."""

import abc
import copy
import multiprocessing
import pickle
import runpy
import sys
from contextlib import ExitStack

import cloudpickle
import pytest
import torch
from torch.utils.data import DataLoader, SequentialSampler
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

import ringfeed
from helpers.loaders import Made, assert_same, lists, seed_all
from helpers.paths import ROOT
from helpers.pictures import photo_folder
from helpers.processes import role, run, script
from ringfeed._integrations import patch as patch_module
from ringfeed._loader.iterator import BatchIterator

TORCHS_INIT = DataLoader.__init__
PAIRS = [[0, 1], [2, 3], [4, 5]]


@pytest.fixture(autouse=True)
def leaves_no_patch():
    yield
    left = list(patch_module._patches)
    for patch in left:
        patch.undo()
    assert not left
    assert DataLoader.__init__ is TORCHS_INIT


def is_ours(loader):
    return isinstance(loader, ringfeed.DataLoader)


def compiles(loader):
    """What the workers of the loader would be told."""
    return loader._get_iterator()._context.config.compiles


def is_in_our_worker(_):
    return role().startswith("rf:")


class Graphs(DataLoader):
    """As torch_geometric's: other arguments, attributes set first, and a `collate_fn` of its own."""

    def __init__(self, dataset, batch_size=1, shuffle=False, follow=None, **options):
        options.pop("collate_fn", None)
        self.follow, self.shuffle = follow, "its own"
        super().__init__(dataset, batch_size, shuffle, collate_fn=torch.tensor, **options)


class CallsByName(DataLoader):
    def __init__(self, dataset, batch_size, **options):
        DataLoader.__init__(self, dataset, batch_size, **options)

    def __iter__(self):
        yield from DataLoader.__iter__(self)


class WrapsIterator(DataLoader):
    def _get_iterator(self):
        self.inner = super()._get_iterator()
        return self.inner


class StartsEarly(DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.started = super().__iter__()

    def __iter__(self):
        yield from self.started


class Abstract(DataLoader[int], abc.ABC):
    pass


class PicklesItself(DataLoader):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return _SingleProcessDataLoaderIter(self)


class OwnLoop(DataLoader):
    def __iter__(self):
        return map(torch.tensor, self.batch_sampler)


class OwnState(DataLoader):
    def state_dict(self):
        return {}


def test_only_the_loaders_that_are_made_under_the_patch_are_ours():
    before = DataLoader(range(6), 2)
    with ringfeed.patch():
        during = DataLoader(range(6), 2, num_workers=2)
        for old in (before, copy.copy(before), copy.deepcopy(before), pickle.loads(pickle.dumps(before))):
            assert type(old) is DataLoader
            assert not isinstance(iter(old), BatchIterator)
    assert type(DataLoader(range(6))) is DataLoader
    assert is_ours(during)
    assert isinstance(during, DataLoader)
    assert isinstance(iter(during), BatchIterator)
    assert lists(during) == PAIRS


def test_a_later_call_replaces_the_options_until_it_is_undone():
    with ringfeed.patch(on_error="skip", max_skipped=3):
        later = ringfeed.patch(compile=True, on_mismatch="skip", allow_duplicates=True)
        loader = DataLoader(range(6))
        assert (loader.on_error, loader.on_mismatch, loader.allow_duplicates) == ("raise", "skip", True)
        assert compiles(loader)
        later.undo()
        later.undo()
        loader = DataLoader(range(6))
        assert (loader.on_error, loader.max_skipped, compiles(loader)) == ("skip", 3, False)


def test_a_bad_option_patches_nothing():
    with pytest.raises(ValueError, match="on_error should be"):
        ringfeed.patch(on_error="ignore")


def test_ringfeeds_own_loaders_keep_their_options():
    with ringfeed.patch(compile=True, on_error="skip"):
        loader = ringfeed.DataLoader(range(6))
    assert (type(loader), loader.on_error, compiles(loader)) == (ringfeed.DataLoader, "raise", False)


def test_a_patched_loader_skips_and_resumes():
    def make():
        return DataLoader(Made(6, lambda index: 6 // index), 2, num_workers=2)

    with ringfeed.patch(on_error="skip"):
        loader, resumed = make(), make()
    with pytest.warns(match="sample 0"):
        assert next(iter(loader)).tolist() == [6]
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == [[3, 2], [1, 1]]


@pytest.mark.parametrize("kind", [Graphs, CallsByName, WrapsIterator, StartsEarly, Abstract])
def test_a_subclass_keeps_its_code_and_gets_our_workers(kind):
    with ringfeed.patch():

        class Later(kind):
            pass

        for each in (kind, Later):
            loader = each(Made(4, is_in_our_worker), 2, num_workers=1)
            assert isinstance(loader, each)
            assert type(loader).__qualname__ == each.__qualname__
            assert lists(loader) == [[True, True]] * 2
            assert loader.state_dict()["delivered"] == 2


def test_a_subclass_keeps_its_attributes():
    with ringfeed.patch():
        loader = Graphs(range(6), follow="x")
    assert (loader.follow, loader.shuffle) == ("x", "its own")


@pytest.mark.parametrize("kind", [OwnIterator, OwnLoop, OwnState])
def test_a_subclass_with_its_own_iterator_or_state_is_left_as_it_is(kind):
    with ringfeed.patch():
        loader = kind(range(6), 2)
    assert type(loader) is kind
    assert lists(loader) == PAIRS


@pytest.mark.filterwarnings("ignore:.set_vital")
def test_torchdatas_loader_is_left_as_it_is():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with ringfeed.patch():
        loader, resumed = StatefulDataLoader(range(6), 2), StatefulDataLoader(range(6), 2)
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert type(loader) is StatefulDataLoader
        assert lists(resumed) == PAIRS[1:]


@pytest.mark.parametrize("kind", [DataLoader, Graphs, CallsByName, Abstract, PicklesItself])
def test_copies_pickles_and_rebuilt_loaders_keep_the_settings_after_the_patch(kind):
    dataset = list(range(6))
    with ringfeed.patch(compile=True, max_skipped=7):
        loader = kind(dataset, 2)
    assert loader.dataset is dataset
    assert lists(loader) == PAIRS
    assert b"ringfeed._" not in pickle.dumps(loader)
    pickles = [pickle.loads(module.dumps(loader)) for module in (pickle, cloudpickle)]
    for other in (copy.copy(loader), copy.deepcopy(loader), type(loader)(dataset, 2), *pickles):
        assert is_ours(other)
        assert isinstance(other, kind)
        assert (other.max_skipped, compiles(other), lists(other)) == (7, True, PAIRS)


def inner_max_skipped(_):
    inner = DataLoader(range(6), 2, num_workers=1)
    return inner.max_skipped if lists(inner) == PAIRS else None


def test_a_loader_that_a_worker_makes_is_ours():
    with ringfeed.patch(max_skipped=7):
        assert lists(DataLoader(Made(1, inner_max_skipped), num_workers=1)) == [[7]]


def test_spawned_workers_have_the_patch_and_no_framework_is_imported():
    source = """
        from torch.utils.data import DataLoader

        def inner(_):
            return DataLoader(range(6)).max_skipped

        if __name__ == "__main__":
            ringfeed.patch(max_skipped=7)
            loader = DataLoader(Made(2, inner), num_workers=2, multiprocessing_context="spawn")
            print(lists(loader), {"accelerate", "lightning"} & sys.modules.keys())
    """
    assert run(script(source)).stdout == "[[7], [7]] set()\n"


def test_processes_that_start_after_the_undoing_get_no_patch():
    ringfeed.patch().undo()
    assert "ringfeed_patch" not in multiprocessing.Process()._config


def timm_loader(**options):
    from timm.data import ImageDataset, create_loader

    seed_all(0)
    return create_loader(ImageDataset("photos"), 32, 4, device=torch.device("cpu"), **options)


def mixup():
    from timm.data import FastCollateMixup

    return FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0, num_classes=3)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 2, "use_prefetcher": False},
        {"num_workers": 2, "is_training": True, "no_aug": True},
        {"num_workers": 2, "is_training": True, "no_aug": True, "use_multi_epochs_loader": True},
        {"num_workers": 0, "is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "mixes": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_timms_loader_gives_the_same_batches(options):
    def two_epochs(mixes=False, **options):
        loader = timm_loader(collate_fn=mixup() if mixes else None, **options)
        return getattr(loader, "loader", loader), [*loader, *loader]

    photo_folder(count=12, width=48, height=40)
    _, expected = two_epochs(**options)
    with ringfeed.patch():
        loader, batches = two_epochs(**options)
    assert is_ours(loader)
    assert_same(batches, expected)


def test_timms_mixup_runs_in_the_workers_until_timm_turns_it_off():
    photo_folder(count=24, width=48, height=40)
    with ringfeed.patch(compile=True):
        loader = timm_loader(is_training=True, num_workers=2, collate_fn=mixup())
    mixed = torch.cat([targets for _, targets in loader])
    torch.testing.assert_close(mixed.sum(0), torch.full((3,), 8.0))
    assert mixed.max(1).values.min() < 1
    loader.mixup_enabled = False
    assert torch.cat([targets for _, targets in loader]).max(1).values.min() == 1


def test_the_timm_example_trains(monkeypatch, capsys):
    folder = photo_folder(count=8, width=48, height=40)
    monkeypatch.setattr(sys, "argv", ["", str(folder), "--epochs=1", "--batch-size=4", "--side=32"])
    with ExitStack() as patches:
        patch = ringfeed.patch
        monkeypatch.setattr(ringfeed, "patch", lambda **options: patches.enter_context(patch(**options)))
        runpy.run_path(ROOT / "examples/timm_mixup.py", run_name="__main__")
    assert "epoch 0: loss" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [DataLoader, Graphs])
def test_lightning_rebuilds_a_loader_with_its_settings(kind):
    from lightning.pytorch.utilities.data import _update_dataloader

    with ringfeed.patch(compile=True, max_skipped=7):
        loader = kind(range(6), 2, shuffle=True)
    rebuilt = _update_dataloader(loader, SequentialSampler(range(6)))
    assert type(rebuilt) is type(loader)
    assert (rebuilt.max_skipped, compiles(rebuilt), lists(rebuilt)) == (7, True, PAIRS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_patched_in_the_hook", [False, True])
@pytest.mark.parametrize("kind", [DataLoader, Graphs])
def test_a_lightning_data_module_gives_our_loaders(kind, is_patched_in_the_hook):
    import lightning

    from scripts.in_lightning import trainer

    class Data(lightning.LightningDataModule):
        def predict_dataloader(self):
            if is_patched_in_the_hook:
                patches.enter_context(ringfeed.patch(compile=True))
            return kind(Made(4, is_in_our_worker), batch_size=2, num_workers=1)

    class Echo(lightning.LightningModule):
        def predict_step(self, batch):
            return batch.tolist(), self.trainer.predict_dataloaders._ringfeed_compiles

    with ExitStack() as patches:
        if not is_patched_in_the_hook:
            patches.enter_context(ringfeed.patch(compile=True))
        # To predict, Lightning rebuilds the loader from the arguments that it has recorded.
        assert trainer(1).predict(Echo(), datamodule=Data()) == [([True, True], True)] * 2
        assert is_ours(DataLoader(range(6)))


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_a_patched_loader_in_the_middle_of_an_epoch():
    from scripts.in_lightning import Line, trainer

    class Steps(Line):
        def train_dataloader(self):
            return DataLoader(range(6), 2, shuffle=True)

        def training_step(self, batch):
            seen.append(batch.tolist())
            return self.layer(torch.ones(2))

    def fit(name, checkpoint=None):
        seen.clear()
        trainer(1).fit(Steps(name), ckpt_path=checkpoint)
        return seen[:]

    seen = []
    with ringfeed.patch():
        whole = fit("whole")
        assert fit("resumed", "whole-4.ckpt") == whole[4:]


def test_accelerate_prepares_and_skips_with_the_settings():
    from accelerate import Accelerator

    accelerator, before = Accelerator(cpu=True), DataLoader(range(6), 2)
    with ringfeed.patch(compile=True, max_skipped=7):
        during = DataLoader(range(6), 2)
        prepared = [accelerator.prepare(before)]
    prepared.append(accelerator.prepare(during))
    for loader in prepared:
        rest = accelerator.skip_first_batches(loader, 1)
        assert (lists(loader), lists(rest)) == (PAIRS, PAIRS[1:])
        for each in (loader, rest, pickle.loads(pickle.dumps(loader))):
            assert (each.max_skipped, compiles(each.base_dataloader)) == (7, True)
        assert rest.base_dataloader._seed_override
    assert type(accelerator.prepare(before).base_dataloader) is DataLoader


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_resumes_with_the_same_samples_and_draws():
    from transformers import Trainer, TrainingArguments

    class Recorder(torch.nn.Linear):
        def forward(self, x):
            seen.append(x.tolist())
            return {"loss": super().forward(x).sum()}

    def train(checkpoint=None):
        seen.clear()
        arguments = TrainingArguments(
            "trainer",
            per_device_train_batch_size=2,
            num_train_epochs=2,
            save_steps=4,
            dataloader_num_workers=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        dataset = Made(6, lambda index: {"x": torch.tensor([index, torch.rand(()), is_in_our_worker(index)])})
        Trainer(Recorder(3, 1), arguments, train_dataset=dataset).train(checkpoint)
        return seen[:]

    seen = []
    with ringfeed.patch():
        whole = train()
        assert train("trainer/checkpoint-4") == whole[4:]
    assert {sample[2] for batch in whole for sample in batch} == {1}

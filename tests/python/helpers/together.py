"""Draws a combination of features, disturbs it, and holds it to the table in docs/reference/resuming.md."""

import contextlib
import os
import random
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, islice
from unittest import mock

import pytest
import torch
from torch.utils.data import DistributedSampler as TorchSampler
from torchvision import datasets, transforms

import ringfeed
from helpers.faults import kill_workers
from helpers.loaders import Made, draws, seed_all, through_a_file
from helpers.manual import DOCS
from helpers.pictures import encoded, photograph, put, write_shard
from helpers.stores import Store

LENGTH = 48
STEPS = transforms.Compose(
    [transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)


def promises():
    """What the table says, by the order and the change."""
    section = (
        (DOCS / "reference/resuming.md").read_text().split("## What resumes exactly")[1].split("\n## ")[0]
    )
    head, _, *rows = (line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|"))
    return {(row[0], change): cell for row in rows for change, cell in zip(head[1:], row[1:], strict=True)}


PROMISES = promises()


def plain(_):
    return Made(LENGTH, draws)


def compiled(_):
    for number in range(LENGTH):
        put(f"photos/{number:02}/0.jpg", encoded(photograph(number, 24, 16)))
    return ringfeed.compile(datasets.ImageFolder("photos", STEPS))


def remote(stack):
    for shard in range(4):
        files = (
            (f"{n}.jpg", encoded(photograph(n, 24, 16)), f"{n}.cls", b"%d" % n)
            for n in range(shard, LENGTH, 4)
        )
        write_shard(f"data/{shard}.tar", [pair for file in files for pair in (file[:2], file[2:])])
    url = stack.enter_context(Store()).url + "/{0..3}.tar"
    return ringfeed.TarShards(url, STEPS, storage=ringfeed.Storage(os.path.abspath("cache")))


def packed(_):
    return ringfeed.Pack([list(range(start, start + 3)) for start in range(1, 4 * LENGTH, 3)], 4)


def mixed(_):
    return ringfeed.Mix([Made(36, draws), Made(12, lambda index: draws(100 + index))], [3, 1], LENGTH)


# Each kind's maker, and the field that tells its samples apart and has no random draw.
KINDS = {plain: 0, compiled: 1, remote: "label", packed: "input_ids", mixed: 0}


@dataclass(frozen=True)
class Setting:
    order: str
    framework: str
    ranks: int
    size: int
    workers: int
    engine: str = "local"


@contextlib.contextmanager
def as_rank(rank, setting):
    with (
        mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(setting.ranks)),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        seed_all(0)
        yield


def arguments_of(dataset, setting, rank):
    """Accelerate splits the data itself, unless the sampler is one that it keeps."""
    ranks = {} if setting.framework == "accelerate" else {"num_replicas": setting.ranks, "rank": rank}
    if setting.order == "`LengthGroupedSampler`":
        return {"batch_sampler": ringfeed.LengthGroupedSampler([5] * LENGTH, 5 * setting.size, **ranks)}
    order = {
        "ringfeed's `DistributedSampler`": lambda: {"sampler": ringfeed.DistributedSampler(dataset, **ranks)},
        "`ShardSampler`": lambda: {"sampler": ringfeed.ShardSampler(dataset, shards=6, **ranks)},
        "PyTorch's `DistributedSampler`": lambda: {"sampler": TorchSampler(dataset, setting.ranks, rank)},
        "`shuffle=True`": lambda: {"shuffle": True},
        "No sampler": dict,
    }
    return {"batch_size": setting.size, **order[setting.order]()}


def loader_of(dataset, setting, rank):
    arguments = arguments_of(dataset, setting, rank) | {"num_workers": setting.workers}
    if setting.framework == "patch":
        with ringfeed.patch():
            return torch.utils.data.DataLoader(dataset, **arguments)
    loader = ringfeed.DataLoader(dataset, **arguments, engine=setting.engine)
    if setting.framework != "accelerate":
        return loader
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, None, setting.ranks, rank, use_stateful_dataloader=True)


def in_loop(loader, state, count, disturb):
    """Takes `count` batches or all. Returns them, and the state with the trainer's generators."""
    if state:
        loader.load_state_dict(through_a_file(state["loader"]))
        ringfeed._inspect.rng.restore(state["random"])
    batches = []
    for batch in islice(loader, count):
        batches.append(batch)
        disturb(loader)
    return batches, {"loader": loader.state_dict(), "random": ringfeed._inspect.rng.capture()}


def in_lightning(loader, state, count, disturb):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            batches.append(batch)
            disturb(loader)
            return self.weight.sum()

        def on_train_batch_end(self, *_):
            if len(batches) == count:
                self.trainer.save_checkpoint("step.ckpt")

        def on_save_checkpoint(self, checkpoint):
            checkpoint["random"] = ringfeed._inspect.rng.capture()

        def on_load_checkpoint(self, checkpoint):
            ringfeed._inspect.rng.restore(checkpoint["random"])

    batches = []
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(max_epochs=1, max_steps=count or -1, **quiet).fit(Module(), loader, ckpt_path=state)
    return batches, "step.ckpt"


def samples_of(batches, key):
    """Each sample as what tells it from the others, and all its bytes."""
    samples = []
    for batch in batches:
        columns = [
            column
            for column in (batch.values() if hasattr(batch, "values") else batch)
            if torch.is_tensor(column)
        ]
        for row, name in enumerate(batch[key]):
            samples.append(
                (str(name.tolist()), b"".join(column[row].numpy().tobytes() for column in columns))
            )
    return samples


def play(dataset, key, setting, states=None, count=None, disturb=lambda _: None):
    """Runs the ranks one after another. Returns each one's samples and state."""
    results = []
    for rank in range(setting.ranks):
        with as_rank(rank, setting):
            run = in_lightning if setting.framework == "lightning" else in_loop
            state = states and states[rank if len(states) == setting.ranks else 0]
            batches, state = run(loader_of(dataset, setting, rank), state, count, disturb)
        results.append((samples_of(batches, key), state))
    return tuple(zip(*results, strict=True))


def plain_loop(dataset, key, setting):
    """The samples of each rank, as PyTorch's loader gives them with no workers."""
    names = []
    for rank in range(setting.ranks):
        with as_rank(rank, setting):
            loader = torch.utils.data.DataLoader(
                dataset, **arguments_of(dataset, replace(setting, framework=""), rank)
            )
            names.append([name for name, _ in samples_of(loader, key)])
    return names


def drawn(seed, engines):
    """A kind of data, the settings before and after the resume, and the column of the table."""
    chance = random.Random(seed)
    # Going through the table's cells in turn reaches all of them soon.
    order, change = list(PROMISES)[seed % len(PROMISES)]
    kind = remote if order == "`ShardSampler`" else chance.choice(list(KINDS))
    frameworks = ["none", *["patch"] * (engines == ["local"]), *["accelerate"] * ("PyTorch" not in order)]
    framework = chance.choice(frameworks + ["lightning"] * (change != "Other ranks"))
    ranks = 1 if framework == "lightning" else chance.randint(1, 3)
    workers = chance.randint(0 if engines == ["local"] and "workers or" not in change else 1, 3)
    before = Setting(order, framework, ranks, chance.choice([2, 4]), workers, engines[0])
    changes = {
        "Nothing changes": {},
        "Other workers or engine": {"workers": workers % 3 + 1, "engine": engines[-1]},
        "From or to no workers": {"workers": 0 if workers else 2, "engine": "local"},
        "Other batch size": {"size": 6 - before.size},
        "Other ranks": {"ranks": ranks % 3 + 1},
    }
    return kind, before, replace(before, **changes[change]), change, chance


def check_together(seed, engines):
    kind, before, after, change, chance = drawn(seed, engines)
    print(kind.__name__, before, after)

    def disturb(loader):
        if chance.random() < 0.15:
            with contextlib.suppress(ProcessLookupError):
                kill_workers(getattr(loader, "base_dataloader", loader))

    with contextlib.ExitStack() as stack:
        dataset, key, promise = kind(stack), KINDS[kind], PROMISES[before.order, change]
        calm, _ = play(dataset, key, replace(before, workers=min(before.workers, 1), engine="local"))
        expected, names = plain_loop(dataset, key, before), [[name for name, _ in own] for own in calm]
        is_split = "Sampler" in before.order or before.framework == "accelerate"
        copies = Counter(name for own in names for name in own)
        assert copies == dict.fromkeys(set().union(*expected), 1 if is_split else before.ranks)
        assert len(copies) == LENGTH
        # These have an order of their own for a mix, or share each global batch in their own way.
        if before.framework != "accelerate" and (kind, before.order) != (mixed, "`shuffle=True`"):
            assert names == expected

        # Accelerate pads a last global batch, so there the rest is one that any global batch divides.
        step = before.ranks * before.size
        cut = 24 // step if before.framework == "accelerate" else chance.randint(1, 36 // step)
        heads, states = play(dataset, key, before, None, cut, disturb)
        if promise == "Refused":
            with pytest.raises(ValueError, match=r"was saved|has changed|same"):
                play(dataset, key, after, states)
            return
        tails, _ = play(dataset, key, after, states, None, disturb)

    def shown(samples):
        return samples if promise == "Exact" else [name for name, _ in samples]

    if (before.ranks, before.size) == (after.ranks, after.size):
        assert [shown(head + tail) for head, tail in zip(heads, tails, strict=True)] == list(map(shown, calm))
    else:
        assert sorted(shown([*chain(*heads, *tails)])) == sorted(shown([*chain(*calm)]))

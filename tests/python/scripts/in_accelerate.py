"""Accelerate's ways of splitting and of resuming, iterables, and Hugging Face's Trainer."""

import os

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.utils import set_seed

import ringfeed
from helpers.rank_records import (
    SAMPLES,
    Points,
    mixed_table,
    save_weights,
    shuffled_stream,
    table,
    write,
    write_indices,
)
from scripts import elastic_accelerate

BATCHES = SAMPLES // 2 // 4
MOMENTS = {"middle": BATCHES + 2, "last": 2 * BATCHES}


class Line(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.layer = name, torch.nn.Linear(2, 1)

    def forward(self, x, y, index, noise, worker):
        write(self.name, {"index": index, "noise": noise, "worker": worker})
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), y)}


def loop(kind, moment=None):
    name, done = (f"{kind}-{moment}", MOMENTS[moment]) if moment else (kind, 0)
    set_seed(0)
    config = DataLoaderConfiguration(
        use_stateful_dataloader=kind != "skipping",
        use_seedable_sampler=kind == "skipping",
        dispatch_batches=kind == "workerless",
    )
    accelerator, line = Accelerator(cpu=True, dataloader_config=config), Line(name)
    workers = 0 if kind == "workerless" else 2
    loader = ringfeed.DataLoader(Points(), 4, True, num_workers=workers, on_error="skip", max_skipped=7)
    model, optimizer, loader = accelerator.prepare(line, torch.optim.SGD(line.parameters(), 0.1, 0.9), loader)
    if done:
        accelerator.load_state(f"{kind}-{done}")
    step = done
    for epoch in range(done // BATCHES, 3):
        batches = loader
        if kind == "skipping":
            loader.set_epoch(epoch)
            batches = skip_first_batches(loader, step % BATCHES) if step % BATCHES else loader
        assert isinstance(batches, ringfeed.DataLoader) and (batches.on_error, batches.max_skipped) == (
            "skip",
            7,
        )
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            if (step := step + 1) in MOMENTS.values() and not moment:
                accelerator.save_state(f"{kind}-{step}")
    save_weights(name, line)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return (Points()[index] for index in range(info.id, SAMPLES, info.num_workers))


def train(name, checkpoint=None, dataset=None):
    set_seed(0)
    arguments = transformers.TrainingArguments(
        name,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=3,
        max_steps=-1 if dataset is None else 2 * BATCHES,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        save_steps=2,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        line := Line(name), arguments, train_dataset=Points() if dataset is None else dataset
    )
    assert trainer.get_train_dataloader().max_skipped == 5
    trainer.train(checkpoint)
    save_weights(name, line)


def streamed(name, dispatch, done=0):
    """Two epochs of a Hugging Face stream, with a checkpoint in the second."""
    config = DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=dispatch)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(ringfeed.DataLoader(shuffled_stream(), 4, num_workers=2))
    if done:
        accelerator.load_state(name.removesuffix("-middle"))
    step = done
    for _ in range(done // BATCHES, 2):
        for batch in loader:
            write(name, batch)
            if (step := step + 1) == MOMENTS["middle"] and not done:
                accelerator.save_state(name)
                accelerator.wait_for_everyone()


def cover(name, loader, **options):
    """Two epochs on ranks that are seeded differently."""
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
    set_seed(1, device_specific=True)
    loader = accelerator.prepare(loader)
    write_indices(name, [[index for batch in loader for index in batch["index"].tolist()] for _ in range(2)])


made_early = table().sampler()
Accelerator(cpu=True)
for number, options in enumerate([{}, {"use_seedable_sampler": True}, {"dispatch_batches": True}]):
    cover(f"cover-shuffle{number}", ringfeed.DataLoader(table(), 4, shuffle=True), **options)
    cover(f"cover-sampler{number}", ringfeed.DataLoader(table(), 4, sampler=table().sampler()), **options)
    cover(
        f"cover-torch{number}", torch.utils.data.DataLoader(table(), 4, sampler=table().sampler()), **options
    )
cover("cover-seeded", ringfeed.DataLoader(table(), 4, sampler=table().sampler(int(os.environ["RANK"]))))
cover("cover-early", ringfeed.DataLoader(table(), 4, sampler=made_early))
for name, options in (("grouped", {}), ("grouped-dispatched", {"dispatch_batches": True})):
    grouped = ringfeed.LengthGroupedSampler([3] * SAMPLES, 12, seed=int(os.environ["RANK"]))
    cover(f"cover-{name}", ringfeed.DataLoader(table(), batch_sampler=grouped), **options)
cover("cover-elastic", torch.utils.data.DataLoader(table(), 4, sampler=ringfeed.DistributedSampler(table())))
cover("cover-mix", ringfeed.DataLoader(mixed_table(), 4, shuffle=True))
elastic_accelerate.two_epochs("elastic", 8)
elastic_accelerate.two_epochs("grown", 10, "alone")
elastic_accelerate.evaluate()
for name, dispatch in (("dispatched", True), ("sharded", False)):
    streamed(name, dispatch)
    streamed(f"{name}-middle", dispatch, MOMENTS["middle"])
assert (
    type(Accelerator(cpu=True).prepare(torch.utils.data.DataLoader([0])).base_dataloader)
    is torch.utils.data.DataLoader
)
for kind in ("stateful", "workerless", "skipping"):
    for moment in (None, *MOMENTS):
        loop(kind, moment)
for batch in Accelerator(cpu=True).prepare(ringfeed.DataLoader(Stream(), 4, num_workers=2)):
    write("iterable", batch)
ringfeed.patch_accelerate(max_skipped=5)
train("trainer-stream", dataset=shuffled_stream())
train("trainer-stream-middle", "trainer-stream/checkpoint-2", shuffled_stream())
train("trainer")
for moment, done in MOMENTS.items():
    train(f"trainer-{moment}", f"trainer/checkpoint-{done}")

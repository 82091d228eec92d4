"""Fits on tables and streams, resumes from three kinds of checkpoint, and predicts."""

import os
import random

import lightning
import torch

import ringfeed
from helpers.processes import processes_end
from helpers.rank_records import SAMPLES, Points, mixed_table, save_weights, table, write, write_indices

BATCHES = SAMPLES // 2 // 4


class Line(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.name, self.layer = name, torch.nn.Linear(2, 1)

    def training_step(self, batch):
        assert self.trainer.train_dataloader.max_skipped == 7
        write(self.name, batch)
        return torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["y"])

    def predict_step(self, batch):
        write(self.name, batch)

    def predict_dataloader(self):
        return ringfeed.DataLoader(Points(), batch_size=4, num_workers=2, persistent_workers=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["random"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["random"])

    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint(f"{self.name}-{self.global_step}.ckpt")

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint(f"{self.name}-end{self.current_epoch}.ckpt")


def trainer(devices=2, limit=None):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=3, limit_train_batches=limit, **quiet
    )


def fit(name, checkpoint=None, devices=2, limit=None, **options):
    lightning.seed_everything(0, workers=devices > 1)
    model = Line(name)
    loader = ringfeed.DataLoader(
        Points(), 8 // devices, shuffle=True, num_workers=2, max_skipped=7, **options
    )
    (fitter := trainer(devices, limit)).fit(model, loader, ckpt_path=checkpoint)
    save_weights(name, model)
    assert fitter.train_dataloader.stats().batches and processes_end()


def fit_elastic(name, batch_size, checkpoint=None, devices=2):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    sampler = ringfeed.DistributedSampler(Points())
    loader = ringfeed.DataLoader(Points(), batch_size, sampler=sampler, num_workers=1, max_skipped=7)
    trainer(devices).fit(Line(name), loader, ckpt_path=checkpoint)


def grouped():
    sampler = ringfeed.LengthGroupedSampler(range(SAMPLES), 200, seed=int(os.environ["RANK"]))
    return ringfeed.DataLoader(table(), batch_sampler=sampler)


class Drawn(torch.utils.data.IterableDataset):
    """Each worker shuffles its share with its own seed. It has no length."""

    def __iter__(self):
        info, rank = torch.utils.data.get_worker_info(), int(os.environ.get("RANK", 0))
        share = range(2 * rank + info.id, SAMPLES, 4)
        return (Points()[index] for index in random.sample(share, len(share)))


def stream(name, dataset, checkpoint=None, devices=2):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = Line(name)
    model.on_save_checkpoint = model.on_load_checkpoint = lambda _: None
    loader = ringfeed.DataLoader(
        dataset,
        4,
        num_workers=2,
        max_skipped=7,
        generator=torch.Generator().manual_seed(torch.initial_seed()),
    )
    trainer(devices).fit(model, loader, ckpt_path=checkpoint)
    save_weights(name, model)


class Cover(Line):
    def __init__(self, name, make):
        super().__init__(name)
        self.make, self.epochs = make, [[], [], []]

    def train_dataloader(self):
        lightning.seed_everything(self.global_rank)
        return self.make()

    def training_step(self, batch):
        self.epochs[self.current_epoch] += batch["index"].tolist()
        write_indices(self.name, self.epochs)
        return self.layer(torch.ones(2))

    on_train_batch_end = on_train_epoch_end = lambda *_: None


if __name__ == "__main__":
    made_early = table().sampler()
    for name, make in {
        "early": lambda: ringfeed.DataLoader(table(), 4, sampler=made_early),
        "sampler": lambda: ringfeed.DataLoader(table(), 4, sampler=table().sampler()),
        "shuffle": lambda: ringfeed.DataLoader(table(), 4, shuffle=True),
        "seeded": lambda: ringfeed.DataLoader(table(), 4, sampler=table().sampler(int(os.environ["RANK"]))),
        "torch": lambda: torch.utils.data.DataLoader(table(), 4, sampler=table().sampler()),
        "grouped": grouped,
        "mix": lambda: ringfeed.DataLoader(mixed_table(), 4, shuffle=True),
    }.items():
        trainer().fit(Cover(f"cover-{name}", make))
    fabric = lightning.Fabric(accelerator="cpu", devices=2)
    fabric.launch(), fabric.seed_everything(fabric.global_rank)
    loader = fabric.setup_dataloaders(ringfeed.DataLoader(table(), 4, shuffle=True))
    write_indices(
        "cover-fabric", [[index for batch in loader for index in batch["index"].tolist()] for _ in range(2)]
    )
    fit_elastic("elastic", 4)
    fit_elastic("grown", 4, "alone-17.ckpt")
    stream("stream", Drawn())
    stream("stream-middle", Drawn(), f"stream-{BATCHES + 2}.ckpt")
    for name, persistent in (("fresh", False), ("persistent", True)):
        fit(name, persistent_workers=persistent)
        for moment, file in (("middle", BATCHES + 2), ("last", 2 * BATCHES), ("end", "end1")):
            fit(f"{name}-{moment}", f"{name}-{file}.ckpt", persistent_workers=persistent)
    trainer().predict(Line("predict"))
    assert processes_end()

"""Trains a small model with timm's own loader, collate function and Mixup. One line makes the loader ours.

python examples/timm_mixup.py FOLDER, where FOLDER has a folder of images for each class.
"""

import argparse
from typing import Any

import timm
import torch
from timm.data.dataset import ImageDataset
from timm.data.loader import create_loader
from timm.data.mixup import FastCollateMixup

import ringfeed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="an even number, since Mixup makes pairs")
    parser.add_argument("--side", type=int, default=128)
    arguments = parser.parse_args()

    ringfeed.patch(compile=True)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dataset: Any = ImageDataset(arguments.folder)
    classes = len(dataset.reader.class_to_idx)
    mixup = FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=classes)
    loader = create_loader(
        dataset,
        arguments.side,
        arguments.batch_size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        num_workers=2,
        collate_fn=mixup,
        device=device,
    )
    if len(loader) == 0:
        parser.error(f"{arguments.folder} has {len(dataset)} images, which is less than one batch")
    model = timm.create_model("resnet10t", num_classes=classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(arguments.epochs):
        total = 0.0
        for images, targets in loader:
            loss: Any = torch.nn.functional.cross_entropy(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    # timm has wrapped the loader in one that normalises each batch on the device.
    print(loader.loader.stats())


if __name__ == "__main__":
    main()

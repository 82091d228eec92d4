"""JPEG folders: ringfeed.ImageFolder beside torchvision, NVIDIA DALI on the CPU, and SPDL."""

import itertools
import random
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import spdl.io
import spdl.pipeline
import torch
import torchvision
from common import medians
from nvidia import dali
from photographs import FILES, FOLDER, MEAN, STD, make_folder
from torchvision.transforms import v2

import ringfeed
from ringfeed import transforms

BATCH, WORKERS, SIDE, ROUNDS = 64, 2, 224, 5

Epoch = Callable[[], Iterable[Any]]


def loaded(kind: Any, dataset: Any) -> Epoch:
    loader = kind(dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True)
    return lambda: (images for images, _ in loader)


def with_ringfeed() -> Epoch:
    steps = [
        transforms.RandomResizedCrop(SIDE),
        transforms.RandomHorizontalFlip(),
        transforms.Normalize(MEAN, STD),
    ]
    return loaded(ringfeed.DataLoader, ringfeed.ImageFolder(FOLDER, steps))


def with_torchvision(reader: Callable[[str], Any]) -> Epoch:
    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    dataset = torchvision.datasets.ImageFolder(FOLDER, v2.Compose(steps), loader=reader)
    return loaded(torch.utils.data.DataLoader, dataset)


def with_dali() -> Epoch:
    """Its fused operators, which decode only the crop. The batch is read where DALI leaves it."""
    pipeline = dali.Pipeline(BATCH, WORKERS, device_id=None)
    with pipeline:
        files, labels = dali.fn.readers.file(file_root=str(FOLDER), random_shuffle=True)
        crops = dali.fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1.0])
        images = dali.fn.crop_mirror_normalize(
            dali.fn.resize(crops, size=[SIDE, SIDE]),
            mirror=dali.fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
        )
        pipeline.set_outputs(images, labels)
    return lambda: (pipeline.run()[0] for _ in range(FILES // BATCH))


def with_spdl() -> Epoch:
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
    paths, shape = sorted(FOLDER.glob("*/*")), torch.empty(3, 375, 500)

    def batch(chosen: list[Path]) -> torch.Tensor:
        frames = []
        for path in chosen:
            top, left, height, width = v2.RandomResizedCrop.get_params(shape, (0.08, 1.0), (3 / 4, 4 / 3))
            flip = random.choice(["", "hflip,"])
            steps = (
                f"crop={width}:{height}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear,{flip}format=rgb24"
            )
            frames.append(spdl.io.decode_packets(spdl.io.demux_image(str(path)), filter_desc=steps))
        images: torch.Tensor = spdl.io.to_torch(spdl.io.convert_frames(frames))
        return images.permute(0, 3, 1, 2).float().sub_(mean).div_(std)

    def epoch() -> Iterator[Any]:
        builder = spdl.pipeline.PipelineBuilder().add_source(random.sample(paths, FILES)).aggregate(BATCH)
        pipeline = builder.pipe(batch, concurrency=WORKERS).add_sink(2).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def images_per_second(epoch: Epoch) -> float:
    """Over two epochs, less the first batches, which a loader may have made while it was not timed."""
    batches = itertools.chain.from_iterable(epoch() for _ in range(2))
    for _ in itertools.islice(batches, 4):
        pass
    started = time.perf_counter()
    return sum(len(batch) for batch in batches) / (time.perf_counter() - started)


def main() -> None:
    torch.set_num_threads(1)
    make_folder()
    print(f"{FILES} JPEGs of {sum(path.stat().st_size for path in FOLDER.glob('*/*')) / FILES / 1000:.0f} kB")
    makers: dict[str, Callable[[], Epoch]] = {
        "ringfeed": with_ringfeed,
        "PyTorch, Pillow": partial(with_torchvision, torchvision.datasets.folder.pil_loader),
        "PyTorch, torchvision.io": partial(with_torchvision, torchvision.io.decode_image),
        "DALI": with_dali,
        "SPDL": with_spdl,
    }
    if not shutil.which("ffmpeg"):
        print("SPDL is left out, because it needs FFmpeg")
        del makers["SPDL"]
    chosen = {name: make() for name, make in makers.items()}
    speeds = medians({name: partial(images_per_second, epoch) for name, epoch in chosen.items()}, ROUNDS)
    ours = next(iter(speeds.values()))
    for name, speed in speeds.items():
        print(f"{name:24} {speed:6.0f} images/s  {ours / speed:5.2f}x")


if __name__ == "__main__":
    main()

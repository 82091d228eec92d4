"""`ringfeed.Logger`, read back with TensorBoard's reader and Pillow."""

import io
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import metrics
from PIL import Image
from support import named, run, script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from waiting import eventually

import ringfeed


def events():
    keep_all = dict.fromkeys(["scalars", "images", "histograms", "tensors"], 0)
    return EventAccumulator("run", size_guidance=keep_all, purge_orphaned_data=False).Reload()


def test_every_kind_reaches_tensorboard():
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    weights = torch.randn(100, 50, requires_grad=True)
    with ringfeed.Logger("run") as logger:
        logger.scalar("loss", torch.tensor(0.5, requires_grad=True), 3)
        logger.scalars({"train/accuracy": np.float32(0.25), "loss": math.nan}, np.int64(3))
        logger.text("note", "<b>é</b>\nsecond line", 1)
        logger.image("picture", pixels, 0)
        logger.image("picture", torch.from_numpy(pixels).permute(2, 0, 1) / 255, 1)
        logger.image("picture", pixels[:3], 2, layout="HWC")
        logger.image("picture", pixels[..., 0].astype(int), 3)
        logger.histogram("weights", weights, 4)
        logger.histogram("odd", [2, math.nan, 2, math.inf], 4)
        logger.flush()
        found = events()
    assert [(line["step"], line["loss"]) for line in metrics()] == [(3, 0.5), (3, None)]
    assert [(event.step, event.value) for event in found.Scalars("train/accuracy")] == [(3, 0.25)]
    assert found.Tensors("note")[0].tensor_proto.string_val == ["<b>é</b>\nsecond line".encode()]
    assert found.SummaryMetadata("note").plugin_data.plugin_name == "text"
    assert "step 1, note: <b>é</b>\n\tsecond line" in next(Path("run/logs").iterdir()).read_text()
    for event, expected in zip(
        found.Images("picture"), [pixels, pixels, pixels[:3], pixels[..., 0]], strict=True
    ):
        np.testing.assert_array_equal(Image.open(io.BytesIO(event.encoded_image_string)), expected)
    histogram = found.Histograms("weights")[0].histogram_value
    counts, edges = np.histogram(weights.detach().double(), 64)
    assert histogram.bucket == counts.tolist() and histogram.bucket_limit == pytest.approx(edges[1:])
    assert (histogram.num, histogram.sum) == (5000, pytest.approx(weights.double().sum().item()))
    odd = found.Histograms("odd")[0].histogram_value
    assert (odd.min, odd.max, odd.num) == (2, 2, 2)


def test_calls_return_while_the_logger_is_stopped_and_kills_lose_nothing():
    logger = ringfeed.Logger("run")
    for step in range(3000):
        if step % 500 == 0:
            process = eventually(lambda: named("rf:logger"))
            process.suspend()
        logger.scalar("step squared", step * step, step)
        logger.image("picture", np.zeros((8, 8)), step)
        if step % 500 == 250:
            process.kill()
            process.wait(30)
    with pytest.warns(RuntimeWarning, match="logger died of SIGKILL"):
        logger.flush()
    logger.finish()
    assert [line["step squared"] for line in metrics()] == [step * step for step in range(3000)]
    assert [event.step for event in events().Images("picture")] == list(range(3000))


def test_more_than_the_ring_holds_can_be_logged():
    with ringfeed.Logger("run") as logger:
        for step in range(8):
            logger.image("large", np.full((3000, 3000), step, np.uint8), step)
    assert [event.step for event in events().Images("large")] == list(range(8))


def test_a_folder_is_added_to_even_after_a_torn_write_and_exit_finishes_the_logger():
    run(script("logger = ringfeed.Logger('run')\nfor step in (1, 2): logger.scalar('loss', step, step)"))
    for name in ("metrics.jsonl", "events.out.tfevents.ringfeed"):
        os.truncate(Path("run", name), Path("run", name).stat().st_size - 3)
    with ringfeed.Logger(Path("run")) as logger:
        logger.scalar("loss", 3, 0)
    assert (
        [line["loss"] for line in metrics()] == [event.value for event in events().Scalars("loss")] == [1, 3]
    )


def test_misuse_is_refused_with_its_cause():
    logger = ringfeed.Logger("run")
    for message, misuse in {
        "name .step. itself": lambda: logger.scalar("step", 1, 0),
        "negative": lambda: logger.scalar("loss", 1, -1),
        "ambiguous": lambda: logger.image("picture", np.zeros((3, 9, 3)), 0),
        r"shape \(2, 3, 9, 9\)": lambda: logger.image("picture", np.zeros((2, 3, 9, 9)), 0),
        "limit": lambda: logger.image("picture", np.zeros((6000, 6000), np.uint8), 0),
        "another run is using": lambda: ringfeed.Logger("run"),
        "finished": lambda: (logger.finish(), logger.finish(), logger.scalar("loss", 1, 0)),
    }.items():
        with pytest.raises(ValueError, match=message):
            misuse()
    assert metrics() == []

"""`ringfeed.Logger`, read back with TensorBoard's reader and Pillow."""

import fcntl
import io
import math
import mmap
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ringfeed
from helpers.command import metrics
from helpers.processes import is_alive, live_processes, process_named, run, script
from helpers.waiting import eventually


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
            process = eventually(lambda: process_named("rf:logger"))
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
    source = "logger = ringfeed.Logger('run')\nfor step in (1, 2): logger.scalar('loss', step, step)"
    run(script(source, with_torch=False))
    for name in ("metrics.jsonl", "events.out.tfevents.ringfeed"):
        os.truncate(Path("run", name), Path("run", name).stat().st_size - 3)
    with ringfeed.Logger(Path("run")) as logger:
        logger.scalar("loss", 3, 0)
    assert (
        [line["loss"] for line in metrics()] == [event.value for event in events().Scalars("loss")] == [1, 3]
    )


PROGRAM = """
import os, sys, ringfeed
logger = ringfeed.Logger("run")
for line in sys.stdin:
    for step in range(*map(int, line.split())):
        logger.scalar("loss", step, step)
    print(flush=True)
"""


@pytest.mark.parametrize(
    ("number", "first_victims", "last_victims"),
    [
        (signal.SIGTERM, [], []),
        (signal.SIGKILL, [], []),
        (signal.SIGKILL, [], ["rf:logger"]),
        (signal.SIGKILL, [], ["rf:supervisor"]),
        (signal.SIGKILL, ["rf:supervisor", "rf:logger"], []),
    ],
)
def test_what_was_accepted_is_written_after_the_program_is_killed(number, first_victims, last_victims):
    def log(steps, victims):
        """The logger is suspended, so that it has written none of the steps when the kills come."""
        eventually(lambda: process_named("rf:logger", program.pid)).suspend()
        print(steps, file=program.stdin, flush=True)
        program.stdout.readline()
        family.extend(live_processes(program.pid))
        doomed = [process_named(victim, program.pid) for victim in victims]
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            for process in reversed(doomed):
                process.send_signal(signal_number)
        eventually(lambda: not any(is_alive(process.pid) for process in doomed))

    family, pipe = [], subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=pipe, stdout=pipe, text=True) as program:
        log("0 100", first_victims)
        print("100 101", file=program.stdin, flush=True)
        program.stdout.readline()
        log("101 200", last_victims)
        program.send_signal(number)
        program.wait()
    # A resumed program waits until the dead one's logger is done.
    with ringfeed.Logger("run") as logger:
        logger.scalar("loss", 200, 200)
    assert [line["loss"] for line in metrics()] == list(range(201))
    assert [event.step for event in events().Scalars("loss")] == list(range(201))
    eventually(lambda: not any(is_alive(process.pid) for process in family))


def test_a_killed_supervisor_is_replaced():
    with ringfeed.Logger("run") as logger:
        logger.scalar("loss", 0, 0)
        (supervisor := process_named("rf:supervisor")).kill()
        eventually(lambda: not is_alive(supervisor.pid))
        logger.scalar("loss", 1, 1)
        eventually(lambda: Path("run/metrics.jsonl").read_text().count("\n") == 2)
        with pytest.warns(RuntimeWarning, match="supervisor was killed and was replaced"):
            logger.flush()


def test_a_disk_that_refuses_writes_for_a_while_loses_and_repeats_nothing():
    logger = ringfeed.Logger("run")
    process, unlimited = eventually(lambda: process_named("rf:logger")), psutil.RLIM_INFINITY
    process.rlimit(psutil.RLIMIT_FSIZE, (1000, unlimited))
    process.suspend()
    for step in range(100):
        logger.scalar("loss", step, step)
        logger.text("note", "words", step)
    process.resume()
    with pytest.raises(OSError, match=r"cannot write .*metrics\.jsonl"):
        logger.flush()
    with pytest.warns(RuntimeWarning, match="tries again"):
        logger.text("long", "x" * (13 << 20), 0)
    with pytest.raises(OSError, match="cannot write"):
        logger.text("no room", "x" * (20 << 20), 0)
    process.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
    eventually(lambda: Path("run/metrics.jsonl").read_text().count("\n") == 100)
    logger.scalar("loss", 100, 100)
    logger.finish()
    assert [line["loss"] for line in metrics()] == list(range(101))
    text = "".join(path.read_text() for path in Path("run/logs").iterdir())
    assert text.count("note: words") == 100


def test_a_logger_holds_none_of_the_programs_pipes_or_locks():
    reader, writer = os.pipe()
    Path("data").write_bytes(b"data")
    with open("data") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ):
        fcntl.flock(file, fcntl.LOCK_EX)
        logger = ringfeed.Logger("run")
    os.close(writer)
    with logger, open("data") as file, open(reader) as pipe:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert select.select([pipe], [], [], 0)[0] and pipe.read() == ""
        streams = {
            os.readlink(f"/proc/{process.pid}/fd/{fd}") for process in live_processes() for fd in range(3)
        }
        assert streams == {"/dev/null"}


def test_after_a_resume_tensorboard_shows_each_step_once_and_keeps_what_was_not_logged_again():
    def log(attempt, steps, kill_at=None):
        with ringfeed.Logger("run") as logger:
            logger.text("settings", f"attempt {attempt}", 0)
            for step in steps:
                logger.scalar("loss", attempt, step)
                if step % 10 == 9:
                    logger.scalar("accuracy", attempt, step // 10)
                    logger.histogram("weights", [attempt], step)
                if step == kill_at:
                    logger.flush()
                    process_named("rf:logger").kill()

    log(1, range(45))
    live = plugin_event_accumulator.EventAccumulator("run", size_guidance={"tensors": 0}).Reload()
    log(2, range(20, 35), kill_at=22)
    log(3, range(30, 33))
    found = EventAccumulator("run", size_guidance={"scalars": 0, "histograms": 0}).Reload()
    losses = list(enumerate([1] * 20 + [2] * 10 + [3] * 3))
    assert [(event.step, event.value) for event in found.Scalars("loss")] == losses
    assert [(event.step, event.value) for event in found.Scalars("accuracy")] == [(0, 1), (1, 1), (2, 2)]
    assert [event.step for event in found.Histograms("weights")] == [9, 19, 29]
    live.Reload()
    assert [event.tensor_proto.string_val for event in live.Tensors("settings")] == [[b"attempt 3"]]
    assert [(event.step, event.tensor_proto.float_val[0]) for event in live.Tensors("loss")] == losses
    assert [event.step for event in live.Tensors("accuracy")] == [0, 1, 2]


def test_after_a_rollback_within_one_program_tensorboard_shows_each_step_once():
    with ringfeed.Logger("run") as logger:
        for number, step in enumerate([0, 1, 2, 3, 2, 3, 4, 4]):
            logger.scalar("loss", number, step)
            logger.scalar("count", 0, number)
    found = EventAccumulator("run").Reload()
    assert [(event.step, event.value) for event in found.Scalars("loss")] == list(enumerate([0, 1, 4, 5, 7]))
    assert [event.step for event in found.Scalars("count")] == list(range(8))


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

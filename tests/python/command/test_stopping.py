"""Signals, checkpoints and resuming."""

import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets

from helpers.command import checkpoints, history, last_logged, model_bytes, refusal, ringfeed, train
from helpers.processes import is_alive
from helpers.waiting import eventually

ENDLESS = ["--hidden", 16, "--epochs", 1_000_000, "--workers", 2, "--log-every", 1]


def assert_resumes_as_if_undisturbed(folder="run"):
    epochs = last_logged(folder)["epoch"] + 2
    train("--resume", "--epochs", epochs, "--workers", 1, out=folder)
    train(*ENDLESS[:2], "--epochs", epochs, "--log-every", 1, out="straight")
    assert model_bytes(folder) == model_bytes("straight")
    assert history(folder) == history("straight")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_stops_the_run_with_all_its_steps_saved(start, number):
    run = start(*ENDLESS, out="my run").wait_for_step(30)
    processes = run.processes()
    assert sorted(processes) == [
        "rf:learner-0",
        "rf:logger",
        "rf:prefetch-0",
        "rf:prefetch-1",
        "rf:supervisor",
    ]
    for pid in [*processes.values(), run.owner.pid]:
        run.send(pid, number)
    summary = run.finish(status=128 + number)
    assert (summary["status"], summary["restarts"]) == ("interrupted", 0)
    assert checkpoints("my run")[-1].name == f"step-{summary['steps']:09}.safetensors"
    assert not any(map(is_alive, processes.values()))
    assert shlex.split(run.errors.read_text().split("resume with: ")[1])[1:] == [
        "train",
        "--resume",
        "--out",
        "my run",
    ]
    assert_resumes_as_if_undisturbed("my run")


def test_nohup_is_respected_and_sigusr1_checkpoints_and_goes_on(start):
    run = start(*ENDLESS, prefix=["nohup"]).wait_for_step(30)
    run.owner.send_signal(signal.SIGHUP)
    run.owner.send_signal(signal.SIGUSR1)
    eventually(lambda: len(checkpoints()) == 2)
    saved = int(checkpoints()[1].stem.removeprefix("step-"))
    run.wait_for_step(saved + 1000)
    assert saved > 0 and len(checkpoints()) == 2


def test_periodic_checkpoints_survive_the_owners_death(start):
    run = start(*ENDLESS, "--checkpoint-every", 0.05).wait_for_step(1)
    eventually(lambda: checkpoints()[0].name != "step-000000000.safetensors")
    processes = run.processes()
    os.killpg(run.owner.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, processes.values())), limit=2)
    assert len(checkpoints()) in (3, 4)
    assert_resumes_as_if_undisturbed()


def test_the_supervisors_death_ends_the_run_with_a_checkpoint(start):
    run = start(*ENDLESS).wait_for_step(30)
    processes = run.processes()
    run.send(processes["rf:supervisor"], signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, processes.values())), limit=2)
    run.finish(status=1)
    assert "the supervisor was killed" in run.errors.read_text() and "resume with" in run.errors.read_text()
    assert len(checkpoints()) == 2
    assert_resumes_as_if_undisturbed()


@pytest.mark.parametrize("role", ["rf:prefetch-1", "rf:learner-0", "rf:logger", "rf:supervisor"])
def test_a_suspended_process_is_replaced_or_continued(start, role):
    run = start(*ENDLESS, "--deadline", 1).wait_for_step(30)
    victim = run.processes()[role]
    run.send(victim, signal.SIGSTOP)
    if role == "rf:supervisor":
        victim = run.processes()["rf:learner-0"]
        run.send(victim, signal.SIGKILL)
        role = "rf:learner-0"
    eventually(lambda: run.processes().get(role, victim) != victim)
    run.owner.terminate()
    assert run.finish(status=143)["restarts"] >= 1
    assert_resumes_as_if_undisturbed()


@pytest.mark.parametrize(
    ("command", "subject", "flags"),
    [("train", "data.npz", ["--epochs", 1]), ("rl", "CartPole-v1", ["--max-steps", 1, "--envs", 1])],
)
def test_resuming_a_folder_with_no_run_starts_one_only_if_it_is_told_on_what(command, subject, flags):
    np.savez("data.npz", np.eye(10), np.arange(10) % 2)
    os.mkdir("run")
    assert "no run to resume" in refusal(command, "--resume", "--out", "run", *flags)
    assert not os.listdir("run")
    assert "holds no run yet" in ringfeed(command, subject, "--resume", "--out", "run", *flags).stderr
    assert model_bytes()


def test_two_runs_cannot_share_a_folder(start):
    start(*ENDLESS).wait_for_step(1)
    assert "another run is using this folder" in refusal("train", "--resume", "--out", "run")


def test_a_resume_refuses_changed_data_and_settings_and_changes_nothing():
    x, y = datasets.load_iris(return_X_y=True)
    np.savez("iris.npz", x, y)
    train("iris.npz", "--epochs", 2)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for flags in [
        "--hidden 5",
        "--seed 1",
        "--batch-size 3",
        "--optimizer sgd",
        "--task regression",
        "--epochs 1",
    ]:
        assert "cannot resume" in refusal("train", "--resume", "--out", "run", *flags.split())
    for changed in [(x, np.roll(y, 1)), (x + (np.arange(600).reshape(x.shape) == 311), y), (x[1:], y[1:])]:
        np.savez("iris.npz", *changed)
        assert "the training data has changed" in refusal("train", "--resume", "--out", "run")
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before

    np.savez_compressed("moved.npz", x, y)
    assert train("moved.npz", "--resume", "--epochs", 3)["epochs"] == 3


def test_a_damaged_checkpoint_is_passed_over_but_a_run_never_starts_again_unasked():
    ringfeed("train", "--hidden", 16, "--epochs", 2)
    assert "the latest run is runs/digits-1" in ringfeed("train", "--resume", "--epochs", 4).stderr
    run = Path("runs/digits-1")
    expected = model_bytes(run), history(run)
    newest = checkpoints(run)[-1]
    newest.write_bytes(newest.read_bytes()[:-1] + b"\x55")
    done = ringfeed("train", "--resume")
    assert "its checksum is wrong" in done.stderr and "resuming at step 46" in done.stderr
    assert (model_bytes(run), history(run)) == expected

    for checkpoint in checkpoints(run):
        checkpoint.write_bytes(b"")
    assert "damaged" in refusal("train", "--resume")
    shutil.rmtree(run / "checkpoints")
    assert "checkpoints are gone" in refusal("train", "--resume")
    assert (model_bytes(run), history(run)) == expected


@pytest.mark.long
def test_without_a_deadline_a_stall_is_reported_with_the_process_and_the_time(start):
    run = start(*ENDLESS, "--deadline", 0).wait_for_step(1)
    learner = run.processes()["rf:learner-0"]
    run.send(learner, signal.SIGSTOP)
    stall = rf"learner-0 \(process {learner}\) has been stuck on step \d+ for 30 s"
    eventually(lambda: re.search(stall, run.errors.read_text()), limit=90)
    run.owner.terminate()
    assert run.finish(status=143)["restarts"] == 0

"""`sync`, `async`, `importance` and `auto`, against `single` and against PyTorch."""

import os
import signal
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import datasets

from helpers.command import (
    forward,
    history,
    last_logged,
    metrics,
    model_bytes,
    refusal,
    ringfeed,
    train,
    weights,
)
from helpers.waiting import eventually

STRATEGIES = ["sync", "async", "importance"]
# The steps of one epoch of Fashion-MNIST, in batches of 256.
FASHION_STEPS = 235


def recorded(folder="run"):
    return tomllib.loads(Path(folder, "config.toml").read_text())


@pytest.mark.parametrize(
    "flags", ["--optimizer sgd --momentum 0.9 --clip-norm 0.3", "--optimizer rmsprop --weight-decay 0.01", ""]
)
def test_sync_equals_the_single_learner_within_rounding(flags):
    # The last batch has 4 rows, so one of five learners gets none.
    common = ["--hidden", "70,9", "--epochs", 2, "--batch-size", 239, "--log-every", 1, *flags.split()]
    train(*common, out="single")
    for learners in (1, 2, 5):
        train(*common, "--strategy", "sync", "--learners", learners, "--overwrite")
        for name, tensor in weights("single").items():
            np.testing.assert_allclose(weights()[name], tensor, atol=2e-5)
        assert history() == [pytest.approx(line, rel=1e-4) for line in history("single")]


def test_a_server_with_one_learner_is_the_single_learner():
    train("--epochs", 2, out="single")
    train("--epochs", 2, "--strategy", "async", "--learners", 1)
    assert model_bytes() == model_bytes("single")
    assert {line["staleness/max"] for line in metrics()} == {0}


def test_auto_records_its_choice_and_a_resume_on_other_cores_keeps_it(fashion):
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    common = [fashion, "--strategy", "auto", "--epochs"]
    train(*common, 2, out="whole")
    train(*common, 1)
    chosen = recorded()["strategy"], recorded().get("learners")
    assert chosen[0] == ("sync" if len(os.sched_getaffinity(0)) > 1 else "single")
    ringfeed("train", *common, 2, "--resume", "--out", "run", preexec_fn=on_one_core)
    assert (recorded()["strategy"], recorded().get("learners")) == chosen
    assert model_bytes() == model_bytes("whole")
    train("--strategy", "auto", "--hidden", 8, "--epochs", 1, out="small")
    assert recorded("small")["strategy"] == "single"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ctrl_c_and_a_resume_keep_every_step(start, strategy):
    run = start("--strategy", strategy, "--epochs", 100_000, "--log-every", 1).wait_for_step(50)
    run.owner.send_signal(signal.SIGINT)
    stopped = run.finish(130)
    assert stopped["status"] == "interrupted"
    epochs = stopped["epochs"] + 10
    summary = train("--resume", "--epochs", epochs)
    assert [line["step"] for line in history()] == list(range(1, 23 * epochs + 1))
    assert summary["test_accuracy"] > 0.93
    assert recorded()["strategy"] == strategy


def kill_twenty_servers(run):
    """Kills each server once it has taken a step."""
    dead = [None]
    while len(dead) <= 20:
        server = eventually(lambda: (pid := run.processes().get("rf:server")) not in dead and pid)
        run.wait_for_step(last_logged()["step"] + 1)
        os.kill(server, signal.SIGKILL)
        dead.append(server)


def test_twenty_dead_servers_change_no_byte_of_one_learners_model(start):
    run = start("--strategy", "async", "--learners", 1, "--epochs", 100_000, "--log-every", 1)
    kill_twenty_servers(run.wait_for_step(1))
    run.owner.send_signal(signal.SIGINT)
    epochs = run.finish(130)["epochs"] + 2
    train("--resume", "--epochs", epochs)
    train("--epochs", epochs, out="single")
    assert model_bytes() == model_bytes("single")


def test_twenty_dead_servers_cost_two_learners_no_step_and_the_model_is_learnt(start, fashion):
    flags = ["--strategy", "async", "--learners", 2, "--epochs", 10, "--schedule", "cosine", "--log-every", 1]
    kill_twenty_servers(run := start(fashion, *flags).wait_for_step(1))
    summary = run.finish()
    assert summary["restarts"] == 20
    assert [line["step"] for line in metrics()] == list(range(1, 10 * FASHION_STEPS + 1))
    assert summary["test_accuracy"] > 0.87


def test_weights_up_to_an_epoch_old_are_closer_to_ideal_than_to_uniform_sampling(fashion):
    # Waiting for scores bounds their age, however busy the machine is.
    fresh = ["--stale-steps", FASHION_STEPS, "--wait-for-weights", "--min-usable", 1]
    summary = train(fashion, "--strategy", "importance", "--epochs", 4, *fresh)
    lines = [line for line in history() if line["epoch"] > 2 and "trace/used" in line]
    ideal, used, uniform = (
        sum(line[f"trace/{name}"] for line in lines) for name in ("ideal", "used", "uniform")
    )
    assert 0 < ideal < used < (ideal + uniform) / 2
    assert summary["test_accuracy"] > 0.83
    assert lines[-1]["weights/usable_share"] == 1 and 0.8 < lines[-1]["weights/entropy"] < 1
    assert lines[-1]["scored/test_accuracy"] > 0.5 and lines[-1]["scored/train_accuracy"] > 0.8


def test_the_logged_scores_and_traces_equal_pytorchs_per_example_gradients():
    x, y = datasets.load_wine(return_X_y=True)
    np.savez("wine.npz", x=x, y=y)
    # With so small a rate, all steps see the starting parameters.
    still = [
        "--optimizer",
        "sgd",
        "--lr",
        1e-20,
        "--hidden",
        "20,9",
        "--test-fraction",
        0,
        "--batch-size",
        178,
    ]
    train("wine.npz", *still, "--epochs", 400, "--strategy", "importance", "--exact", "--smoothing", 0.1)

    def loss(parameters, row, label):
        for layer in range(3):
            row = row.relu() if layer else row
            row = parameters[f"layers.{layer}.weight"] @ row + parameters[f"layers.{layer}.bias"]
        return torch.nn.functional.cross_entropy(row, label)

    parameters = {name: torch.tensor(tensor).double() for name, tensor in weights().items()}
    rows = torch.tensor((x - x.mean(axis=0)) / x.std(axis=0))
    slopes, losses = torch.vmap(torch.func.grad_and_value(loss), (None, 0, 0))(
        parameters, rows, torch.tensor(y)
    )
    slopes = torch.cat([slope.flatten(1) for slope in slopes.values()], dim=1).numpy()
    norms, of_mean = np.linalg.norm(slopes, axis=1), np.sum(slopes.mean(axis=0) ** 2)
    omega = norms + 0.1
    traces = {
        "uniform": np.mean(norms**2),
        "ideal": norms.mean() ** 2,
        "used": omega.mean() * np.mean(norms**2 / omega),
    }
    for name, trace in traces.items():
        assert np.mean([line[f"trace/{name}"] for line in metrics()]) == pytest.approx(
            trace - of_mean, rel=0.01
        )
    chances, last = omega / omega.sum(), metrics()[-1]
    assert last["weights/entropy"] == pytest.approx(
        -np.sum(chances * np.log(chances)) / np.log(178), abs=1e-5
    )
    assert last["scored/train_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert last["scored/train_accuracy"] == pytest.approx(np.mean(forward(x).argmax(axis=1) == y))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--strategy sync --learners 0", "learners"),
        ("--strategy async --learners 999", "256 learners"),
        ("--strategy async --server-timeout 0", "timeout"),
        ("--strategy importance --smoothing 0", "smoothing"),
        ("--strategy importance --score-ratio 20:1", "20:1:1"),
        ("--strategy importance --min-usable 50", "0 to 1"),
        ("--strategy importance --refresh-every 0", "refresh"),
    ],
)
def test_bad_options_are_refused_and_leave_no_run(flags, words):
    assert words in refusal("train", *flags.split())
    assert not list(Path().glob("*/*"))


def test_another_strategys_option_gives_a_warning():
    done = ringfeed("train", "--learners", 3, "--epochs", 1)
    assert "--learners has no effect with --strategy single" in done.stderr

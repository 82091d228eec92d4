"""What `train` computes and writes, against PyTorch, scikit-learn and NumPy."""

import gzip
import json
import os
import pty
import re
import subprocess
import termios
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sklearn import datasets

from helpers.command import (
    COMMAND,
    checkpoints,
    forward,
    history,
    metadata,
    metrics,
    model_bytes,
    refusal,
    ringfeed,
    train,
    weights,
)
from helpers.paths import ROOT


def test_the_first_command_trains_the_digits():
    output = ringfeed("train").stdout
    assert float(re.search(r"test accuracy (\S+)", output)[1]) >= 0.95
    assert re.search(r"waited for data \d+\.\d%", output)
    assert output.endswith("run folder: runs/digits-1\n")
    assert ringfeed("train", "--epochs", 1).stdout.endswith("run folder: runs/digits-2\n")

    folder = Path("runs/digits-1")
    assert json.loads((folder / "machine.json").read_text())["usable_cores"] >= 1
    assert [line["epoch"] for line in history(folder) if "test_accuracy" in line] == list(range(1, 21))
    assert all(
        metrics(folder)[-1][f"seconds/{phase}"] > 0 for phase in ["data", "gradient", "update", "evaluation"]
    )
    shapes = {name: tensor.shape for name, tensor in weights(folder).items()}
    assert (len(shapes), shapes["layers.0.weight"], shapes["layers.3.bias"]) == (8, (256, 64), (10,))


def test_the_built_in_digits_are_scikit_learns():
    rows = np.loadtxt(ROOT / "src/tables/digits/digits.csv.gz", delimiter=",")
    assert np.array_equal(rows, np.column_stack(datasets.load_digits(return_X_y=True)))


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(
        [COMMAND, "train", "--epochs", "2"], stderr=theirs, env=environment, check=True, timeout=60
    )
    assert re.search(r"epoch 2/2 \[=+\] 100%", os.read(ours, 1 << 16).decode())


@pytest.mark.long
def test_fashion_mnist_reaches_its_published_accuracy(fashion):
    summary = train(
        fashion, "--hidden", "256,128,100", "--optimizer", "adam", "--batch-size", 256, "--epochs", 30
    )
    assert (summary["status"], summary["steps"], summary["restarts"]) == ("finished", 30 * 235, 0)
    assert max(line.get("test_accuracy", 0) for line in metrics()) >= 0.8833

    images = np.frombuffer(
        gzip.decompress((fashion / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(
        gzip.decompress((fashion / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    accuracy = np.mean(forward(images.reshape(-1, 784)).argmax(axis=1) == labels)
    assert accuracy == pytest.approx(summary["test_accuracy"], abs=2e-4)


def test_workers_and_threads_do_not_change_a_byte(fashion):
    def trained(*arguments):
        train(fashion, "--epochs", 1, "--clip-norm", 1, "--overwrite", *arguments)
        return model_bytes(), history()

    expected = trained("--workers", 0, "--threads", 1)
    assert trained("--workers", 1, "--threads", 2) == expected
    assert trained("--workers", 4, "--threads", 3) == expected
    assert trained("--seed", 1)[0] != expected[0]


def torch_network(tensors):
    layers = [torch.nn.Linear(*tensors[f"layers.{n}.weight"].shape[::-1]) for n in range(len(tensors) // 2)]
    holder = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)})
    holder.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
    return holder, torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.ReLU())][:-1])


def standardised(array):
    return torch.tensor((array - array.mean(axis=0)) / array.std(axis=0), dtype=torch.float32)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(
    ("flags", "rule", "settings"),
    [
        ("--optimizer sgd --lr 0.1", "SGD", {"lr": 0.1}),
        (
            "--optimizer sgd --momentum 0.9 --weight-decay 0.01",
            "SGD",
            {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
        ),
        (
            "--optimizer sgd --momentum 0.8 --nesterov --clip-norm 0.3",
            "SGD",
            {"lr": 0.05, "momentum": 0.8, "nesterov": True},
        ),
        ("--optimizer adam --lr 0.01 --schedule cosine", "Adam", {"lr": 0.01}),
        ("--optimizer adam --weight-decay 0.1 --clip-norm 0.3", "Adam", {"lr": 0.001, "weight_decay": 0.1}),
        ("--optimizer rmsprop --weight-decay 0.01", "RMSprop", {"lr": 0.001, "weight_decay": 0.01}),
    ],
)
def test_full_batch_training_equals_pytorchs(task, flags, rule, settings):
    x, y = datasets.load_wine(return_X_y=True)
    if task == "regression":
        x, y = x[:, 2:], x[:, :2]
    np.savez("wine.npz", x=x, y=y)
    common = ["wine.npz", "--hidden", "70,9", "--batch-size", 1000, "--test-fraction", 0, *flags.split()]
    train(*common, "--epochs", 0, out="before")
    train(*common, "--epochs", 12)
    assert metadata()["task"] == task

    holder, network = torch_network(weights("before"))
    optimizer = getattr(torch.optim, rule)(network.parameters(), **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12) if "cosine" in flags else None
    for line in metrics():
        optimizer.zero_grad()
        outputs = network(standardised(x))
        if task == "regression":
            loss = torch.nn.functional.mse_loss(outputs, standardised(y))
        else:
            loss = torch.nn.functional.cross_entropy(outputs, torch.tensor(y))
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        if "clip" in flags:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 0.3)
        optimizer.step()
        if schedule:
            schedule.step()
    for name, tensor in holder.state_dict().items():
        np.testing.assert_allclose(weights()[name], tensor, atol=2e-5)


def test_a_plateau_schedule_follows_the_validation_loss_as_pytorchs_does():
    train(
        "--schedule",
        "plateau",
        "--plateau-patience",
        1,
        "--plateau-factor",
        0.3,
        "--lr",
        0.01,
        "--hidden",
        32,
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1, eps=0)
    for line in metrics():
        assert line["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        if "validation_loss" in line:
            schedule.step(line["validation_loss"])
    assert metrics()[-1]["lr"] < 0.001


def test_a_non_finite_loss_names_its_step_and_keeps_a_checkpoint_that_resumes():
    x, y = datasets.load_diabetes(return_X_y=True)
    np.savez("diabetes.npz", x=x, y=y)
    done = ringfeed("train", "diabetes.npz", "--optimizer", "sgd", "--lr", 3, "--out", "run", status=1)
    step = int(re.search(r"the loss is not finite at step (\d+)", done.stderr)[1])
    assert int(checkpoints()[-1].stem.removeprefix("step-")) < step
    assert np.isfinite(load_file(checkpoints()[-1])["values"]).all()
    assert not Path("run/model.safetensors").exists()
    assert train("--resume", "--lr", 1e-4, "--clip-norm", 1)["status"] == "finished"


def test_a_recorded_configuration_repeats_the_run_from_anywhere():
    np.savez("iris.npz", *datasets.load_iris(return_X_y=True))
    train("iris.npz", "--hidden", 5, "--optimizer", "sgd", "--momentum", 0.5, "--nesterov", "--seed", 3)
    Path("elsewhere").mkdir()
    ringfeed("train", "--config", "../run/config.toml", "--out", "again", cwd="elsewhere")
    assert model_bytes("elsewhere/again") == model_bytes()

    Path("elsewhere/mine.toml").write_text(
        '\ufeffdata = "../iris.npz"\r\nhidden = [7]\r\nlr = 1\r\nepochs = 9\r\n'
    )
    assert train("--config", "elsewhere/mine.toml", "--epochs", 2, out="mixed")["epochs"] == 2
    assert metadata("mixed")["widths"] == [4, 7, 3]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("epochs = 1\n\nlearning_rate = 0.1\n", ["bad.toml", "line 3", "unknown field `learning_rate`"]),
        ('lr = "fast"\n', ["bad.toml", "line 1", "expected f64"]),
        ("version = 2\nnovelty = 1\n", ["bad.toml", "needs a newer ringfeed"]),
    ],
)
def test_a_bad_configuration_is_an_error_with_its_line(text, words):
    Path("bad.toml").write_text(text)
    message = refusal("train", "--config", "bad.toml")
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--lr 0", "learning rate"),
        ("--lr nan", "learning rate"),
        ("--batch-size 0", "batch size"),
        ("--hidden 8,0", "not 0"),
        ("--hidden 8;4", "256,128"),
        ("--momentum 0.9", "only SGD"),
        ("--optimizer sgd --nesterov", "--momentum"),
        ("--test-fraction 1", "--test-fraction"),
        ("--schedule plateau --validation-fraction 0", "validation data"),
        ("--checkpoint-every -1", "--checkpoint-every"),
        ("--workers 100000", "4096 workers"),
        ("--threads 0", "threads"),
        ("--log-every 0", "metrics"),
        ("--resume", "no run"),
        ("--resume --out typo --epochs 3", "no run to resume"),
    ],
)
def test_bad_flags_are_refused_and_leave_no_run(flags, words):
    assert words in refusal("train", *flags.split())
    assert not list(Path().glob("*/*"))


def test_a_model_larger_than_memory_is_refused_before_it_is_allocated():
    assert (
        "not enough memory for the model" in ringfeed("train", "--hidden", "9000000,9000000", status=1).stderr
    )


def test_an_existing_run_is_replaced_only_when_asked():
    train("--epochs", 2)
    before = model_bytes()
    Path("run/logs/notes.txt").write_text("mine")
    assert "a run is already here" in refusal("train", "--out", "run")
    assert model_bytes() == before
    assert train("--epochs", 1, "--overwrite")["steps"] == metrics()[-1]["step"] == 23
    assert Path("run/logs/notes.txt").read_text() == "mine"
    assert len(checkpoints()) == 2


def test_bench_measures_every_method_and_recommends_one_of_its_settings():
    flags = ["bench", "--seconds", 0.02, "--workers", "1,3", "--batch-size", "16,64"]
    report = json.loads(ringfeed(*flags, "--json").stdout)
    methods = [("ringfeed", 1), ("ringfeed", 3), ("in-process", 0), ("pipe", 1), ("memcpy", 0)]
    results = {(row["method"], row["workers"], row["batch_size"]): row for row in report["results"]}
    assert list(results) == [(*method, size) for size in (16, 64) for method in methods]
    for row in results.values():
        assert row["gb_per_second"] * 1e9 == pytest.approx(row["samples_per_second"] * (64 * 4 + 8))
        assert 0 < row["wait_p50_us"] <= row["wait_p90_us"] <= row["wait_p99_us"]
    chosen = results["ringfeed", report["recommended"]["workers"], report["recommended"]["batch_size"]]
    assert report["samples_per_second"] == chosen["samples_per_second"]
    assert "recommended: --workers" in ringfeed(*flags).stdout

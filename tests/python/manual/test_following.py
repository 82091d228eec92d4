"""Follows the tutorial and the how-to pages as a reader would, with the code that they show."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.command import COMMAND
from helpers.manual import DOCS, blocks
from helpers.paths import ROOT, SCRIPTS
from helpers.pictures import encoded, photo_folder, photograph, write_shard
from helpers.texts import conversations, documents, pretrained, write_lines


@pytest.fixture(scope="module")
def shell():
    """Runs a script in which `python` and `ringfeed` are this checkout's, and returns all that it printed."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, python = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen()
        forked_python = str(SCRIPTS / "forked_python.py")
        # On a busy machine, torch's threads would spend most of their time spinning.
        one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
        server = subprocess.Popen(
            [sys.executable, forked_python], stdin=listener, env=one_thread, process_group=0
        )
        listener.close()
        client = shlex.join([sys.executable, "-S", forked_python, address])
        python.write_text(f'#!/bin/sh\nexec {client} "$@"\n')
        python.chmod(0o755)
        Path(folder, "ringfeed").symlink_to(Path(COMMAND).resolve())
        environment = os.environ | {"PATH": folder + os.pathsep + os.environ["PATH"]}

        def run(script):
            with open("printed", "w") as file:
                done = subprocess.run(
                    ["bash", "-ec", script], env=environment, stdout=file, stderr=file, timeout=600
                )
            printed = Path("printed").read_text()
            assert done.returncode == 0, printed
            return printed

        yield run
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def saving(name, code):
    return f"cat > {name} <<'END'\n{code}END\n"


def script_of(page):
    """The shell script that does what `page` says.

    A Python block that starts with a file's name is saved as that file. The other Python blocks together are
    one program, which runs first.
    """
    program = script = ""
    for block in blocks(page):
        assert block.language in ("python", "sh", "text")
        if block.language == "sh" and not block.comment.startswith("Not run"):
            script += block.text
        elif block.language == "python" and (name := re.match(r"# (\w+\.py)\n", block.text)):
            script += saving(name[1], block.text)
        elif block.language == "python":
            program += block.text
    return f"{saving('page.py', program)}python page.py\n{script}" if program else script


def assert_prints_what_it_shows(page, printed):
    for block in blocks(page):
        if block.language == "text":
            # Other lines, such as warnings, may come in between.
            pattern = "(?:.*\n)*".join(map(re.escape, block.text.splitlines(keepends=True)))
            if block.comment == "The numbers vary.":
                pattern = re.sub(r"\d+", r"\\d+", pattern)
            assert re.search(pattern, printed), f"{page.name} shows\n{block.text}but printed\n{printed}"


def write_the_files_that_the_pages_name():
    photo_folder("pets", count=3)
    photo = encoded(photograph())
    for shard in range(2):
        write_shard(f"train-00{shard}.tar", [(f"{shard}.jpg", photo), (f"{shard}.cls", b"1")])
    Path("food101").mkdir()
    table = pa.table({"image": [{"bytes": photo, "path": "0.jpg"}] * 2, "label": [0, 1]})
    pq.write_table(table, "food101/train-00000-of-00001.parquet")
    np.arange(5000, dtype=np.uint16).tofile("train.bin")
    pretrained().save_pretrained("tokenizer")
    write_lines("web/0.jsonl.zst", documents(20))
    write_lines("chats.jsonl", conversations(8), "messages")
    Path("records.txt").write_text("".join(f"record {number}\n" for number in range(30)))
    rows = [f"{number % 7},{number % 2 + 0.5},{['rose', 'iris'][number % 2]}\n" for number in range(20)]
    Path("flowers.csv").write_text("length,width,species\n" + "".join(rows))


def test_the_tutorial_ends_with_the_same_weights_after_its_kills(shell):
    Path("src").symlink_to(ROOT / "src")
    printed = shell(script_of(DOCS / "tutorial.md"))
    assert "SIGKILL" in printed
    assert_prints_what_it_shows(DOCS / "tutorial.md", printed)


def test_the_how_to_pages_work(shell):
    write_the_files_that_the_pages_name()
    pages = sorted((DOCS / "how-to").glob("*.md"))
    assert pages
    for page in pages:
        assert_prints_what_it_shows(page, shell(script_of(page)))


def test_the_demo_learns_the_same_under_both_loaders(shell):
    printed = shell(f"python '{ROOT}/examples/digits_torch.py' --epochs 1 --rounds 1")
    rows = re.findall(r"^(PyTorch|ringfeed) +(\d) +[\d.]+ +([\d.]+)$", printed, re.MULTILINE)
    accuracies = {(loader, workers): float(accuracy) for loader, workers, accuracy in rows}
    for workers in "0", "2":
        assert accuracies["ringfeed", workers] == accuracies["PyTorch", workers] > 0.5

"""The bridge's example in Rust: its weights do not depend on what happens to the link or the parties."""

import contextlib
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers.command import COMMAND
from helpers.network import Proxy, address
from helpers.waiting import eventually

EXAMPLE = Path(COMMAND).parent / "examples" / "split_model"
SIDES, ITERATIONS = ["leader", "follower"], 1500


@contextlib.contextmanager
def starter():
    """Gives a function that starts a party, and kills the parties afterwards."""
    started = []

    def party(side, listen, peer, folder):
        command = [EXAMPLE, side, listen, peer, f"{folder}/{side}", str(ITERATIONS)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    try:
        yield party
    finally:
        for process in started:
            with process:
                process.kill()


@pytest.fixture
def party():
    with starter() as party:
        yield party


def weights(parties, folder):
    assert [process.wait(timeout=300) for process in parties] == [0, 0]
    return [Path(folder, side, f"{ITERATIONS}.json").read_bytes() for side in SIDES]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    here, there, folder = address(), address(), tmp_path_factory.mktemp("calm")
    with starter() as party:
        return weights([party("leader", here, there, folder), party("follower", there, here, folder)], folder)


def test_two_parties_equal_one_process_and_beat_either_half():
    output = subprocess.run([EXAMPLE], capture_output=True, text=True, check=True, timeout=300).stdout
    together, *halves = map(float, re.findall(r"0\.\d+", output))
    assert "weights equal those of one process" in output and together > max(halves) + 0.03


def test_two_hundred_cut_connections_change_no_byte(party, undisturbed):
    here, there = address(), address()
    with Proxy(here, 80_000) as to_leader, Proxy(there, 80_000) as to_follower:
        parties = [
            party("leader", here, to_follower.address, "cut"),
            party("follower", there, to_leader.address, "cut"),
        ]
        assert weights(parties, "cut") == undisturbed
    assert to_leader.cuts + to_follower.cuts >= 200


@pytest.mark.parametrize("victim", [0, 1], ids=SIDES)
def test_a_killed_party_and_killed_links_change_no_byte(party, undisturbed, victim):
    ends = [address(), address()]
    parties = [party("leader", *ends, "run"), party("follower", *ends[::-1], "run")]
    eventually(lambda: all(Path("run", side, "250.json").exists() for side in SIDES))
    parties[victim].send_signal(signal.SIGSTOP)
    for _ in range(3):
        children = psutil.Process(parties[1 - victim].pid).children
        (link := eventually(lambda children=children: children(recursive=True)[1:])[0]).kill()
        link.wait()
    parties[victim].kill()
    parties[victim].wait()
    parties[victim] = party(SIDES[victim], ends[victim], ends[1 - victim], "run")
    assert weights(parties, "run") == undisturbed
    firsts = [re.findall(r"iteration (\d+)", process.stdout.read())[-1] for process in parties]
    assert firsts[0] == firsts[1] != "0"

"""The cache of tokens, among real processes and signals."""

import contextlib
import copy
import errno
import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ringfeed
from helpers.processes import ENVIRONMENT, run
from helpers.texts import letters, pieces, samples, write_lines
from helpers.waiting import eventually

# It needs no torch, which would take most of these tests' time.
PROGRAM = """
import os, sys
sys.modules["torch"] = None
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import ringfeed
print(*(ids[0] for ids in ringfeed.Text("web.jsonl", "tokenizer.json")))
"""
EXPECTED = "1 2 3 4 5 6\n"


@pytest.fixture
def held():
    """Writes a file of six pieces, and holds the fourth as a slow rank would, until it is called."""
    Path("web.jsonl").write_text(
        "".join(f'{{"text": "{letter}"}}'.ljust((2 << 20) - 1) + "\n" for letter in "abcdef")
    )
    letters().save("tokenizer.json")
    ringfeed.Text("web.jsonl", "tokenizer.json")
    (fourth,) = Path(".cache").rglob("*-3.rust")
    for entry in fourth.parent.iterdir():
        entry.unlink()
    with open(f"{fourth}.draft", "w") as draft:
        fcntl.flock(draft, fcntl.LOCK_EX)
        draft.write("half a piece" * 100)
        yield draft.close


@contextlib.contextmanager
def rank(**streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, env=ENVIRONMENT, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def all_but_the_fourth():
    eventually(lambda: {"0", "1", "2", "4", "5"} <= {Path(name).stem.split("-")[1] for name in pieces()})
    return pieces()


def test_ranks_share_the_pieces_and_take_over_the_one_whose_holder_is_gone(held):
    with rank() as first, rank() as second:
        before = all_but_the_fourth()
        assert first.stderr.readline().startswith("ringfeed: tokenised") and first.poll() is None
        held()
        assert first.communicate()[0] == second.communicate()[0] == EXPECTED
    assert before.items() < pieces().items()
    assert not list(Path(".cache").rglob("*.draft"))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_loses_no_finished_piece(held, number):
    with rank() as process:
        before = all_but_the_fourth()
        process.send_signal(number)
        assert process.wait() == -number
        assert number == signal.SIGKILL or "KeyboardInterrupt" in process.stderr.read()
    held()
    assert samples(ringfeed.Text("web.jsonl", "tokenizer.json")) == [[n] for n in range(1, 7)]
    assert before.items() < pieces().items()


def test_a_terminal_gets_a_bar(held):
    screen, terminal = os.openpty()
    with rank(stderr=terminal) as process, open(screen, "rb", buffering=0) as shown:
        os.close(terminal)
        assert shown.read(100).startswith(b"\rringfeed: tokenising [")
        held()
        assert process.stdout.read() == EXPECTED
        assert b"100% of 13 MB" in shown.read(10_000)


def test_a_file_that_changes_while_it_is_tokenised_is_refused(held):
    with rank() as process:
        all_but_the_fourth()
        with open("web.jsonl", "r+b") as file:
            os.pwrite(file.fileno(), b"h", (6 << 20) + 10)
        held()
        assert "changed while it was tokenised" in process.communicate()[1]
    assert samples(ringfeed.Text("web.jsonl", "tokenizer.json")) == [[1], [2], [3], [8], [5], [6]]


def test_a_changed_file_tokenizer_or_column_is_never_served_stale():
    times = os.stat(write_lines("web.jsonl", ["a"]))
    for number, letter in enumerate("abcdefgh", 1):
        os.utime(write_lines("web.jsonl", [letter]), ns=(times.st_atime_ns, times.st_mtime_ns))
        assert samples(ringfeed.Text("web.jsonl", letters())) == [[number]]
    for first in (1, 11):
        letters(first).save("tokenizer.json")
        for tokenizer in ("tokenizer.json", letters(first)):
            assert samples(ringfeed.Text("web.jsonl", tokenizer)) == [[first + 7]]
    Path("two.jsonl").write_text('{"text": "a", "title": "b"}')
    assert [ringfeed.Text("two.jsonl", letters(), column=name)[0] for name in ("text", "title")] == [1, 2]


def test_only_a_new_file_is_tokenised():
    write_lines("web/1.jsonl", ["a" + " " * 200_000])
    ringfeed.Text("web", letters())
    before = pieces()
    write_lines("web/0.jsonl", ["b"])
    assert samples(ringfeed.Text("web/../web", letters())) == [[2], [1]]
    assert before.items() < pieces().items() and len(pieces()) == len(before) + 1


@pytest.mark.parametrize("pattern", ["*.rust", "*.index"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 30)], ids=["gone", "short"])
def test_a_damaged_cache_is_made_again(pattern, damage):
    ringfeed.Text(write_lines("web.jsonl", ["a b", "c"]), letters())
    damage(next(Path(".cache").rglob(pattern)))
    assert samples(ringfeed.Text("web.jsonl", letters())) == [[1, 2], [3]]


def test_a_cache_that_is_removed_under_a_run_is_no_bad_sample():
    for number in range(140):
        write_lines(f"web/{number}.jsonl", ["a" + " " * 140_000])
    text = ringfeed.Text("web", letters())
    descriptors = len(os.listdir("/proc/self/fd"))
    assert samples(text) == [[1]] * 140 and len(os.listdir("/proc/self/fd")) <= descriptors + 128
    shutil.rmtree(".cache")
    with pytest.raises(OSError, match="removed from the cache") as raised:
        list(ringfeed.DataLoader(text, on_error="skip"))
    assert raised.value.errno == errno.ESTALE


def test_the_cache_is_private_and_in_the_users_cache_folder(monkeypatch):
    monkeypatch.delenv("RINGFEED_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("xdg").absolute()))
    ringfeed.Text(write_lines("web.jsonl", ["a"]), letters())
    (own,) = Path("xdg/ringfeed").iterdir()
    assert all(path.stat().st_mode & 0o077 == 0 for path in [own, *own.rglob("*")])
    own.chmod(0o777)
    with pytest.raises(ValueError, match="other users can write to it"):
        ringfeed.Text("web.jsonl", letters())
    assert len(ringfeed.Text("web.jsonl", letters(), storage=ringfeed.Storage("other"))) == 1 and any(
        Path("other").iterdir()
    )


def test_no_thread_or_lock_is_left_even_by_the_users_own_tokenizer():
    program = """
        import os, ringfeed, tokenizers
        from helpers.texts import *
        from helpers.waiting import eventually
        own = letters()
        own.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("(?<=a)b"), "c")
        kind, threads = ringfeed.Text, len(os.listdir("/proc/self/task"))
        texts = [kind(write_lines("web.jsonl", ["a b"] * 999), tokenizer) for tokenizer in (letters(), own)]
        assert {Path(name).suffix for name in pieces()} == {".own", ".rust"}
        eventually(lambda: len(os.listdir("/proc/self/task")) == threads, 10)
        # Only the shared locks stay that keep the folders from being cleared.
        assert f"WRITE {os.getpid()} " not in Path("/proc/locks").read_text()
    """
    run([sys.executable, "-c", "import sys; sys.modules['torch'] = None" + textwrap.dedent(program)])


def test_a_copy_has_the_same_ids_or_is_refused():
    tokenizer = letters()
    text = ringfeed.Text(write_lines("web.jsonl", ["a b", "c"]), tokenizer)
    tokenizer.add_tokens(["new"])
    stored, before = pickle.dumps(text), pieces()
    assert samples(pickle.loads(stored)) == samples(copy.deepcopy(text)) == [[1, 2], [3]]
    assert pieces() == before and b"ringfeed._" not in stored
    shutil.rmtree(".cache")
    assert samples(pickle.loads(stored)) == [[1, 2], [3]]
    write_lines("web.jsonl", ["a", "b c"])
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(stored)

"""`ringfeed serve`, against `ringfeed predict`."""

import contextlib
import csv
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets

from helpers.command import refusal, ringfeed, train
from helpers.network import read_to_end
from helpers.pictures import npy, photo_folder
from helpers.processes import is_alive
from helpers.server import Server
from helpers.waiting import eventually

X = datasets.load_digits().data


def predicted(data):
    return list(csv.reader(ringfeed("predict", "run", data).stdout.splitlines()))[1:]


@pytest.fixture
def expected():
    train("--epochs", 1)
    np.save("x.npy", X)
    return predicted("x.npy")


def test_every_form_of_body_gives_predicts_answers(start, expected):
    server = Server(start, "--workers", 3, "--batch-size", 50)
    images = np.asfortranarray(X.reshape(-1, 8, 8))
    for body in [X.tolist(), {"inputs": images.tolist()}, npy(X), npy(images), npy(X.astype(">i2"))]:
        assert server.rows(body) == expected
    for body in [X[5].tolist(), images[5].tolist(), npy(images[5]), npy(X[5:6])]:
        assert server.rows(body) == [expected[5]]
    config = server.ask(path="/config")[1]
    assert (config["shape"], config["classes"], config["workers"]) == ([64], list("0123456789"), 3)


def test_a_regression_takes_named_columns_in_any_order_and_case(start):
    x, y = datasets.load_diabetes(return_X_y=True)
    np.savetxt(
        "data.csv", np.column_stack([x, y]), delimiter=",", header="a,b,c,d,e,f,g,h,i,j,target", comments=""
    )
    train("data.csv", "--epochs", 1)
    server, rows = (
        Server(start),
        [dict(zip("JIHGFEDCBA", row[::-1], strict=True), id="x") for row in x.tolist()],
    )
    assert server.ask(rows) == (200, {"predictions": [float(value) for (value,) in predicted("data.csv")]})
    assert "a row has no `b`" in server.ask({"a": 1})[1]["error"]


def test_an_image_model_takes_image_files_and_a_token_model_takes_tokens(start):
    train(photo_folder(), "--epochs", 1, "--transform", "random-resized-crop=8,normalize")
    server = Server(start)
    for *answer, file in predicted("photos"):
        assert server.rows(Path(file).read_bytes()) == [answer]
    assert "channels first" in server.ask(npy(np.zeros((2, 8, 8, 3))))[1]["error"]
    assert "damaged" in server.ask(Path(file).read_bytes()[:900])[1]["error"]

    (tokens := np.random.default_rng(0).integers(0, 9, 301, np.uint16)).tofile("text.bin")
    train("text.bin", "--window", 3, "--token-type", "u16", "--epochs", 1, "--overwrite")
    server = Server(start)
    assert server.rows(tokens[:-1].reshape(-1, 3).tolist()) == predicted("text.bin")
    assert server.ask([1, 2, 9])[0] == 400


def test_bad_requests_get_their_status_and_their_cause(start, expected):
    server = Server(start, "--max-body", "100kB")
    for body, status, words in [
        ([[1, 2, 3]], 400, "the shape is [1, 3], and the model needs rows of 64"),
        (npy(np.zeros((2, 63))), 400, "[2, 63]"),
        ([[1] * 64, [1] * 63], 400, "63 entries"),
        ([[1] * 64, 1], 400, "equally deep"),
        ([[None] * 64], 400, "line 1 column"),
        ({"rows": []}, 400, "`inputs`"),
        ([], 400, "empty"),
        ("[" * 5000, 400, "recursion"),
        ("", 400, "neither"),
        ("7", 400, "one number"),
        (npy(np.full((2, 64), np.nan)), 400, "row 0"),
        ([[3e38] * 64], 400, "overflow"),
        (npy(X[:9])[:-1], 400, "cut short"),
        (bytes(5_000_000), 413, "100000 bytes"),
        (iter([b" " * 60_000] * 2), 413, "100000 bytes"),
        (None, 405, "POST /predict"),
    ]:
        found, answer = server.ask(body)
        assert found == status and words in answer["error"], answer
    assert server.ask(path="/other")[0] == 404
    assert server.rows(X[:2].tolist()) == expected[:2]
    assert "--port" in ringfeed("serve", "run", "--port", server.port, status=1).stderr


def test_each_client_gets_its_own_answers_while_workers_are_killed_and_suspended(start, expected):
    server = Server(start, "--workers", 3, "--batch-size", 16, "--deadline", 1)

    def client(seed):
        chance = np.random.default_rng(seed)
        while not Path("enough").exists():
            rows = chance.integers(len(X), size=chance.choice([1, 3, 17, 500]))
            assert server.rows(npy(X[rows])) == [expected[row] for row in rows]

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, seed) for seed in range(4)]
        try:
            for turn in range(40):
                os.kill(pid := server.workers(3)[turn % 3], signal.SIGKILL if turn % 20 else signal.SIGSTOP)
                answered = server.health()["requests"]
                eventually(lambda pid=pid, n=answered: not is_alive(pid) and server.health()["requests"] > n)
        finally:
            Path("enough").touch()
    assert [future.result() for future in clients] == [None] * 4


def test_small_requests_share_a_batch_a_full_queue_refuses_and_ctrl_c_finishes_the_rest(start, expected):
    server = Server(start, "--workers", 1, "--max-queue", 5, "--deadline", 600)
    os.kill(worker := server.workers(1)[0], signal.SIGSTOP)
    with ThreadPoolExecutor(5) as threads:
        answers = [threads.submit(server.rows, X[row].tolist()) for row in range(5)]
        eventually(lambda: server.health()["queued"] == 5)
        assert server.ask(X[0].tolist()) == (503, {"error": "the queue is full; try again shortly"})
        os.kill(worker, signal.SIGCONT)
        assert [answer.result()[0] for answer in answers] == expected[:5]
        assert server.health()["batches"] < 5

        os.kill(worker, signal.SIGSTOP)
        large = threads.submit(server.rows, npy(X))
        eventually(lambda: server.health()["queued"] == 1)
        os.killpg(server.run.owner.pid, signal.SIGINT)
        eventually(lambda: not server.is_listening())
        os.kill(worker, signal.SIGCONT)
        assert large.result() == expected
    server.run.finish(130)
    assert not is_alive(worker)


def test_a_small_request_overtakes_a_large_one(start, expected):
    server = Server(start, "--workers", 1, "--batch-size", 1)
    with ThreadPoolExecutor(1) as threads:
        before = server.health()["batches"]
        large = threads.submit(server.rows, npy(np.tile(X.astype(np.uint8), (20, 1))))
        eventually(lambda: server.health()["batches"] > before)
        assert server.rows(X[7].tolist()) == [expected[7]]
        assert server.health()["requests"] == 1 and large.result() == expected * 20


def post(body):
    return b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
STALLS = [b"", HEALTH[:20], HEALTH, post(b"[1, 2]")[:-1]]


def test_a_connection_is_dropped_wherever_its_client_stalls(start, expected):
    server = Server(start, "--workers", 1, "--idle-timeout", 0.5)
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(server.connect(sent)) for sent in STALLS]
        assert [b"200 OK" in read_to_end(link) for link in links] == [False, False, True, False]
    assert server.health()["queued"] == 0

    # One never ends its headers, and the other never reads its answers.
    for first, more in [(HEALTH[:-2] + b"X: ", b"x"), (b"", b"GET /config HTTP/1.1\r\n\r\n" * 1000)]:
        with server.connect(first) as link, pytest.raises(ConnectionError):
            for _ in range(1000):
                link.sendall(more)
                time.sleep(0.02)
    assert "--idle-timeout" in refusal("serve", "run", "--idle-timeout", 0)


def test_a_client_that_waits_for_its_answer_is_not_idle(start, expected):
    server = Server(start, "--workers", 1, "--idle-timeout", 1, "--deadline", 600)
    os.kill(worker := server.workers(1)[0], signal.SIGSTOP)
    with server.connect(post(npy(X[0]))) as waiting:
        eventually(lambda: server.health()["queued"] == 1)
        with server.connect(b"") as younger:
            assert read_to_end(younger) == b""
        os.kill(worker, signal.SIGCONT)
        assert json.loads(read_to_end(waiting).split(b"\r\n\r\n")[1])["predictions"] == expected[0][:1]


def test_idle_connections_make_room_when_descriptors_run_out(start, expected):
    server = Server(start, "--workers", 1, "--idle-timeout", 1000, prefix=["prlimit", "--nofile=100"])
    with contextlib.ExitStack() as stack:
        for sent in STALLS * 35:
            stack.enter_context(server.connect(sent))
        assert server.rows(npy(X[:300])) == expected[:300]

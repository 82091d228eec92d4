"""`ringfeed.Bridge`, with both parties in this process."""

import contextlib
import os
import resource
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers.loaders import assert_same
from helpers.network import Proxy, address, read_to_end
from helpers.paths import ROOT, SCRIPTS
from helpers.processes import live_processes, run, script, started
from helpers.waiting import eventually
from ringfeed import Bridge


def both(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


@pytest.fixture
def pair():
    made = []

    def pair(leader=(), follower=(), connect=True, **shared):
        here, there = address(), address()
        shared = {"app_id": "demo", "connect_timeout": 60} | shared
        made.append(Bridge(**{"role": "leader", "listen": here, "peer": there} | shared | dict(leader)))
        made.append(Bridge(**{"role": "follower", "listen": there, "peer": here} | shared | dict(follower)))
        assert not connect or both(made[-2].connect, made[-1].connect) == [0, 0]
        return made[-2:]

    yield pair
    for bridge in made:
        bridge.disconnect()


def links():
    return [process for process in live_processes() if process.name() == "rf:bridge"]


def exchange(bridge, tensors):
    bridge.start()
    for name, tensor in tensors.items():
        bridge.send(name, tensor)
    received = {name: bridge.receive(name) for name in reversed(tensors)}
    bridge.commit()
    return dict(reversed(received.items()))


@pytest.mark.parametrize("compress", [False, True])
def test_tensors_of_any_type_and_size_cross_even_when_both_queues_are_too_small(pair, compress):
    leader, follower = pair(compress=compress, queue_bytes=100_000)
    noise = np.random.default_rng(0).random((700, 300))
    tensors = {code: (noise[:3] * 99).astype(code) for code in "bBhHiIlLefd"}
    tensors |= {"large": noise, "turned": noise.T, "empty": np.empty((0, 2)), "名": np.array(3)}
    for received in both(lambda: exchange(leader, tensors), lambda: exchange(follower, tensors)):
        assert_same(received, tensors)
    half = torch.randn(5, requires_grad=True).bfloat16()
    for received in both(lambda: exchange(leader, {"x": half}), lambda: exchange(follower, {"x": half})):
        assert_same(received["x"], half.detach().float().numpy())
    assert (
        both(leader.terminate, follower.terminate)
        == [None, None]
        == both(leader.terminate, follower.terminate)
    )
    assert not live_processes()


def test_early_data_is_kept_and_what_the_peer_never_sent_is_named(pair):
    leader, follower = pair()
    for iteration in range(3):
        assert leader.start() == iteration
        leader.send("x", iteration)
        with pytest.raises(ValueError, match="has been sent"):
            leader.send("x", 0)
        leader.commit()

    def follow():
        for iteration in range(3):
            follower.start()
            with pytest.raises(LookupError, match=f"committed without sending `y` in iteration {iteration}"):
                follower.receive("y")
            assert follower.receive("x") == iteration
            follower.commit()
        with pytest.raises(ValueError, match="`start` first"):
            follower.receive("x")
        follower.start()
        with follower, pytest.raises(LookupError, match="terminated without sending `x` in iteration 3"):
            follower.receive("x")

    assert both(leader.terminate, follow) == [None, None]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"app_id": "x"}, "application id"),
        ({"rank": 1}, "rank is"),
        ({"secret": "x"}, "secret"),
        ({"role": "leader"}, "role"),
    ],
)
def test_the_wrong_party_is_refused_with_the_cause(pair, odd, words):
    errors = both(*(bridge.connect for bridge in pair(follower=odd, connect=False, connect_timeout=10)))
    assert ConnectionRefusedError in map(type, errors) and all(words in str(error) for error in errors)


def test_blocks_are_judged_and_hints_arrive_in_order(pair):
    hints = []
    leader, follower = pair(
        follower={"on_block": str.islower, "on_prefetch": lambda *hint: hints.append(hint)}
    )

    def lead():
        with leader:
            leader.prefetch(7, np.array([-1, 2**40]))
            return [leader.announce(block) for block in ("first", "SECOND", "third")]

    def follow():
        with follower:
            return list(iter(follower.next_block, None))

    with pytest.raises(ValueError, match="only the leader"):
        follower.announce("x")
    assert both(lead, follow) == [[True, False, True], ["first", "third"]] and hints == [(7, [-1, 2**40])]


def test_a_handlers_exception_refuses_the_block_and_reaches_the_follower(pair):
    leader, follower = pair(follower={"on_block": float})
    verdict, error = both(lambda: leader.announce("x"), follower.next_block)
    assert verdict is False and type(error) is ValueError


def test_a_slow_iteration_is_closed_and_a_long_wait_warns(pair):
    leader, follower = pair(leader={"iteration_timeout": 11})
    leader.start(), follower.start()
    with pytest.warns(RuntimeWarning, match="still waiting for `y` of iteration 0 after 10s"):
        slow, missing = both(lambda: leader.receive("x"), lambda: follower.receive("y"))
    assert type(slow) is TimeoutError and "iteration 0 passed its limit" in str(slow)
    assert type(missing) is LookupError and leader.start() == 1


def test_the_queue_and_what_a_peer_can_make_us_hold_are_bounded(pair):
    leader, follower = pair(leader={"iteration_timeout": 2}, follower={"max_bytes": 5000})
    leader.start(), follower.start()
    with pytest.raises(ValueError, match="limit of 5000"):
        leader.send("large", np.zeros(5001, np.uint8))
    with pytest.raises(TimeoutError, match="room in the send queue"):
        for sent in range(9999):
            leader.send(str(sent), 0)
    assert 1023 <= sent <= 2048
    with pytest.raises(MemoryError, match="max_bytes"):
        follower.receive("99")
    assert [follower.receive(str(name)) for name in range(sent)] == [0] * sent


def test_an_array_that_is_resized_while_send_waits_is_refused_and_not_read(pair):
    leader, follower = pair(queue_bytes=1)
    leader.start(), follower.start()
    suspended, array, ticks = links(), np.ones(40 << 20, np.uint8), []
    for link in suspended:
        link.suspend()
    leader.send("first", 1)

    def shrink(_number, frame):
        # Only the wait for room lasts for two ticks.
        ticks.append(frame.f_code.co_name)
        if ticks.count("send") == 2 and array.size > 3:
            array.resize(3, refcheck=False)
            for link in suspended:
                link.resume()

    def tick():
        while array.size > 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.05)

    before, ticker = signal.signal(signal.SIGUSR1, shrink), threading.Thread(target=tick, daemon=True)
    ticker.start()
    with pytest.raises(ValueError, match="resized while the call waited"):
        leader.send("x", array)
    ticker.join()
    signal.signal(signal.SIGUSR1, before)
    leader.send("x", array)
    assert follower.receive("x").tolist() == [1, 1, 1]


def test_a_dead_peer_is_found_and_a_restarted_one_resumes_from_the_last_shared_checkpoint(pair):
    leader, follower = pair(peer_timeout=2)
    time.sleep(3)
    leader.start(), follower.start()
    follower.send("last", 1)
    assert leader.receive("last") == 1
    follower.disconnect()
    with pytest.raises(ConnectionAbortedError, match="no sign of life"):
        leader.receive("x")

    leader, follower = pair()

    def survive():
        with pytest.raises(ConnectionResetError):
            leader.start(), leader.receive("x")
        return leader.connect([10, 20, 30]), exchange(leader, {"x": 1})

    def restart():
        return follower.connect([0, 20, 25]), exchange(follower, {"x": 2})

    assert both(survive, restart) == [(20, {"x": 2}), (20, {"x": 1})] and leader.start() == 21


@pytest.mark.filterwarnings("ignore:ringfeed. bridge")
def test_large_tensors_survive_cut_connections_and_killed_and_suspended_links(pair):
    there, is_over = address(), threading.Event()
    with Proxy(there, 3_000_000) as proxy:
        leader, follower = pair(leader={"peer": proxy.address}, follower={"listen": there})

        def harass():
            for turn in range(21):
                time.sleep(0.05)
                link = eventually(lambda: len(found := links()) == 2 and found)[turn % 2]
                link.send_signal(signal.SIGKILL if turn else signal.SIGSTOP)
                link.wait()
            # On a busy machine, every connection so far may have died before it was due to be cut.
            try:
                eventually(lambda: proxy.cuts)
            finally:
                is_over.set()

        def talk(bridge):
            for number in range(10**9):
                tensors = {"x": np.arange(100_000) + number, "over": is_over.is_set()}
                received = exchange(bridge, tensors | {"over": int(tensors["over"])})
                assert np.array_equal(received["x"], tensors["x"])
                if received["over"] or tensors["over"]:
                    return bridge.terminate()

        assert both(harass, lambda: talk(leader), lambda: talk(follower)) == [None] * 3


def test_beyond_loopback_it_needs_tls_and_a_stranger_is_kept_out(pair):
    with pytest.raises(ValueError, match="beyond loopback"):
        Bridge("leader", "0.0.0.0:7001", "127.0.0.1:7002", "demo")
    Bridge("leader", "0.0.0.0:7001", "127.0.0.1:7002", "demo", insecure=True)

    def issue(name, authority=None):
        command = (
            f"openssl req -x509 -newkey ed25519 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        )
        signed = f"-CA {authority}.pem -CAkey {authority}.key -addext subjectAltName=IP:127.0.0.1"
        run(f"{command} {f'{signed} -addext basicConstraints=CA:FALSE' if authority else ''}".split())
        return {"tls": (f"{name}.pem", f"{name}.key", "ours.pem")}

    issue("ours"), issue("theirs")
    leader, follower = pair(issue("a", "ours"), issue("b", "ours"))
    assert both(lambda: exchange(leader, {"x": 1}), lambda: exchange(follower, {"x": 2})) == [
        {"x": 2},
        {"x": 1},
    ]
    for stranger in [issue("c", "theirs"), {}]:
        errors = both(
            *(bridge.connect for bridge in pair(issue("a", "ours"), stranger, False, connect_timeout=2))
        )
        assert [type(error) for error in errors] == [TimeoutError] * 2
        assert not stranger or "certificate" in str(errors[0])


@pytest.mark.parametrize("limit_falls", ["before they connect", "after they connect"])
def test_when_descriptors_run_out_strangers_are_dropped_and_the_peer_is_not(pair, limit_falls):
    here, there = address(), address()
    leader, follower = pair({"listen": here, "peer": there}, {"listen": there, "peer": here})
    host, port = here.split(":")
    limits = {link: link.num_fds() + 30 for link in links()}

    def lower_limits():
        for link, limit in limits.items():
            link.rlimit(resource.RLIMIT_NOFILE, (limit, limit))

    def spare():
        return min(limit - link.num_fds() for link, limit in limits.items())

    with contextlib.ExitStack() as stack:
        if limit_falls == "before they connect":
            lower_limits()
        idle = [stack.enter_context(socket.create_connection((host, int(port)), 20)) for _ in range(80)]
        if limit_falls == "after they connect":
            eventually(lambda: spare() <= 30 - len(idle))
            lower_limits()
            # After 30 s the strangers are dropped whatever the limit.
            eventually(lambda: spare() >= 4, limit=20)
        read_to_end(idle[0])
        # One descriptor that is free by chance would let the exchange through, so look for the reserve.
        assert spare() >= 4
        assert both(lambda: exchange(leader, {"x": 1}), lambda: exchange(follower, {"x": 2})) == [
            {"x": 2},
            {"x": 1},
        ]


def test_connecting_can_be_interrupted_and_starts_no_thread_in_the_trainer():
    source = f"""
        threads = len(os.listdir("/proc/self/task"))
        try:
            ringfeed.Bridge("leader", "{address()}", "{address()}", "demo").connect()
        except KeyboardInterrupt:
            print(len(os.listdir("/proc/self/task")) <= threads, live_processes())
    """
    with started(source, with_torch=False) as process:
        eventually(lambda: len(live_processes(process.pid)) == 2)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "True []\n"


def test_the_pytorch_example_learns():
    ports = [address().split(":")[1] for _ in range(2)]
    # Each party's optimiser would import the compiler by itself.
    source = f"""
        import runpy, torch._dynamo
        runpy.run_path("{ROOT}/examples/split_model_torch.py", run_name="__main__")
    """
    assert float(run([*script(source), *ports]).stdout.split()[-1]) > 0.88


def test_a_party_made_with_grpcio_can_talk_and_its_malformed_messages_harm_nothing(pair):
    here, there = address(), address()
    leader, _ = pair(leader={"listen": here, "peer": there}, connect=False)

    def lead():
        with leader:
            leader.connect(), leader.start()
            leader.send("y", leader.receive("x").sum(dtype=float))
            leader.commit()

    command = [sys.executable, SCRIPTS / "grpc_follower.py", there, here]
    assert both(
        lead, lambda: run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "proto")}).returncode
    ) == [None, 0]

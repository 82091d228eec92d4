"""The bridge beside the same exchange written with grpcio, between two processes on loopback.

In each iteration the follower sends a tensor, and the leader answers with one of the same size.
"""

import contextlib
import multiprocessing
import queue
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
import numpy as np
from common import TARGET, medians

import ringfeed

ROUNDS, SECONDS = 7, 1.0
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]

Exchange = Callable[[Any], Any]


def lead_with_ringfeed(listen: str, peer: str) -> None:
    with ringfeed.Bridge("leader", listen, peer, "bench") as bridge, contextlib.suppress(LookupError):
        bridge.connect()
        while True:
            bridge.start()
            bridge.send("gradients", bridge.receive("activations"))
            bridge.commit()


@contextlib.contextmanager
def follow_with_ringfeed(listen: str, peer: str) -> Iterator[Exchange]:
    def exchange(array: Any) -> Any:
        bridge.start()
        bridge.send("activations", array)
        answer = bridge.receive("gradients")
        bridge.commit()
        return answer

    with ringfeed.Bridge("follower", listen, peer, "bench") as bridge:
        bridge.connect()
        yield exchange


def tensor_part() -> Any:
    sys.path.append(str(TARGET.parent / "proto"))
    return grpc.protos("bridge.proto").TensorPart


def packed(kind: Any, array: Any) -> Any:
    return kind(name="tensor", dtype="F32", shape=array.shape, data=array.tobytes())


def unpacked(part: Any) -> Any:
    return np.frombuffer(part.data, np.float32).reshape(part.shape)


def lead_with_grpcio(listen: str, _: str) -> None:
    """One open stream, whole tensors, and no numbering, commits or acknowledgements: the least it can do."""
    kind, server = tensor_part(), grpc.server(ThreadPoolExecutor(1), options=OPTIONS)
    answer = grpc.stream_stream_rpc_method_handler(
        lambda parts, _: (packed(kind, unpacked(part)) for part in parts),
        kind.FromString,
        kind.SerializeToString,
    )
    server.add_registered_method_handlers("Peer", {"Exchange": answer})
    server.add_insecure_port(listen)
    server.start()
    server.wait_for_termination()


@contextlib.contextmanager
def follow_with_grpcio(_: str, peer: str) -> Iterator[Exchange]:
    def exchange(array: Any) -> Any:
        parts.put(packed(kind, array))
        return unpacked(next(answers))

    kind, parts = tensor_part(), queue.SimpleQueue[Any]()
    with grpc.insecure_channel(peer, OPTIONS) as channel:
        call = channel.stream_stream("/Peer/Exchange", kind.SerializeToString, kind.FromString)
        answers = call(iter(parts.get, None), wait_for_ready=True)
        yield exchange
        parts.put(None)


def iterations_per_second(exchange: Exchange, array: Any) -> float:
    assert np.array_equal(exchange(array), array)
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        exchange(array)
        count += 1
    return count / elapsed


def main() -> None:
    with contextlib.ExitStack() as stack:
        exchanges = {}
        for lead, follow in [
            (lead_with_ringfeed, follow_with_ringfeed),
            (lead_with_grpcio, follow_with_grpcio),
        ]:
            with (
                socket.create_server(("127.0.0.1", 0)) as one,
                socket.create_server(("127.0.0.1", 0)) as other,
            ):
                here, there = (f"127.0.0.1:{listener.getsockname()[1]}" for listener in (one, other))
            multiprocessing.get_context("spawn").Process(target=lead, args=(here, there), daemon=True).start()
            exchanges[lead.__name__] = stack.enter_context(follow(there, here))
        print("| Tensor | grpcio | ringfeed | Ratio |\n|---|---|---|---|")
        for name, size in [("64 kB", 64_000), ("8 MB", 8_000_000)]:
            array = np.random.default_rng(0).random(size // 4, np.float32)
            own, peer = medians(
                {key: partial(iterations_per_second, call, array) for key, call in exchanges.items()}, ROUNDS
            ).values()
            print(f"| {name} | {peer:,.0f} | {own:,.0f} | {own / peer:.1f}× |")


if __name__ == "__main__":
    main()

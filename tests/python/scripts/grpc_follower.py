"""A follower made with grpcio from the .proto, which misbehaves before it does its part."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

proto, services = grpc.protos_and_services("bridge.proto")
arrived = queue.Queue()


class Follower(services.BridgeServicer):
    def Deliver(self, frames, context):
        assert next(frames).hello.app_id == "demo"
        yield proto.Receipt(received=0, run_id="mine")
        for frame in frames:
            arrived.put(frame.message)
            yield proto.Receipt(received=frame.message.sequence, run_id="mine")


listen, peer = sys.argv[1:]
server = grpc.server(ThreadPoolExecutor(4))
services.add_BridgeServicer_to_server(Follower(), server)
server.add_insecure_port(listen)
server.start()
channel = grpc.insecure_channel(peer, [("grpc.enable_http_proxy", 0)], grpc.Compression.Gzip)
deliver = channel.stream_stream("/ringfeed.bridge.v1.Bridge/Deliver", None, proto.Receipt.FromString)
HELLO = proto.Frame(hello=proto.Hello(app_id="demo", role=proto.FOLLOWER, run_id="mine")).SerializeToString()


def message(sequence, **body):
    return proto.Frame(message=proto.Message(sequence=sequence, **body)).SerializeToString()


def part(sequence, **changes):
    fields = {"name": "x", "dtype": proto.F32, "shape": [2], "data": np.float32(1.5).tobytes()}
    return message(sequence, part=proto.TensorPart(**fields | changes))


def refusal(*frames):
    try:
        list(deliver(iter(frames), wait_for_ready=True))
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
        return error.details()
    raise AssertionError(frames)


assert "must be a hello" in refusal(part(1))
for frames, words in [
    ([b"\xff\xff\xff"], "cannot be read"),
    ([b""], "empty"),
    ([HELLO], "one hello"),
    ([message(1)], "no body"),
    ([part(2)], "message 1 is due"),
    ([part(1, dtype=99)], "dtype"),
    ([part(1, name="")], "name"),
    ([part(1, shape=[2**63, 2**63])], "impossible"),
    ([part(1, shape=[2**40])], "limit"),
    ([part(1, data=bytes(9))], "does not fit"),
    ([part(1, data=bytes(50_000_000))], "cannot be read"),
    ([part(1, offset=4)], "not the part"),
    ([part(1, iteration=1)], "iteration 1, not 0"),
    ([message(1, block=proto.Block(id="x"))], "only the leader"),
    ([part(1), part(2, offset=4, name="y")], "not the part"),
    ([message(2, commit=proto.Commit())], "lacks parts"),
]:
    assert words in (found := refusal(HELLO, *frames)), found

ending = [part(1), part(2, offset=4), part(2, offset=4), message(3, commit={}), message(4, terminate={})]
assert list(deliver(iter([HELLO, *ending])))[-1].received == 4
answer, commit, terminate = (arrived.get(timeout=60) for _ in range(3))
assert (answer.part.name, answer.part.dtype, np.frombuffer(answer.part.data).tolist()) == (
    "y",
    proto.F64,
    [3.0],
)
assert commit.HasField("commit") and terminate.HasField("terminate")
server.stop(5).wait()

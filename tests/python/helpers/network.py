"""Ports on loopback, and a proxy that breaks connections."""

import contextlib
import random
import socket
import threading

_HELD = []


def address():
    """A free one, which no other process that asks for any port is given."""
    _HELD.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


class Proxy:
    """Passes connections on to `target`, and cuts each after a random number of bytes."""

    def __init__(self, target, most_bytes=None):
        self.target, self.most_bytes = ("127.0.0.1", int(target.split(":")[1])), most_bytes
        self.listener, self.chance = socket.create_server(("127.0.0.1", 0)), random.Random(0)
        self.address, self.cuts, self.bytes = f"127.0.0.1:{self.listener.getsockname()[1]}", 0, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.socket()
                if far.connect_ex(self.target):
                    near.close()
                    continue
                budget = [self.chance.randrange(self.most_bytes) if self.most_bytes else 2**60]
                for ends in [(near, far), (far, near)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=(*ends, budget), daemon=True).start()

    def _relay(self, source, sink, budget):
        with contextlib.suppress(OSError):
            while budget[0] >= 0 and (data := source.recv(1 << 16)):
                sink.sendall(data[: max(0, budget[0])])
                self.cuts += 0 <= budget[0] < len(data)
                budget[0] -= len(data)
                self.bytes += len(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


def read_to_end(link):
    """All that comes until the other side closes the connection."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := link.recv(1 << 16):
            received += part
    return received

"""`Bridge`: a gRPC link between two parties that train a split model."""

import operator
import os
import sys
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, Literal, Self, SupportsIndex

import numpy as np

from . import _native
from ._common.public import public
from ._common.warning import warn

_Path = str | os.PathLike[str]


@public
class Bridge:
    """One party's end of a link over gRPC, for training a split model.

    Each message takes effect once and in order, whatever breaks. Leaving a `with` block terminates or, after
    an exception, disconnects.

    Args:
        role: "leader" or "follower".
        listen: This party's address, as "host:port".
        peer: The other party's address.
        app_id, rank, secret: Both parties must give the same.
        tls: The PEM files of this party's certificate, its key, and the authority that signed the peer's.
        peer_name: The name in the peer's certificate. The default is the peer's host.
        insecure: Whether to allow addresses beyond loopback without `tls`.
        compress: Whether to compress what this party sends. That pays only on a slow network.
        connect_timeout: The seconds that `connect` waits for the peer.
        peer_timeout: The seconds of silence after which the peer counts as dead.
        iteration_timeout: The seconds that an iteration may stay open.
        queue_bytes: The size of each direction's queue.
        max_bytes: The limit on a tensor from the peer, and on all that has come early.
        on_block: The follower's handler of `announce`. It gets the block, and returns whether it accepts it.
        on_prefetch: The follower's handler of `prefetch`. Both handlers run inside the follower's own calls.

    Example:
        Each party is usually a program of its own. Here they are two threads.

        >>> from concurrent.futures import ThreadPoolExecutor
        >>> def party(role, listen, peer):
        ...     with ringfeed.Bridge(role, listen, peer, app_id="demo") as bridge:
        ...         bridge.connect()
        ...         bridge.start()
        ...         bridge.send("letters", [len(role)])
        ...         received = bridge.receive("letters")
        ...         bridge.commit()
        ...     return received
        >>> addresses = ["127.0.0.1:7001", "127.0.0.1:7002"]
        >>> with ThreadPoolExecutor(2) as threads:
        ...     list(threads.map(party, ["leader", "follower"], addresses, addresses[::-1]))
        [array([8]), array([6])]
    """

    def __init__(
        self,
        role: Literal["leader", "follower"],
        listen: str,
        peer: str,
        app_id: str,
        *,
        rank: int = 0,
        secret: str = "",
        tls: tuple[_Path, _Path, _Path] | None = None,
        peer_name: str | None = None,
        insecure: bool = False,
        compress: bool = False,
        connect_timeout: float = 300,
        peer_timeout: float = 60,
        iteration_timeout: float | None = None,
        queue_bytes: int = 64 << 20,
        max_bytes: int = 1 << 30,
        on_block: Callable[[str], bool] | None = None,
        on_prefetch: Callable[[int, list[int]], object] | None = None,
    ) -> None:
        if role.lower() not in ("leader", "follower"):
            raise ValueError(f'role must be "leader" or "follower", not {role!r}')
        options = SimpleNamespace(
            is_leader=role.lower() == "leader",
            listen=listen,
            peer=peer,
            app_id=app_id,
            rank=rank,
            secret=secret,
            tls=tls and tuple(tls),
            peer_name=peer_name,
            insecure=insecure,
            compress=compress,
            connect_timeout=connect_timeout,
            peer_timeout=peer_timeout,
            iteration_timeout=iteration_timeout,
            queue_bytes=queue_bytes,
            max_bytes=max_bytes,
            on_block=on_block or (lambda _: True),
            on_prefetch=on_prefetch or (lambda *_: None),
        )
        self._bridge = _native.Bridge(options, warn)

    def connect(self, checkpoints: Iterable[SupportsIndex] = ()) -> int:
        """Begins a new run, and waits for the peer.

        Call it again after `ConnectionResetError`, which says that the peer has restarted, or
        `ConnectionAbortedError`, which says that the peer is dead.

        Args:
            checkpoints: This party's checkpoints, each as its number of finished iterations.

        Returns:
            The last checkpoint that both parties have, or 0.
        """
        return self._bridge.connect(list(map(operator.index, checkpoints)))

    def start(self) -> int:
        """Opens the next iteration, and returns its number."""
        return self._bridge.start()

    def send(self, name: str, tensor: Any) -> None:
        """Queues a copy of an array or a torch `tensor` under `name`. Waits only while the queue is full."""
        is_bfloat16 = False
        if type(tensor) is not np.ndarray:
            if (torch := sys.modules.get("torch")) and isinstance(tensor, torch.Tensor):
                is_bfloat16 = tensor.dtype == torch.bfloat16
                tensor = (tensor.detach().view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
            tensor = np.asarray(tensor)
        if not tensor.dtype.isnative:
            tensor = tensor.astype(tensor.dtype.newbyteorder("="))
        self._bridge.send(name, tensor, is_bfloat16)

    def receive(self, name: str) -> Any:
        """Waits for the peer's tensor `name`, and returns it as a NumPy array. Bfloat16 becomes float32.

        Raises:
            LookupError: The peer has committed or terminated without sending it.
        """
        array, is_bfloat16 = self._bridge.receive(name)
        return np.asarray(array.astype(np.int32) << 16).view(np.float32) if is_bfloat16 else array

    def commit(self) -> None:
        """Closes the iteration, without waiting."""
        self._bridge.commit()

    def announce(self, block: str) -> bool:
        """Offers the follower the `block` of data with this id, and returns whether `on_block` accepts it."""
        return self._bridge.announce(block)

    def next_block(self) -> str | None:
        """Waits until the follower has accepted another block. None once the leader has terminated."""
        return self._bridge.next_block()

    def prefetch(self, iteration: int, sample_ids: Iterable[SupportsIndex]) -> None:
        """Tells the follower that `iteration` will use the samples `sample_ids`."""
        self._bridge.prefetch(iteration, list(map(operator.index, sample_ids)))

    def terminate(self) -> None:
        """Waits until the peer has all that was sent and has terminated too. It is safe to repeat."""
        self._bridge.terminate()

    def disconnect(self) -> None:
        """Leaves at once. The peer waits for this party to connect again."""
        self._bridge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.terminate()
        finally:
            self.disconnect()

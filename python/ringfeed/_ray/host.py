"""The actor on each node. It carries messages between its caller and one service after another."""

import os
import pickle
import threading
from collections import deque
from typing import Any

import ray

from .._common import failure
from .._common.failure import Failure
from .._native import VERSION
from .messages import Broken, Site, Submit

# Each reply costs Ray milliseconds, so it has all that is ready, up to the message that passes this size.
_REPLY_BYTES = 64 << 20
# A session cannot end while it unpickles a data set, which may be slow or may never finish.
_STUCK_SECONDS = 60


class Mailbox:
    """The messages of one session, which is a host's work for one loader's or pool's workers."""

    def __init__(self) -> None:
        self.inbox = deque[Any]()
        self.is_closed = False
        self.bell = threading.Event()
        """Is set when the inbox has news. A service that waits elsewhere replaces `wake`."""
        self.wake: Any = self.bell.set
        self._outbox, self._news = deque[tuple[Any, int]](), threading.Condition()

    def post(self, message: Any, size: int = 0) -> None:
        self.post_all([(message, size)])

    def post_all(self, messages: list[tuple[Any, int]]) -> None:
        """Each message comes with its bytes."""
        if messages:
            with self._news:
                self._outbox += messages
                self._news.notify()

    def take(self) -> list[Any]:
        """Waits for messages to the caller. There are none once the session is over."""
        taken, size = [], 0
        with self._news:
            self._news.wait_for(lambda: self._outbox or self.is_closed)
            while self._outbox and size < _REPLY_BYTES and not self.is_closed:
                message, own = self._outbox.popleft()
                taken.append(message)
                size += own
        return taken

    def close(self) -> None:
        with self._news:
            self.is_closed = True
            self._news.notify()
        self.wake()


class Host:
    """Ray makes the calls of `receive` in order on one thread, and all other calls in order on another."""

    def __init__(self) -> None:
        self._session, self._mailbox, self._changed = 0, Mailbox(), threading.Condition()
        self._thread: threading.Thread | None = None
        self._kept: dict[Any, Any] = {}
        """What services leave for later sessions."""

    def start(self, session: int, version: str, site: Site, service: bytes) -> None:
        """`service` is the pickle of what makes the service, which may need modules that the node lacks."""
        mailbox = Mailbox()
        self._thread = threading.Thread(
            target=self._serve, args=(mailbox, version, site, service), daemon=True
        )
        with self._changed:
            self._session, self._mailbox = session, mailbox
            self._changed.notify()
        self._thread.start()

    def _serve(self, mailbox: Mailbox, version: str, site: Site, service: bytes) -> None:
        failure.node = site.node
        place = "the start of the workers"
        try:
            if version != VERSION:
                raise RuntimeError(f"the node has ringfeed {VERSION}, and the program has {version}")
            with pickle.loads(service)(mailbox, site, self._kept) as started:
                place = "the workers"
                started.run()
        except BaseException as error:
            mailbox.post(
                Broken(Failure(place, error if isinstance(error, Exception) else RuntimeError(repr(error))))
            )

    def send(self, messages: list[Any]) -> None:
        for message in messages:
            if type(message) is Submit and type(message.arrays) is not list:
                message = message._replace(arrays=ray.get(message.arrays))
            self._mailbox.inbox.append(message)
        self._mailbox.wake()

    @ray.method(concurrency_group="receive")  # type: ignore[untyped-decorator]
    def receive(self, session: int) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._session >= session)
            mailbox = self._mailbox if self._session == session else None
        return mailbox.take() if mailbox else []

    def stop(self) -> None:
        """Returns once the session's workers have ended. A host that is stuck exits, and so is replaced."""
        self._mailbox.close()
        if self._thread:
            self._thread.join(_STUCK_SECONDS)
            if self._thread.is_alive():
                os._exit(1)


# The workers' resources are reserved apart from it.
HostActor = ray.remote(num_cpus=0, concurrency_groups={"receive": 1})(Host)

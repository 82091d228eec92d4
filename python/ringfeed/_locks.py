"""Tells the supervisor what only Python knows about multiprocessing's locks.

The supervisor needs it to tell when a dead worker has taken a lock with it.
"""

from multiprocessing import managers, synchronize, util
from typing import Any

from ._native import RemoteLock, report_remote_lock


def signal_semaphores() -> list[int]:
    """The addresses of the semaphores that start at zero, as an event's do, and so are no locks."""
    known: list[Any] = [ref() for ref in util._afterfork_registry.valuerefs()]  # type: ignore[attr-defined]
    counting: list[Any] = [thing for thing in known if type(thing) is synchronize.Semaphore]
    return [semaphore._semlock.handle for semaphore in counting if semaphore.get_value() == 0]


def report_manager_locks() -> None:
    """Makes this worker report its use of a manager's locks, which are kept in the manager's process."""
    managers.AcquirerProxy._callmethod = _call_manager  # type: ignore[attr-defined]


def _call_manager(proxy: Any, method: str, args: Any = (), kwds: Any = None) -> Any:
    def call() -> Any:
        return managers.BaseProxy._callmethod(proxy, method, args, kwds or {})

    if method == "release":
        call()
        return report_remote_lock(RemoteLock.RELEASED)
    if method != "acquire":
        return call()
    report_remote_lock(RemoteLock.REQUESTED)
    is_granted = False
    try:
        is_granted = call()
    finally:
        report_remote_lock(RemoteLock.GRANTED if is_granted else RemoteLock.DENIED)
    return is_granted

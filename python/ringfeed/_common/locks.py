"""Has a worker tell the supervisor which of multiprocessing's locks it holds, in case it dies with them.

A semaphore counts as held only inside `with`. One that is acquired by a call is often released by another
process, as the room in a queue is.
"""

from collections.abc import Callable
from functools import partial
from multiprocessing import managers, sharedctypes, synchronize
from typing import Any
from weakref import WeakKeyDictionary

from .._native import LockId

# A lock that this worker has made has none, since no other worker can have it.
_ids = WeakKeyDictionary[Any, LockId | None]()
_plain_init = synchronize.SemLock.__init__


def report_locks() -> None:
    """Changes multiprocessing's classes, in this worker only."""
    _ids.clear()
    _change(synchronize.SemLock, __init__=_init, __enter__=_acquire, __exit__=lambda lock, *_: _release(lock))
    for kind in (synchronize.Lock, synchronize.RLock):
        _change(
            kind,
            acquire=_overriding(lambda lock: partial(_acquire, lock)),
            release=_overriding(lambda lock: partial(_release, lock)),
        )
    for holder in (synchronize.Condition, sharedctypes.SynchronizedBase):
        _change(
            holder,
            acquire=_overriding(lambda thing: thing._lock.acquire),
            release=_overriding(lambda thing: thing._lock.release),
        )
    _change(
        managers.AcquirerProxy,  # type: ignore[attr-defined]
        _callmethod=_call_manager,
        __enter__=lambda proxy: _call_lock(proxy, "acquire"),
        __exit__=lambda proxy, *_: _call_lock(proxy, "release"),
    )


def _change(kind: type, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(kind, name, value)


def _overriding(method_of: Callable[[Any], Any]) -> property:
    """Takes the place of a method that each object has stored for itself."""
    return property(method_of, lambda _thing, _method: None)


def _init(lock: Any, *arguments: Any, **options: Any) -> None:
    _plain_init(lock, *arguments, **options)
    _ids[lock] = None


def _id(lock: Any) -> LockId | None:
    try:
        return _ids[lock]
    except KeyError:
        return _ids.setdefault(lock, LockId.of_semaphore(lock._semlock.handle))


def _acquire(lock: Any, *arguments: Any, **options: Any) -> Any:
    lock_id = _id(lock)
    is_acquired = lock._semlock.acquire(*arguments, **options)
    if is_acquired and lock_id:
        lock_id.report_held(True)
    return is_acquired


def _release(lock: Any) -> None:
    if lock_id := _id(lock):
        lock_id.report_held(False)
    lock._semlock.release()


def _call_manager(proxy: Any, method: str, args: Any = (), kwds: Any = None) -> Any:
    if proxy._token.typeid in ("Lock", "RLock", "Condition"):
        return _call_lock(proxy, method, args, kwds)
    return managers.BaseProxy._callmethod(proxy, method, args, kwds or {})


def _call_lock(proxy: Any, method: str, args: Any = (), kwds: Any = None) -> Any:
    lock_id = LockId.remote(f"{proxy._token.address} {proxy._token.id}")
    # A condition gives its lock up while it waits.
    if method in ("release", "wait"):
        lock_id.report_held(False)
    is_endless = method == "acquire" and args in ((), (True,))
    if is_endless:
        lock_id.report_awaited(True)
    try:
        result: Any = managers.BaseProxy._callmethod(proxy, method, args, kwds or {})  # type: ignore[func-returns-value]
    finally:
        if is_endless:
            lock_id.report_awaited(False)
    if method == "wait" or (method == "acquire" and result):
        lock_id.report_held(True)
    return result

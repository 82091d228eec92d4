"""Starts a group's workers, and gives each the surroundings that a process of multiprocessing has."""

import errno
import faulthandler
import gc
import io
import multiprocessing
import operator
import os
import pickle
import resource
import runpy
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing import resource_tracker, util
from multiprocessing.context import ForkProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

from .._native import DUMP_STACK_SIGNAL, WorkerGroup, WorkerHandle, relay, wait_for_closed_groups
from . import lifeline
from .locks import report_locks
from .memory_file import memory_file
from .open_files import SharedFiles
from .start_method import start_method

# Terminals and Slurm send these to every process, and they are the trainer's to handle.
_TRAINERS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class WorkerProgram(Protocol):
    """What workers do. It is made before the fork, from a function that returns their configuration."""

    def __init__(self, load_config: Callable[[], Any]) -> None: ...

    def serve(self, handle: WorkerHandle, crash_stack: str | None) -> None: ...


def start(group: WorkerGroup, kind: type[WorkerProgram], config: Any, method: str | None) -> Any:
    """Starts workers that each run `kind`. Returns the relay's process, if the start method needs one.

    A relay is the one new interpreter that `spawn` or `forkserver` starts. The workers are forked from it.
    """
    _wait_at_exit(os.getpid())
    method = method or start_method()
    if method != "fork":
        return _start_relay(group, kind, config, method)
    # Otherwise each worker would print the buffered text again.
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, ValueError, OSError):
            stream.flush()
    main = _WorkerMain(len(group.pids()), kind(lambda: config))
    try:
        group.fork(main)
    finally:
        main.close()
    return None


@cache
def _wait_at_exit(_pid: int) -> None:
    """Makes this process's exit wait for the workers that are still finishing a sample."""
    # This comes after the finalizers that close pools, a logger's included.
    util.Finalize(None, wait_for_closed_groups, exitpriority=-1)


def _stack_files(workers: int) -> list[int]:
    """A file in memory for each worker, to which its Python stack goes as it dies."""
    files: list[int] = []
    try:
        # The last one only shows that the fork will find a descriptor too.
        while len(files) <= workers:
            files.append(memory_file("ringfeed-stack"))
    except OSError as error:
        for file in files:
            os.close(file)
        if error.errno != errno.EMFILE:
            raise
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise OSError(
            errno.EMFILE,
            f"cannot start {workers} workers: the process has reached its limit of {limit} open files; "
            "raise it with `ulimit -n`, or close files, loaders and pools that are no longer needed",
        ) from None
    os.close(files.pop())
    return files


class _WorkerMain:
    """The main function of all workers and their replacements. It is made just before the fork."""

    def __init__(self, workers: int, program: WorkerProgram) -> None:
        self._program, self._files = program, SharedFiles(workers)
        self._stacks = _stack_files(workers)

    def close(self) -> None:
        for stack in self._stacks:
            os.close(stack)

    def __call__(self, handle: WorkerHandle) -> None:
        # The trainer's garbage is not this process's to finalise, and scanning it would copy its pages.
        gc.freeze()
        report_locks()
        self._files.follow()
        # This renews the queues, locks and proxies that user code holds, as multiprocessing does.
        process = ForkProcess(
            target=self._serve, args=(handle,), name=f"worker-{handle.number}", daemon=False
        )
        status = process._bootstrap()  # type: ignore[attr-defined]
        util._exit_function()  # type: ignore[attr-defined]
        if status:
            os._exit(status)

    def _serve(self, handle: WorkerHandle) -> None:
        file = self._stacks[handle.number]
        lines = os.pread(file, 1 << 16, 0).decode(errors="replace").splitlines()
        os.ftruncate(file, 0)
        os.lseek(file, 0, os.SEEK_SET)
        # If it is on already, enabling would not put back a handler that a library has replaced.
        faulthandler.disable()
        faulthandler.enable(file, all_threads=False)
        faulthandler.register(DUMP_STACK_SIGNAL, file, all_threads=False, chain=True)
        # Below this file's first frame lies only the trainer's stack as it was at the fork.
        end = next((number for number, line in enumerate(lines) if __file__ in line), len(lines))
        crash_stack = "\n".join(line for line in lines[:end] if line.startswith(("Stack", "  File")))
        if torch := sys.modules.get("torch"):
            # More threads would hang, if the program had used torch's OpenMP pool before the fork.
            torch.set_num_threads(1)
        self._program.serve(handle, crash_stack or None)


class _LatePickle:
    """Arrives in the relay as an unopened pickle, so that CUDA, say, is first used after the last fork.

    Locks and shared tensors can be pickled only while a process is being started, hence the detour.
    """

    def __init__(self, config: Any) -> None:
        self._config = config

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(ForkingPickler.dumps(self._config)),)


class _Call:
    """Arrives as what `function` returns, which is called as the pickle is opened."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _RelayName(str):
    """Runs `lifeline` as it arrives. A process's name is all that is sent ahead of the program's imports."""

    path: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # It is sent a second time, as a part of the process.
        path, self.path = self.path, None
        if path is None:
            return str, (str(self),)
        values = {"path": path, "name": str(self)}
        return operator.getitem, (_Call(runpy.run_path, lifeline.__file__, values, "__relay__"), "name")


_lifelines = weakref.WeakSet[io.FileIO]()


def _new_lifeline(relay: Any) -> str:
    """The path to the writing end of a pipe, which this process alone holds for as long as `relay` lasts.

    Relays cannot share one, since Linux 5.4 and 5.5 signal all of a pipe's readers when one closes it.
    """
    reader, writer = os.pipe()
    os.close(reader)
    file = io.FileIO(writer, "w")
    _lifelines.add(file)
    # multiprocessing keeps a process's object until the process has ended.
    weakref.finalize(relay, file.close).atexit = False
    return f"/proc/{os.getpid()}/fd/{writer}"


def _drop_lifelines() -> None:
    for file in _lifelines:
        file.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def _start_relay(group: WorkerGroup, kind: type[WorkerProgram], config: Any, method: str) -> Any:
    context: Any = multiprocessing.get_context(method)
    arguments = (bytes(group.relay_order()), len(group.pids()), kind, _LatePickle(config))
    name = _RelayName("relay")
    process = context.Process(target=_relay, args=arguments, name=name, daemon=True)
    name.path = _new_lifeline(process)
    resource_tracker.ensure_running()
    # A spawned process inherits the mask, which shields its slow start. A fork server must not inherit it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINERS_SIGNALS if method == "spawn" else ())
    try:
        process.start()
        group.adopt_relay(process.pid)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process


def _relay(address: bytes, workers: int, kind: type[WorkerProgram], config: bytes) -> None:
    for number in _TRAINERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    relay(address, _WorkerMain(workers, kind(lambda: pickle.loads(config))))

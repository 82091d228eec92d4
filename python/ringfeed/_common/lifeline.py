"""Has the kernel kill a relay, and the helpers that it has started, as soon as the trainer dies.

A relay runs this file before it imports anything else, since the program's imports may take minutes or hang.
The parent-death signal would not do: it follows a thread, and a fork server's child has another parent.
"""

import fcntl
import os
import signal


def hold(path: str) -> None:
    """Ties this process group to the pipe at `path`. Its only writer is the trainer, which never writes."""
    # Its group is in the terminal's background from now on, where these would suspend it for good.
    for number in (signal.SIGTTOU, signal.SIGTTIN):
        signal.signal(number, signal.SIG_IGN)
    os.setpgid(0, 0)
    try:
        pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_NONBLOCK | os.O_ASYNC)
        # The trainer may have died before that was set.
        os.stat(path)
    except FileNotFoundError:
        os._exit(1)


if __name__ == "__relay__":
    hold(globals()["path"])

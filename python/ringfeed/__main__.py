"""The `ringfeed` command."""

import signal
import sys

from ._native import command


def main() -> int:
    # Python's handler would only note the signal, for an interpreter that does not run again.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return command(["ringfeed" if __name__ == "__main__" else sys.argv[0], *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())

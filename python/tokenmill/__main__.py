"""The `tokenmill` command."""

import signal
import sys

from tokenmill import _native


def main() -> None:
    # Python's handler would only take note of Ctrl-C, for an interpreter that does not run again.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(["tokenmill", *sys.argv[1:]]))


if __name__ == "__main__":
    main()

"""Runs a command in a network of its own, which has only loopback.

Ray and Open MPI listen on every address, and Ray looks for cloud metadata services.
"""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
# Put either before the command. With the second, whatever the command starts ends with it.
OFFLINE = ["unshare", "--map-root-user", "--net", sys.executable, __file__]
ISOLATED = ["unshare", "--pid", "--mount-proc", "--kill-child", *OFFLINE[1:]]

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])

"""Moves the run into a network namespace that has only loopback.

Reverb and TransferQueue bind to every interface, and the bytes on the wire are read from
loopback's counters, which nothing else may move. No privileges are needed where user namespaces
are allowed.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_INSIDE = "REPLAYMESH_BENCH_ISOLATED"
_SET_INTERFACE_FLAGS = 0x8914
_UP = 1


def isolate() -> bool:
    """Start this program again inside the namespace. Returns False if there can be none."""
    if _INSIDE in os.environ:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        return True
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        return False
    command = [*unshare, sys.executable, *sys.orig_argv[1:]]
    os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})

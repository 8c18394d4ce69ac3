"""How many bytes a TCP connection has received, as the kernel counts them.

ZeroMQ shows only whole messages, and on a slow link one message can take minutes.
"""

from __future__ import annotations

import ctypes
import socket
import sys

import zmq

#: The socket option, and where its structure has the count: TCP_CONNECTION_INFO, or TCP_INFO.
_OPTION, _OFFSET = (0x106, 88) if sys.platform == "darwin" else (11, 128)
# Not through a socket object, which would own the descriptor and may change its flags.
_getsockopt = ctypes.CDLL(None).getsockopt


def descriptor_of(frame: zmq.Frame) -> int:
    """Of the connection that brought it. ZeroMQ may close it at any time."""
    return int(frame.get(zmq.SRCFD))


def received_bytes(descriptor: int) -> int:
    """0 if the descriptor is no TCP connection any more."""
    info, size = ctypes.create_string_buffer(_OFFSET + 8), ctypes.c_uint32(_OFFSET + 8)
    _getsockopt(descriptor, socket.IPPROTO_TCP, _OPTION, info, ctypes.byref(size))
    return int.from_bytes(info.raw[_OFFSET:], sys.byteorder)

"""What the kernel counts for a TCP connection.

ZeroMQ shows only whole messages, and on a slow link one message can take minutes. Nor does it show
the packets that are lost, or the queues in which they wait.
"""

from __future__ import annotations

import ctypes
import socket
import struct
import sys

from replaymesh.protocol.channel import Counters

_IS_MACOS = sys.platform == "darwin"
#: TCP_CONNECTION_INFO, or TCP_INFO.
_OPTION = 0x106 if _IS_MACOS else 11
#: Of tcp_connection_info: rxbytes.
_MACOS_INFO = struct.Struct("=88xQ")
#: Of tcp_info: rtt, total_retrans, bytes_received, min_rtt, data_segs_in, delivered,
#: dsack_dups and rcv_ooopack.
_LINUX_INFO = struct.Struct("=68xI28xI24xQ12xII36xI20xI4xI")
# Not through a socket object, which would own the descriptor and may change its flags.
_getsockopt = ctypes.CDLL(None).getsockopt


def counters(descriptor: int) -> Counters:
    """All 0 if the descriptor is no TCP connection any more: ZeroMQ may close it at any time."""
    layout = _MACOS_INFO if _IS_MACOS else _LINUX_INFO
    info, size = ctypes.create_string_buffer(layout.size), ctypes.c_uint32(layout.size)
    _getsockopt(descriptor, socket.IPPROTO_TCP, _OPTION, info, ctypes.byref(size))
    if _IS_MACOS:
        return Counters(*layout.unpack(info.raw))
    rtt, resent, received, min_rtt, came, went, needless, out_of_order = layout.unpack(info.raw)
    # Before Linux 5.4 the structure ends early, and a needless repeat may look like a loss.
    resent = resent - needless if size.value == layout.size else 0
    return Counters(received, came, went, resent, out_of_order, rtt / 1e6, min_rtt / 1e6)


def received_bytes(descriptor: int) -> int:
    return counters(descriptor).received_bytes

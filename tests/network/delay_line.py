"""A cable that delays packets, for kernels without netem: two tun devices and a loop between."""

import collections
import contextlib
import fcntl
import os
import random
import select
import struct
import time

_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x1, 0x2
_MAX_PACKET_BYTES = 1 << 17


def open_end(host, device):
    """Make the device, which lasts as long as the returned descriptor."""
    with host.entered():
        end = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        flags = _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", device.encode(), flags))
    # TCP's segments then pass in bundles of up to 64 kB, which Python can keep up with.
    fcntl.ioctl(end, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
    # So that no packet is dropped while the loop waits for a core.
    host.ip(f"link set {device} txqueuelen 30000")
    return end


def carry(one, other, seconds, loss):
    """Pass each packet to the opposite end, this much later. The share `loss` never arrives."""
    chance = random.Random(0)
    opposite, under_way = {one: other, other: one}, collections.deque()
    while True:
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(opposite, [], [], pause)[0]:
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    packet = os.read(end, _MAX_PACKET_BYTES)
                    if chance.random() >= loss:
                        under_way.append((time.monotonic() + seconds, opposite[end], packet))
        while under_way and under_way[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # that end is not up yet
                os.write(*under_way.popleft()[1:])

"""Plain transfers across a network's link, to hold others against."""

import socket
import threading
import time


def transfer(sender, receiver, size):
    """The seconds for a byte of request one way and `size` bytes back."""
    payload, room = bytes(size), memoryview(bytearray(size))

    def answer():
        sender.recv(1)
        sender.sendall(payload)

    for end in (sender, receiver):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.settimeout(60)
    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    start = time.perf_counter()
    receiver.send(b"?")
    while room:
        if not (count := receiver.recv_into(room)):
            raise ConnectionError("the sender has closed the connection")
        room = room[count:]
    seconds = time.perf_counter() - start
    thread.join()
    return seconds

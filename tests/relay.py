"""A link that a test can watch and cut."""

import math
import socket
import threading
from contextlib import suppress


class Relay:
    """Passes connections on to `address`, and counts the bytes in both directions."""

    def __init__(self, address):
        host, port = address.split(":")
        self.target, self.sizes = (host, int(port)), []
        # Any more are counted, and lost.
        self.allowance = math.inf
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                ends = self.listener.accept()[0], socket.create_connection(self.target)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source, sink):
        with source, suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.sizes.append(len(data))
                if sum(self.sizes) <= self.allowance:
                    sink.sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

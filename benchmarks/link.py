"""A link to a server on loopback that counts its bytes and, if asked, carries only so many."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

_BURST_SECONDS = 0.002
"""The link may run this far behind its schedule, which makes up for sleeps that overshoot."""


class Direction:
    """One way of the link. The connections that use it share its speed."""

    def __init__(self, speed: float = float("inf"), see: Callable[[bytes], object] = len) -> None:
        self.bytes, self.bytes_a_second, self._see = 0, speed, see
        self._free_at, self._lock = 0.0, threading.Lock()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self._see(data)
                with self._lock:
                    self.bytes += len(data)
                    start = max(self._free_at, time.perf_counter() - _BURST_SECONDS)
                    arrival = self._free_at = start + len(data) / self.bytes_a_second
                time.sleep(max(0, arrival - time.perf_counter()))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Link:
    def __init__(self, port: int) -> None:
        self.up, self.down = Direction(), Direction()
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def throttle(self, bits_a_second: float) -> Self:
        self.up.bytes_a_second = self.down.bytes_a_second = bits_a_second / 8
        return self

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near: socket.socket) -> None:
        self._carry(near, self.up, self.down)

    def _carry(self, near: socket.socket, up: Direction, down: Direction) -> None:
        with near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=down.carry, args=[far, near], daemon=True)
            back.start()
            up.carry(near, far)
            back.join()

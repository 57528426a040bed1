"""A TCP proxy on loopback that counts bytes and fails on request."""

import socket
import threading
from contextlib import suppress

from tests.servers import free_port


class Proxy:
    """Each connection goes to the first of `ports` that takes it, as with a load balancer."""

    def __init__(self, *ports):
        self.ports, self.port = ports, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.sent = self.received = 0
        self.down = False
        self.alter = bytes
        self._triggers, self._lost_reply = [], None
        self._lock, self._open = threading.RLock(), set()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def after(self, direction, count, action):
        """Call `action` once `count` more bytes were "sent" to the server, or "received"."""
        self._triggers.append((direction, getattr(self, direction) + count, action))

    def lose_reply(self, request, then=lambda: None):
        """Let the next request that holds these bytes be carried out, and hang up on its reply."""
        self._lost_reply = request, then

    @property
    def all_happened(self):
        return not self._triggers and not self._lost_reply

    def cut(self):
        for end in list(self._open):
            _shut(end)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._connect, args=[near], daemon=True).start()

    def _connect(self, near):
        with near:
            for port in () if self.down else self.ports:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                    return self._join(near, far)

    def _join(self, near, far):
        for end in near, far:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._open |= {near, far}
        doomed = []
        back = threading.Thread(
            target=self._pump, args=[far, near, "received", doomed], daemon=True
        )
        back.start()
        self._pump(near, far, "sent", doomed)
        back.join()
        self._open -= {near, far}

    def _pump(self, source, sink, direction, doomed):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if direction == "received" and doomed:
                    doomed[0]()
                    break
                self._count(direction, data, doomed)
                sink.sendall(self.alter(data))
        _shut(source)
        _shut(sink)

    def _count(self, direction, data, doomed):
        with self._lock:
            setattr(self, direction, getattr(self, direction) + len(data))
            if direction == "sent" and self._lost_reply and self._lost_reply[0] in data:
                doomed.append(self._lost_reply[1])
                self._lost_reply = None
            for trigger in list(self._triggers):
                if getattr(self, trigger[0]) >= trigger[1]:
                    self._triggers.remove(trigger)
                    trigger[2]()


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)

"""One server's address, and a pool of idle connections to it.

The connections are `http.client`'s, which reads a reply straight into an array's memory. urllib3
would copy every byte once more.
"""

import os
import select
import socket
import ssl
from contextlib import suppress
from http.client import HTTPConnection, HTTPSConnection, InvalidURL
from urllib.parse import quote, urlsplit

from treevault.client.proxies import proxy_for
from treevault_schemas.errors import InvalidInput

_CONNECT_SECONDS = 5.0


class Address:
    def __init__(self, url: str) -> None:
        if "@" in url:
            raise InvalidInput("a URL holds no user or password; pass token= or TREEVAULT_TOKEN")
        try:
            parts = urlsplit(url)
            secure = parts.scheme == "https"
            self._port = parts.port or (443 if secure else 80)
            self._host = (parts.hostname or "").encode("idna").decode()
            HTTPConnection(self._host, self._port)  # It checks the host's characters.
        except (ValueError, InvalidURL) as error:
            raise InvalidInput(f"{url!r:.200} is no URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host or parts.query or parts.fragment:
            raise InvalidInput(f"{url!r:.200} is no server's URL, such as http://127.0.0.1:8700")
        self.url = url.rstrip("/")
        self._tls = ssl.create_default_context() if secure else None
        self._proxy = proxy_for(parts.scheme, self._host, self._port)
        self.prefix = quote(parts.path.rstrip("/"), safe="/%")
        """The text before the target of each request."""
        self.headers: dict[str, str] = {}
        """The proxy's headers for each request. With HTTPS they go only with the CONNECT."""
        if self._proxy and not secure:
            host = f"[{self._host}]" if ":" in self._host else self._host
            self.prefix = f"http://{host}:{self._port}{self.prefix}"
            self.headers = self._proxy.headers
        # By process, since a forked child must not talk on its parent's sockets. Taking from a
        # list and adding to it are atomic, so there is no lock that a fork could leave held.
        self._idle: dict[int, list[HTTPConnection]] = {}

    def __str__(self) -> str:
        return f"{self.url} (through {self._proxy})" if self._proxy else self.url

    def take(self, timeout: float) -> HTTPConnection:
        """Return a connection that nobody else uses. Close it, or give it back with `keep`."""
        connection = self._reuse() or self._connect(min(timeout, _CONNECT_SECONDS))
        connection.sock.settimeout(timeout)
        return connection

    def keep(self, connection: HTTPConnection) -> None:
        if connection.sock is not None:
            self._kept().append(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._kept().pop().close()

    def _kept(self) -> list[HTTPConnection]:
        return self._idle.setdefault(os.getpid(), [])

    def _reuse(self) -> HTTPConnection | None:
        with suppress(IndexError):
            while True:
                connection = self._kept().pop()
                # An idle connection has something to read only if the peer has hung up.
                poll = select.poll()
                poll.register(connection.sock, select.POLLIN)
                if not poll.poll(0):
                    return connection
                connection.close()
        return None

    def _connect(self, timeout: float) -> HTTPConnection:
        peer = (self._proxy.host, self._proxy.port) if self._proxy else (self._host, self._port)
        connection = (
            HTTPSConnection(*peer, timeout=timeout, context=self._tls)
            if self._tls
            else HTTPConnection(*peer, timeout=timeout)
        )
        if self._proxy and self._tls:
            connection.set_tunnel(self._host, self._port, self._proxy.headers)
        connection.connect()
        # During a long wait, such as for `verify`, this notices a machine that is gone.
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

"""Handling what an ASGI app cannot see: the socket's peer, idle connections and unread replies.

uvicorn has no public hook for a connection, so this file alone extends its protocol class.
"""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from treevault_app.server.auth.local_user import Peer
from treevault_app.server.routes.listeners import STOPPING
from treevault_schemas.limits import KiB

_MAX_HEAD_BYTES = 512 * KiB


class WatchedConnection(HttpToolsProtocol):
    """A connection that is dropped if its peer neither sends nor reads for a keep-alive period."""

    _head_bytes: int | None = None
    _drains = 0
    _last_seen: object = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        ends = [transport.get_extra_info(name) for name in ("peername", "sockname")]
        if all(ends):  # A peer that has hung up already has no name.
            # Each request's `state` starts as a copy of this.
            self.app_state = {**self.app_state, "peer": Peer(ends[0][:2], ends[1][:2])}
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        STOPPING.set()
        super().shutdown()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response("The request's headers are too large.")

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        peers_turn = unsent or self.cycle is None or self.cycle.response_complete
        seen = (self.cycle, unsent, self._drains) if peers_turn else None
        if seen is not None and seen == self._last_seen:
            self.transport.abort()  # `close` would wait for the peer to read.
        self._last_seen = seen
        self._timer = self.loop.call_later(self.timeout_keep_alive, self._watch)

"""A request's body: awaited in exact amounts, or read as a file from a thread."""

import asyncio
import io
from typing import Any, BinaryIO

from starlette.requests import ClientDisconnect, Request

from treevault_app.server.http.middleware import Exchange
from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import KiB

_READ_AHEAD = 64 * KiB


class Body:
    def __init__(self, request: Request, limit: int, advice: str = "") -> None:
        self._exchange: Exchange = request.state.exchange
        self._exchange.allow(limit, advice)
        self.size = self._exchange.size
        self.at_most = limit if self.size is None else self.size
        self._held, self._more = memoryview(b""), True

    async def ended(self) -> bool:
        while self._more and not self._held:
            message = await self._exchange.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._held, self._more = memoryview(message["body"]), message["more_body"]
        return not self._held

    async def fill(self, buffer: memoryview, at_least: int) -> int:
        """Read into `buffer`. Returns the count, which is below `at_least` only at the end."""
        filled = 0
        while filled < at_least and not await self.ended():
            part = self._held[: len(buffer) - filled]
            buffer[filled : filled + len(part)] = part
            self._held = self._held[len(part) :]
            filled += len(part)
        return filled

    async def exactly(self, buffer: memoryview, what: str) -> memoryview:
        if await self.fill(buffer, len(buffer)) < len(buffer):
            raise InvalidInput(f"the body ends in the middle of {what}")
        return buffer

    async def whole(self) -> BinaryIO:
        """Receive a small body completely, so that no thread has to wait for the network."""
        buffer = memoryview(bytearray(self.at_most))
        return io.BytesIO(await self.exactly(buffer, "its declared length"))

    def file(self) -> BinaryIO:
        """Give the body as a blocking file, for any thread but the event loop's."""
        return io.BufferedReader(_Blocking(self, asyncio.get_running_loop()), _READ_AHEAD)


class _Blocking(io.RawIOBase):
    def __init__(self, body: Body, loop: asyncio.AbstractEventLoop) -> None:
        self._body, self._loop = body, loop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        # A large read is filled in one trip to the loop. A read-ahead takes whatever has arrived.
        wanted = len(view) if len(view) > _READ_AHEAD else min(1, len(view))
        return asyncio.run_coroutine_threadsafe(self._body.fill(view, wanted), self._loop).result()


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()

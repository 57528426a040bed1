"""A request's body: awaited in exact amounts, read as a file from a thread, or parsed as JSON."""

import asyncio
import io
import json
import math
from collections import Counter
from typing import Any, BinaryIO

from starlette.requests import ClientDisconnect, Request

from treevault_app.server.gate import Exchange
from treevault_schemas.errors import InvalidInput
from treevault_schemas.limits import KiB
from treevault_schemas.scalars import Json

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
        """Returns how many bytes came, which is below `at_least` only at the end."""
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
        """All of a small body, so that no thread waits for the network."""
        buffer = memoryview(bytearray(self.at_most))
        return io.BytesIO(await self.exactly(buffer, "its declared length"))

    def file(self) -> BinaryIO:
        """A blocking file, for any thread but the event loop's."""
        return io.BufferedReader(_Blocking(self, asyncio.get_running_loop()), _READ_AHEAD)


class _Blocking(io.RawIOBase):
    def __init__(self, body: Body, loop: asyncio.AbstractEventLoop) -> None:
        self._body, self._loop = body, loop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        # A large read is filled in one trip to the loop; reading ahead waits for nothing more.
        wanted = len(view) if len(view) > _READ_AHEAD else min(1, len(view))
        return asyncio.run_coroutine_threadsafe(self._body.fill(view, wanted), self._loop).result()


def parse_json(text: str | bytes, what: str, *, nan: bool = False) -> Json:
    """Nothing is dropped or changed. `nan` lets in NaN and Infinity, as Python writes them.

    >>> parse_json('{"a": 1, "a": 2}', "meta")
    Traceback (most recent call last):
    treevault_schemas.errors.InvalidInput: meta is no valid JSON: the key 'a' occurs twice
    """
    try:
        return json.loads(
            text,
            object_pairs_hook=_without_duplicates,
            parse_float=_finite,
            parse_constant=float if nan else _finite,
        )
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is no valid JSON: {error}") from None


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.40} is no finite float64")
    return value


def _without_duplicates(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.200} occurs twice")
    return found


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()

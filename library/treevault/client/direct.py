"""Moving bytes to and from a server's bucket, at signed URLs that the server hands out.

Whatever fails here is done through the server instead, which retries and knows the right error.
"""

import base64
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from http.client import HTTPException, HTTPResponse
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from treevault.client.address import Address
from treevault_schemas.chunks.chunk import SMALL_LEAF, Buffer, Chunk, Piece, Span, chunk_hash
from treevault_schemas.store import SIGNED_SECONDS
from treevault_schemas.tree.scalars import Json

_Read = tuple[Span, memoryview]
_REST_SECONDS = 60
"""After the bucket could not be reached, the server carries the bytes for this long."""


class _File(NamedTuple):
    """The object that holds a pack."""

    url: str | None
    kept: Sequence[int]
    """The start and the end of each range of the pack that the object holds, one after another."""
    good_until: float

    def position(self, start: int, end: int) -> int | None:
        """Give the place of a range of the pack in the object, if the object has all of it."""
        position = 0
        for first, last in zip(self.kept[::2], self.kept[1::2], strict=True):
            if first <= start and end <= last:
                return position + start - first
            position += last - first
        return None


class Direct:
    """Safe from any thread. `ask` posts a JSON document to the server, and returns the reply."""

    def __init__(self, ask: Callable[[str, Json], Json], timeout: float) -> None:
        self._ask, self._timeout = ask, timeout
        self._addresses: dict[str, Address] = {}
        self._files: dict[str, _File] = {}
        self._resting_until = 0.0

    def fetch(self, reads: Sequence[_Read]) -> list[_Read]:
        """Fill the buffers from the bucket. Returns the reads that are left for the server."""
        left: list[_Read] = []
        runs: list[list[_Read]] = []
        for read in sorted(reads, key=lambda read: read[0]):
            last = runs[-1][-1][0] if runs else None
            if last and (last.pack, last.offset + last.size) == read[0][:2]:
                runs[-1].append(read)
            else:
                runs.append([read])
        for run in runs:
            if sum(span.size for span, _ in run) < SMALL_LEAF or not self._read(run):
                left += run
        return left

    def put(self, route: str, pieces: Sequence[Piece]) -> list[Chunk] | None:
        """Store the hashed pieces as one new pack. Returns None if they are left for the server."""
        size = sum(len(piece.data) for piece in pieces)
        if size < SMALL_LEAF or time.monotonic() < self._resting_until:
            return None
        if not (md5 := _md5(pieces)):
            return None
        signed, body = self._ask(route, {"size": size}), (piece.data for piece in pieces)
        url = signed["url"]
        headers = {"Content-Length": str(size), "Content-MD5": md5, "If-None-Match": "*"}
        if not (url and self._request("PUT", url, headers, body, HTTPResponse.read)):
            return None
        chunks, offset = [], 0
        for piece in pieces:
            size = len(piece.data)
            chunks.append(Chunk(piece.hash, size, signed["pack"], offset, size))
            offset += size
        return chunks

    def close(self) -> None:
        for address in list(self._addresses.values()):
            address.close()

    def _read(self, run: list[_Read]) -> bool:
        """Fill the buffers of adjacent spans with one request."""

        def fill(reply: HTTPResponse) -> None:
            if reply.status != 206 or any(reply.readinto(to) < len(to) for _, to in run):
                raise HTTPException("another range than the one asked for")

        if time.monotonic() < self._resting_until:
            return False
        (pack, start, _), size = run[0][0], sum(span.size for span, _ in run)
        file = self._file(pack)
        if not file.url or (at := file.position(start, start + size)) is None:
            return False
        if self._request("GET", file.url, {"Range": f"bytes={at}-{at + size - 1}"}, None, fill):
            return True
        self._files.pop(pack, None)  # gc may have moved the pack.
        return False

    def _file(self, pack: str) -> _File:
        now = time.monotonic()
        if not (file := self._files.get(pack)) or file.good_until < now:
            signed = self._ask("/v1/packs/sign", {"pack": pack})
            file = _File(signed["url"], signed["kept"], now + SIGNED_SECONDS / 2)
            fresh = {id: f for id, f in list(self._files.items()) if f.good_until > now}
            self._files = fresh | {pack: file}
        return file

    def _request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Iterator[Buffer] | None,
        read: Callable[[HTTPResponse], object],
    ) -> bool:
        """Make one request, without the server's token. Returns whether it succeeded."""
        parts = urlsplit(url)
        origin, connection = f"{parts.scheme}://{parts.netloc}", None
        address = self._addresses.get(origin) or self._addresses.setdefault(origin, Address(origin))
        try:
            connection = address.take(self._timeout)
            target = f"{address.prefix}{parts.path}?{parts.query}"
            connection.request(method, target, body, {**address.headers, **headers})
            with connection.getresponse() as reply:
                if reply.status < 300:
                    read(reply)
                    address.keep(connection)
                    return True
                if reply.status in (400, 401, 403, 407):
                    self._rest(address, f"it answered {reply.status}")
        except (OSError, HTTPException) as error:
            if not connection or isinstance(error, TimeoutError):
                self._rest(address, str(error))
        if connection:
            connection.close()
        return False

    def _rest(self, address: Address, cause: str) -> None:
        if time.monotonic() >= self._resting_until:
            message = "the bucket at %s cannot be used (%s), so the bytes go through the server"
            logging.getLogger(__name__).warning(message, address, cause)
        self._resting_until = time.monotonic() + _REST_SECONDS


def _md5(pieces: Sequence[Piece]) -> str | None:
    """Make the checksum by which the bucket refuses other bytes than those that were hashed.

    MD5 is the one that every S3 store checks. Returns None if the program has changed an array.
    """
    digest = hashlib.md5(usedforsecurity=False)
    for piece in pieces:
        data = np.frombuffer(piece.data, np.uint8).copy().data if piece.volatile else piece.data
        if piece.volatile and chunk_hash(data) != piece.hash:
            return None
        digest.update(data)
    return base64.b64encode(digest.digest()).decode()

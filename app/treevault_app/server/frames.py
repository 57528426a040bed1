"""Reading the frames of an upload's requests, which `treevault.client.wire` defines."""

import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

import zstandard
from pydantic import ValidationError

from treevault.client import wire
from treevault_app.server.bodies import Body
from treevault_app.server.problems import invalid
from treevault_schemas import api
from treevault_schemas.checkpoints import Commit, decode_metrics
from treevault_schemas.chunks import CHUNK_SIZE, Piece, scratch
from treevault_schemas.content import Content, decode_content
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import Limits
from treevault_schemas.scalars import Json, decode_meta
from treevault_schemas.strict_json import parse_json
from treevault_schemas.values import decode

BATCH_BYTES = CHUNK_SIZE
"""What one request holds in memory before it is stored."""
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Document:
    """The JSON at the start of a request, whose sizes are known before any of it is in memory."""

    def __init__(self, body: Body, most_bytes: int, most_nodes: int) -> None:
        self._body, self._most_bytes, self._most_nodes = body, most_bytes, most_nodes
        self._packed, self._read = scratch(0), 0

    async def measure(self) -> int:
        """Read its beginning, and return the bytes that it takes, packed or not."""
        (packed,) = wire.HEAD.unpack(await self._body.exactly(scratch(wire.HEAD.size), "its head"))
        self._check(packed)
        self._packed = scratch(packed)
        self._read = min(packed, 18)  # The longest header that a zstd frame can have.
        start = await self._body.exactly(self._packed[: self._read], "the document")
        try:
            size = zstandard.frame_content_size(start)
        except zstandard.ZstdError:
            size = -1
        if size < 0:
            raise InvalidInput("the document is one zstd frame that states its content size")
        self._check(size)
        return max(size, int(packed))

    async def receive(self) -> None:
        await self._body.exactly(self._packed[self._read :], "the document")

    def decode(self) -> dict[str, Json]:
        try:
            text = zstandard.ZstdDecompressor().decompress(self._packed, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise InvalidInput(f"the document's zstd frame is malformed: {error}") from None
        self._check_density(text)
        if type(found := parse_json(text, "the document")) is not dict:
            raise InvalidInput("the document is a JSON object")
        return found

    def _check(self, size: int) -> None:
        if size > self._most_bytes:
            raise TooLarge(f"the document has {size} bytes; the limit is {self._most_bytes}")

    def _check_density(self, text: bytes) -> None:
        """`[[],[],…]` parses to 25 times its size. No manifest's records are nearly that dense."""
        allowed = self._most_nodes + len(text) // 6
        if text.count(b"[") + text.count(b"{") > allowed:
            bare = _STRING.sub(b"", text)
            if bare.count(b"[") + bare.count(b"{") > allowed:
                raise TooLarge(f"the manifest has more than {self._most_nodes} nodes and leaves")


async def batches(body: Body, announced: Sequence[wire.Announced]) -> AsyncIterator[list[Piece]]:
    """The pieces with their bytes, which end the body. Each batch is overwritten by the next."""
    memory = scratch(min(sum(size for size, _ in announced), BATCH_BYTES))
    batch: list[Piece] = []
    used = 0
    for size, piece in announced:
        if used + size > len(memory):
            await body.exactly(memory[:used], "its pieces")
            yield batch
            batch, used = [], 0
        batch.append(piece._replace(data=memory[used : used + size]))
        used += size
    await body.exactly(memory[:used], "its pieces")
    if not await body.ended():
        raise InvalidInput("the body goes on after the last piece that it lists")
    if batch:
        yield batch


def decode_commit(document: dict[str, Json], limits: Limits) -> tuple[Commit, Content]:
    try:
        given = api.Commit.model_validate(document.get("commit"))
    except ValidationError as error:
        raise invalid(error.errors()) from None
    fields = given.model_dump(mode="json", exclude={"metrics", "meta"})
    labels = {"metrics": decode_metrics(given.metrics), "meta": decode_meta(given.meta)}
    commit = replace(decode(Commit, fields), **labels)
    return commit, decode_content(document.get("content"), limits)

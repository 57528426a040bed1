"""Reading the frames of an upload's requests, which `treevault.client.wire` defines."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

import zstandard
from pydantic import ValidationError

from treevault.client import wire
from treevault_app.server.http.bodies import Body
from treevault_app.server.http.errors import invalid
from treevault_app.server.limits.concurrency import Capacity
from treevault_schemas import api
from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Piece, scratch
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.json.dataclasses import decode
from treevault_schemas.json.strict import parse_manifest
from treevault_schemas.limits import Limits
from treevault_schemas.manifest.content import Content, decode_content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.labels import decode_metrics
from treevault_schemas.tree.scalars import Json, decode_meta

BATCH_BYTES = CHUNK_SIZE
"""What one request holds in memory before it is stored."""


class Document:
    """The JSON at the start of a request, whose sizes are known before any of it is in memory."""

    def __init__(self, body: Body, most_bytes: int) -> None:
        self._body, self._most_bytes = body, most_bytes
        self._packed, self._read, self._size = scratch(0), 0, 0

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
        self._size = size
        return max(size, int(packed))

    async def receive(self, capacity: Capacity) -> None:
        await capacity.reserve(len(self._packed))
        await self._body.exactly(self._packed[self._read :], "the document")

    def decode(self) -> dict[str, Json]:
        reserve(2 * self._size)
        try:
            text = zstandard.ZstdDecompressor().decompress(self._packed, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise InvalidInput(f"the document's zstd frame is malformed: {error}") from None
        if not text.isascii():  # One wide character widens the whole string.
            reserve(4 * self._size)
        if type(found := parse_manifest(text, "the document")) is not dict:
            raise InvalidInput("the document is a JSON object")
        return found

    def _check(self, size: int) -> None:
        if size > self._most_bytes:
            raise TooLarge(f"the document has {size} bytes; the limit is {self._most_bytes}")


async def batches(body: Body, announced: Sequence[wire.Announced]) -> AsyncIterator[list[Piece]]:
    """Receive the pieces' bytes, which end the body. Each batch is overwritten by the next."""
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

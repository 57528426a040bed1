"""Reading the client's frames: blobs behind their heads, and a commit's compressed JSON."""

import re
from collections.abc import AsyncIterator

import zstandard
from pydantic import ValidationError

from treevault.client import wire
from treevault_app.server.bodies import Body, parse_json
from treevault_app.server.problems import invalid
from treevault_schemas import api
from treevault_schemas.checkpoints import Commit
from treevault_schemas.chunks import CHUNK_SIZE, Chunk, check_blob, scratch
from treevault_schemas.content import Content, decode_content
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import Limits
from treevault_schemas.scalars import decode_meta

BATCH_BYTES = 4 * CHUNK_SIZE
"""What one request holds in memory before it is stored."""
_BATCH_BLOBS = 1024
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


async def batches(body: Body) -> AsyncIterator[list[Chunk]]:
    """The rest of the body's blobs. Each batch is overwritten by the next."""
    memory, head = scratch(min(body.at_most, BATCH_BYTES)), scratch(wire.BLOB_HEAD.size)
    batch: list[Chunk] = []
    used = 0
    while not await body.ended():
        digest, size, planes = wire.BLOB_HEAD.unpack(await body.exactly(head, "a blob's head"))
        blob = check_blob(digest.hex(), size)
        if planes not in (0, 1, 2, 4, 8):
            raise InvalidInput(f"blob {blob.hash}: planes is 0, 1, 2, 4 or 8")
        if batch and (used + size > len(memory) or len(batch) == _BATCH_BLOBS):
            yield batch
            batch, used = [], 0
        if size > len(memory):
            raise InvalidInput(f"the body ends in the middle of blob {blob.hash}")
        data = await body.exactly(memory[used : used + size], f"blob {blob.hash}")
        batch.append(Chunk(blob, data, planes))
        used += size
    if batch:
        yield batch


class CommitFrame:
    """A commit's first frame, whose sizes are known before any of it is held in memory."""

    def __init__(self, body: Body, limits: Limits) -> None:
        self._body, self._limits = body, limits
        self._packed, self._read = scratch(0), 0

    async def measure(self) -> int:
        """Read its beginning, and return the bytes that it takes, packed or not."""
        head = await self._body.exactly(scratch(wire.COMMIT_HEAD.size), "the commit's head")
        (packed,) = wire.COMMIT_HEAD.unpack(head)
        self._check(packed)
        self._packed = scratch(packed)
        self._read = min(packed, 18)  # The longest header that a zstd frame can have.
        start = await self._body.exactly(self._packed[: self._read], "the commit")
        try:
            size = zstandard.frame_content_size(start)
        except zstandard.ZstdError:
            size = -1
        if size < 0:
            raise InvalidInput("a commit is one zstd frame that states its content size")
        self._check(size)
        return max(size, int(packed))

    async def receive(self) -> None:
        await self._body.exactly(self._packed[self._read :], "the commit")

    def decode(self) -> tuple[Commit, Content]:
        try:
            text = zstandard.ZstdDecompressor().decompress(self._packed, allow_extra_data=False)
            self._check_density(text)
            given = api.Commit.model_validate(parse_json(text, "the commit"))
        except zstandard.ZstdError as error:
            raise InvalidInput(f"the commit's zstd frame is malformed: {error}") from None
        except ValidationError as error:
            raise invalid(error.errors()) from None
        del text
        metrics = decode_meta(given.metrics)
        if not isinstance(metrics, dict):
            raise InvalidInput("metrics are an object from names to numbers")
        commit = Commit(
            run=given.run,
            step=given.step,
            metrics=metrics,
            meta=decode_meta(given.meta),
            tags=tuple(given.tags),
            overwrite=given.overwrite,
            force=given.force,
        )
        return commit, decode_content(given.content, self._limits)

    def _check(self, size: int) -> None:
        if size > (limit := self._limits.manifest_bytes):
            raise TooLarge(f"the manifest has {size} bytes; the limit is {limit}")

    def _check_density(self, text: bytes) -> None:
        """`[[],[],…]` parses to 25 times its size. No manifest's records are nearly that dense."""
        allowed = self._limits.nodes + len(text) // 6
        if text.count(b"[") + text.count(b"{") > allowed:
            bare = _STRING.sub(b"", text)
            if bare.count(b"[") + bare.count(b"{") > allowed:
                raise TooLarge(f"the manifest has more than {self._limits.nodes} nodes and leaves")

"""Replies: strict JSON, and bytes that a thread produces while they are sent."""

import asyncio
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from typing import Any

import zstandard
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from treevault.client import wire
from treevault.formats.virtual_file import VirtualFile
from treevault_app.server.auth.authorize import base_path
from treevault_app.server.http.downloads import answer
from treevault_app.server.limits.concurrency import Capacity
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.limits import KiB, MiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref

_PIECE_BYTES = MiB


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dumps(content)


def created(request: Request, checkpoint: Checkpoint, *below: str) -> Response:
    location = base_path(request) + wire.checkpoint_path(
        Ref(checkpoint.run, checkpoint.step), *below
    )
    return JsonReply(encode(checkpoint), 201, {"location": location})


def page_reply(items: Iterable[object], next: str | None = None) -> Response:
    return JsonReply({"items": list(map(encode, items)), "next": next})


def manifest_reply(request: Request, checkpoint: Checkpoint, text: Buffer) -> Response:
    parts = b'{"checkpoint":', dumps(encode(checkpoint)), b',"content":', text, b"}"
    return compressible_reply(request, b"".join(parts))


def compressible_reply(request: Request, data: bytes) -> Response:
    """Send JSON that is mostly hashes and places, compressed for a client that accepts that."""
    headers = {"vary": "accept-encoding"}
    accepted = request.headers.get("accept-encoding", "").replace(" ", "").split(",")
    if len(data) > 4 * KiB and "zstd" in accepted:
        data, headers["content-encoding"] = zstandard.compress(data, 1), "zstd"
    return Response(data, headers=headers, media_type="application/json")


class Streamed(Response):
    """A reply whose bytes `produce` yields in a thread, while the request holds `turn`.

    `produce` may set the status and the headers until it first yields. An error within the first
    MiB still becomes a problem document. A later error breaks the connection.
    """

    def __init__(
        self,
        produce: Callable[["Streamed"], Generator[Buffer, None, None]],
        turn: AbstractAsyncContextManager[None],
        media_type: str,
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers()
        self._buffers, self._turn, self._ended = produce(self), turn, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        capacity: Capacity = scope["app"].state.capacity
        async with AsyncExitStack() as exits:
            await exits.enter_async_context(self._turn)
            piece = await capacity.transfer(self._next_piece)
            if self._ended and scope["method"] != "HEAD" and self.status_code != 304:
                self.headers["content-length"] = str(len(piece))
            if not self._ended:
                exits.push_async_callback(self._abandon, capacity)
                gone = asyncio.create_task(_disconnect(receive))
                exits.callback(gone.cancel)
            await send(
                {
                    "type": "http.response.start",
                    "status": self.status_code,
                    "headers": self.raw_headers,
                }
            )
            while not self._ended:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                if gone.done():
                    gone.result()
                    return
                piece = await capacity.transfer(self._next_piece)
            await send({"type": "http.response.body", "body": piece})

    async def _abandon(self, capacity: Capacity) -> None:
        if not self._ended:
            await capacity.transfer(self._buffers.close)  # Ending a lease waits for storage.

    def _next_piece(self) -> Buffer:
        parts, size = [], 0
        for buffer in self._buffers:
            parts.append(buffer)
            size += len(buffer)
            if size >= _PIECE_BYTES:
                break
        else:
            self._ended = True
        return parts[0] if len(parts) == 1 else b"".join(parts)


def download(
    request: Request,
    prepare: Callable[[Response], AbstractContextManager[Iterable[Buffer]]],
    media_type: str = "application/octet-stream",
    when_whole: Callable[[VirtualFile, Iterable[Buffer]], Iterable[Buffer]] | None = None,
) -> Response:
    """Answer a GET or a HEAD. `prepare` sets the headers and gives the bytes, in a thread.

    If it gives a VirtualFile, the request's conditions and range apply, and the bytes of a reply
    with the whole file pass through `when_whole`.
    """

    def produce(reply: Streamed) -> Generator[Buffer, None, None]:
        with prepare(reply) as content:
            buffers = (
                answer(request, reply, content) if isinstance(content, VirtualFile) else content
            )
            if when_whole and isinstance(content, VirtualFile) and reply.status_code == 200:
                buffers = when_whole(content, buffers)
            if request.method != "HEAD":
                yield from buffers

    capacity: Capacity = request.app.state.capacity
    turns = capacity.heads if request.method == "HEAD" else capacity.downloads
    return Streamed(produce, turns.take(), media_type)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

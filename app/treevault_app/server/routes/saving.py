"""Saving a request's body in a thread, once the request has a turn and memory."""

from collections.abc import Callable
from contextlib import closing
from typing import BinaryIO

from starlette.requests import Request

from treevault.transfer.writer import Writer
from treevault_app.server.http.bodies import Body
from treevault_app.server.limits.concurrency import SMALL_BODY, Capacity
from treevault_app.server.limits.estimates import to_commit, weigh_content
from treevault_schemas.budget import reserve
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, Plan
from treevault_schemas.runs.refs import Ref
from treevault_storage.repository import Repository

_WRITER_MEMORY = 32 * MiB
_BUFFERS = _WRITER_MEMORY + 16 * MiB


async def save_body(
    request: Request,
    repository: Repository,
    commit: Commit,
    upload: str | None,
    body: Body,
    read: Callable[[BinaryIO, Writer], Content],
    inflates: bool = False,
) -> Checkpoint:
    """Commit what `read` makes of the body. A body that `inflates` may unpack to any size."""
    capacity: Capacity = request.app.state.capacity
    limits = request.app.state.settings.limits
    buffers = _BUFFERS if inflates else min(_BUFFERS, 3 * body.at_most)

    def save(stream: BinaryIO) -> Checkpoint:
        reserve(buffers)
        with (
            closing(stream),
            Writer(
                repository,
                upload,
                run=commit.run,
                limits=limits,
                memory=_WRITER_MEMORY,
                plan=Plan(0 if inflates else body.size or 0, commit),
            ) as writer,
        ):
            content = read(stream, writer)
            request.state.account.resize(buffers + bytes_to_commit(repository, commit, content))
            return writer.commit(commit, content)

    if body.at_most <= SMALL_BODY and body.size is not None and not inflates:
        await capacity.reserve(body.size)
        stream = await body.whole()
        async with capacity.small_bodies.take(body.size):
            return await capacity.small(save, stream)
    async with capacity.uploads.take():
        return await capacity.transfer(save, body.file())


def bytes_to_commit(repository: Repository, commit: Commit, content: Content) -> int:
    """Estimate the memory of a content, and of writing the manifest that it goes into."""
    weight = weigh_content(content)
    nbytes = weight.held + to_commit(weight)
    if content.parts:
        nbytes += content.parts.working_bytes
    if commit.attach:
        old = repository.manifest(Ref(commit.run, commit.step or 0)).content
        nbytes += to_commit(weigh_content(old))
    return nbytes

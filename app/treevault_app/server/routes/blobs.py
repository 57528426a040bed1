"""The client's load: lease a checkpoint, read its blobs, let go."""

from collections.abc import Generator, Iterator
from typing import Annotated

from fastapi import Query, Request, Response

from treevault.client import wire
from treevault_app.server import openapi
from treevault_app.server.replies import Streamed, manifest_reply
from treevault_app.server.routing import HoldInPath, Repo, api_router
from treevault_schemas import api
from treevault_schemas.chunks import CHUNK_SIZE, Blob, Buffer, Extent, hash_of, scratch
from treevault_schemas.errors import InvalidInput
from treevault_schemas.refs import parse_ref
from treevault_schemas.store import Store

router = api_router("client")


@router.put("/v1/leases/{lease}", response_model=api.Manifest)
def take_lease(
    request: Request,
    repository: Repo,
    lease: HoldInPath,
    ref: Annotated[str, Query(examples=["gpt2@100"])],
) -> Response:
    """The manifest, whose blobs stay until the lease ends, even if the checkpoint is deleted."""
    return manifest_reply(request, repository.lease(_own(request, lease), parse_ref(ref)))


@router.post(
    "/v1/blobs/read",
    response_class=Response,
    responses={200: {"description": "The extents.", "content": {wire.FRAMES: openapi.BINARY}}},
)
async def read_blobs(request: Request, asked: api.Extents) -> Response:
    """Each extent behind one byte: 0 if it is intact, or 1 if it is damaged and zeros follow."""
    state = request.app.state
    extents = [Extent(Blob(*row[:2]), *row[2:]) for row in asked.extents]
    for blob, offset, size, _ in extents:
        if offset + size > blob.size:
            raise InvalidInput(f"{size} bytes at {offset} lie outside a blob of {blob.size}")
    total = sum(1 + extent.size for extent in extents)

    def produce(reply: Streamed) -> Generator[Buffer, None, None]:
        reply.headers["content-length"] = str(total)
        for group in _groups(extents):
            yield _read(state.repository, group)

    # One group is on its way out while the next is read.
    return Streamed(produce, state.capacity.blobs.take(min(total, 2 * CHUNK_SIZE)), wire.FRAMES)


@router.post("/v1/holds/{hold}/renew", status_code=204)
def renew_hold(request: Request, repository: Repo, hold: HoldInPath) -> None:
    """Keep an upload or a lease for another 10 minutes."""
    repository.renew(_own(request, hold))


@router.delete("/v1/holds/{hold}", status_code=204)
def release_hold(request: Request, repository: Repo, hold: HoldInPath) -> None:
    """End a lease, or abandon an upload."""
    repository.release(_own(request, hold))


def _own(request: Request, hold: str) -> str:
    """A reader's ids are kept apart, so that it cannot end an upload whose id it has learnt."""
    return hold if request.state.exchange.may_write else hash_of(f"reader {hold}".encode())[:32]


def _groups(extents: list[Extent]) -> Iterator[list[Extent]]:
    group: list[Extent] = []
    size = 0
    for extent in extents:
        if size + extent.size > CHUNK_SIZE:
            yield group
            group, size = [], 0
        group.append(extent)
        size += extent.size
    yield group


def _read(store: Store, extents: list[Extent]) -> memoryview:
    data, at = scratch(sum(1 + extent.size for extent in extents)), 0
    frames = []
    for extent in extents:
        frames.append((extent, data[at : at + 1 + extent.size]))
        at += 1 + extent.size
    bad = set(store.read([(extent, frame[1:]) for extent, frame in frames]))
    for extent, frame in frames:
        if extent in bad:
            # Neither damaged bytes nor what this memory held before may leave.
            frame[:] = wire.DAMAGED + bytes(extent.size)
        else:
            frame[:1] = wire.INTACT
    return data

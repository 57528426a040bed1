"""The client's save: ask which blobs are missing, send those, commit."""

from fastapi import Request, Response

from treevault.client import wire
from treevault_app.server import openapi
from treevault_app.server.bodies import Body, media_type
from treevault_app.server.capacity import SMALL_BODY, Capacity
from treevault_app.server.frames import BATCH_BYTES, CommitFrame, batches
from treevault_app.server.packs import check_packs
from treevault_app.server.problems import wrong_media_type
from treevault_app.server.replies import JsonReply, created
from treevault_app.server.routing import HoldInPath, Repo, api_router
from treevault_schemas import api
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.chunks import Blob, Chunk
from treevault_schemas.limits import Limits
from treevault_storage.repository import Repository

router = api_router("client")


@router.post("/v1/uploads/{upload}/missing", response_model=api.Missing)
def find_missing(repository: Repo, upload: HoldInPath, asked: api.Blobs) -> Response:
    """Pin these blobs against gc, and list those that have to be sent."""
    return JsonReply({"blobs": repository.missing(upload, [Blob(*row) for row in asked.blobs])})


@router.post("/v1/uploads/{upload}/blobs", status_code=204, openapi_extra=openapi.FRAMES)
async def put_blobs(request: Request, upload: HoldInPath) -> None:
    """Store blobs, durably. Each is 32 bytes of BLAKE3 hash, its size as a little-endian uint32,
    one byte with the planes to compress it in (0 for none), and its bytes."""
    state, body = request.app.state, _frames(request)
    async with state.capacity.blobs.take(min(body.at_most, BATCH_BYTES)):
        work = state.capacity.small if body.at_most <= SMALL_BODY else state.capacity.transfer
        async for batch in batches(body):
            await work(state.repository.put, upload, batch)


@router.post(
    "/v1/uploads/{upload}/commit",
    status_code=201,
    response_model=api.Checkpoint,
    openapi_extra=openapi.FRAMES,
)
async def commit_upload(request: Request, upload: HoldInPath) -> Response:
    """Make the checkpoint. The body is a little-endian uint64 size, a zstd frame of that size with
    a `Commit` in JSON, and any last blobs. A repeat returns the same checkpoint."""
    repository: Repository = request.app.state.repository
    capacity: Capacity = request.app.state.capacity
    body = _frames(request)
    frame = CommitFrame(body, request.app.state.settings.limits)
    size = await frame.measure() + min(body.at_most, BATCH_BYTES)
    work = capacity.small if size <= SMALL_BODY else capacity.transfer
    async with capacity.parsed.take(size):
        await frame.receive()
        last: list[Chunk] = []
        async for batch in batches(body):
            if await body.ended():
                last = batch
            else:
                await work(repository.put, upload, batch)
        return created(await work(_commit, repository, upload, frame, last))


def _frames(request: Request) -> Body:
    if media_type(request) != wire.FRAMES:
        raise wrong_media_type(media_type(request), [wire.FRAMES])
    limits: Limits = request.app.state.settings.limits
    return Body(request, limits.checkpoint_bytes + limits.manifest_bytes)


def _commit(
    repository: Repository, upload: str, frame: CommitFrame, chunks: list[Chunk]
) -> Checkpoint:
    commit, content = frame.decode()
    check_packs(repository, content, chunks)
    return repository.commit(upload, commit, content, chunks)

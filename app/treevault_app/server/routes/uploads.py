"""The client's save: ask which chunks are stored, send the others, commit."""

from typing import Annotated

from fastapi import Query, Request, Response

from treevault.client import wire
from treevault_app.server.auth.roles import needs
from treevault_app.server.http import openapi
from treevault_app.server.http.bodies import Body, media_type
from treevault_app.server.http.errors import wrong_media_type
from treevault_app.server.http.frames import BATCH_BYTES, Document, batches, decode_commit
from treevault_app.server.http.replies import compressible_reply, created
from treevault_app.server.http.routing import HoldInPath, Repo, api_router
from treevault_app.server.limits.concurrency import SLOW_SECONDS, SMALL_BODY, Capacity
from treevault_app.server.routes.saving import bytes_to_commit
from treevault_schemas import api
from treevault_schemas.chunks.chunk import Chunk, Piece, encode_sized
from treevault_schemas.errors import TooLarge
from treevault_schemas.limits import Limits, MiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, Plan

router = api_router("client")

RunInQuery = Annotated[
    str | None, Query(description="The run on whose latest checkpoint chunks may be patches.")
]
PartInQuery = Annotated[
    int | None, Query(ge=0, description="The rank of a client that saves with others.")
]
_AS_IN_THE_COMMIT = Query(description="As in the commit that is to follow.")
_LIST_BYTES = 4 * MiB


@router.post(
    "/v1/uploads/{upload}/look-up", response_model=api.Answers, openapi_extra=openapi.FRAMES
)
@needs("save")
async def look_up_chunks(
    request: Request,
    repository: Repo,
    upload: HoldInPath,
    run: RunInQuery = None,
    part: PartInQuery = None,
) -> Response:
    """Say which of the document's `wanted` chunks are stored, and keep those from gc."""
    capacity: Capacity = request.app.state.capacity
    document = Document(_frames(request), _LIST_BYTES)

    def look_up() -> Response:
        asked = document.decode()
        wanted, again = wire.decode_wanted(asked.get("wanted")), asked.get("again") is True
        answers = [
            {"chunk": chunk and encode_sized(chunk), "base": base, "room": room}
            for chunk, base, room in repository.upload(upload, run, part=part).look_up(
                wanted, again
            )
        ]
        return compressible_reply(request, dumps({"answers": answers}))

    await document.measure()
    await document.receive(capacity)
    return await capacity.small(look_up)


@router.post("/v1/uploads/{upload}/chunks", response_model=api.Chunks, openapi_extra=openapi.FRAMES)
@needs("save")
async def put_chunks(
    request: Request,
    repository: Repo,
    upload: HoldInPath,
    run: RunInQuery = None,
    part: PartInQuery = None,
    left: Annotated[int, Query(ge=0, description="The most bytes still to come, if known.")] = 0,
    step: Annotated[int | None, _AS_IN_THE_COMMIT] = None,
    overwrite: Annotated[bool, _AS_IN_THE_COMMIT] = False,
    force: Annotated[bool, _AS_IN_THE_COMMIT] = False,
    parent: Annotated[tuple[str, ...], _AS_IN_THE_COMMIT] = (),
) -> Response:
    """Store the pieces durably, having checked each one's hash, and say where they are."""
    capacity: Capacity = request.app.state.capacity
    body = _frames(request)
    commit = run and Commit(run, step, overwrite=overwrite, force=force, parents=parent)
    opened = repository.upload(upload, run, part=part, plan=Plan(left, commit) if commit else None)
    document = Document(body, _LIST_BYTES)
    work = capacity.small if body.at_most <= SMALL_BODY else capacity.transfer
    chunks: list[Chunk] = []
    size = await document.measure() + min(body.at_most, BATCH_BYTES)
    async with capacity.chunks_in.take(size, SLOW_SECONDS):
        await capacity.reserve(2 * size)  # Compressing or patching a batch copies it.
        await document.receive(capacity)
        announced = await work(lambda: wire.decode_pieces(document.decode().get("pieces")))
        try:
            async for batch in batches(body, announced):
                chunks += await work(opened.put, batch)
            await work(opened.flush)
        finally:
            opened.close()
    return compressible_reply(request, dumps({"chunks": list(map(encode_sized, chunks))}))


@router.post("/v1/uploads/{upload}/sign")
@needs("save")
def sign_write(
    request: Request, repository: Repo, upload: HoldInPath, new: api.NewPack
) -> api.SignedWrite:
    """Get a URL at which the bucket takes one new pack of this size, if `direct` is set."""
    direct = request.app.state.settings.direct
    pack, url = repository.upload(upload).sign(new.size) if direct else ("", None)
    return api.SignedWrite(url=url, pack=pack)


@router.post(
    "/v1/uploads/{upload}/commit",
    status_code=201,
    response_model=api.Checkpoint,
    openapi_extra=openapi.FRAMES,
)
@needs("save")
async def commit_upload(request: Request, repository: Repo, upload: HoldInPath) -> Response:
    """Make the checkpoint from the document's `commit` and `content`, with up to 4 MiB of pieces
    for its chunks that have no pack. A repeat returns the same checkpoint."""
    capacity: Capacity = request.app.state.capacity
    limits: Limits = request.app.state.settings.limits
    body = _frames(request)
    document = Document(body, limits.manifest_bytes)
    size = await document.measure() + min(body.at_most, BATCH_BYTES)
    work = capacity.small if size <= SMALL_BODY else capacity.transfer

    def commit(inline: list[Piece]) -> Checkpoint:
        labels, content = decode_commit(decoded, limits)
        decoded.clear()
        request.state.account.resize(
            3 * inline_bytes + bytes_to_commit(repository, labels, content)
        )
        return repository.upload(upload, labels.run).commit(labels, content, inline)

    await document.receive(capacity)
    decoded = document.decode() if size <= SMALL_BODY else await work(document.decode)
    announced = wire.decode_pieces(decoded.get("pieces"))
    if (inline_bytes := sum(size for size, _ in announced)) > BATCH_BYTES:
        raise TooLarge(f"a commit brings at most {BATCH_BYTES} bytes; send the others first")
    await capacity.reserve(inline_bytes)
    inline = [piece async for batch in batches(body, announced) for piece in batch]
    return created(request, await work(commit, inline))


def _frames(request: Request) -> Body:
    if media_type(request) != wire.FRAMES:
        raise wrong_media_type(media_type(request), [wire.FRAMES])
    limits: Limits = request.app.state.settings.limits
    return Body(request, limits.checkpoint_bytes + limits.manifest_bytes)

"""The client's load: lease a checkpoint, read ranges of its packs, let go."""

from collections.abc import Generator, Iterator
from typing import Annotated

from fastapi import Query, Request, Response

from treevault.client import wire
from treevault_app.server.auth.authorize import caller_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http import openapi
from treevault_app.server.http.replies import Streamed, manifest_reply
from treevault_app.server.http.routing import HoldInPath, Repo, api_router
from treevault_app.server.limits.concurrency import SLOW_SECONDS
from treevault_schemas import api
from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer, Span, check_pack, hash_of, scratch
from treevault_schemas.runs.refs import parse_ref

router = api_router("client")


@router.put("/v1/leases/{lease}", response_model=api.Manifest)
@needs("read")
def take_lease(
    request: Request,
    repository: Repo,
    lease: HoldInPath,
    ref: Annotated[str, Query(examples=["gpt2@100"])],
) -> Response:
    """Get a manifest, and keep its chunks until the lease ends, even if it is deleted."""
    return manifest_reply(request, *repository.manifest_text(parse_ref(ref), _own(request, lease)))


@router.post(
    "/v1/packs/read",
    response_class=Response,
    responses={200: {"description": "The spans.", "content": {wire.FRAMES: openapi.BINARY}}},
)
@needs("read")
async def read_packs(request: Request, repository: Repo, asked: api.Spans) -> Response:
    """Get the bytes of the spans, one after the other, for the client to verify."""
    spans = [Span(check_pack(pack), offset, size) for pack, offset, size in asked.spans]
    total = sum(span.size for span in spans)
    in_flight = min(total, 2 * CHUNK_SIZE)  # One group is on its way out while the next is read.

    def produce(reply: Streamed) -> Generator[Buffer, None, None]:
        reserve(in_flight)
        reply.headers["content-length"] = str(total)
        for group in _groups(spans):
            data, reads, at = scratch(sum(span.size for span in group)), [], 0
            for span in group:
                reads.append((span, data[at : at + span.size]))
                at += span.size
            repository.fetch(reads)
            yield data

    turn = request.app.state.capacity.chunks_out.take(in_flight, SLOW_SECONDS)
    return Streamed(produce, turn, wire.FRAMES)


@router.post("/v1/packs/sign")
@needs("read")
def sign_read(request: Request, repository: Repo, named: api.Pack) -> api.SignedRead:
    """Get a URL at which the bucket serves the pack for a minute, if `direct` is set."""
    url, kept = repository.sign(named.pack) if request.app.state.settings.direct else (None, [])
    return api.SignedRead(url=url, kept=kept)


@router.post("/v1/packs/suspect", status_code=204)
@needs("read")
def suspect_packs(repository: Repo, named: api.Packs) -> None:
    """Report packs in which a read met damage, so that no save reuses them unchecked."""
    repository.suspect(named.packs)


@router.post("/v1/holds/{hold}/renew", status_code=204)
@needs("read")
def renew_hold(request: Request, repository: Repo, hold: HoldInPath) -> None:
    """Keep an upload or a lease for another 10 minutes."""
    repository.renew(_own(request, hold))


@router.delete("/v1/holds/{hold}", status_code=204)
@needs("read")
def release_hold(request: Request, repository: Repo, hold: HoldInPath) -> None:
    """End a lease, or abandon an upload."""
    repository.release(_own(request, hold))


def _own(request: Request, hold: str) -> str:
    """Give a reader ids of its own, so that it cannot end an upload whose id it has learnt."""
    return hold if caller_of(request).may("save") else hash_of(f"reader {hold}".encode())[:32]


def _groups(spans: list[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    size = 0
    for span in spans:
        if size + span.size > CHUNK_SIZE:
            yield group
            group, size = [], 0
        group.append(span)
        size += span.size
    yield group

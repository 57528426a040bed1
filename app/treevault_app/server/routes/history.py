"""Looking across runs and back in time: find, the history, and the trash."""

from typing import Annotated

from fastapi import Query, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply, page_reply
from treevault_app.server.http.routing import After, Limit, Repo, api_router
from treevault_schemas import api
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.json.strict import parse_json
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.listing import Search
from treevault_schemas.runs.refs import parse_checkpoint_ref, parse_ref
from treevault_schemas.tree.scalars import decode_meta

router = api_router("runs")

OneRun = Annotated[str | None, Query(description="Only this run's.")]


@router.get("/v1/find", response_model=api.Checkpoints)
@needs("read")
def find(
    repository: Repo,
    pattern: Annotated[str, Query(description="The runs' names, such as `sweep-*`.")] = "*",
    metric: Annotated[str | None, Query(description="Without one, the newest is first.")] = None,
    mode: Annotated[Mode | None, Query(description="Default: by policy or by name.")] = None,
    tag: str | None = None,
    meta: Annotated[str, Query(description="A JSON object of keys that it must have.")] = "{}",
    limit: Annotated[int | None, Query(ge=1)] = None,
) -> Response:
    """List the checkpoints that match, best first."""
    wanted = decode_meta(parse_json(meta, "meta", nan=True))
    return page_reply(repository.find(Search(pattern, metric, mode, tag, wanted, limit)))


@router.get("/v1/history", response_model=api.Events)
@needs("read")
def history(
    repository: Repo,
    run: OneRun = None,
    after: After = None,
    limit: Limit = 1000,
    kind: Annotated[str | None, Query(description="Only this kind, such as `deleted`.")] = None,
    actor: Annotated[str | None, Query(description="Only this token's changes.")] = None,
    newest_first: bool = False,
) -> Response:
    """List the changes. `after` is the id of the event to go on from."""
    page = repository.events(run, after, limit, kind=kind, actor=actor, newest_first=newest_first)
    return page_reply(page.items, page.next)


@router.get("/v1/trash", response_model=api.Deletions)
@needs("read")
def trash(repository: Repo, run: OneRun = None) -> Response:
    """List the deletions that can be brought back, oldest first."""
    return page_reply(repository.trash(run))


@router.post("/v1/delete", response_model=api.Checkpoints)
@needs("write")
def delete(repository: Repo, asked: api.Delete) -> Response:
    """Delete all of these checkpoints or none, as one deletion."""
    refs = list(map(parse_checkpoint_ref, asked.refs))
    return page_reply(repository.delete(refs, asked.force, trash=asked.trash))


@router.post("/v1/undelete", response_model=api.Checkpoints)
@needs("write")
def undelete(repository: Repo, asked: api.Undelete) -> Response:
    """Bring checkpoints back from the trash, with their labels and tags."""
    ref = parse_ref(asked.ref)
    restored = repository.undelete(ref, asked.force, deletion=asked.deletion, name=asked.name)
    return page_reply(restored)


@router.post("/v1/damaged", response_model=api.Refs)
@needs("read")
def damaged(repository: Repo, asked: api.Refs) -> Response:
    """List those of these checkpoints whose packs are gone or are known to be damaged."""
    return JsonReply({"refs": repository.damaged(list(map(parse_ref, asked.refs)))})


@router.get("/v1/summary", response_model=api.Summary)
@needs("read")
def summary(repository: Repo) -> Response:
    """Get the repository's id, its stored bytes and its newest event."""
    return JsonReply(encode(repository.summary()))

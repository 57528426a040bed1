"""What is known about a checkpoint without reading its arrays, and changes to it."""

from typing import Annotated

from fastapi import Query, Request, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply, created, manifest_reply, page_reply
from treevault_app.server.http.routing import After, Limit, RefInPath, Repo, RunInPath, api_router
from treevault_app.server.routes.runs import Expect
from treevault_schemas import api
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.labels import decode_metrics
from treevault_schemas.runs.refs import check_run, make_ref
from treevault_schemas.tree.scalars import decode_meta
from treevault_schemas.tree.treespec import encode_treespec

router = api_router("checkpoints")


Force = Annotated[bool, Query(description="Needed where a tagged checkpoint would go.")]


@router.get("/v1/runs/{run}/checkpoints", response_model=api.Checkpoints)
@needs("read")
def list_checkpoints(
    repository: Repo, run: RunInPath, after: After = None, limit: Limit = 1000
) -> Response:
    """List the run's checkpoints by step. A run without any has an empty page."""
    page = repository.checkpoints(check_run(run), after, limit)
    return page_reply(page.items, page.next)


@router.get("/v1/runs/{run}/checkpoints/{at}/info", response_model=api.Checkpoint)
@needs("read")
def get_info(repository: Repo, ref: RefInPath) -> Response:
    """Get a checkpoint's step, tags, metrics, meta and size."""
    return JsonReply(encode(repository.checkpoint(ref)))


@router.get("/v1/runs/{run}/checkpoints/{at}/treespec", response_model=api.Treespec)
@needs("read")
def get_treespec(repository: Repo, ref: RefInPath) -> Response:
    """Get a checkpoint's structure, in protocol 1 of `torch.utils._pytree`."""
    content = repository.manifest(ref).content
    return JsonReply(encode_treespec(content.tree, content.types))


@router.get("/v1/runs/{run}/checkpoints/{at}/manifest", response_model=api.Manifest)
@needs("read")
def get_manifest(request: Request, repository: Repo, ref: RefInPath) -> Response:
    """Get a checkpoint's structure and types, and the dtype, shape and chunks of each leaf."""
    return manifest_reply(request, *repository.manifest_text(ref))


@router.delete("/v1/runs/{run}/checkpoints/{at}", status_code=204)
@needs("write")
def delete_checkpoint(
    repository: Repo,
    ref: RefInPath,
    force: Force = False,
    id: Annotated[
        str | None, Query(description="Only if it has this id, so that a repeat is safe.")
    ] = None,
) -> None:
    """Put the checkpoint in the trash."""
    repository.delete([ref if id is None else make_ref(ref.run, f"{ref.at}@{id}")], force)


@router.post("/v1/runs/{run}/checkpoints/{at}/label", response_model=api.Checkpoint)
@needs("save")
def label(repository: Repo, ref: RefInPath, given: api.Label) -> Response:
    """Merge metrics and meta into the checkpoint's own. A null removes a key."""
    changes = decode_metrics(given.metrics), decode_meta(given.meta)
    return JsonReply(encode(repository.label(ref, *changes)))


@router.post("/v1/runs/{run}/checkpoints/{at}/fork", status_code=201, response_model=api.Checkpoint)
@needs("save")
def fork(request: Request, repository: Repo, ref: RefInPath, asked: api.Fork) -> Response:
    """Start a new run with this checkpoint or a subtree of it, at the same step."""
    return created(request, repository.fork(ref, asked.run, asked.path))


@router.post("/v1/runs/{run}/checkpoints/{at}/rollback", response_model=api.Checkpoints)
@needs("write")
def rollback(
    repository: Repo, ref: RefInPath, force: Force = False, expect: Expect = None
) -> Response:
    """Make the checkpoint its run's latest. The later steps go to the trash, and are listed."""
    return page_reply(repository.rollback(ref, force, expect=expect))

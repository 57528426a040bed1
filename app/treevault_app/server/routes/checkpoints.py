"""What is known about a checkpoint without reading its arrays, and its removal."""

from typing import Annotated

from fastapi import Query, Request, Response

from treevault_app.server.replies import JsonReply, manifest_reply
from treevault_app.server.routing import After, Limit, RefInPath, Repo, RunInPath, api_router
from treevault_schemas import api
from treevault_schemas.checkpoints import encode_checkpoint
from treevault_schemas.refs import check_run
from treevault_schemas.treespec import encode_treespec

router = api_router("checkpoints")


@router.get("/v1/runs/{run}/checkpoints", response_model=api.Checkpoints)
def list_checkpoints(
    repository: Repo, run: RunInPath, after: After = None, limit: Limit = 1000
) -> Response:
    """By step. A run without checkpoints has an empty page."""
    page = repository.checkpoints(check_run(run), after, limit)
    return JsonReply({"items": list(map(encode_checkpoint, page.items)), "next": page.next})


@router.get("/v1/runs/{run}/checkpoints/{at}/info", response_model=api.Checkpoint)
def get_info(repository: Repo, ref: RefInPath) -> Response:
    """Its step, tags, metrics, meta and size."""
    return JsonReply(encode_checkpoint(repository.checkpoint(ref)))


@router.get("/v1/runs/{run}/checkpoints/{at}/treespec", response_model=api.Treespec)
def get_treespec(repository: Repo, ref: RefInPath) -> Response:
    """Its structure, in protocol 1 of `torch.utils._pytree`."""
    content = repository.manifest(ref).content
    return JsonReply(encode_treespec(content.tree, content.types))


@router.get("/v1/runs/{run}/checkpoints/{at}/manifest", response_model=api.Manifest)
def get_manifest(request: Request, repository: Repo, ref: RefInPath) -> Response:
    """Its structure, its types, and the dtype, shape and blobs of each leaf."""
    return manifest_reply(request, repository.manifest(ref))


@router.delete("/v1/runs/{run}/checkpoints/{at}", status_code=204)
def delete_checkpoint(
    repository: Repo,
    ref: RefInPath,
    force: Annotated[bool, Query(description="Needed for a tagged checkpoint.")] = False,
    id: Annotated[
        str | None, Query(description="Only if it has this id, so that a repeat is safe.")
    ] = None,
) -> None:
    """Its space comes back within a minute."""
    repository.delete(ref, force, id=id)

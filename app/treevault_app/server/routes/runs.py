"""Runs, with their tags and their retention."""

from dataclasses import asdict
from typing import Annotated

from fastapi import Path, Query, Response

from treevault.client import wire
from treevault_app.server.replies import JsonReply
from treevault_app.server.routing import After, Limit, Repo, RunInPath, api_router
from treevault_schemas import api
from treevault_schemas.checkpoints import Retention, encode_checkpoint
from treevault_schemas.refs import check_run, check_tag, make_ref

router = api_router("runs")

TagInPath = Annotated[str, Path(examples=["prod"])]


@router.get("/v1/runs", response_model=api.Runs)
def list_runs(repository: Repo, after: After = None, limit: Limit = 1000) -> Response:
    """Those with a checkpoint, by name."""
    page = repository.runs(after, limit)
    return JsonReply({"items": list(map(wire.encode_run, page.items)), "next": page.next})


@router.put("/v1/runs/{run}/tags/{tag}", response_model=api.Checkpoint)
def put_tag(repository: Repo, run: RunInPath, tag: TagInPath, target: api.Tag) -> Response:
    """Point the tag at a checkpoint, moving it if it exists."""
    tagged = repository.tag(make_ref(run, str(target.at)), check_tag(tag))
    return JsonReply(encode_checkpoint(tagged))


@router.delete("/v1/runs/{run}/tags/{tag}", status_code=204)
def delete_tag(repository: Repo, run: RunInPath, tag: TagInPath) -> None:
    """Remove the tag, not its checkpoint."""
    repository.untag(check_run(run), check_tag(tag))


@router.get("/v1/runs/{run}/retention", response_model=api.Retention)
def get_retention(repository: Repo, run: RunInPath) -> Response:
    """The run's policy. One that was never set keeps everything."""
    return JsonReply(asdict(repository.retention(check_run(run))))


@router.put("/v1/runs/{run}/retention", response_model=api.Removed)
def put_retention(
    repository: Repo,
    run: RunInPath,
    policy: api.Retention,
    dry_run: Annotated[bool, Query(description="Change nothing; show what would go.")] = False,
) -> Response:
    """Replace the policy. It applies now and after each commit."""
    removed = repository.set_retention(check_run(run), Retention(**dict(policy)), dry_run)
    return JsonReply({"removed": list(map(encode_checkpoint, removed)), "dry_run": dry_run})

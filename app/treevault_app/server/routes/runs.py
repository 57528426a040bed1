"""Runs, with their tags and their retention."""

from typing import Annotated, cast

from fastapi import Path, Query, Response

from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply, page_reply
from treevault_app.server.http.routing import After, Limit, Repo, RunInPath, api_router
from treevault_schemas import api
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.runs.refs import check_run, check_tag, make_ref
from treevault_schemas.runs.retention import Rules
from treevault_schemas.store import ANYWHERE

router = api_router("runs")

TagInPath = Annotated[str, Path(examples=["prod"])]
RunId = Annotated[str | None, Query(description="Only if the run has this id; any other is a 409.")]
Expect = Annotated[
    str | None,
    Query(
        description="Only if exactly these checkpoints would go: the SHA-256 of their ids, sorted, "
        "each on a line. Any other list is a 409."
    ),
]


@router.get("/v1/runs", response_model=api.Runs)
@needs("read")
def list_runs(repository: Repo, after: After = None, limit: Limit = 1000) -> Response:
    """List by name the runs that have a checkpoint."""
    page = repository.runs(after, limit)
    return page_reply(page.items, page.next)


@router.get("/v1/runs/{run}", response_model=api.Run)
@needs("read")
def get_run(repository: Repo, run: RunInPath) -> Response:
    """Get one run. A name that was given up in a rename leads to the renamed run."""
    return JsonReply(encode(repository.run(run)))


@router.post("/v1/runs/{run}/rename", status_code=204)
@needs("write")
def rename(repository: Repo, run: RunInPath, name: api.Name, id: RunId = None) -> None:
    """Give the run another name. Its history, its trash and its children follow."""
    repository.rename(run, name.run, id=id)


@router.delete("/v1/runs/{run}", response_model=api.Checkpoints)
@needs("write")
def delete_run(
    repository: Repo,
    run: RunInPath,
    force: Annotated[bool, Query(description="Needed for a run that has tags.")] = False,
    id: RunId = None,
    expect: Expect = None,
) -> Response:
    """Put the run in the trash, with its tags and its policy."""
    return page_reply(repository.delete_run(run, force, id=id, expect=expect))


@router.put("/v1/runs/{run}/tags/{tag}", response_model=api.Checkpoint)
@needs("save")
def put_tag(repository: Repo, run: RunInPath, tag: TagInPath, target: api.Tag) -> Response:
    """Point the tag at a checkpoint, moving it if it exists."""
    expect = target.expect if "expect" in target.model_fields_set else ANYWHERE
    tagged = repository.tag(make_ref(run, str(target.at)), check_tag(tag), expect)
    return JsonReply(encode(tagged))


@router.delete("/v1/runs/{run}/tags/{tag}", status_code=204)
@needs("write")
def delete_tag(
    repository: Repo,
    run: RunInPath,
    tag: TagInPath,
    expect: Annotated[int | None, Query(ge=0, description="Only if it is at this step.")] = None,
) -> None:
    """Remove the tag, not its checkpoint."""
    repository.untag(run, tag, ANYWHERE if expect is None else expect)


@router.get("/v1/runs/{run}/retention", response_model=api.Retention)
@needs("read")
def get_retention(repository: Repo, run: RunInPath) -> Response:
    """Get the run's policy. One that was never set keeps everything."""
    return JsonReply(encode(repository.retention(check_run(run))))


@router.put("/v1/runs/{run}/retention", response_model=api.Removed)
@needs("write")
def put_retention(
    repository: Repo,
    run: RunInPath,
    policy: api.Retention,
    dry_run: Annotated[bool, Query(description="Change nothing; show what would go.")] = False,
    apply: Annotated[bool, Query(description="With false, it first acts at the next step.")] = True,
    id: RunId = None,
    expect: Expect = None,
) -> Response:
    """Change the rules that are given. What the new policy does not keep goes to the trash."""
    rules = cast(Rules, policy.model_dump(exclude_unset=True))
    removed = repository.set_retention(run, rules, dry_run, id=id, expect=expect, apply=apply)
    return JsonReply({"removed": list(map(encode, removed)), "dry_run": dry_run})

"""The read routes of the Hugging Face Hub, with a run as the repository.

Clients differ in the parameters that they add, so unknown ones are ignored here.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC
from functools import partial
from urllib.parse import parse_qs, quote

from fastapi import APIRouter, Request, Response

from treevault.formats.virtual_file import VirtualFile
from treevault_app.server.auth.authorize import base_path, caller_of
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.downloads import attach, etag_of
from treevault_app.server.http.errors import Problem
from treevault_app.server.http.replies import JsonReply, download
from treevault_app.server.http.routing import Repo
from treevault_app.server.routes.checksums import noting_sha256, sha256_of
from treevault_app.server.routes.revisions import (
    MAIN,
    Revision,
    find_run,
    hub_problem,
    open_revision,
)
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import Damaged, Unsupported
from treevault_schemas.store import every_item
from treevault_schemas.tree.scalars import Json

OWNER = "treevault"
"""Some clients insist on `owner/name`, so each run is also the repository `treevault/<run>`."""

router = APIRouter(include_in_schema=False)
_models, _files = APIRouter(), APIRouter()


@_files.api_route("/{run}/resolve/{revision}/{name:path}", methods=["GET", "HEAD"])
@needs("read")
async def resolve(request: Request, store: Repo, run: str, revision: str, name: str) -> Response:
    """Send one file. A revision that can move is redirected to its present commit, so that a
    client downloads the bytes that its HEAD request described."""

    @contextmanager
    def prepare(reply: Response) -> Iterator[VirtualFile | tuple[()]]:
        with open_revision(store, run, revision) as found:
            if name not in found.files:
                raise found.missing(name)
            reply.headers["x-repo-commit"] = found.commit
            if revision == found.commit:
                attach(reply, name.rpartition("/")[2])
                yield found.files[name]
            else:
                pinned = quote(f"/{OWNER}/{run}/resolve/{found.commit}/{name}")
                reply.status_code = 307
                reply.headers["location"] = base_path(request) + pinned
                reply.headers["cache-control"] = "no-store"
                yield ()

    return download(request, prepare, when_whole=partial(noting_sha256, store))


@_models.get("/{run}")
@_models.get("/{run}/revision/{revision}")
@needs("read")
def model_info(store: Repo, run: str, revision: str = MAIN) -> Response:
    with open_revision(store, run, revision) as found:
        siblings = [
            {"rfilename": name, "size": file.size, "blobId": etag_of(file)}
            for name, file in found.files.items()
        ]
    modified = found.checkpoint.created.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return JsonReply(
        _model(run) | {"sha": found.commit, "lastModified": modified, "siblings": siblings}
    )


@_models.get("/{run}/tree/{revision}")
@_models.get("/{run}/tree/{revision}/{folder:path}")
@needs("read")
def list_tree(
    store: Repo, run: str, revision: str, folder: str = "", recursive: bool = False
) -> Response:
    start = f"{folder.strip('/')}/".lstrip("/")
    with open_revision(store, run, revision) as found:
        below = [
            entry
            for path, entry in _entries(found).items()
            if path.startswith(start) and (recursive or "/" not in path[len(start) :])
        ]
        # Only a recursive listing is used to verify. Damage is left for the download to report.
        for entry in below if recursive else ():
            with suppress(Damaged):
                if (file := found.files.get(entry["path"])) and (known := sha256_of(store, file)):
                    entry["lfs"] = {"oid": known, "size": file.size, "pointerSize": 0}
    if start and not below:
        raise found.missing(folder)
    return JsonReply(below)


@_models.post("/{run}/paths-info/{revision}")
@needs("read")
async def paths_info(request: Request, store: Repo, run: str, revision: str) -> Response:
    def look_up(form: bytes) -> Response:
        with open_revision(store, run, revision) as found:
            entries = _entries(found)
        paths = dict.fromkeys(parse_qs(form.decode(errors="replace")).get("paths", []))
        return JsonReply([entries[path] for path in paths if path in entries])

    reply: Response = await request.app.state.capacity.small(look_up, await request.body())
    return reply


@_models.get("/{run}/refs")
@needs("read")
def list_refs(store: Repo, run: str) -> Response:
    """List the run's tags, and `main`. A tag is left out if its checkpoint is no model."""

    def refs(kind: str, names: list[str]) -> Iterator[Json]:
        for name in names:
            try:
                with open_revision(store, run, name) as found:
                    yield {"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": found.commit}
            except Problem as problem:
                if problem.status_code not in (404, Unsupported.status):
                    raise

    find_run(store, run)
    checkpoints = every_item(partial(store.checkpoints, run))
    tags = sorted(tag for checkpoint in checkpoints for tag in checkpoint.tags if tag != MAIN)
    branches = list(refs("heads", [MAIN]))
    return JsonReply(
        {"branches": branches, "tags": list(refs("tags", tags)), "converts": [], "pullRequests": []}
    )


@_models.get("/{run}/auth-check")
@needs("read")
def check_access(store: Repo, run: str) -> None:
    find_run(store, run)


@router.get("/api/models")
@needs("read")
def list_models(store: Repo, search: str = "") -> Response:
    names = (run.name for run in every_item(store.runs))
    return JsonReply([_model(name) for name in names if search.lower() in name.lower()])


@router.get("/api/whoami-v2")
@needs("read")
async def whoami(request: Request) -> Response:
    """Name the caller, as `hf auth login` asks before it keeps a token."""
    name = caller_of(request).name or OWNER
    token = {"displayName": name, "role": "read"}
    auth = {"type": "access_token", "accessToken": token}
    return JsonReply({"type": "user", "name": name, "orgs": [], "auth": auth})


for _owner in (f"/{OWNER}", ""):
    router.include_router(_models, prefix=f"/api/models{_owner}")
    router.include_router(_files, prefix=_owner)


@router.api_route("/api/models/{owner}/{rest:path}", methods=["GET", "POST"])
@router.api_route("/{owner}/{run}/resolve/{rest:path}", methods=["GET", "HEAD"])
@needs("read")
async def refuse_other_owners(owner: str) -> None:
    """Refuse any other owner, since `google/gemma` is not the run `gemma`."""
    detail = f"a repository here is <run> or {OWNER}/<run>, and this is none of its routes"
    raise hub_problem("RepoNotFound", 404, "no_route", detail)


def _model(run: str) -> dict[str, Json]:
    return {"id": run, "modelId": run, "private": True, "gated": False, "tags": []}


def _entries(found: Revision) -> dict[str, Json]:
    """Describe every file, and every folder that holds one, by its path."""
    entries: dict[str, Json] = {}
    for path, file in found.files.items():
        entries[path] = {"type": "file", "path": path, "size": file.size, "oid": etag_of(file)}
        while (path := path.rpartition("/")[0]) and path not in entries:
            oid = hash_of(f"{found.commit}{path}".encode())[:40]
            entries[path] = {"type": "directory", "path": path, "size": 0, "oid": oid}
    return dict(sorted(entries.items()))

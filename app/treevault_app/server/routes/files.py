"""The files beside a checkpoint's tree, one by one or as the model's folder."""

import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, BinaryIO

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel

from treevault.adapters.casts import CastTo
from treevault.exchange.casts import cast
from treevault.exchange.folder import folder_of
from treevault.formats.body import read_file
from treevault.formats.virtual_file import VirtualFile, stored_file
from treevault.transfer.writer import Writer
from treevault_app.server.auth.roles import needs
from treevault_app.server.http import openapi
from treevault_app.server.http.bodies import Body
from treevault_app.server.http.downloads import PinnedId, attach, pinned_reader
from treevault_app.server.http.negotiation import refuse_encoded
from treevault_app.server.http.replies import JsonReply, created, download
from treevault_app.server.http.routing import After, KeyedUpload, Limit, RefInPath, Repo, api_router
from treevault_app.server.routes.saving import save_body
from treevault_schemas import api
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import PathNotFound, did_you_mean
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import check_file_name
from treevault_schemas.runs.checkpoints import Checkpoint, Commit

router = api_router("files")

_FILES = "/v1/runs/{run}/checkpoints/{at}/files"
_FILE = _FILES + "/{name:path}"
NameInPath = Annotated[str, Path(description="It may hold slashes.", examples=["config.json"])]


class File(BaseModel):
    name: str
    size: int


class Files(BaseModel):
    items: list[File]
    next: str | None


@router.get(_FILES, response_model=Files)
@needs("read")
def list_files(
    repository: Repo, ref: RefInPath, after: After = None, limit: Limit = 1000
) -> Response:
    """List the checkpoint's files by name."""
    files = repository.manifest(ref).content.files
    names = sorted(name for name in files if name > (after or ""))
    items = [{"name": name, "size": files[name].form.nbytes} for name in names[:limit]]
    return JsonReply({"items": items, "next": names[limit - 1] if len(names) > limit else None})


@router.head(_FILE, response_class=Response, name="get_file_headers")
@router.get(_FILE, response_class=Response, responses=openapi.downloads("The file.", openapi.FILE))
@needs("read")
async def get_file(
    request: Request, repository: Repo, ref: RefInPath, name: NameInPath, id: PinnedId = None
) -> Response:
    """Get one file, always as an attachment. Every byte is verified before it is sent."""

    @contextmanager
    def prepare(reply: Response) -> Iterator[VirtualFile]:
        with pinned_reader(repository, ref, id, reply) as reader:
            files = reader.content.files
            if name not in files:
                hint = did_you_mean(name, files)
                raise PathNotFound(f"{reader.checkpoint.ref} has no file {name!r:.200}{hint}")
            attach(reply, name.rpartition("/")[2])
            yield stored_file(reader, files[name])

    return download(request, prepare)


@router.put(
    _FILE,
    status_code=201,
    response_model=api.Checkpoint,
    openapi_extra={"requestBody": {"required": True, "content": openapi.FILE}},
)
@needs("save")
async def put_file(
    request: Request,
    repository: Repo,
    ref: RefInPath,
    name: NameInPath,
    upload: KeyedUpload,
    overwrite: Annotated[bool, Query(description="Replace a file with other bytes.")] = False,
    force: Annotated[bool, Query(description="Replace one of a tagged checkpoint too.")] = False,
) -> Response:
    """Add the body to the checkpoint as a file. The reply comes once it is durable."""
    check_file_name(name)
    refuse_encoded(request)
    body = Body(request, request.app.state.settings.limits.checkpoint_bytes)
    found = await request.app.state.capacity.small(repository.checkpoint, ref)
    commit = Commit(found.run, found.step, overwrite=overwrite, force=force, attach=True)

    def read(stream: BinaryIO, writer: Writer) -> Content:
        return Content(None, files={name: read_file(stream, writer, body.size)})

    saved = await save_body(request, repository, commit, upload, body, read)
    return created(request, saved, "files", *name.split("/"))


@router.get(
    "/v1/runs/{run}/checkpoints/{at}/folder",
    response_class=Response,
    responses={200: {"description": "A tar archive.", "content": openapi.FILE}},
)
@needs("read")
async def get_folder(
    request: Request,
    repository: Repo,
    ref: RefInPath,
    path: Annotated[str, Query(description="The model's weights, such as `['ema']`.")] = "",
    dtype: Annotated[CastTo | None, Query(description="Cast floating-point arrays.")] = None,
    id: PinnedId = None,
) -> Response:
    """Get the folder that `export` writes and `from_pretrained` loads, as one tar archive."""

    @contextmanager
    def prepare(reply: Response) -> Iterator[Iterator[Buffer]]:
        with pinned_reader(repository, ref, id, reply) as reader:
            files = folder_of(cast(reader, dtype), path)
            attach(reply, f"{folder_name(reader.checkpoint)}.tar")
            yield _tar(reader.checkpoint, files)

    return download(request, prepare)


def folder_name(checkpoint: Checkpoint) -> str:
    """Name a checkpoint's folder, such as `gpt2-400`, with characters that any system allows."""
    return re.sub(r"^\W|[^\w.-]", "_", checkpoint.run)[:60] + f"-{checkpoint.step}"


def _tar(checkpoint: Checkpoint, files: Mapping[str, VirtualFile]) -> Iterator[Buffer]:
    # `tarfile` can only push bytes into a file, so it makes the headers and this yields the rest.
    for name, file in files.items():
        member = tarfile.TarInfo(f"{folder_name(checkpoint)}/{name}")
        member.size, member.mtime = file.size, int(checkpoint.created.timestamp())
        yield member.tobuf()
        yield from file
        yield bytes(-file.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)

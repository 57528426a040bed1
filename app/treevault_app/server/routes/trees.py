"""A tree in a body, and a tree in a reply, in any format."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, BinaryIO
from urllib.parse import quote

from fastapi import Query, Request, Response

from treevault.adapters.casts import CastTo
from treevault.exchange.casts import cast
from treevault.formats import LEAF_OUTPUTS
from treevault.formats.single_leaf import leaf_form
from treevault.formats.view import View
from treevault.transfer.writer import Writer
from treevault_app.server.auth.roles import needs
from treevault_app.server.http import openapi
from treevault_app.server.http.bodies import Body
from treevault_app.server.http.downloads import PinnedId, attach, pinned_reader
from treevault_app.server.http.negotiation import FormatName, OutputName, body_format, reply_format
from treevault_app.server.http.replies import created, download
from treevault_app.server.http.routing import KeyedUpload, RefInPath, Repo, RunInPath, api_router
from treevault_app.server.routes.saving import save_body
from treevault_schemas import api
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import parse_json
from treevault_schemas.limits import Limits
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.tree.scalars import decode_meta

router = api_router("checkpoints")


@router.post(
    "/v1/runs/{run}/checkpoints",
    status_code=201,
    response_model=api.Checkpoint,
    openapi_extra={"requestBody": {"required": True, "content": openapi.TREES}},
)
@needs("save")
async def save(
    request: Request,
    repository: Repo,
    run: RunInPath,
    upload: KeyedUpload,
    tag: Annotated[list[str], Query(default_factory=list, description="Tags to point at it.")],
    metric: Annotated[list[str], Query(default_factory=list, description="Each as `loss:2.3`.")],
    parent: Annotated[list[str], Query(default_factory=list, description="Refs it was made from.")],
    step: Annotated[int | None, Query(ge=0, description="Default: the highest plus one.")] = None,
    meta: Annotated[str, Query(description="A JSON object.")] = "{}",
    overwrite: Annotated[bool, Query(description="Replace the step's other content.")] = False,
    force: Annotated[bool, Query(description="Overwrite a tagged checkpoint too.")] = False,
    replaces: Annotated[str | None, Query(description="Only if the step has this id.")] = None,
    format: Annotated[FormatName | None, Query(description="Overrides Content-Type.")] = None,
) -> Response:
    """Save the body as a checkpoint. The reply comes once it is durable."""
    limits: Limits = request.app.state.settings.limits
    labels = _metrics(metric), decode_meta(parse_json(meta, "meta", nan=True)), tuple(tag)
    commit = Commit(run, step, *labels, overwrite, force, tuple(parent), replaces=replaces)
    chosen = body_format(request, format)
    if chosen.name == "json":
        body = Body(request, limits.json_bytes, " for JSON; msgpack has room for more")
    else:
        body = Body(request, limits.checkpoint_bytes)

    def read(stream: BinaryIO, writer: Writer) -> Content:
        return chosen.read(stream, writer, repository.types(), repository.scratch)

    saved = await save_body(request, repository, commit, upload, body, read, chosen.name == "npz")
    return created(request, saved)


@router.head("/v1/runs/{run}/checkpoints/{at}", response_class=Response, name="load_headers")
@router.get(
    "/v1/runs/{run}/checkpoints/{at}",
    response_class=Response,
    responses=openapi.downloads("The tree.", openapi.TREES | openapi.LEAVES),
)
@needs("read")
async def load(
    request: Request,
    repository: Repo,
    ref: RefInPath,
    format: Annotated[OutputName | None, Query(description="Overrides Accept.")] = None,
    path: Annotated[str, Query(description="A subtree, such as `['opt'][0].mu`.")] = "",
    slice: Annotated[str | None, Query(description="Of one array, such as `0:2,::4`.")] = None,
    dtype: Annotated[CastTo | None, Query(description="Cast floating-point arrays.")] = None,
    flat: Annotated[bool, Query(description="As a treespec and a list of leaves.")] = False,
    id: PinnedId = None,
) -> Response:
    """Get the tree, a subtree, or a slice of one array. Every byte is verified first."""
    chosen = reply_format(request.headers.get("accept", ""), format)

    @contextmanager
    def prepare(reply: Response) -> Iterator[Iterable[Buffer]]:
        with pinned_reader(repository, ref, id, reply) as reader:
            view = View(cast(reader, dtype), path, slice)
            reply.headers["vary"] = "accept"
            if format or chosen.name != "json":
                attach(reply, _file_stem(reader.checkpoint, path) + chosen.suffix)
            if chosen.name in LEAF_OUTPUTS:
                form = leaf_form(view)
                reply.headers["treevault-dtype"] = quote(form.dtype)[:1000]
                reply.headers["treevault-shape"] = ",".join(map(str, form.shape))
            yield chosen.prepare(view, flat)

    return download(request, prepare, chosen.media_type)


def _file_stem(checkpoint: Checkpoint, path: str) -> str:
    """Name a download after its checkpoint and the words of its path: gpt2-100-opt.0.mu."""
    words = ".".join(re.findall(r"[\w-]+", path))[-100:]
    return f"{checkpoint.run}-{checkpoint.step}{'-' * bool(words)}{words}"


def _metrics(given: list[str]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for item in given:
        name, _, value = item.rpartition(":")
        if name in metrics:
            raise InvalidInput(f"the metric {name!r:.200} is given twice")
        # The + of 1e+30 arrives as a space unless the sender escaped it.
        value = value.replace("e ", "e+")
        try:
            metrics[name] = float(value)
        except ValueError:
            raise InvalidInput(f"a metric is written as loss:2.3, not {item!r:.200}") from None
        if math.isinf(metrics[name]) and "inf" not in value.lower():
            raise InvalidInput(f"the metric {item!r:.200} overflows float64")
    return metrics

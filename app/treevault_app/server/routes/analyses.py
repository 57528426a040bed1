"""The HTTP routes of the analyses."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from treevault import analysis
from treevault.analysis import LocalAnalyses
from treevault.analysis.averaging.mean import MAX_AVERAGED
from treevault_app.server.auth.roles import needs
from treevault_app.server.http.replies import JsonReply, created
from treevault_app.server.http.routing import KeyedUpload, RefInPath, Repo, RunInPath, api_router
from treevault_schemas import api
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.labels import decode_metrics
from treevault_schemas.runs.refs import parse_ref
from treevault_schemas.tree.scalars import decode_meta

RefInQuery = Annotated[str, Query(description="`run@step`, `run@tag` or `run`.", examples=["gpt2"])]
Subtree = Annotated[str, Query(description="Only this subtree.", examples=["['model']"])]

router = api_router("analysis")


class Average(BaseModel):
    """The checkpoints to average, and what to save the mean as."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"refs": ["gpt2@100", "gpt2@200"]}]}
    )
    refs: list[StrictStr] = Field(min_length=1, max_length=MAX_AVERAGED)
    weights: list[StrictFloat] | None = Field(None, description="One for each ref.")
    path: StrictStr = Field("", description="Average this subtree, which becomes the whole tree.")
    exclude_files: list[StrictStr] = Field([], max_length=100, description="Shell patterns.")
    step: StrictInt | None = Field(None, description="Left out, the run's highest plus one.")
    metrics: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    tags: list[StrictStr] = []
    parents: list[StrictStr] = Field([], description="Parents to record before `refs`.")
    overwrite: StrictBool = False
    force: StrictBool = False
    compress: StrictBool = False


@router.get("/v1/diff", response_model=analysis.Diff)
@needs("read")
async def diff(
    request: Request,
    repository: Repo,
    a: RefInQuery,
    b: RefInQuery,
    path: Subtree = "",
    path_b: Annotated[str | None, Query(description="The subtree of `b`, if not `path`.")] = None,
    layers: Annotated[bool, Query(description="Also say how far each layer moved.")] = False,
) -> Response:
    """Say what differs from one checkpoint to another. Leaves with equal hashes are not read."""
    refs = parse_ref(a), parse_ref(b)
    return await _answer(request, LocalAnalyses(repository).diff, *refs, path, layers, path_b)


@router.get("/v1/runs/{run}/checkpoints/{at}/stats", response_model=list[analysis.LeafStats])
@needs("read")
async def stats(request: Request, repository: Repo, ref: RefInPath, path: Subtree = "") -> Response:
    """Get each leaf's range, mean, standard deviation, histogram, and NaN and Inf counts."""
    return await _answer(request, LocalAnalyses(repository).stats, ref, path)


@router.get("/v1/runs/{run}/nonfinite", response_model=analysis.Nonfinite | None)
@needs("read")
async def first_nonfinite(
    request: Request,
    repository: Repo,
    run: RunInPath,
    strict: Annotated[bool, Query(description="Count masks and placeholders too.")] = False,
    after: Annotated[int | None, Query(description="Search only the steps above this.")] = None,
    path: Subtree = "",
) -> Response:
    """Find the run's first leaves and first metrics with a NaN or an Inf, or null."""
    search = LocalAnalyses(repository).first_nonfinite
    return await _answer(request, search, run, strict, after, path)


@router.post("/v1/runs/{run}/average", status_code=201, response_model=api.Checkpoint)
@needs("save")
async def average(
    request: Request, repository: Repo, run: RunInPath, body: Average, upload: KeyedUpload
) -> Response:
    """Save the mean of some checkpoints' weights. Counters and plain values come from the last."""
    labels = decode_metrics(body.metrics), decode_meta(body.meta), tuple(body.tags)
    commit = Commit(run, body.step, *labels, body.overwrite, body.force, tuple(body.parents))
    refs = [parse_ref(ref) for ref in body.refs]
    options = body.compress, body.path, body.weights, body.exclude_files
    work = partial(LocalAnalyses(repository).average, refs, commit, *options, upload)
    return created(request, await request.app.state.capacity.long(work))


async def _answer(request: Request, analyse: Callable[..., object], *args: object) -> Response:
    # The JSON of 100,000 leaves takes long enough to stall the event loop.
    reply: Response = await request.app.state.capacity.long(
        lambda: JsonReply(analysis.to_json(analyse(*args)))
    )
    return reply

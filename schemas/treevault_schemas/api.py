"""The JSON of the HTTP API. Requests are checked against these models; replies are described."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr

from treevault_schemas.chunks import CHUNK_SIZE
from treevault_schemas.descriptions import Kind

Hash = Annotated[StrictStr, Field(pattern="^[0-9a-f]{64}$", description="BLAKE3, in hex.")]
ExtentHash = Annotated[StrictStr, Field(pattern="^([0-9a-f]{32}){1,2}$")]
Size = Annotated[StrictInt, Field(ge=1, le=CHUNK_SIZE)]
Offset = Annotated[StrictInt, Field(ge=0, lt=CHUNK_SIZE)]
Count = Annotated[StrictInt, Field(ge=1)]
Next = Annotated[str | None, Field(description="The next page's `after`; null on the last page.")]
_PAIR = Field(min_length=2, max_length=2)
BlobRow = Annotated[list[Hash | Size], _PAIR, Field(description="A hash and a size.")]

_HASH = "6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85"


def _example(**fields: Any) -> ConfigDict:
    return ConfigDict(extra="forbid", json_schema_extra={"examples": [fields]})


class Problem(BaseModel):
    """An error, as in RFC 9457."""

    model_config = _example(
        title="Unprocessable Entity",
        status=422,
        code="invalid_input",
        detail="['w']: 300 does not fit int8",
        path="['w']",
        request_id="5f0c1e7a9b3d4c62",
    )
    title: str
    status: int
    code: str = Field(description="Stable, for programs.")
    detail: str = Field(description="The cause, for people.")
    path: str | None = Field(None, description="The first place in the tree at fault.")
    request_id: str = Field(description="Also in the server's log.")


class Checkpoint(BaseModel):
    model_config = _example(
        ref="gpt2@100",
        run="gpt2",
        step=100,
        tags=["warm"],
        metrics={"loss": 2.31},
        meta={"git": "3f2a"},
        created="2026-03-01T12:00:00+00:00",
        nbytes=497759232,
        new_bytes=4718592,
        id="9d1c4b0e7f3a4d2b8c6e5a1f0b9d8c7e",
    )
    ref: str
    run: str
    step: int
    tags: list[str]
    metrics: dict[str, Any] = Field(description='Numbers; a NaN is `{"$float": "nan"}`.')
    meta: dict[str, Any]
    created: datetime
    nbytes: int = Field(description="The bytes of its arrays.")
    new_bytes: int = Field(description="The bytes that its save added to the repository.")
    id: str = Field(description="An overwritten step gets a new one.")


class Checkpoints(BaseModel):
    items: list[Checkpoint]
    next: Next


class Run(BaseModel):
    name: str
    checkpoints: int
    latest_step: int
    updated: datetime
    nbytes: int = Field(description="The sum over its checkpoints, as if each were a file.")
    stored_bytes: int = Field(description="The bytes of the distinct blobs that they use.")


class Runs(BaseModel):
    items: list[Run]
    next: Next


class TreespecNode(BaseModel):
    """A node in protocol 1 of `torch.utils._pytree`. A leaf has a null type."""

    type: str | None
    context: Any
    children_spec: list["TreespecNode"]


Treespec = Annotated[list[Literal[1] | TreespecNode], _PAIR]


class Description(BaseModel):
    """Enough to check and rebuild a node without its class."""

    model_config = _example(kind="dataclass", fields=["step", "params"])
    kind: Kind
    fields: list[StrictStr] = Field([], description="Of a namedtuple or a dataclass.")


class NamedDescription(BaseModel):
    name: str
    kind: Kind
    fields: list[str]
    built_in: bool


class Descriptions(BaseModel):
    items: list[NamedDescription]
    next: Next


class Content(BaseModel):
    """A treespec, and one record for each leaf as rows over the tables of blobs and forms."""

    treespec: Treespec
    types: dict[str, Description]
    blobs: list[BlobRow]
    forms: list[dict[str, Any]] = Field(description="Dtypes and shapes, with flags.")
    leaves: list[Any]


class Manifest(BaseModel):
    checkpoint: Checkpoint
    content: Content


class Commit(BaseModel):
    """The JSON in a commit's first frame."""

    model_config = ConfigDict(extra="forbid")
    run: StrictStr
    step: StrictInt | None = None
    metrics: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    tags: list[StrictStr] = []
    overwrite: StrictBool = False
    force: StrictBool = False
    content: Any


class Tag(BaseModel):
    model_config = _example(at=100)
    at: StrictInt | StrictStr = Field(description="A step, another tag, `latest` or `best`.")


class Retention(BaseModel):
    """A checkpoint stays if any rule keeps it. With no rule, all stay."""

    model_config = _example(keep_last=3, keep_every=1000, keep_best=2, metric="loss", mode="min")
    keep_last: Count | None = None
    keep_every: Count | None = None
    keep_best: Count | None = None
    metric: StrictStr | None = Field(None, description="What `keep_best` and `best` rank by.")
    mode: Literal["min", "max"] = "min"


class Removed(BaseModel):
    removed: list[Checkpoint] = Field(description="In a dry run, those that would be removed.")
    dry_run: bool


class Damage(BaseModel):
    ref: str
    paths: list[str] = Field(description="Empty if the manifest itself is damaged.")
    cause: str


class Verified(BaseModel):
    ok: bool
    checkpoints: int
    blobs: int
    damage: list[Damage]
    problems: list[str] = Field(description="Faults of the repository as a whole.")


class Collected(BaseModel):
    blobs: int
    nbytes: int


class Blobs(BaseModel):
    model_config = _example(blobs=[[_HASH, 3]])
    blobs: list[tuple[Hash, Size]] = Field(description="Each a hash and a size.")


class Missing(BaseModel):
    blobs: list[BlobRow]


class Extents(BaseModel):
    model_config = _example(extents=[[_HASH, 3, 0, 3, _HASH]])
    extents: list[tuple[Hash, Size, Offset, Size, ExtentHash]] = Field(
        description="Each a blob's hash and size, then a range's offset, size and hash."
    )


class Health(BaseModel):
    status: Literal["ok"]

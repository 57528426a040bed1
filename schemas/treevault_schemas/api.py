"""The JSON of the HTTP API. Requests are checked against these models; replies are described."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, StrictStr, create_model

from treevault_schemas import store
from treevault_schemas.chunks.chunk import CHUNK_SIZE, MAX_OFFSET
from treevault_schemas.runs import checkpoints, events, listing, reports, trash
from treevault_schemas.tree.types import Kind

Count = Annotated[StrictInt, Field(ge=1)]
Next = Annotated[str | None, Field(description="The next page's `after`; null on the last page.")]
Labels = Annotated[dict[str, Any], Field(description='A NaN is `{"$float": "nan"}`.')]
_PAIR = Field(min_length=2, max_length=2)
_ChunkRow = Annotated[
    list[StrictStr | StrictInt],
    Field(description="A size; then the hash, pack, offset and length of the chunk and its bases."),
]


def _reply(cls: Any, **nested: Any) -> Any:
    """Build the model of a dataclass's JSON, as `json.dataclasses.encode` writes it."""
    hints = get_type_hints(cls)
    types = {
        name: get_type_hints(getattr(cls, name).fget)["return"]
        for name in getattr(cls, "computed", ())
    } | {
        field.name: Labels if get_origin(hints[field.name]) is Mapping else hints[field.name]
        for field in fields(cls)
    }
    required: dict[str, Any] = {name: (hint, ...) for name, hint in (types | nested).items()}
    return create_model(cls.__name__, **required)


def _page(name: str, item: Any) -> Any:
    return create_model(name, items=(list[item], ...), next=(Next, ...))


Checkpoint = _reply(checkpoints.Checkpoint)
Event = _reply(events.Event, checkpoint=Checkpoint | None)
News = _reply(events.News, events=list[Event])  # type: ignore[valid-type]
Deletion = _reply(trash.Deletion, checkpoints=list[Checkpoint])  # type: ignore[valid-type]
Verified = _reply(reports.Verified)
Collected = _reply(reports.Collected)
Summary = _reply(store.Summary)
Checkpoints = _page("Checkpoints", Checkpoint)
Events, Deletions = _page("Events", Event), _page("Deletions", Deletion)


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
    """A treespec, a row for each leaf, and the chunks that the arrays and files take in turn."""

    treespec: Treespec
    types: dict[str, Description]
    forms: list[dict[str, Any]] = Field(description="Dtypes and shapes, with flags.")
    leaves: list[Any]
    files: dict[str, int] = Field(description="The size of each file.")
    packs: list[str]
    chunks: list[list[str | int]]


Manifest = create_model("Manifest", checkpoint=(Checkpoint, ...), content=(Content, ...))


class Commit(BaseModel):
    """What a save says about its checkpoint."""

    model_config = ConfigDict(extra="forbid")
    run: StrictStr
    step: StrictInt | None = None
    metrics: dict[str, Any] = {}
    meta: dict[str, Any] = {}
    tags: list[StrictStr] = []
    overwrite: StrictBool = False
    force: StrictBool = False
    parents: list[StrictStr] = []
    attach: StrictBool = False
    original: Checkpoint | None = None  # type: ignore[valid-type]
    replaces: StrictStr | None = None
    undoable: StrictBool = False


class Tag(BaseModel):
    model_config = _example(at=100)
    at: StrictInt | StrictStr = Field(description="A step, another tag, `latest` or `best`.")
    expect: StrictInt | None = Field(
        None, description="If given, the step that the tag has to be at now; null if it is new."
    )


class Label(BaseModel):
    """These are merged into the checkpoint's own. A null removes its key."""

    model_config = _example(metrics={"mmlu": 0.31}, meta={"note": "before the spike"})
    metrics: Labels = {}
    meta: Labels = {}


class Name(BaseModel):
    model_config = _example(run="gpt2-lr2")
    run: StrictStr = Field(description="A name that no run has.")


class Fork(Name):
    path: StrictStr = Field("", description="Only this subtree, such as `['model']`.")


class Delete(BaseModel):
    model_config = _example(refs=["gpt2@100", "gpt2@200"])
    refs: list[StrictStr] = Field(max_length=100_000)
    force: StrictBool = Field(False, description="Needed for tagged checkpoints.")
    trash: StrictBool = Field(True, description="With false, they cannot be brought back.")


class Refs(BaseModel):
    model_config = _example(refs=["gpt2@100", "gpt2@200"])
    refs: list[StrictStr] = Field(max_length=10_000)


class Undelete(BaseModel):
    model_config = _example(ref="gpt2@100")
    ref: StrictStr = Field(description="A checkpoint, or a run for its last deletion.")
    force: StrictBool = Field(False, description="Put what now has its step in the trash.")
    deletion: StrictInt | None = Field(None, description="The id of the deletion to take it from.")
    name: StrictStr | None = Field(None, description="Restore it as a run of this free name.")


class Retention(BaseModel):
    """A checkpoint stays if any rule keeps it. With no rule, all stay. Null drops a rule."""

    model_config = _example(keep_last=3, keep_every=1000, keep_best=2, metric="loss", mode="min")
    keep_last: Count | None = None
    keep_every: Count | None = None
    keep_best: Count | None = None
    metric: StrictStr | None = Field(None, description="What `keep_best` and `best` rank by.")
    mode: Literal["min", "max"] | None = "min"
    thin: dict[str, Count] | None = Field(
        None, description="For each path, how many of the newest checkpoints keep that subtree."
    )


Run = _reply(listing.Run, retention=Retention)
Runs = _page("Runs", Run)
Removed = create_model("Removed", removed=(list[Checkpoint], ...), dry_run=(bool, ...))  # type: ignore[valid-type]


class Answer(BaseModel):
    chunk: _ChunkRow | None = Field(description="The stored chunk, if there is one.")
    base: str = Field(description="Otherwise the hash of the chunk that a patch may be made on.")
    room: int = Field(description="The most bytes that the patch may have.")


class Answers(BaseModel):
    answers: list[Answer]


class Chunks(BaseModel):
    chunks: list[_ChunkRow]


class Spans(BaseModel):
    model_config = _example(spans=[["0123456789abcdef" * 3, 0, 3]])
    spans: list[
        tuple[
            StrictStr,
            Annotated[StrictInt, Field(ge=0, lt=MAX_OFFSET)],
            Annotated[StrictInt, Field(ge=1, le=CHUNK_SIZE)],
        ]
    ] = Field(description="Each a pack, an offset and a size.")


class Pack(BaseModel):
    model_config = _example(pack="0123456789abcdef" * 3)
    pack: StrictStr


class NewPack(BaseModel):
    model_config = _example(size=1 << 20)
    size: StrictInt = Field(ge=1, le=256 << 20)


class SignedRead(BaseModel):
    url: str | None = Field(description="Null if the bytes have to go through the server.")
    kept: list[int] = Field(description="The start and end of each range that the object holds.")


class SignedWrite(BaseModel):
    url: str | None = Field(description="It takes one PUT, with `If-None-Match: *`. Or null.")
    pack: str


class Packs(BaseModel):
    model_config = _example(packs=["0123456789abcdef" * 3])
    packs: list[StrictStr] = Field(max_length=4096)


class Health(BaseModel):
    status: Literal["ok"]

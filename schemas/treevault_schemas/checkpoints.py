"""What a vault says about runs and checkpoints, and what it is asked to do with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import MiB
from treevault_schemas.refs import MAX_STEP, check_run, check_step, check_tag
from treevault_schemas.scalars import Json, decode_meta, encode_meta, is_text

T = TypeVar("T")

MAX_LABEL_BYTES = MiB
"""Metrics, meta and tags come with every item of a list, so they stay small."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    run: str
    step: int
    tags: tuple[str, ...]
    metrics: Mapping[str, float]
    meta: Mapping[str, Any]
    created: datetime
    nbytes: int
    """The bytes of its arrays, tied ones counted once."""
    new_bytes: int
    """The bytes of the blobs that its save added to the repository."""
    id: str
    """Its manifest's id. An overwritten step gets a new one."""

    @property
    def ref(self) -> str:
        return f"{self.run}@{self.step}"


@dataclass(frozen=True, slots=True)
class Commit:
    """Where a save is to go and what is said about it. Checked when it is made."""

    run: str
    step: int | None = None
    """None means the highest plus one, or 0 in a new run."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    overwrite: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        check_run(self.run)
        if self.step is not None:
            check_step(self.step)
        for tag in self.tags:
            check_tag(tag)
        for name, value in self.metrics.items():
            _check_metric_name(name)
            if type(value) is not float:
                raise InvalidInput(f"the metric {name!r} is a {type(value).__name__}, not a float")
        if not isinstance(self.meta, dict):
            raise InvalidInput(f"meta is a dict, not a {type(self.meta).__name__}")
        if len(repr((self.metrics, encode_meta(self.meta), self.tags))) > MAX_LABEL_BYTES:
            raise TooLarge("metrics, meta and tags pass 1 MiB together; put large data in the tree")


@dataclass(frozen=True, slots=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rule set, all stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        rules = {
            "keep_last": self.keep_last,
            "keep_every": self.keep_every,
            "keep_best": self.keep_best,
        }
        for name, count in rules.items():
            if count is not None and (type(count) is not int or not 1 <= count <= MAX_STEP):
                raise InvalidInput(f"{name} is a whole number from 1 up")
        if self.metric is not None:
            _check_metric_name(self.metric)
        elif self.keep_best is not None:
            raise InvalidInput("keep_best needs a metric to rank by, such as metric='loss'")
        if self.mode not in ("min", "max"):
            raise InvalidInput("mode is 'min' or 'max'")


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    checkpoints: int
    latest_step: int
    updated: datetime
    nbytes: int
    """The sum over its checkpoints, as if each were a file."""
    stored_bytes: int
    """The bytes of the distinct blobs that they use."""


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """What to pass as `after` for the following page. None on the last."""


@dataclass(frozen=True, slots=True)
class Damage:
    ref: str
    paths: tuple[str, ...]
    """The leaves that cannot be read. Empty if the manifest itself is damaged."""
    cause: str


@dataclass(frozen=True, slots=True)
class Verified:
    checkpoints: int
    blobs: int
    damage: tuple[Damage, ...] = ()
    problems: tuple[str, ...] = ()
    """Faults of the repository as a whole, such as a stale catalog."""

    @property
    def ok(self) -> bool:
        return not self.damage and not self.problems


@dataclass(frozen=True, slots=True)
class Collected:
    blobs: int
    nbytes: int


def encode_checkpoint(checkpoint: Checkpoint) -> dict[str, Json]:
    return {
        "ref": checkpoint.ref,
        "run": checkpoint.run,
        "step": checkpoint.step,
        "tags": list(checkpoint.tags),
        "metrics": encode_meta(dict(checkpoint.metrics)),
        "meta": encode_meta(dict(checkpoint.meta)),
        "created": checkpoint.created.isoformat(),
        "nbytes": checkpoint.nbytes,
        "new_bytes": checkpoint.new_bytes,
        "id": checkpoint.id,
    }


def decode_checkpoint(data: Json) -> Checkpoint:
    return Checkpoint(
        run=data["run"],
        step=data["step"],
        tags=tuple(data["tags"]),
        metrics=decode_meta(data["metrics"]),
        meta=decode_meta(data["meta"]),
        created=datetime.fromisoformat(data["created"]),
        nbytes=data["nbytes"],
        new_bytes=data["new_bytes"],
        id=data["id"],
    )


def _check_metric_name(name: str) -> None:
    if not (type(name) is str and 1 <= len(name) <= 200 and is_text(name) and name.isprintable()):
        raise InvalidInput(f"{name!r:.220} cannot name a metric: use 1 to 200 printable characters")

"""What a vault says about runs and checkpoints, and what it is asked to do with them.

These classes are the one definition of their fields: `values.py` derives their JSON, and `api.py`
their part of the OpenAPI document.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from typing import Any, ClassVar, Generic, Literal, TypedDict, TypeVar

from treevault_schemas.errors import InvalidInput, TooLarge, did_you_mean
from treevault_schemas.limits import MiB
from treevault_schemas.runs.refs import MAX_STEP, check_run, check_step, check_tag, parse_ref
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta, is_text

T = TypeVar("T")
Mode = Literal["min", "max"]

MAX_LABEL_BYTES = MiB
"""Metrics, meta and tags come with every item of a list, so they stay small."""
MAX_PARENTS = 1000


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
    """The bytes that its save added to the repository for its arrays and files."""
    id: str
    """Names its content. A step gets a new one when it is overwritten or is given more files."""
    sequence: int = 0
    """Its place in the order of commits: a run's latest has the highest."""
    parents: tuple[str, ...] = ()
    """The checkpoints that it was made from, by their runs' present names."""
    descent: tuple[str, ...] = ()
    """The checkpoint that its run came from, the one that that run came from, and so on."""
    source: str | None = None
    """The id of the repository that it was copied from."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """What its save has to tell the user. Only the reply to a save has any."""

    computed: ClassVar = ("ref", "parent")

    @property
    def ref(self) -> str:
        return f"{self.run}@{self.step}"

    @property
    def parent(self) -> str | None:
        return self.parents[0] if self.parents else None


@dataclass(frozen=True, slots=True)
class Commit:
    """The run, step and labels of a save. They are checked when it is made."""

    run: str
    step: int | None = None
    """None means the highest plus one, or 0 in a new run."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    overwrite: bool = False
    force: bool = False
    parents: tuple[str, ...] = ()
    """The refs of the checkpoints that it was made from."""
    attach: bool = False
    """Add the content's files to the checkpoint at `step`, whose tree stays as it is."""
    original: Checkpoint | None = None
    """The checkpoint that this is a copy of, whose id, time, sequence and descent it keeps."""

    def __post_init__(self) -> None:
        check_run(self.run)
        if self.step is not None or self.attach:
            check_step(self.step)  # type: ignore[arg-type]
        for tag in self.tags:
            check_tag(tag)
        if len(self.parents) > MAX_PARENTS:
            raise TooLarge(f"a checkpoint has at most {MAX_PARENTS} parents")
        for parent in self.parents:
            parse_ref(parent)
        check_labels(self.metrics, self.meta, self.tags)


@dataclass(frozen=True, slots=True)
class Retention:
    """A checkpoint stays if any rule keeps it. With no rule set, all stay."""

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    mode: Mode = "min"

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_every", "keep_best"):
            count = getattr(self, name)
            if count is not None and (type(count) is not int or not 1 <= count <= MAX_STEP):
                raise InvalidInput(f"{name} is a whole number from 1 up")
        if self.metric is not None:
            check_metric_name(self.metric)
        elif self.keep_best is not None:
            raise InvalidInput("keep_best needs a metric to rank by, such as metric='loss'")
        check_mode(self.mode)

    @property
    def has_rules(self) -> bool:
        return bool(self.keep_last or self.keep_every or self.keep_best)

    def changed(self, rules: "Rules") -> "Retention":
        """The policy with these rules in place of its own.

        >>> Retention(keep_last=3, keep_every=10).changed({"keep_last": None}).keep_every
        10
        """
        known = [rule.name for rule in fields(self)]
        for name in rules.keys() - known:
            raise InvalidInput(f"a policy has no {name!r:.80}{did_you_mean(name, known)}")
        given: dict[str, Any] = {**rules}
        if given.get("mode", "") is None:
            given["mode"] = "min"
        return replace(self, **given)


class Rules(TypedDict, total=False):
    """A change to a run's retention. A rule that is not given stays, and None drops one."""

    keep_last: int | None
    keep_every: int | None
    keep_best: int | None
    metric: str | None
    mode: Mode | None


@dataclass(frozen=True, slots=True)
class Search:
    """What `find` looks for."""

    pattern: str = "*"
    """The runs' names, with the shell's `*`, `?` and `[…]`."""
    metric: str | None = None
    """What to rank by. Without one, the newest comes first."""
    mode: Mode = "min"
    tag: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    """Keys that the checkpoint's meta has to have, with these values."""
    limit: int | None = None

    def __post_init__(self) -> None:
        if not (type(self.pattern) is str and len(self.pattern) <= 1000 and is_text(self.pattern)):
            raise InvalidInput("a pattern is a run's name or the like of 'sweep-*'")
        if self.metric is not None:
            check_metric_name(self.metric)
        if self.tag is not None:
            check_tag(self.tag)
        if self.limit is not None:
            check_limit(self.limit)
        check_mode(self.mode)
        check_labels({}, self.meta)


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    checkpoints: int
    latest_step: int
    updated: datetime
    nbytes: int
    """The sum over its checkpoints, as if each were a file."""
    stored_bytes: int
    """The distinct bytes that they use in the repository."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The metrics of its latest checkpoint."""
    ranges: Mapping[str, list[float]] = field(default_factory=dict)
    """The least and the greatest value of each metric."""


@dataclass(frozen=True, slots=True)
class Event:
    """One change, as the history keeps it."""

    id: int
    kind: str
    """`saved`, `labelled`, `tagged`, `deleted`, `restored`, `renamed`, `policy_changed`, or a
    change to a project or a token."""
    run: str | None
    """The run's name at that time."""
    step: int | None
    time: datetime
    actor: str | None = None
    """The name of the token that made the change."""
    details: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    """The checkpoint that was saved, tagged or restored, as it then was. Large meta is left out."""


@dataclass(frozen=True, slots=True)
class Deletion:
    """What one call took from one run, while it lies in the trash."""

    run: str
    cause: str
    """`delete`, `rollback`, `delete_run`, `overwrite` or `retention`."""
    deleted: datetime
    expires: datetime
    checkpoints: tuple[Checkpoint, ...]


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """What to pass as `after` for the following page. None on the last."""


@dataclass(frozen=True, slots=True)
class Damage:
    ref: str
    paths: tuple[str, ...]
    """The leaves, and then the files, that cannot be read. Empty if the manifest is damaged."""
    cause: str


@dataclass(frozen=True, slots=True)
class Verified:
    checkpoints: int
    blobs: int
    """The number of packs that they use."""
    damage: tuple[Damage, ...] = ()
    problems: tuple[str, ...] = ()
    """Faults of the repository as a whole."""
    repaired: tuple[str, ...] = ()
    """The checkpoints that were damaged, and have been mended from a copy."""

    computed: ClassVar = ("ok",)

    @property
    def ok(self) -> bool:
        return not self.damage and not self.problems


@dataclass(frozen=True, slots=True)
class Collected:
    blobs: int
    """The number of packs that were removed or rewritten."""
    nbytes: int


def check_labels(
    metrics: Mapping[str, float | None], meta: Mapping[str, Any], tags: tuple[str, ...] = ()
) -> None:
    if not isinstance(metrics, dict):
        raise InvalidInput("metrics are a dict from names to numbers")
    for name, value in metrics.items():
        check_metric_name(name)
        if type(value) is not float:
            raise InvalidInput(f"the metric {name!r} is a {type(value).__name__}, not a float")
    if not isinstance(meta, dict):
        raise InvalidInput(f"meta is a dict, not a {type(meta).__name__}")
    if len(repr((metrics, encode_meta(meta), tags))) > MAX_LABEL_BYTES:
        raise TooLarge("metrics, meta and tags pass 1 MiB together; put large data in the tree")


def decode_metrics(data: Json) -> dict[str, Any]:
    """Metrics from anyone's JSON, in which a whole number stands for a float."""
    metrics = decode_meta(data)
    if not isinstance(metrics, dict):
        raise InvalidInput("metrics are an object from names to numbers")
    return {
        name: float(value) if type(value) is int and abs(value) < 2**1023 else value
        for name, value in metrics.items()
    }


def check_rules(rules: Rules) -> Rules:
    """Check each rule by itself. Whether they fit together depends on the run's policy."""
    Retention().changed(
        {**rules, "metric": "any" if rules.get("metric") is None else rules["metric"]}
    )
    return rules


def check_metric_name(name: str) -> None:
    if not (type(name) is str and 1 <= len(name) <= 200 and is_text(name) and name.isprintable()):
        raise InvalidInput(f"{name!r:.220} cannot name a metric: use 1 to 200 printable characters")


def check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise InvalidInput("mode is 'min' or 'max'")


def check_limit(limit: int) -> int:
    if type(limit) is not int or limit < 1:
        raise InvalidInput("a limit is a whole number from 1 up")
    return limit

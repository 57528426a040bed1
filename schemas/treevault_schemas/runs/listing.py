"""The items and pages of a vault's lists, and the query of `find`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.labels import Mode, check_labels, check_metric_name, check_mode
from treevault_schemas.runs.refs import check_tag
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.scalars import is_text

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Run:
    """A run that has checkpoints, with its totals."""

    name: str
    checkpoints: int
    latest_step: int
    updated: datetime
    nbytes: int
    """The sum over its checkpoints, as if each were a file."""
    stored_bytes: int
    """The distinct bytes that the checkpoints use in the repository."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The metrics of its latest checkpoint."""
    ranges: Mapping[str, list[float]] = field(default_factory=dict)
    """The least and the greatest value of each metric."""
    id: str = ""
    """Stays the same through a rename. A later run of the same name has another id."""
    meta: Mapping[str, Any] = field(default_factory=dict)
    """The run's settings: the newest value that it gave for each key of meta, up to 64 KiB."""
    retention: Retention = field(default_factory=Retention)

    computed: ClassVar = ("ended_in_nan",)

    @property
    def ended_in_nan(self) -> bool:
        """Whether a metric of the latest checkpoint is NaN or infinite."""
        return not all(map(math.isfinite, self.metrics.values()))


@dataclass(frozen=True, slots=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None
    """What to pass as `after` for the following page. None on the last."""


@dataclass(frozen=True, slots=True)
class Search:
    """What `find` looks for."""

    pattern: str = "*"
    """The runs' names, with the shell's `*`, `?` and `[…]`."""
    metric: str | None = None
    """What to rank by. Without one, the newest comes first."""
    mode: Mode | None = None
    """Left out, `best_mode` decides. Where that does not know, the lowest comes first."""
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
        if self.mode is not None:
            check_mode(self.mode)
        check_labels({}, self.meta)


def check_limit(limit: int) -> int:
    if type(limit) is not int or limit < 1:
        raise InvalidInput("a limit is a whole number from 1 up")
    return limit

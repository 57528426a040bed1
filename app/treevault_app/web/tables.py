"""Searching, sorting and paging the rows of a long table."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

from fastapi import Query
from pydantic import BaseModel, Field

T = TypeVar("T")

Count = Annotated[int, Query(ge=0, le=2**63)]

_WORDS = 8
"""A search looks for this many words at most, since each is a pass over every text."""
_PUNCTUATION = r"""[\[\]'"./]++"""


class TableView(BaseModel):
    """The parameters of a page whose table has a column for each chosen metric."""

    sort: str
    """The name of a column, or `metric:` followed by the name of a metric."""
    order: Literal["asc", "desc"] = "desc"
    start: int = Field(0, ge=0, le=2**63)
    metric: list[str] = Field([], max_length=100)

    @property
    def sorted_metric(self) -> str | None:
        return self.sort.removeprefix("metric:") if self.sort.startswith("metric:") else None

    def columns(self, kind: str, names: Sequence[str], count: int) -> list[str]:
        """Pick the metrics or settings that were chosen, or else the first few, and the sorted one.

        `kind` is the name of the parameter that lists the chosen ones.
        """
        wanted = set(getattr(self, kind) or names[:count])
        return [name for name in names if name in wanted or self.sort == f"{kind}:{name}"]

    def ordered(self, items: Iterable[T], key: Callable[[T], Any]) -> list[T]:
        """Sort by `key`. Items for which it gives None or NaN come last, in either order."""
        ranked, rest = [], []
        for item in items:
            value = key(item)
            if value is None or (type(value) is float and math.isnan(value)):
                rest.append(item)
            else:
                ranked.append(item)
        return sorted(ranked, key=key, reverse=self.order == "desc") + rest


@dataclass(frozen=True)
class Paged(Generic[T]):
    every: Sequence[T]
    start: int
    size: int

    @property
    def rows(self) -> Sequence[T]:
        return self.every[self.start : self.start + self.size]

    @property
    def total(self) -> int:
        return len(self.every)

    @property
    def last_start(self) -> int:
        return max(0, self.total - 1) // self.size * self.size


def matching(items: Iterable[T], words: str, text_of: Callable[[T], str]) -> Iterator[T]:
    """Keep the items whose text holds every word, ignoring case and Unicode form.

    A path's punctuation matches any other, so a layer's dotted name finds its leaves.

    >>> list(matching(["['net']['h.0.W']", "['net']['h.1.W']"], "w NET.h.1", str))
    ["['net']['h.1.W']"]
    """
    patterns = [
        re.compile(_PUNCTUATION.join(map(re.escape, re.split(_PUNCTUATION, word))))
        for word in folded(words).split()[:_WORDS]
    ]
    for item in items:
        text = folded(text_of(item)) if patterns else ""
        if all(pattern.search(text) for pattern in patterns):
            yield item


def natural(name: str) -> list[str | int]:
    """Make a sort key that ignores case, and compares the numbers in a name by their values.

    >>> sorted(["run-10", "Run-9", "run-9b"], key=natural)
    ['Run-9', 'run-9b', 'run-10']
    """
    pieces = re.split("([0-9]{1,100})", folded(name))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def folded(text: str) -> str:
    """Bring a text to the form in which searches compare it."""
    return unicodedata.normalize("NFKC", text).casefold()

"""Finding paths by the words that people type."""

from collections.abc import Sequence
from typing import TypeVar

from treevault.analysis import Change
from treevault.analysis.outline import Row

T = TypeVar("T", Row, Change)

_WORDS = 8
"""Each is a pass over the paths."""


def matching(items: Sequence[T], text: str) -> list[T]:
    """Those whose path holds each of the first words of `text`, in any case.

    >>> changes = [Change(path, "added", None, "1") for path in ("['h.0.W']", "['h.1.W']")]
    >>> [change.path for change in matching(changes, "w .1")]
    ["['h.1.W']"]
    """
    found = list(items)
    for word in set(text.lower().split()[:_WORDS]):
        found = [item for item in found if word in item.path.lower()]
    return found

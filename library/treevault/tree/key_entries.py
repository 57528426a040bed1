"""The entries of a key path."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias


class KeyEntry(Hashable, Protocol):
    """One step from a node to a child. `str` prints it as a part of a path."""

    def get(self, parent: Any, /) -> Any: ...


KeyPath: TypeAlias = tuple[KeyEntry, ...]


@dataclass(frozen=True, slots=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, parent: Any, /) -> Any:
        return parent[self.idx]


@dataclass(frozen=True, slots=True)
class MappingKey:
    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, parent: Any, /) -> Any:
        return parent[self.key]


@dataclass(frozen=True, slots=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, parent: Any, /) -> Any:
        return getattr(parent, self.name)


def keystr(kp: KeyPath) -> str:
    """Print a path the way Python would index it.

    >>> keystr((MappingKey("opt"), SequenceKey(0), GetAttrKey("mu")))
    "['opt'][0].mu"
    """
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    """Return the subtree at a path.

    >>> key_get({"a": [5, 6]}, (MappingKey("a"), SequenceKey(1)))
    6
    """
    for key in kp:
        obj = key.get(obj)
    return obj


def bare(key: Any) -> Any:
    """Return an entry's index, key or name. An entry of the user's own class stays as it is."""
    match key:
        case SequenceKey(value) | MappingKey(value) | GetAttrKey(value):
            return value
    return key

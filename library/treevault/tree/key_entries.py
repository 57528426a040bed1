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
    """The index of a child in a sequence. `get(parent)` returns that child.

    >>> SequenceKey(1).get([5, 6])
    6
    """

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, parent: Any, /) -> Any:
        return parent[self.idx]


@dataclass(frozen=True, slots=True)
class MappingKey:
    """The key of a child in a mapping. `get(parent)` returns that child.

    >>> MappingKey("a").get({"a": 6})
    6
    """

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, parent: Any, /) -> Any:
        return parent[self.key]


@dataclass(frozen=True, slots=True)
class GetAttrKey:
    """The name of a child that is an attribute. `get(parent)` returns that child.

    >>> GetAttrKey("stop").get(range(6))
    6
    """

    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, parent: Any, /) -> Any:
        return getattr(parent, self.name)


def keystr(kp: KeyPath) -> str:
    """Print a path the way Python would index it.

    Args:
        kp: A key path, as `tree_leaves_with_path` gives.

    Returns:
        The text, which is empty for the root.

    >>> keystr((MappingKey("opt"), SequenceKey(0), GetAttrKey("mu")))
    "['opt'][0].mu"
    """
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    """Follow a key path into a tree.

    Args:
        obj: The tree.
        kp: A key path, as `tree_leaves_with_path` gives.

    Returns:
        The subtree or leaf at that path.

    Raises:
        KeyError, IndexError, AttributeError: The tree has no such path.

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

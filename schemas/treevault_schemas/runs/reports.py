"""What `verify` and `gc` report."""

from dataclasses import dataclass
from typing import ClassVar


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
    """The number of packs that the checkpoints use."""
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

"""A deletion in the trash, and the digest by which a caller names what it expects to remove."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256

from treevault_schemas.runs.checkpoints import Checkpoint


@dataclass(frozen=True, slots=True)
class Deletion:
    """The checkpoints that one call moved from one run to the trash."""

    run: str
    cause: str
    """`delete`, `rollback`, `delete_run`, `overwrite`, `retention` or `thinning`."""
    deleted: datetime
    expires: datetime
    checkpoints: tuple[Checkpoint, ...]
    id: int = 0
    """The id of the deletion's event in the history."""
    actor: str | None = None
    """The name of the token that deleted the checkpoints."""


def digest_of(ids: Iterable[str]) -> str:
    """Name a list of checkpoints by their ids, as `sort | sha256sum` does with an id a line.

    >>> digest_of(["b", "a"])[:16]
    '911169ddaaf146af'
    """
    return sha256("".join(f"{id}\n" for id in sorted(ids)).encode()).hexdigest()

"""The one interface under a vault. A repository and the HTTP client both implement it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from treevault_schemas.checkpoints import (
    Checkpoint,
    Collected,
    Commit,
    Deletion,
    Event,
    Page,
    Retention,
    Rules,
    Run,
    Search,
    Verified,
)
from treevault_schemas.chunks import Chunk, Piece, Span
from treevault_schemas.content import Content
from treevault_schemas.descriptions import Description
from treevault_schemas.news import News
from treevault_schemas.refs import Ref

T = TypeVar("T")

HOLD_SECONDS = 600
"""An upload or a lease ends this long after it was last used or renewed."""
ANYWHERE = -1
"""As `expect`: the tag may be at any step. None there means that it must not exist."""


@dataclass(frozen=True, slots=True)
class Manifest:
    checkpoint: Checkpoint
    content: Content


class Upload(Protocol):
    """One process's share of a save. Many processes may share an upload's id."""

    batch_bytes: int
    """How many bytes one `put` should be given."""

    def look_up(
        self, wanted: Sequence[tuple[str, int, str]]
    ) -> list[tuple[Chunk | None, str, int]]:
        """For each hash, size and slot, find a sound stored chunk, and keep it from gc.

        Where there is none, give the hash of a base for a patch, and the most bytes it may have.
        """

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        """Store the pieces, or find them stored, and keep them from gc. Safe from any thread."""

    def flush(self) -> None:
        """Make durable all that was put."""

    def commit(self, commit: Commit, content: Content, inline: Sequence[Piece] = ()) -> Checkpoint:
        """Make the checkpoint durable and visible, apply retention, and end the upload.

        A chunk of the content that has no pack is the `inline` piece numbered by its offset, so
        that a small save is one call. A repeated commit returns the first one's checkpoint.
        """

    def close(self) -> None:
        """Drop what was put and not flushed. The upload itself ends with `Store.release`."""


class Store(Protocol):
    """Every method is safe from any thread and raises only TreevaultErrors.

    The caller makes up the id of an upload or a lease (32 hex digits), so that any call can be
    retried. Each change happens whole or not at all.
    """

    def upload(self, id: str, run: str | None = None, *, repeats: bool = False) -> Upload:
        """Chunks may be stored as patches on `run`'s latest. Nothing happens before a `put`.

        `repeats` says that the next save will be much the same, so that a copy may pay.
        """

    def lease(self, lease: str, ref: Ref) -> Manifest:
        """The manifest, whose chunks stay until the lease ends, even if it is deleted."""

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        """Fill each buffer with its span, unverified. What is gone reads as `assembly.UNREAD`."""

    def suspect(self, packs: Sequence[str]) -> None:
        """Report packs in which a read met damage, so that no save reuses them unchecked."""

    def renew(self, hold: str) -> None:
        """Keep an upload or a lease for another HOLD_SECONDS. An unknown id is ignored."""

    def release(self, hold: str) -> None:
        """End a lease, or abandon an upload. An unknown id is ignored."""

    def checkpoint(self, ref: Ref) -> Checkpoint: ...

    def manifest(self, ref: Ref) -> Manifest: ...

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        """The runs that have a checkpoint, by name."""

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        """A run's checkpoints, by step. A run without any has an empty page."""

    def find(self, search: Search) -> list[Checkpoint]:
        """The checkpoints that match, best first."""

    def events(
        self, run: str | None = None, after: str | None = None, limit: int = 1000
    ) -> Page[Event]:
        """The history of one run or of all, oldest first, from after the event with that id."""

    def news(self, run: str | None, after: int, wait: float = 0) -> News:
        """The events after that id, waiting up to `wait` seconds for one. It never skips any."""

    def trash(self, run: str | None = None) -> list[Deletion]:
        """What can be brought back, oldest first."""

    def retention(self, run: str) -> Retention: ...

    def types(self) -> dict[str, Description]:
        """The descriptions that were put, for bodies that only name their types."""

    def put_type(self, name: str, description: Description) -> None: ...

    def summary(self) -> "Summary": ...

    def tag(self, ref: Ref, tag: str, expect: int | None = ANYWHERE) -> Checkpoint:
        """Point the run's `tag` at this checkpoint, if the tag is now at the step `expect`."""

    def untag(self, run: str, tag: str) -> None: ...

    def label(
        self, ref: Ref, metrics: Mapping[str, float | None], meta: Mapping[str, Any]
    ) -> Checkpoint:
        """Merge these into the checkpoint's metrics and meta. None removes a key."""

    def fork(self, ref: Ref, run: str) -> Checkpoint: ...

    def rename(self, run: str, name: str) -> None: ...

    def delete(
        self, refs: Sequence[Ref], force: bool = False, *, trash: bool = True
    ) -> list[Checkpoint]:
        """Remove all of these checkpoints or none. A tagged one needs `force`."""

    def rollback(self, ref: Ref, force: bool = False) -> list[Checkpoint]:
        """Make this checkpoint the latest. Returns the later steps, which go to the trash."""

    def delete_run(self, run: str, force: bool = False) -> list[Checkpoint]: ...

    def undelete(self, ref: Ref, force: bool = False) -> list[Checkpoint]:
        """Bring back one checkpoint or, for a bare run, its last deletion."""

    def set_retention(self, run: str, rules: Rules, dry_run: bool = False) -> list[Checkpoint]:
        """Change the run's policy. Returns the checkpoints that it removed, or would remove."""

    def verify(self, full: bool = True) -> Verified:
        """Check that every pack is there and unchanged and, if `full`, every chunk's hash."""

    def gc(self) -> Collected:
        """Empty the trash, and free all that no checkpoint, upload or lease needs."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Summary:
    """A repository as a whole."""

    id: str
    stored_bytes: int
    """The bytes of its packs, with the trash and what gc has yet to free."""
    last_event: int
    """The id of the newest event, or 0."""


def every_item(page_after: Callable[[str | None], Page[T]]) -> list[T]:
    """All the pages of `runs`, `checkpoints` or `events`."""
    page = page_after(None)
    items = list(page.items)
    while page.next is not None:
        page = page_after(page.next)
        items += page.items
    return items

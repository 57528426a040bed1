"""The one interface under a vault. A repository and the HTTP client both implement it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from treevault_schemas.checkpoints import (
    Checkpoint,
    Collected,
    Commit,
    Page,
    Retention,
    Run,
    Verified,
)
from treevault_schemas.chunks import Blob, Chunk, Extent
from treevault_schemas.content import Content
from treevault_schemas.refs import Ref

T = TypeVar("T")

HOLD_SECONDS = 600
"""An upload or a lease ends this long after it was last used or renewed."""


@dataclass(frozen=True, slots=True)
class Manifest:
    checkpoint: Checkpoint
    content: Content


class Store(Protocol):
    """Every method is safe from any thread and raises only TreevaultErrors.

    The caller makes up the id of an upload or a lease (32 hex digits), so that any call can be
    retried. An upload begins with the first call that names it; many processes may share one.
    """

    def missing(self, upload: str, blobs: Sequence[Blob]) -> list[Blob]:
        """Pin all of `blobs` against gc, and return those that have to be sent."""

    def put(self, upload: str, chunks: Sequence[Chunk]) -> None:
        """Store and pin these blobs, durably. One that fails its hash is an InvalidInput."""

    def commit(
        self, upload: str, commit: Commit, content: Content, chunks: Sequence[Chunk] = ()
    ) -> Checkpoint:
        """Make the checkpoint durable and visible, apply retention, and end the upload.

        `chunks` are blobs not yet offered, stored first if they are missing, so that a small save
        is one call. A repeated commit of one upload returns the first one's checkpoint.
        """

    def lease(self, lease: str, ref: Ref) -> Manifest:
        """The manifest, whose blobs stay until the lease ends, even if it is deleted."""

    def read(self, reads: Sequence[tuple[Extent, memoryview]]) -> list[Extent]:
        """Fill each buffer with its extent. Returns those that are gone or fail their hash."""

    def renew(self, hold: str) -> None:
        """Keep an upload or a lease for another HOLD_SECONDS. An unknown id is ignored."""

    def release(self, hold: str) -> None:
        """End a lease, or abandon an upload. An unknown id is ignored."""

    def checkpoint(self, ref: Ref) -> Checkpoint: ...

    def manifest(self, ref: Ref) -> Manifest: ...

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        """Those with a checkpoint, by name."""

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        """By step. A run without any has an empty page."""

    def tag(self, ref: Ref, tag: str) -> Checkpoint:
        """Point the run's `tag` at this checkpoint, moving it if it exists."""

    def untag(self, run: str, tag: str) -> None: ...

    def delete(self, ref: Ref, force: bool = False) -> None:
        """A tagged checkpoint needs `force`."""

    def retention(self, run: str) -> Retention: ...

    def set_retention(self, run: str, policy: Retention, dry_run: bool = False) -> list[Checkpoint]:
        """Returns the checkpoints that the policy removed, or would remove."""

    def verify(self, full: bool = True) -> Verified:
        """Check that every blob is there at its size and, if `full`, has its hash."""

    def gc(self) -> Collected:
        """Free every blob that no checkpoint, upload or lease needs."""

    def close(self) -> None: ...


def every_item(page_after: Callable[[str | None], Page[T]]) -> list[T]:
    """All the pages of `runs` or `checkpoints`."""
    page = page_after(None)
    items = list(page.items)
    while page.next is not None:
        page = page_after(page.next)
        items += page.items
    return items

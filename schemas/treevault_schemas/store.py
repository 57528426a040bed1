"""The one interface under a vault. A repository and the HTTP client both implement it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from treevault_schemas.budget import ACCOUNT, reserve, weigh_json
from treevault_schemas.chunks.chunk import Chunk, Piece, Span
from treevault_schemas.chunks.reading import Fetch
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, Plan
from treevault_schemas.runs.events import Event, News
from treevault_schemas.runs.listing import Page, Run, Search
from treevault_schemas.runs.refs import Ref
from treevault_schemas.runs.reports import Collected, Verified
from treevault_schemas.runs.retention import Retention, Rules
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Description

T = TypeVar("T")

HOLD_SECONDS = 600
"""An upload or a lease ends this long after it was last used or renewed."""
SIGNED_SECONDS = 60
"""A request to a signed URL has to begin within this time."""
ANYWHERE = -1
"""As `expect`: the tag may be at any step. None there means that it must not exist."""


@dataclass(frozen=True, slots=True)
class Manifest:
    checkpoint: Checkpoint
    content: Content
    fetch: Fetch | None = None
    """Set if the store has read a small checkpoint's bytes already. It serves those."""


class Share(Protocol):
    """What one process stores in a save. Many processes may share an upload's id."""

    batch_bytes: int
    """How many bytes one `put` should be given."""

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        """Store the pieces, or find them stored, and keep them from gc. Safe from any thread."""

    def flush(self) -> None:
        """Make durable all that was put."""

    def findings(self) -> Json:
        """Return the packs that this process wrote and the ranges that it used, after a flush."""

    def close(self) -> None:
        """Drop what was put and not flushed. The upload itself ends with `Store.release`."""


class Upload(Share, Protocol):
    """The share of the process that commits."""

    def look_up(
        self, wanted: Sequence[tuple[str, int, str]]
    ) -> list[tuple[Chunk | None, str, int]]:
        """For each hash, size and slot, find a sound stored chunk, and keep it from gc.

        Where there is none, give the hash of a base for a patch, and the most bytes it may have.
        """

    def invite(self, ranks: int) -> list[Json]:
        """Begin the upload, and return what each rank needs for `Store.join`."""

    def hear(self, findings: Sequence[Json]) -> None:
        """Take every rank's `findings`, which spare the commit from reading the ranks' parts."""

    def commit(self, commit: Commit, content: Content, inline: Sequence[Piece] = ()) -> Checkpoint:
        """Make the checkpoint durable and visible, apply retention, and end the upload.

        A chunk of the content that has no pack is the `inline` piece numbered by its offset, so
        that a small save is one call. A repeated commit returns the first one's checkpoint.
        """


class Store(Protocol):
    """Every method is safe from any thread and raises only TreevaultErrors.

    The caller makes up the id of an upload or a lease (32 hex digits), so that any call can be
    retried. Each change happens whole or not at all.

    A change can name what its caller saw, and is a Conflict if that has changed: a checkpoint by a
    pinned ref, a run by its `id`, and a list to be removed by its `digest_of` as `expect`.
    """

    def create(self) -> str:
        """Make the repository if there is none yet, and return its id."""

    def upload(
        self,
        id: str,
        run: str | None = None,
        *,
        repeats: bool = False,
        part: int | None = None,
        plan: Plan | None = None,
    ) -> Upload:
        """Chunks may be stored as patches on `run`'s latest. Nothing happens before a `put`.

        `repeats` says that the next save will be much the same, so that a copy may pay.
        `part` is this process's rank, if it saves with others. Without a `plan`, a full disk
        purges no trash for this upload's chunks.
        """

    def join(
        self, id: str, run: str, invitation: Json, *, repeats: bool, part: int, plan: Plan | None
    ) -> Share:
        """Take part in another process's upload, which that process keeps alive and ends."""

    def lease(self, lease: str, ref: Ref) -> Manifest:
        """The manifest, whose chunks stay until the lease ends, even if it is deleted."""

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        """Fill each buffer with its span, unverified. What is gone reads as `assembly.UNREAD`."""

    def vouch(self, chunks: Iterable[Chunk]) -> None:
        """Report chunks that were read and had their hashes, so that a save need not read them."""

    def suspect(self, packs: Sequence[str]) -> None:
        """Report packs in which a read met damage, so that no save reuses them unchecked."""

    def renew(self, hold: str) -> None:
        """Keep an upload or a lease for another HOLD_SECONDS. An unknown id is ignored."""

    def release(self, hold: str) -> None:
        """End a lease, or abandon an upload. An unknown id is ignored."""

    def checkpoint(self, ref: Ref) -> Checkpoint: ...

    def manifest(self, ref: Ref) -> Manifest: ...

    def small_manifest(self, ref: Ref) -> Manifest | None:
        """Return the manifest only if the checkpoint's arrays have at most SMALL_LEAF bytes."""

    def damaged(self, refs: Sequence[Ref]) -> list[str]:
        """List those of these checkpoints whose packs are gone or are known to be damaged."""

    def run(self, name: str) -> Run:
        """Return the run of this name or, for a free name, the run that was renamed from it."""

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        """The runs that have a checkpoint, by name."""

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        """A run's checkpoints, by step. A run without any has an empty page."""

    def find(self, search: Search) -> list[Checkpoint]:
        """The checkpoints that match, best first."""

    def events(
        self,
        run: str | None = None,
        after: str | None = None,
        limit: int = 1000,
        *,
        kind: str | None = None,
        actor: str | None = None,
        newest_first: bool = False,
    ) -> Page[Event]:
        """List the history of one run or of all, continuing past the event with the id `after`."""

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

    def untag(self, run: str, tag: str, expect: int = ANYWHERE) -> None: ...

    def label(
        self, ref: Ref, metrics: Mapping[str, float | None], meta: Mapping[str, Any]
    ) -> Checkpoint:
        """Merge these into the checkpoint's metrics and meta. None removes a key."""

    def fork(self, ref: Ref, run: str, path: str = "") -> Checkpoint:
        """Start a run from the checkpoint, or from its subtree at `path`."""

    def rename(self, run: str, name: str, *, id: str | None = None) -> None: ...

    def delete(
        self, refs: Sequence[Ref], force: bool = False, *, trash: bool = True
    ) -> list[Checkpoint]:
        """Remove all of these checkpoints or none. A tagged one needs `force`."""

    def rollback(
        self, ref: Ref, force: bool = False, *, expect: str | None = None
    ) -> list[Checkpoint]:
        """Make this checkpoint the latest. Returns the later steps, which go to the trash."""

    def delete_run(
        self, run: str, force: bool = False, *, id: str | None = None, expect: str | None = None
    ) -> list[Checkpoint]: ...

    def undelete(
        self, ref: Ref, force: bool = False, *, deletion: int | None = None, name: str | None = None
    ) -> list[Checkpoint]:
        """Bring back one checkpoint or, for a bare run, a whole deletion, as the run `name`.

        It comes from the `deletion` with that id, or else from the last one that has it.
        """

    def set_retention(
        self,
        run: str,
        rules: Rules,
        dry_run: bool = False,
        *,
        id: str | None = None,
        expect: str | None = None,
        apply: bool = True,
    ) -> list[Checkpoint]:
        """Change the run's policy. Returns the checkpoints that went to the trash, or would go.

        Without `apply`, the policy first acts at the next new step.
        """

    def verify(self, full: bool = True) -> Verified:
        """Check that every pack is there and unchanged and, if `full`, every chunk's hash."""

    def gc(self, *, expect: str | None = None) -> Collected:
        """Empty the trash, and free all that no checkpoint, upload or lease needs."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Summary:
    """A repository as a whole."""

    id: str
    stored_bytes: int
    """The bytes of its packs and its log, with the trash and what gc has yet to free."""
    last_event: int
    """The id of the newest event, or 0."""


def every_item(page_after: Callable[[str | None], Page[T]], limit: int | None = None) -> list[T]:
    """Join the pages of `runs`, `checkpoints` or `events`, up to `limit` items."""
    page = page_after(None)
    items = list(page.items)
    while page.next is not None and (limit is None or len(items) < limit):
        if ACCOUNT.get():  # A server has reserved for one page, and the list keeps them all.
            reserve(2000 * len(page.items) + weigh_json(repr(page.items)))
        page = page_after(page.next)
        items += page.items
    return items[:limit]

"""A repository: the `Store` that a vault on a directory, and the server, work on."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from treevault_schemas.checkpoints import (
    Checkpoint,
    Collected,
    Commit,
    Page,
    Retention,
    Run,
    Verified,
)
from treevault_schemas.chunks import Blob, Chunk, Extent, check_blob
from treevault_schemas.content import Content
from treevault_schemas.descriptions import Description, decode_types, encode_description
from treevault_schemas.errors import (
    Conflict,
    Damaged,
    Forbidden,
    InvalidInput,
    NotFound,
    StorageFull,
    Unavailable,
)
from treevault_schemas.refs import (
    MAX_STEP,
    Ref,
    check_ref,
    check_run,
    check_tag,
)
from treevault_schemas.store import Manifest
from treevault_storage import checkpoints, gc, holds, retention
from treevault_storage.backends import open_backend
from treevault_storage.blobs import Blobs, check_chunks
from treevault_storage.catalog import Transaction
from treevault_storage.commit import Committer
from treevault_storage.documents import dumps, read_content
from treevault_storage.housekeeping import Housekeeping
from treevault_storage.layout import MARKER, TYPES
from treevault_storage.opening import database_for, open_catalog
from treevault_storage.space import with_reserve
from treevault_storage.verify import verify

T = TypeVar("T")


class Repository:
    """Any number of threads and processes may have one repository open. See `Store`.

    `location` is a directory or `s3://bucket/prefix`. `catalog` is a `postgresql://` or
    `sqlite:///` URL; left out, it is a SQLite file in the directory.
    """

    def __init__(
        self, location: str | os.PathLike[str], catalog: str | None = None, *, create: bool = True
    ) -> None:
        self._backend = open_backend(location)
        self._catalog = open_catalog(self._backend, database_for(self._backend, catalog), create)
        self._blobs = Blobs(self._backend, self._catalog)
        self._housekeeping = Housekeeping(self._backend, self._catalog)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Repository({self._backend.location!r})"

    @property
    def scratch(self) -> Path:
        """A directory on disk for temporary files."""
        return self._backend.scratch

    def missing(self, upload: str, blobs: Sequence[Blob]) -> list[Blob]:
        holds.check_hold(upload)
        blobs = [check_blob(*blob) for blob in blobs]
        return self._housekeeping.with_room(lambda: self._blobs.missing(upload, blobs))

    def put(self, upload: str, chunks: Sequence[Chunk]) -> None:
        holds.check_hold(upload)
        check_chunks(chunks)
        self._housekeeping.with_room(lambda: self._blobs.put(upload, chunks))

    def commit(
        self, upload: str, commit: Commit, content: Content, chunks: Sequence[Chunk] = ()
    ) -> Checkpoint:
        holds.check_hold(upload)
        check_chunks(chunks)
        committer = Committer(self._backend, self._catalog, upload, commit, content, chunks)
        try:
            checkpoint = self._housekeeping.with_room(committer.run)
        finally:
            if committer.left_garbage:
                self._housekeeping.sweep_soon()
        if commit.tags:
            self._housekeeping.mirror()
        return checkpoint

    def lease(self, lease: str, ref: Ref) -> Manifest:
        holds.check_hold(lease)
        ref = check_ref(ref)

        def begin(tx: Transaction) -> Checkpoint:
            checkpoint = checkpoints.resolve(tx, ref)
            holds.begin_lease(tx, lease, checkpoint.id)
            return checkpoint

        try:
            return self._manifest(lambda: self._catalog.write(begin))
        except (Forbidden, StorageFull):
            # Loading goes on where nothing can be written. Without a lease, it is still verified.
            return self.manifest(ref)
        except Damaged:
            self.release(lease)
            raise

    def read(self, reads: Sequence[tuple[Extent, memoryview]]) -> list[Extent]:
        return self._blobs.read(reads)

    def renew(self, hold: str) -> None:
        if holds.is_hold(hold):
            with suppress(Forbidden):
                self._catalog.write(lambda tx: holds.renew(tx, hold))

    def release(self, hold: str) -> None:
        if holds.is_hold(hold):
            with suppress(Forbidden):
                if self._freeing(lambda tx: holds.end(tx, hold)):
                    self._housekeeping.sweep_soon()

    def checkpoint(self, ref: Ref) -> Checkpoint:
        return self._catalog.read(partial(checkpoints.resolve, ref=check_ref(ref)))

    def manifest(self, ref: Ref) -> Manifest:
        return self._manifest(lambda: self.checkpoint(ref))

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        start = check_run(after) if after else ""
        return self._catalog.read(lambda tx: checkpoints.page_of_runs(tx, start, _limit(limit)))

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        check_run(run)
        if after and not (re.fullmatch("[0-9]{1,19}", after) and int(after) <= MAX_STEP):
            raise InvalidInput(f"{after!r:.80} is not the `next` of a page of checkpoints")
        start = int(after or -1)
        return self._catalog.read(
            lambda tx: checkpoints.page_of_checkpoints(tx, run, start, _limit(limit))
        )

    def tag(self, ref: Ref, tag: str) -> Checkpoint:
        ref, tag = check_ref(ref), check_tag(tag)

        def move(tx: Transaction) -> Checkpoint:
            step = checkpoints.resolve(tx, ref).step
            checkpoints.set_tags(tx, ref.run, step, [tag])
            return checkpoints.resolve(tx, Ref(ref.run, step))

        checkpoint = self._catalog.write(move)
        self._housekeeping.mirror()
        return checkpoint

    def untag(self, run: str, tag: str) -> None:
        ref = Ref(check_run(run), check_tag(tag))

        def remove(tx: Transaction) -> None:
            checkpoints.resolve(tx, ref)
            checkpoints.remove_tags(tx, run, [tag])

        self._freeing(remove)
        self._housekeeping.mirror()

    def delete(self, ref: Ref, force: bool = False, *, id: str | None = None) -> None:
        """With an `id`, only that checkpoint: a retry must not take one saved there since."""
        ref = check_ref(ref)

        def remove(tx: Transaction) -> tuple[Checkpoint, list[str]]:
            found = checkpoints.resolve(tx, ref)
            if id not in (None, found.id):
                raise NotFound(f"{ref} is another checkpoint by now; the one meant is gone")
            if found.tags and not force:
                raise Conflict(
                    f"{found.ref} is tagged {', '.join(map(repr, found.tags))}; "
                    "pass force to delete it"
                )
            checkpoints.remove_tags(tx, found.run, found.tags)
            checkpoints.remove(tx, found.id)
            return found, gc.loose_at(tx, found.run, found.step)

        found, manifests = self._freeing(remove)
        self._housekeeping.sweep_soon()
        # At once, with those that it overwrote, or a recovery would bring the step back.
        self._housekeeping.remove_manifests(manifests)
        if found.tags:
            self._housekeeping.mirror()

    def retention(self, run: str) -> Retention:
        return self._catalog.read(partial(checkpoints.policy_of, run=check_run(run)))

    def set_retention(self, run: str, policy: Retention, dry_run: bool = False) -> list[Checkpoint]:
        check_run(run)
        if dry_run:
            return self._catalog.read(lambda tx: retention.preview(tx, run, policy))
        removed = self._freeing(lambda tx: retention.change(tx, run, policy))
        if removed:
            self._housekeeping.sweep_soon()
        self._housekeeping.mirror()
        return removed

    def types(self) -> dict[str, Description]:
        """Those that were put. The built-in ones are not stored."""
        sql = "SELECT name, description FROM types ORDER BY name"
        rows = self._catalog.read(lambda tx: tx.rows(sql))
        return decode_types({name: json.loads(description) for name, description in rows})

    def put_type(self, name: str, description: Description) -> None:
        """Add or replace it. Checkpoints keep the descriptions that they were saved with."""
        encoded = encode_description(description)

        def put(tx: Transaction) -> None:
            checkpoints.store_type(tx, name, dumps(encoded))
            checkpoints.mark_unmirrored(tx, TYPES, name)

        if decode_types({name: encoded}):
            self._catalog.write(put)
            self._housekeeping.mirror()

    def verify(self, full: bool = True) -> Verified:
        return verify(self._backend, self._catalog, full)

    def gc(self) -> Collected:
        collected = gc.collect(self._backend, self._catalog)
        self._housekeeping.mirror()
        return collected

    def ping(self) -> None:
        """Raise unless both the catalog and the files can be reached."""
        self._catalog.read(lambda tx: tx.value("SELECT id FROM repository"))
        if self._backend.size(MARKER) is None:
            raise Unavailable(f"{self._backend.location} has lost its {MARKER}")

    def close(self) -> None:
        self._housekeeping.close()
        self._catalog.close()

    def _manifest(self, resolve: Callable[[], Checkpoint]) -> Manifest:
        while True:
            checkpoint = resolve()
            try:
                return Manifest(checkpoint, read_content(self._backend, checkpoint))
            except Damaged:
                # Unless it was deleted a moment ago, and the ref now means another or none.
                if self._catalog.read(partial(checkpoints.exists, id=checkpoint.id)):
                    raise

    def _freeing(self, function: Callable[[Transaction], T]) -> T:
        return with_reserve(self._backend, self._catalog, function)


def _limit(limit: int) -> int:
    if type(limit) is not int or limit < 1:
        raise InvalidInput("a page's limit is a whole number from 1 up")
    return limit

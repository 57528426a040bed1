"""One commit, in two transactions: the first reserves, the second makes it visible.

Between them, with no lock held, the blobs become durable and then the manifest. A row without its
manifest would be a lost checkpoint; the reverse is only an unfinished save.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from treevault_schemas.checkpoints import Checkpoint, Commit
from treevault_schemas.chunks import Blob, Chunk, hash_of
from treevault_schemas.content import Content, encode_content
from treevault_schemas.errors import Conflict, Damaged, MissingBlobs, TreevaultError, Unavailable
from treevault_schemas.refs import MAX_STEP
from treevault_schemas.scalars import encode_meta
from treevault_storage import checkpoints, claims, holds, retention
from treevault_storage.backends import Backend
from treevault_storage.blobs import Blobs
from treevault_storage.catalog import SECOND, Catalog, Transaction, now
from treevault_storage.checkpoints import Entry
from treevault_storage.claims import Claim
from treevault_storage.documents import decode_record, dumps, encode_record, read_content, seal
from treevault_storage.layout import manifest_key

RECEIPT_SECONDS = 24 * 3600
"""For this long, a repeated commit is recognised as one."""
_ATTEMPTS = 100
"""A commit starts again whenever another takes its step first, so one of them always gets on."""


@dataclass(frozen=True, slots=True)
class _Reserved:
    id: str
    step: int
    sequence: int
    occupant: Checkpoint | None
    """What the step held."""
    claims: dict[str, Claim]


class Committer:
    def __init__(
        self,
        backend: Backend,
        catalog: Catalog,
        upload: str,
        commit: Commit,
        content: Content,
        chunks: Sequence[Chunk],
    ) -> None:
        self._backend, self._catalog, self._blobs = backend, catalog, Blobs(backend, catalog)
        self._upload, self._commit, self._content, self._chunks = upload, commit, content, chunks
        self._json = dumps(encode_content(content))
        self._fingerprint = hash_of(self._json.encode())
        labels = encode_meta([dict(commit.metrics), commit.meta, sorted(commit.tags)])
        self._request = hash_of(
            dumps([self._fingerprint, commit.run, commit.step, labels]).encode()
        )
        # Sorted, so that a large commit walks each index once instead of jumping about in it.
        self._hashes = dumps(sorted(blob.hash for blob in content.blobs))
        self.left_garbage = False

    def run(self) -> Checkpoint:
        for _ in range(_ATTEMPTS):
            reserved = self._blobs.once_claimed(self._reserve)
            if isinstance(reserved, Checkpoint):
                return reserved
            done = None
            try:
                done = self._attempt(reserved)
            finally:
                if done is None or done.id != reserved.id:
                    self._abandon(reserved.id)
            if done is not None:
                return done
        raise Unavailable(f"other saves keep overwriting this step of {self._commit.run!r}")

    def _reserve(self, tx: Transaction) -> _Reserved | Checkpoint | None:
        if receipt := self._receipt(tx):
            return receipt
        blobs = [*self._content.blobs, *(chunk.blob for chunk in self._chunks)]
        found = claims.claim(tx, self._upload, blobs, self._backend.late_removal)
        if found is None:
            return None
        run, step, time = self._commit.run, self._commit.step, now()
        ((highest, newest, pending_step, pending_sequence),) = tx.rows(
            """SELECT (SELECT max(step) FROM checkpoints WHERE run = :run),
            (SELECT max(sequence) FROM checkpoints WHERE run = :run), max(step), max(sequence)
            FROM loose WHERE run = :run AND upload > '' AND upload <> :upload
            AND EXISTS (SELECT 1 FROM holds WHERE holds.id = upload AND expires > :now)""",
            run=run,
            upload=self._upload,
            now=time,
        )
        occupant = None if step is None else checkpoints.at_step(tx, run, step)
        if step is None:
            step = max((s + 1 for s in (highest, pending_step) if s is not None), default=0)
        if step > MAX_STEP:
            raise Conflict(f"the run {run!r} has reached the highest step; name a free one")
        # The clock keeps the order right even if this catalog is an old copy.
        sequence = max(time, (newest or 0) + 1, (pending_sequence or 0) + 1)
        id = uuid.uuid4().hex
        checkpoints.add_loose(tx, id, run, step, sequence, self._upload)
        return _Reserved(id, step, sequence, occupant, found)

    def _attempt(self, reserved: _Reserved) -> Checkpoint | None:
        """None if the step changed hands meanwhile."""
        stays = reserved.occupant is not None and self._stays(reserved.occupant)
        written = self._store_blobs(reserved.claims)
        entry = None if stays else self._entry(reserved, written)
        if entry:
            manifest = seal(checkpoint=entry.record, content=self._json)
            self._backend.put(manifest_key(reserved.id), manifest)
        return self._catalog.write(lambda tx: self._finish(tx, reserved, written, entry))

    def _stays(self, occupant: Checkpoint) -> bool:
        """Whether this is a retry, which leaves the step as it is. Raises if it may not replace."""
        if self._commit.overwrite and (self._commit.force or not occupant.tags):
            return False
        try:
            content = read_content(self._backend, occupant)
        except Damaged:
            sql = "SELECT fingerprint FROM checkpoints WHERE id = :id"
            saved = self._catalog.read(lambda tx: tx.value(sql, id=occupant.id))
            if saved == self._fingerprint:
                return False  # The same content heals a damaged manifest.
            if saved is None:
                return True  # It has just been removed, so the commit will start again.
        else:
            if content.digest == self._content.digest:
                # Its small leaves may lie in other blobs, which this save would not heal.
                others = list(set(content.blobs) - set(self._content.blobs))
                damaged = others and self._blobs.missing(self._upload, others)
                return not (damaged or self._commit.overwrite)
        if occupant.tags:
            raise Conflict(
                f"{occupant.ref} exists with other content and is tagged "
                f"{', '.join(map(repr, occupant.tags))}; pass overwrite and force to replace it"
            )
        raise Conflict(f"{occupant.ref} exists with other content; pass overwrite to replace it")

    def _store_blobs(self, found: dict[str, Claim]) -> dict[Blob, int]:
        offered = {chunk.blob for chunk in self._chunks}
        # The file of a blob that this upload pinned earlier was looked at then.
        doubtful = [
            blob
            for blob in self._content.blobs
            if (row := found[blob.hash]).added is None or not row.checked or row.size != blob.size
        ]
        needed = self._blobs.unusable({*doubtful, *offered}, found)
        if lacking := [blob.hash for blob in needed if blob not in offered]:
            raise _missing(lacking)
        return self._blobs.write(self._chunks, needed)

    def _entry(self, reserved: _Reserved, written: dict[Blob, int]) -> Entry:
        new = [b for b in self._content.blobs if b in written or reserved.claims[b.hash].added]
        checkpoint = Checkpoint(
            run=self._commit.run,
            step=reserved.step,
            tags=(),
            metrics=self._commit.metrics,
            meta=self._commit.meta,
            created=datetime.now(UTC),
            nbytes=self._content.nbytes,
            new_bytes=sum(blob.size for blob in new),
            id=reserved.id,
        )
        record = encode_record(checkpoint, reserved.sequence)
        return Entry(checkpoint, reserved.sequence, self._fingerprint, record, self._hashes)

    def _finish(
        self, tx: Transaction, reserved: _Reserved, written: dict[Blob, int], entry: Entry | None
    ) -> Checkpoint | None:
        if receipt := self._receipt(tx):
            return receipt
        run, step = self._commit.run, reserved.step
        claims.record_written(tx, self._upload, written, reserved.claims)
        if lacking := claims.absent(tx, self._hashes):
            raise _missing(lacking)
        occupant = checkpoints.at_step(tx, run, step)
        if occupant is None and entry is None:
            return None
        if occupant and not _is_unchanged(occupant, reserved.occupant):
            return None
        if not tx.run("DELETE FROM loose WHERE id = :id AND upload > ''", id=reserved.id):
            return None  # The upload expired, and gc may have taken the manifest.
        policy = checkpoints.policy_of(tx, run)
        if entry:
            if occupant:
                checkpoints.remove(tx, occupant.id)
                self.left_garbage = True
            checkpoints.add(tx, entry, policy)
        checkpoints.set_tags(tx, run, step, self._commit.tags)
        done = checkpoints.at_step(tx, run, step)
        assert done is not None
        tx.run(
            """INSERT INTO receipts (upload, expires, fingerprint, record)
            SELECT :upload, :expires, :request, record FROM checkpoints WHERE id = :id""",
            upload=self._upload,
            expires=now() + RECEIPT_SECONDS * SECOND,
            request=self._request,
            id=done.id,
        )
        holds.end(tx, self._upload)
        # In this transaction, so that nothing goes unless its successor is durable.
        self.left_garbage |= retention.apply(tx, run, policy)
        return done

    def _receipt(self, tx: Transaction) -> Checkpoint | None:
        sql = "SELECT fingerprint, record FROM receipts WHERE upload = :upload"
        for request, record in tx.rows(sql, upload=self._upload):
            first = decode_record(record)
            if request != self._request:
                raise Conflict(
                    f"this upload or idempotency key has already saved {first.ref}; "
                    "another checkpoint needs a new one"
                )
            holds.end(tx, self._upload)
            current = checkpoints.at_step(tx, first.run, first.step)
            return current if current and current.id == first.id else first
        return None

    def _abandon(self, id: str) -> None:
        """The catalog is asked first: a commit that reported a failure may have gone through."""
        sql = "UPDATE loose SET upload = NULL WHERE id = :id"

        def abandon(tx: Transaction) -> bool:
            tx.run(sql, id=id)
            return not checkpoints.exists(tx, id)

        self.left_garbage = True
        with suppress(TreevaultError):  # Then gc does it, once the upload has ended.
            if self._catalog.write(abandon):
                self._backend.remove([manifest_key(id)])


def _is_unchanged(occupant: Checkpoint, seen: Checkpoint | None) -> bool:
    return seen is not None and (occupant.id, occupant.tags) == (seen.id, seen.tags)


def _missing(hashes: list[str]) -> MissingBlobs:
    return MissingBlobs(
        f"the repository lacks {len(hashes)} of the checkpoint's blobs, such as {hashes[0]}: "
        "they were not sent, or the upload expired; save again"
    )

"""An upload to a repository: chunks go into packs, and a commit makes them a checkpoint.

Packs are durable before the entry that names them. A crash in between leaves only packs and the
upload's hold, and gc removes those once the hold has expired.
"""

import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from operator import call
from typing import TypeVar

from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, Piece, hash_of
from treevault_schemas.chunks.encodings import room_for_patch
from treevault_schemas.errors import (
    Conflict,
    Damaged,
    Forbidden,
    InvalidInput,
    MissingChunks,
    NotFound,
    TreevaultError,
    Unavailable,
)
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.content import Content, dumps, manifest_text
from treevault_schemas.manifest.files import check_file_names
from treevault_schemas.manifest.parts import ManifestParts
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, Plan
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import SIGNED_SECONDS
from treevault_schemas.tree.scalars import Json
from treevault_storage import quota
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import DIRECT, HOLDS, our_keys, pack_key
from treevault_storage.log import receipts
from treevault_storage.log.records import Records
from treevault_storage.opened import Opened
from treevault_storage.packs import holds
from treevault_storage.packs.commit_checks import CommitChecks, Overtaken, check_covers
from treevault_storage.packs.deduplicate import Reuse, Wanted
from treevault_storage.packs.encoder import Encoder
from treevault_storage.packs.ranges import Uses, difference, union, uses_of
from treevault_storage.packs.usage import Pack, Stored
from treevault_storage.packs.writer import PackWriter
from treevault_storage.permissions import Caller
from treevault_storage.runs import purge, saving
from treevault_storage.runs.change import Change
from treevault_storage.runs.saving import Staged
from treevault_storage.runs.state import RunState

T = TypeVar("T")

_ATTEMPTS = 20
"""A commit starts again if gc took what it had not held, or its checkpoint got other files."""


class UploadShare:
    """What one process stores for an upload. See `treevault_schemas.store.Share`."""

    batch_bytes = CHUNK_SIZE
    invitation: Json = None
    """Set if another process has begun the upload, and will commit it."""

    def __init__(
        self,
        opened: Opened,
        caller: Caller,
        id: str,
        run: str | None,
        part: int | None,
        plan: Plan | None = None,
        ranks: int = 1,
    ) -> None:
        self._opened, self._log, self._backend = opened, opened.log, opened.backend
        self._caller, self._id, self._run, self._part = caller, id, run, part
        self._left = plan.size if plan else 0
        self._planned = plan.commit if plan else None
        self._ranks = ranks
        self._beginning, self._counting = threading.Lock(), threading.Lock()
        self._running: int | None = None
        """With a quota: the bytes of all uploads' finished packs, when they were last listed."""
        self._unfinished = 0
        self._chunks: list[Chunk] = []
        self._start()

    def _start(self) -> None:
        opened = self._opened
        self._reuse = Reuse(self._log, opened.packs, opened.manifests, opened.trust, self._part)
        self._reuse.actor = self._caller.actor
        self._writer = PackWriter(opened.packs, self._id, self._with_room, self._ranks)
        self._writer.on_finish = self._finished
        self._encoder = Encoder(opened.packs, self._writer, self._reuse, self._reserve)

    def begin(self) -> None:
        """Start the upload, or join it if it has started. It holds the run's latest manifest."""
        with self._beginning:
            if not self._reuse.hold:
                self._reuse.latest = self._join() if self.invitation else self._hold_latest()
                self._reuse.hold = self._id

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        self.begin()
        chunks = self._encoder.put(pieces)
        self._left = self._left and max(1, self._left - sum(chunk.size for chunk in chunks))
        if self._part is not None:
            self._chunks += chunks
        return chunks

    def flush(self) -> None:
        self._writer.flush()

    def findings(self) -> Json:
        packs = {id: vars(pack) for id, pack in self._writer.finished.items()}
        return {"packs": packs, "uses": uses_of(self._chunks)}

    def close(self) -> None:
        self._writer.close()

    def _join(self) -> Stored | None:
        previous = self.invitation["previous"]
        if self._backend.get(holds.key_of(self._id, "writes", previous)) is None:
            raise InvalidInput(
                f"rank {self._part} does not see the save that rank 0 has begun in "
                f"{self._backend.location}: all ranks need the same directory or bucket"
            )
        return self._log.read(partial(_manifest, id=previous))

    def _hold_latest(self) -> Stored | None:
        def latest(records: Records) -> tuple[None, Stored | None]:
            found = self._run and RunState.load(records, self._run).latest
            return None, _manifest(records, found["manifest"]) if found else None

        self._log.start()
        self._opened.housekeeping.changed()
        hold = holds.find(self._backend, self._id)
        if hold.values("ended"):
            self._backend.remove([holds.key_of(self._id, "ended")])
        elif begun := hold.values("writes"):  # By an earlier request, perhaps to another server.
            self._backend.touch(holds.key_of(self._id, "writes", max(begun)))
            return self._log.read(partial(_manifest, id=max(begun)))
        keep = partial(holds.start_writing, self._backend, self._id)
        return self._with_room(lambda: self._opened.keeping(latest, keep))[1]

    def _with_room(self, store: Callable[[], T]) -> T:
        return self._opened.housekeeping.with_room(store, self._caller, self._worth_room)

    def _worth_room(self) -> int:
        """Return the bytes yet to be stored, or 0 if the commit would be refused anyway."""
        if commit := self._planned:
            try:
                self._log.read(lambda records: saving.check(Change(records, self._caller), commit))
            except (Conflict, Forbidden, NotFound):
                return 0
        return self._left

    def _finished(self, id: str, pack: Pack) -> None:
        self._opened.trust.wrote(id, pack)
        if self._caller.quota is not None and self._reuse.hold:
            self._backend.touch(holds.key_of(self._id, "wrote", f"{pack.size}-{id[32:]}"))
            with self._counting:
                self._running, self._unfinished = None, self._unfinished - pack.kept[-1]

    def _reserve(self, size: int) -> None:
        """Refuse new bytes that would pass the quota even after the trash had made room."""

        def check(records: Records, limit: int) -> None:
            running = self._running
            if running is None:
                running = self._running = holds.written_bytes(our_keys(self._backend, HOLDS))
            try:
                quota.check_save(records, limit, running + self._unfinished)
            except quota.OverQuota as error:
                self._running = None
                # The trash is purged only by the commit, since this upload may yet grow too large.
                if purge.deletions_to_free(records, error.excess) is None:
                    raise

        if size and self._caller.quota is not None and self._reuse.hold:
            with self._counting:
                self._unfinished += size
            checking = partial(check, limit=self._caller.quota)
            self._with_room(lambda: self._log.read(checking, fresh=self._running is None))


class LocalUpload(UploadShare):
    """The share of the process that commits. See `treevault_schemas.store.Upload`."""

    thin: Callable[[Checkpoint], Checkpoint]
    """Called after the commit of a new step whose run thins its older checkpoints."""
    _heard: Sequence[Json] = ()

    def invite(self, ranks: int) -> list[Json]:
        self.begin()
        previous = self._reuse.latest.id if self._reuse.latest else ""
        return [{"previous": previous, "ranks": ranks}] * ranks

    def hear(self, findings: Sequence[Json]) -> None:
        self._heard = findings

    def look_up(
        self, wanted: Sequence[Wanted], again: bool = False
    ) -> list[tuple[Chunk | None, str, int]]:
        """See `Upload.look_up`. With `again`, a client that lost a reply hears of its own packs."""
        self.begin()
        found = self._with_room(lambda: self._reuse.look_up(wanted))
        damaged = set(self._reuse.unsound(filter(None, found)))
        if again:
            own = self._opened.packs.written_by(self._id)
            found = [
                chunk or own.get(hash) for chunk, (hash, _, _) in zip(found, wanted, strict=True)
            ]
        answers: list[tuple[Chunk | None, str, int]] = []
        for chunk, (_, size, slot) in zip(found, wanted, strict=True):
            base = None if chunk else self._reuse.previous(slot, size)
            if base and not self._reuse.unsound([base]):
                answers.append((None, base.hash, room_for_patch(base)))
            else:
                answers.append((None if chunk in damaged else chunk, "", 0))
        return answers

    def sign(self, size: int) -> tuple[str, str | None]:
        """Name a new pack of this size, and give the URL at which a client may create it."""
        self._log.start()
        self._reuse.hold, pack = self._id, (self._id + DIRECT + uuid.uuid4().hex)[:48]
        if url := self._backend.sign(pack_key(pack), SIGNED_SECONDS, size):
            self._reserve(size)
            wrote = holds.key_of(self._id, "wrote", f"{size}-{pack[32:]}")
            ask_each(self._backend.touch, [holds.key_of(self._id, "writes"), wrote], remote=True)
        return pack, url

    def commit(self, commit: Commit, content: Content, inline: Sequence[Piece] = ()) -> Checkpoint:
        check_covers(content)
        request = hash_of(dumps([content.digest, encode(commit)]))
        unplaced = [(array, array.data) for array in content.stored] if inline else []
        self._left, self._planned = 1 + sum(len(piece.data) for piece in inline), commit
        self.flush()  # So that a large save's manifest has a pack to itself.
        try:
            for _ in range(_ATTEMPTS):
                with suppress(Overtaken):
                    return self._attempt(commit, content, inline, request)
                for array, data in unplaced:
                    array.data = data
                self._start()
                self.begin()
            raise Unavailable(f"other changes keep overtaking this save to {commit.run!r}")
        except BaseException:
            self.close()
            if inline or not content.stored:  # Nobody will send this upload's commit again.
                with suppress(TreevaultError):
                    self._opened.housekeeping.release(self._id)
            raise

    def _attempt(
        self, commit: Commit, content: Content, inline: Sequence[Piece], request: str
    ) -> Checkpoint:
        def repeated(records: Records) -> Checkpoint | None:
            result = receipts.get(records, self._id, request)
            return decode(Checkpoint, result[0]) if result else None

        def finish(
            records: Records, running: int, may_purge: bool
        ) -> tuple[Checkpoint, frozenset[str], bool]:
            if first := repeated(records):
                return first, frozenset(), False
            new = checks.record(records, manifest)
            change = Change(records, self._caller)
            done = apply(change, commit, Staged(manifest, content.nbytes, new, content.tree))
            if done is None:
                raise Overtaken
            receipts.put(records, self._id, request, [encode(done)])
            if self._caller.quota is not None:
                try:
                    quota.check_save(records, self._caller.quota, running)
                except quota.OverQuota as error:
                    if not (may_purge and purge.make_room(change, error.excess)):
                        raise
            change.finish()
            return done, new, change.has_thinning

        opened, log, housekeeping = self._opened, self._log, self._opened.housekeeping
        log.start()
        # A small save to a bucket asks nothing first. If its state is stale, `finish` finds out.
        is_blind = self._backend.remote and bool(inline) and not self._reuse.hold
        if first := log.read(repeated, fresh=not is_blind):
            log.sync()
            housekeeping.release(self._id)
            return first
        self._with_room(housekeeping.fill_reserve)
        apply: Callable[[Change, Commit, Staged], Checkpoint | None] = saving.save
        wary = not self._caller.may_remove
        checks = CommitChecks(log, opened.packs, self._reuse, self._writer, self._id, wary)
        if commit.attach:
            self.begin()
        own_hold = self._hold_while_writing()
        content.place_inline(self._encoder.put(inline))
        by = self._caller.actor
        if commit.attach:
            content, apply, saved_by = self._attaching(commit, content)
            by = by if by == saved_by else "several callers"
        manifest = replace(self._store_manifest(checks, content, own_hold), by=by)
        tries = count()  # The trash is purged only after the garbage has been freed.
        done, new, has_thinning = self._with_room(
            lambda: log.change(partial(finish, running=self._others(), may_purge=next(tries) > 0))
        )
        if not content.parts:
            opened.manifests.remember(manifest, content, self._part)
        written = checks.new | self._writer.finished
        with suppress(TreevaultError):  # The checkpoint is durable, and the hold expires anyway.
            self._end_hold(bool(inline), written, new)
        return self.thin(done) if has_thinning else done

    def _hold_while_writing(self) -> Callable[[], object]:
        """Explain the packs of a commit that has not begun its upload.

        A bucket is sent a pack only when the pack is finished, so there the hold is written beside
        it, by the function that this returns.
        """
        start = partial(holds.start_writing, self._backend, self._id)
        if not self._reuse.hold and self._backend.remote:
            return start
        if not self._reuse.hold:
            self._with_room(start)
        return lambda: None

    def _store_manifest(
        self, checks: CommitChecks, content: Content, hold: Callable[[], object]
    ) -> Stored:
        """Store the manifest, and check that all which it needs is there."""
        chunks, parts = content.listed(), content.parts
        texts = [chunk for part in parts.parts for chunk in part.text] if parts else []
        text = memoryview(manifest_text(content))
        cuts = range(0, len(text), CHUNK_SIZE)
        own = self._encoder.put([Piece(text[at : at + CHUNK_SIZE], compress=True) for at in cuts])
        ask_each(call, [hold, self.flush], self._backend.remote)
        uses = uses_of(chunks)
        if self._heard:
            # Ranks have the same access to the files as this process, and checked their own chunks.
            for found in self._heard:
                checks.new |= {id: Pack(**pack) for id, pack in found["packs"].items()}
            if parts:
                uses = _without(union([uses, *(found["uses"] for found in self._heard)]), texts)
        else:
            checks.check([*chunks, *texts, *own])
            uses = union([uses, *self._check_parts(checks, parts)]) if parts else uses
        patchable = bool(parts) or any(chunk.size >= SMALL_LEAF for chunk in chunks)
        return replace(Stored.of(own, uses, content.digest, patchable), parts=uses_of(texts))

    def _check_parts(self, checks: CommitChecks, parts: ManifestParts) -> list[Uses]:
        parts.fetch, uses = self._opened.packs.fetch, []
        try:
            for chunks in parts.each():
                checks.check(chunks)
                uses.append(uses_of(chunks))
        except Damaged:
            raise MissingChunks(
                "the repository lacks a part of this checkpoint's manifest; save again"
            ) from None
        return uses

    def _attaching(
        self, commit: Commit, given: Content
    ) -> tuple[Content, Callable[[Change, Commit, Staged], Checkpoint | None], str | None]:
        """Return the content with the given files, the change that stores it, and who saved it."""
        checkpoint, stored = self._opened.hold(self._id, Ref(commit.run, commit.step or 0))
        old = self._opened.manifests.content(stored, checkpoint.ref)
        files = dict(sorted({**old.files, **given.files}.items()))
        check_file_names(files)
        added = [
            name
            for name, file in given.files.items()
            if name not in old.files or not file.same_bytes(old.files[name])
        ]
        replaces = any(name in old.files for name in added)
        apply = partial(saving.attach, id=checkpoint.id, added=added, replaces=replaces)
        return replace(old, files=files), apply, stored.by

    def _others(self) -> int:
        """Add up the bytes of the other running uploads, if there is a quota."""
        keys = our_keys(self._backend, HOLDS) if self._caller.quota is not None else []
        return holds.written_bytes(key for key in keys if self._id not in key)

    def _end_hold(self, is_small: bool, written: dict[str, Pack], new: frozenset[str]) -> None:
        housekeeping = self._opened.housekeeping
        if is_small and not self._reuse.hold and written.keys() == new:
            return housekeeping.forget_hold([holds.key_of(self._id, "writes")])
        hold = holds.find(self._backend, self._id)
        sized = {self._id + value.partition("-")[2] for value in hold.values("wrote")}
        if (sized | written.keys()) - new:  # gc has to remove packs that the checkpoint lacks.
            return housekeeping.release(self._id)
        housekeeping.forget_hold(hold.keys, at_once=True)


def _manifest(records: Records, id: str) -> Stored | None:
    found = records.get(f"manifest/{id}")
    return Stored(**found) if found else None


def _without(uses: Uses, chunks: Sequence[Chunk]) -> Uses:
    """Take the chunks' ranges out of the uses."""
    for id, ranges in uses_of(chunks).items():
        if id in uses:
            uses[id] = difference(uses[id], ranges)
    return {id: ranges for id, ranges in uses.items() if ranges}

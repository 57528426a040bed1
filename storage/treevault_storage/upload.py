"""An upload to a repository: chunks go into packs, and a commit makes them a checkpoint.

Packs are durable before the transaction that names them, so a crash in between leaves only files
that nothing knows, which gc removes once their upload has ended.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from treevault_schemas.budget import reserve
from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Buffer, Chunk, Piece, hash_of
from treevault_schemas.chunks.encodings import room_for_patch
from treevault_schemas.errors import Damaged, MissingChunks, StorageFull, Unavailable
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.content import Content, dumps, manifest_text
from treevault_schemas.manifest.files import check_file_names
from treevault_schemas.manifest.parts import Parts
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.scalars import Json
from treevault_storage.caller import Caller
from treevault_storage.log.records import Records
from treevault_storage.opened import Opened
from treevault_storage.packs import holds, offers
from treevault_storage.packs.admission import Admission, Overtaken
from treevault_storage.packs.encoder import Encoder
from treevault_storage.packs.holds import Hold
from treevault_storage.packs.ranges import Uses, union, uses_of
from treevault_storage.packs.reuse import Reuse, Wanted
from treevault_storage.packs.uses import Stored
from treevault_storage.packs.writing import PackWriter
from treevault_storage.runs import purge, receipts, saving
from treevault_storage.runs.change import Change
from treevault_storage.runs.saving import Staged

_ATTEMPTS = 20
"""A commit starts again if gc took what it had not held, or its checkpoint got other files."""


class LocalUpload:
    """See `treevault_schemas.store.Upload`."""

    batch_bytes = CHUNK_SIZE

    def __init__(
        self,
        opened: Opened,
        caller: Caller,
        id: str,
        run: str | None,
        part: int | None,
        after_new_step: Callable[[Checkpoint], Checkpoint],
    ) -> None:
        self._after_new_step, self._has_thinning = after_new_step, False
        self._opened, self._caller, self._id, self._run = opened, caller, id, run
        self._part = part
        self._ledger, self._with_room = opened.ledger, opened.housekeeping.with_room
        self._start()

    def _start(self) -> None:
        opened = self._opened
        self._reuse = Reuse(
            self._ledger, opened.packs, opened.manifests, self._id, self._run, self._part
        )
        self._writer = PackWriter(opened.packs, self._id, self._with_room)
        self._encoder = Encoder(opened.packs, self._writer, self._reuse, self._reserve)

    def begin(self) -> None:
        """Start the upload now, so that gc spares the packs that other processes write for it."""
        if not self._reuse.begun:
            self._with_room(self._reuse.begin)

    def invite(self, ranks: int, probes: Iterable[Buffer]) -> list[Json]:
        self.begin()
        latest = self._reuse.latest
        similar = offers.hold_similar(self._ledger, self._id, probes, latest)
        held = [manifest for manifest in (latest, similar) if manifest]
        return offers.make_offers(self._ledger, self._opened.manifests, held, ranks)

    def findings(self) -> Json:
        return {}  # They are in the catalog already.

    def hear(self, findings: Sequence[Json]) -> None:
        offers.record_findings(self._ledger, findings)

    def look_up(
        self, wanted: Sequence[Wanted], again: bool = False
    ) -> list[tuple[Chunk | None, str, int]]:
        """Tell a client of each chunk where it is stored, or else the hash of the base that a patch
        for it may have, with the most bytes that the patch may have.

        A client that asks `again` has lost a reply, and hears of this upload's own packs too.
        """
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

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        self.begin()
        return self._encoder.put(pieces)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def commit(self, commit: Commit, content: Content, inline: Sequence[Piece] = ()) -> Checkpoint:
        request = hash_of(dumps([content.digest, encode(commit)]))
        unplaced = [(array, array.data) for array in content.stored] if inline else []
        self.flush()  # So that a large save's manifest has a pack to itself.
        try:
            for _ in range(_ATTEMPTS):
                if done := self._attempt(commit, content, inline, request):
                    return self._after_new_step(done) if self._has_thinning else done
                for array, data in unplaced:
                    array.data = data
                self._start()
                self.begin()
            raise Unavailable(f"other changes keep overtaking this save to {commit.run!r}")
        except BaseException:
            self.close()
            if self._writer.finished:
                self._opened.housekeeping.look_for_strays()
            raise

    def _attempt(
        self, commit: Commit, content: Content, inline: Sequence[Piece], request: str
    ) -> Checkpoint | None:
        def repeated(records: Records) -> Checkpoint | None:
            result = receipts.get(records, self._id, request)
            return decode(Checkpoint, result[0]) if result else None

        def end(records: Records) -> None:
            holds.end(records, self._id)

        first, strays = self._ledger.read(lambda records: (repeated(records), records.head.strays))
        if first:
            self._ledger.change(end)  # Which also writes the first one's entry, if that failed.
            self._opened.housekeeping.sweep_soon()
            return first
        self._with_room(self._ledger.fill_reserve)
        content.place_inline(self._encoder.put(inline))
        apply: Callable[[Change, Commit, Staged], Checkpoint | None] = saving.save
        if commit.attach:
            content, apply = self._attaching(commit, content)
        wary = not self._caller.may_remove
        admission = Admission(self._ledger, self._opened.packs, self._reuse, self._id, strays, wary)

        def finish(records: Records) -> Checkpoint | None:
            if first := repeated(records):
                return first
            new = admission.record(records, manifest)
            change = Change(records, self._caller)
            done = apply(change, commit, Staged(manifest, content.nbytes, new))
            if done is None:
                raise Overtaken
            receipts.put(records, self._id, request, [encode(done)])
            holds.end(records, self._id, committed=self._writer.finished.keys() <= new)
            if new:
                self._check_quota(records, 0, partial(purge.make_room, change))
            change.finish()
            self._has_thinning = change.has_thinning
            return done

        try:
            manifest = self._admit(admission, content)
            done = self._with_room(lambda: self._ledger.change(finish))
        except Overtaken:
            self._opened.housekeeping.look_for_strays()
            return None
        if manifest.patchable and not content.parts:
            self._opened.manifests.note_slots(manifest, content, self._part)
        self._opened.housekeeping.sweep_soon(changed=True)
        return done

    def _admit(self, admission: Admission, content: Content) -> Stored:
        """Store the manifest, and check that all which it needs is there."""
        chunks, parts = content.listed(), content.parts
        in_parts = self._check_parts(admission, parts) if parts else []
        texts = [chunk for part in parts.parts for chunk in part.text] if parts else []
        text = memoryview(manifest_text(content))
        cuts = range(0, len(text), CHUNK_SIZE)
        own = self._encoder.put([Piece(text[at : at + CHUNK_SIZE], compress=True) for at in cuts])
        self.flush()
        patchable = bool(parts) or any(chunk.size >= SMALL_LEAF for chunk in chunks)
        uses = union([uses_of(chunks), *in_parts]) if parts else uses_of(chunks)
        manifest = replace(Stored.of(own, uses, content.digest, patchable), parts=uses_of(texts))
        admission.check(manifest, chunks + texts, self._writer.finished)
        return manifest

    def _check_parts(self, admission: Admission, parts: Parts) -> list[Uses]:
        parts.fetch, own = self._opened.packs.fetch, self._writer.finished
        reserve(parts.working_bytes)
        try:
            return [admission.check_chunks(chunks, own) for chunks in parts.each()]
        except Damaged:
            raise MissingChunks(
                "the repository lacks a part of this checkpoint's manifest; save again"
            ) from None

    def _attaching(
        self, commit: Commit, given: Content
    ) -> tuple[Content, Callable[[Change, Commit, Staged], Checkpoint | None]]:
        """Give the checkpoint's content with the given files, and the change that makes it so."""
        self.begin()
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
        return replace(old, files=files), apply

    def _reserve(self, size: int) -> None:
        def set_aside(records: Records) -> None:
            # Only the commit knows that the save will fit, so only the commit purges.
            self._check_quota(
                records, size, lambda n: purge.deletions_to_free(records, n) is not None
            )
            hold = holds.get(records, self._id) or Hold(writes=True)
            hold.reserved += size
            holds.keep(records, self._id, hold)

        if size and self._caller.quota is not None and self._reuse.begun:
            self._with_room(lambda: self._ledger.change(set_aside))

    def _check_quota(self, records: Records, more: int, can_free: Callable[[int], bool]) -> None:
        if self._caller.quota is not None:
            running = sum(hold.reserved for hold in holds.every(records).values())
            needed = records.head.stored + running + more
            if needed > self._caller.quota and not can_free(needed - self._caller.quota):
                raise StorageFull(
                    f"this save would bring the project to {needed:,} bytes or more, and its quota "
                    f"is {self._caller.quota:,}; delete checkpoints, or have the quota raised",
                    option="quota",
                )

"""A repository: the `Store` that a vault on a directory or a bucket, and the server, work on."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from treevault_schemas.chunks.chunk import SMALL_LEAF, Chunk, Span, check_pack, hash_of
from treevault_schemas.errors import (
    Damaged,
    Forbidden,
    RepositoryError,
    StorageFull,
    TreevaultError,
    Unavailable,
    Unreadable,
)
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.runs.checkpoints import Checkpoint, Plan
from treevault_schemas.runs.events import News
from treevault_schemas.runs.refs import Ref, check_ref, check_run
from treevault_schemas.runs.reports import Collected, Verified
from treevault_schemas.store import SIGNED_SECONDS, Manifest, Summary
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Description, decode_types, encode_description
from treevault_storage import quota
from treevault_storage.backends import open_backend
from treevault_storage.layout import MARKER, pack_key
from treevault_storage.log import receipts
from treevault_storage.log.commit import Need
from treevault_storage.log.records import Records
from treevault_storage.log.state import State
from treevault_storage.news import wait_for_news
from treevault_storage.opened import Opened, look
from treevault_storage.packs import holds, integrity
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.reader import PrefetchedPacks
from treevault_storage.packs.usage import Stored, get_pack
from treevault_storage.permissions import Caller
from treevault_storage.runs.calls import RunCalls
from treevault_storage.runs.change import Change
from treevault_storage.settings import StoredSettings
from treevault_storage.upload import LocalUpload, UploadShare
from treevault_storage.verify import damaged, lacks_bytes, verify

T = TypeVar("T")

_UNWRITABLE = (Forbidden, StorageFull, Unavailable)
_logger = logging.getLogger("treevault")


class Repository(RunCalls):
    """Any number of threads, processes and machines may have one repository open. See `Store`.

    `location` is a directory or a bucket's URL. If it holds no repository, the first change makes
    one; without `create`, that is an error. `timeout` is how long a store may be away.
    """

    def __init__(
        self, location: str | os.PathLike[str], *, create: bool = True, timeout: float = 120
    ) -> None:
        self._opened, self._caller = Opened(open_backend(location, timeout), timeout), Caller()
        self._log, self._housekeeping = self._opened.log, self._opened.housekeeping
        self._warned = False
        if not (create or self._log.state.marker.id):
            raise RepositoryError(f"there is no repository at {self.location}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Repository({self.location!r})"

    def acting(self, **caller: Any) -> Self:
        """Return a view for one request, with the fields of a `Caller`. It needs no closing."""
        view = copy.copy(self)
        view._caller = Caller(**caller)
        return view

    def create(self) -> str:
        return (
            self._log.state.marker.id
            or self._log.refresh().marker.id
            or self._log.start().marker.id
        )

    @property
    def location(self) -> str:
        return self._opened.backend.location

    @property
    def sees_projects(self) -> bool:
        return self._caller.sees_projects

    @property
    def scratch(self) -> Path:
        """A directory on disk for temporary files."""
        return self._opened.backend.scratch

    @property
    def manifests(self) -> Manifests:
        return self._opened.manifests

    def upload(
        self,
        id: str,
        run: str | None = None,
        *,
        repeats: bool = False,
        part: int | None = None,
        plan: Plan | None = None,
    ) -> LocalUpload:
        id, run = holds.check_hold(id), run and check_run(run)
        upload = LocalUpload(self._opened, self._caller, id, run, part, plan)
        upload.thin = self.after_new_step
        return upload

    def join(
        self, id: str, run: str, invitation: Json, *, repeats: bool, part: int, plan: Plan | None
    ) -> UploadShare:
        id, ranks = holds.check_hold(id), invitation.get("ranks", 1)
        share = UploadShare(self._opened, self._caller, id, run, part, plan, ranks)
        share.invitation = invitation
        return share

    def lease(self, lease: str, ref: Ref) -> Manifest:
        return Manifest(*self._with_manifest(ref, lease, self.manifests.content))

    def manifest(self, ref: Ref) -> Manifest:
        return Manifest(*self._with_manifest(ref, None, self.manifests.content))

    def small_manifest(self, ref: Ref) -> Manifest | None:
        def read_ahead(state: State) -> None:
            with suppress(TreevaultError):  # The reads that count will meet the same error.
                checkpoint, manifest = look(Records(state), ref)
                if checkpoint.nbytes <= SMALL_LEAF:
                    ahead.read_now(manifest.all_uses())

        ref, manifests, ahead = check_ref(ref), self.manifests, PrefetchedPacks(self._opened.packs)
        if remote := self._opened.backend.remote:  # One request for the manifest and the arrays.
            read_ahead(self._log.refresh(read_ahead))
            manifests = Manifests(ahead) if ahead.spans else manifests
        checkpoint, manifest = self._read(lambda records: look(records, ref), fresh=not remote)
        with suppress(Damaged):  # It may have been deleted a moment ago. A lease will tell.
            if checkpoint.nbytes <= SMALL_LEAF:
                content = manifests.content(manifest, checkpoint.ref)
                return Manifest(checkpoint, content, ahead.fetch if ahead.spans else None)
        return None

    def manifest_text(self, ref: Ref, lease: str | None = None) -> tuple[Checkpoint, memoryview]:
        """Return the manifest as it is stored, for passing on without decoding it."""
        return self._with_manifest(ref, lease, self.manifests.text)

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        try:
            self._opened.packs.fetch(reads)
        except Unreadable:
            self.suspect(sorted({span.pack for span, _ in reads}))
            raise

    def sign(self, pack: str) -> tuple[str | None, list[int]]:
        """Give a URL that reads the pack's file, and the ranges of the pack that the file holds."""
        find = partial(get_pack, id=check_pack(pack))
        found = self._log.read(find, fresh=False) or self._log.read(find)
        if not found or pack.endswith("z"):  # Only this process can decompress a whole blob.
            return None, []
        index = found.file != pack_key(pack) and self._opened.packs.index(pack, found.file)
        kept = index.kept if index else [] if index is None else [0, found.size]
        return self._opened.backend.sign(found.file, SIGNED_SECONDS), kept

    def vouch(self, chunks: Iterable[Chunk]) -> None:
        self._opened.trust.loaded(chunks)

    def suspect(self, packs: Sequence[str]) -> None:
        self._opened.trust.forget(ids := list(map(check_pack, packs)))
        if self._log.state.marker.log:  # Reading an old format changes nothing.
            with suppress(*_UNWRITABLE):
                self._log.change(lambda records: integrity.suspect(records, ids))

    def renew(self, hold: str) -> None:
        if holds.is_hold(hold) and holds.find(self._opened.backend, hold).keys:
            with suppress(Forbidden):
                self._opened.backend.touch(holds.key_of(hold, "renewed"))

    def release(self, hold: str) -> None:
        if holds.is_hold(hold):
            with suppress(Forbidden):
                self._housekeeping.release(hold)

    def news(self, run: str | None, after: int, wait: float = 0) -> News:
        return wait_for_news(self, self._log, run, after, wait)

    def summary(self) -> Summary:
        state = self._log.refresh()
        return Summary(state.marker.id, state.head.stored + state.log_bytes, state.head.event)

    def types(self) -> dict[str, Description]:
        """Return the descriptions that were put. The built-in ones are not stored."""
        found = self._log.read(lambda records: [item for _, item in records.scan("type/")])
        return decode_types(dict(sorted((item["name"], item["description"]) for item in found)))

    def put_type(self, name: str, description: Description) -> None:
        """Add or replace a description. Checkpoints keep the ones that they were saved with."""
        record = {"name": name, "description": encode_description(description)}
        if decode_types({name: record["description"]}):
            self._write(lambda records: records.put(f"type/{hash_of(name.encode())}", record))

    def setting(self, name: str) -> Json:
        return self._log.read(lambda r: StoredSettings(Change(r, self._caller)).get(name))

    def settings(self, prefix: str = "") -> dict[str, Json]:
        return self._log.read(lambda r: StoredSettings(Change(r, self._caller)).list(prefix))

    def change_settings(self, function: Callable[[StoredSettings], T]) -> T:
        """Commit what `function` does. This works on a full disk, so that revoking a token does."""
        return self._write(
            lambda r: function(StoredSettings(Change(r, self._caller))), freeing=True
        )

    def verify(self, full: bool = True) -> Verified:
        found = verify(self._opened, full)
        self._warn_if_absent()
        return found

    def damaged(self, refs: Sequence[Ref]) -> list[str]:
        return damaged(self._opened, list(map(check_ref, refs)))

    def _lacks_bytes(self, manifest: Stored) -> bool:
        return lacks_bytes(self._opened, manifest)

    def gc(self, *, expect: str | None = None) -> Collected:
        return self._housekeeping.gc(self._caller, expect)

    def ping(self) -> None:
        """Raise unless the files can be reached."""
        if self._opened.backend.stat(MARKER) is None:
            raise Unavailable(f"{self.location} has lost its {MARKER}")
        self.summary()

    def close(self) -> None:
        self._opened.close()

    def _read(self, function: Callable[[Records], T], fresh: bool = True) -> T:
        try:
            return self._log.read(function, fresh=fresh)
        finally:
            self._warn_if_absent()

    def _warn_if_absent(self) -> None:
        if not (self._log.state.marker.id or self._warned):
            self._warned = True
            _logger.warning("there is no vault at %s; the first save makes one", self.location)

    def _with_manifest(
        self, ref: Ref, lease: str | None, read: Callable[[Stored, str], T]
    ) -> tuple[Checkpoint, T]:
        ref, found = check_ref(ref), None
        if lease is not None and self._log.state.marker.id:
            # Loading goes on where nothing can be written. Without a lease, it is still verified.
            with suppress(Forbidden, StorageFull):
                found = self._opened.hold(holds.check_hold(lease), ref)
        elif lease is not None:  # The repository may have been made since the last call.
            self._read(lambda records: look(records, ref))
            return self._with_manifest(ref, lease, read)
        checkpoint, manifest = found or self._read(lambda records: look(records, ref))
        while True:
            try:
                return checkpoint, read(manifest, checkpoint.ref)
            except (Damaged, Unreadable):
                if found and lease:
                    self.release(lease)
                    raise
                # Unless it was deleted a moment ago, and the ref now means another or none.
                faulty, (checkpoint, manifest) = manifest.id, self._opened.look(ref)
                if manifest.id == faulty:
                    raise

    def _change(
        self,
        function: Callable[..., Checkpoint | list[Checkpoint] | None],
        *arguments: object,
        freeing: bool = False,
    ) -> list[Checkpoint]:
        key = self._caller.key and hash_of(f"change {self._caller.key}".encode())[:32]
        request = hash_of(ascii((function.__name__, arguments)).encode())

        def run(records: Records) -> list[Checkpoint]:
            if key and (first := receipts.get(records, key, request)) is not None:
                return [decode(Checkpoint, item) for item in first]
            result = function(change := Change(records, self._caller), *arguments)
            change.finish()
            results = [result] if isinstance(result, Checkpoint) else result or []
            if key:
                receipts.put(records, key, request, list(map(encode, results)))
            return results

        return self._write(run, freeing)

    def _write(self, function: Callable[[Records], T], freeing: bool = False) -> T:
        """Commit a change. One that is `freeing` leads to free space, so it may use the reserve."""

        def within_quota(records: Records) -> T:
            result = function(records)
            if records.changes and not freeing and self._caller.quota is not None:
                quota.check_labels(records, self._caller.quota)
            return result

        result = self._log.change(within_quota, Need.FREEING if freeing else Need.NONE)
        self._housekeeping.changed()
        if self._log.state.marker.log and not freeing:
            with suppress(*_UNWRITABLE):
                self._housekeeping.fill_reserve()
        return result

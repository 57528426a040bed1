"""A repository: the `Store` that a vault on a directory, and the server, work on."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from treevault_schemas.chunks.chunk import Span, check_pack, hash_of
from treevault_schemas.errors import Damaged, Forbidden, NotFound, StorageFull, Unavailable
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.runs.checkpoints import Checkpoint, as_ref
from treevault_schemas.runs.events import News
from treevault_schemas.runs.refs import Ref, check_ref, check_run
from treevault_schemas.runs.reports import Collected, Verified
from treevault_schemas.store import Manifest, Summary
from treevault_schemas.tree.scalars import Json
from treevault_schemas.tree.types import Description, decode_types, encode_description
from treevault_storage.backends import open_backend
from treevault_storage.caller import Caller
from treevault_storage.guest import GuestUpload, issue_ticket, redeem_ticket
from treevault_storage.layout import MARKER
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.news import wait_for_news
from treevault_storage.opened import Opened
from treevault_storage.opening import database_for, open_ledger
from treevault_storage.packs import holds, soundness
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.uses import Stored, get_pack
from treevault_storage.runs import purge, receipts
from treevault_storage.runs.calls import RunCalls
from treevault_storage.runs.change import Change
from treevault_storage.settings import Settings
from treevault_storage.upkeep.destroy import destroy
from treevault_storage.upkeep.housekeeping import Housekeeping
from treevault_storage.upkeep.verify import verify
from treevault_storage.upload import LocalUpload

T = TypeVar("T")

_UNWRITABLE = (Forbidden, StorageFull, Unavailable)


class Repository(RunCalls):
    """Any number of threads and processes may have one repository open. See `Store`.

    `location` is a directory or a bucket's URL. `catalog` is a `postgresql://` or `sqlite:///` URL;
    left out, it is a SQLite file in the directory. A new repository with a `namespace` can share
    its catalog's database with others. A `guest`, such as a rank of a job other than rank 0, opens
    the catalog only when a call needs it, and keeps no connection to a database server.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        catalog: str | None = None,
        *,
        create: bool = True,
        namespace: str = "",
        timeout: float = 120,
        guest: bool = False,
    ) -> None:
        backend = open_backend(location, timeout)
        database = database_for(backend, catalog)
        opening = partial(open_ledger, backend, database, namespace, create, brief=guest)
        self._opened, self._caller = Opened(backend, opening), Caller()
        self.wants_tickets = guest
        if not guest:
            self._opened.open_catalog()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Repository({self._opened.packs.backend.location!r})"

    def acting(self, **caller: Any) -> Self:
        """Give a view for one request, with the fields of a `Caller`. It needs no closing."""
        view = copy.copy(self)
        view._caller = Caller(**caller)
        return view

    @property
    def sees_projects(self) -> bool:
        return self._caller.sees_projects

    @property
    def scratch(self) -> Path:
        """Give a directory on disk for temporary files."""
        return self._opened.packs.backend.scratch

    @property
    def manifests(self) -> Manifests:
        return self._opened.manifests

    def upload(
        self, id: str, run: str | None = None, *, repeats: bool = False, part: int | None = None
    ) -> LocalUpload:
        id, run = holds.check_hold(id), run and check_run(run)
        return LocalUpload(self._opened, self._caller, id, run, part, self.after_new_step)

    def join(self, id: str, run: str, invitation: Json, *, repeats: bool, part: int) -> GuestUpload:
        return GuestUpload(self._opened, holds.check_hold(id), part, invitation)

    def ticket(self, lease: str, ref: Ref) -> Json:
        return issue_ticket(self._opened, holds.check_hold(lease), check_ref(ref))

    def redeem(self, ticket: Json) -> Manifest | None:
        return redeem_ticket(self._opened, ticket)

    def lease(self, lease: str, ref: Ref) -> Manifest:
        return Manifest(*self._with_manifest(ref, lease, self.manifests.content))

    def manifest(self, ref: Ref) -> Manifest:
        return Manifest(*self._with_manifest(ref, None, self.manifests.content))

    def manifest_text(self, ref: Ref, lease: str | None = None) -> tuple[Checkpoint, memoryview]:
        """Give the manifest as it is stored, for passing on without decoding it."""
        return self._with_manifest(ref, lease, self.manifests.text)

    def fetch(self, reads: Sequence[tuple[Span, memoryview]]) -> None:
        self._opened.packs.fetch(reads)

    def suspect(self, packs: Sequence[str]) -> None:
        ids = list(map(check_pack, packs))
        with suppress(*_UNWRITABLE):
            self._ledger.change(lambda records: soundness.suspect(records, ids))

    def renew(self, hold: str) -> None:
        if holds.is_hold(hold):
            with suppress(Forbidden):
                self._ledger.change(lambda records: holds.renew(records, hold))

    def release(self, hold: str) -> None:
        if holds.is_hold(hold):
            with suppress(Forbidden):
                if self._ledger.change(lambda records: holds.end(records, hold), freeing=True):
                    self._housekeeping.sweep_soon()

    def news(self, run: str | None, after: int, wait: float = 0) -> News:
        return wait_for_news(self, run, after, wait)

    def summary(self) -> Summary:
        head = self._ledger.read(lambda records: records.head)
        return Summary(head.repository, head.stored, head.event)

    def types(self) -> dict[str, Description]:
        """Give the descriptions that were put. The built-in ones are not stored."""
        found = self._ledger.read(lambda records: [item for _, item in records.scan("type/")])
        return decode_types(dict(sorted((item["name"], item["description"]) for item in found)))

    def put_type(self, name: str, description: Description) -> None:
        """Add or replace a description. Checkpoints keep the ones that they were saved with."""
        record = {"name": name, "description": encode_description(description)}
        if decode_types({name: record["description"]}):
            self._ledger.change(lambda r: r.put(f"type/{hash_of(name.encode())}", record))

    def setting(self, name: str) -> Json:
        return self._ledger.read(lambda r: Settings(Change(r, self._caller)).get(name))

    def settings(self, prefix: str = "") -> dict[str, Json]:
        return self._ledger.read(lambda r: Settings(Change(r, self._caller)).list(prefix))

    def change_settings(self, function: Callable[[Settings], T]) -> T:
        """Run `function` in one transaction. It works on a full disk, so that revoking does."""
        return self._ledger.change(
            lambda records: function(Settings(Change(records, self._caller))), freeing=True
        )

    def verify(self, full: bool = True) -> Verified:
        return verify(self._opened, full)

    def damaged(self, refs: Sequence[Ref]) -> list[str]:
        @cache
        def is_lost(id: str) -> bool:
            # gc may move the pack between the look at its record and the look at its file.
            looks = (self._ledger.read(lambda records: get_pack(records, id)) for _ in range(2))
            return all(soundness.is_lost(self._opened.packs, id, pack) for pack in looks)

        found = []
        for ref in map(check_ref, refs):
            with suppress(NotFound):
                checkpoint, manifest = self._opened.look(ref)
                if any(map(is_lost, manifest.all_uses())):
                    found.append(self.checkpoint(as_ref(checkpoint)).ref)  # Unless it just went.
        return found

    def gc(self, *, expect: str | None = None) -> Collected:
        self._change(purge.empty_trash, expect, freeing=True)
        return self._housekeeping.gc()

    def ping(self) -> None:
        """Raise unless both the catalog and the files can be reached."""
        self.summary()
        if self._ledger.backend.stat(MARKER) is None:
            raise Unavailable(f"{self._ledger.backend.location} has lost its {MARKER}")

    def close(self) -> None:
        self._opened.close()

    def destroy(self) -> None:
        """Remove all its files and its rows in the catalog, for good, and close it."""
        self._housekeeping.close(sweep=False)
        destroy(self._ledger)

    @property
    def _ledger(self) -> Ledger:
        return self._opened.ledger

    @property
    def _housekeeping(self) -> Housekeeping:
        return self._opened.housekeeping

    def _read(self, function: Callable[[Records], T]) -> T:
        return self._ledger.read(function)

    def _with_manifest(
        self, ref: Ref, lease: str | None, read: Callable[[Stored, str], T]
    ) -> tuple[Checkpoint, T]:
        ref, found = check_ref(ref), None
        if lease is not None:
            # Loading goes on where nothing can be written. Without a lease, it is still verified.
            with suppress(*_UNWRITABLE):
                found = self._opened.hold(holds.check_hold(lease), ref)
        checkpoint, manifest = found or self._opened.look(ref)
        while True:
            try:
                return checkpoint, read(manifest, checkpoint.ref)
            except Damaged:
                if found and lease:
                    self.release(lease)
                    raise
                # Unless it was deleted a moment ago, and the ref now means another or none.
                damaged, (checkpoint, manifest) = manifest.id, self._opened.look(ref)
                if manifest.id == damaged:
                    raise

    def _change(
        self,
        function: Callable[..., Checkpoint | list[Checkpoint] | None],
        *arguments: object,
        freeing: bool = False,
    ) -> list[Checkpoint]:
        """Call `function(change, *arguments)` in a transaction, once for each idempotency key."""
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

        results = self._ledger.change(run, freeing=freeing)
        self._housekeeping.sweep_soon(changed=True)
        return results

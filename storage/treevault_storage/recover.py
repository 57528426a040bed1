"""Rebuilding a lost, damaged or stale catalog from the repository's files."""

import os
import uuid
from dataclasses import dataclass

from treevault_schemas.checkpoints import Retention
from treevault_schemas.chunks import hash_of
from treevault_schemas.errors import Damaged, RepositoryError
from treevault_schemas.scalars import Json
from treevault_storage import checkpoints
from treevault_storage.backends import Backend, open_backend
from treevault_storage.catalog import Catalog, Transaction
from treevault_storage.checkpoints import Entry
from treevault_storage.databases import Database
from treevault_storage.databases.sqlite import SQLite, is_corrupt
from treevault_storage.documents import decode_record, dumps, read_manifest, read_sealed
from treevault_storage.layout import BLOBS, DAMAGED, MANIFESTS, RUNS, TYPES, listing, manifest_key
from treevault_storage.opening import (
    another_repository,
    database_for,
    identity,
    migrate,
    read_marker,
    set_identity,
    write_marker,
)

_REBUILT = ("runs", "checkpoints", "tags", "types", "unmirrored", "blobs", "uses", "holds", "pins")
_NEW_BLOB = """INSERT INTO blobs (hash, size, stored, checked, claimed, unused)
    VALUES (:hash, :size, :size, :checked, 0, 1) ON CONFLICT DO NOTHING"""


@dataclass(frozen=True, slots=True)
class Recovered:
    runs: int
    checkpoints: int
    tags: int
    types: int
    damaged: int
    """The files that failed their hash, which are now in the folder `damaged`."""


def recover(location: str | os.PathLike[str], catalog: str | None = None) -> Recovered:
    """Make the catalog say what the files say. Removes no manifest and no blob.

    Stop whatever writes to the repository first: running uploads and leases are forgotten.
    """
    backend = open_backend(location)
    database = database_for(backend, catalog)
    id = read_marker(backend)
    if id is None and not listing(backend, MANIFESTS):
        raise RepositoryError(f"there is no repository at {backend.location}")
    if isinstance(database, SQLite) and not _is_sound(database):
        os.replace(database.name, f"{database.name}.damaged")
    blobs = listing(backend, BLOBS)  # It can take longer than a transaction may stand idle.
    opened = Catalog(database)
    try:
        return opened.write(lambda tx: _Rebuild(tx, backend).run(database, id, blobs))
    finally:
        opened.close()


def _is_sound(database: Database) -> bool:
    catalog = Catalog(database)
    try:
        return bool(catalog.read(lambda tx: tx.value("PRAGMA integrity_check")) == "ok")
    except RepositoryError as error:
        if is_corrupt(error.__cause__):
            return False
        raise
    finally:
        catalog.close()


class _Rebuild:
    """All in one transaction: a recovery that is cut short leaves no catalog that seems whole."""

    def __init__(self, tx: Transaction, backend: Backend) -> None:
        self._tx, self._backend = tx, backend
        self._damaged = 0

    def run(self, database: Database, id: str | None, blobs: list[str]) -> Recovered:
        tx, backend = self._tx, self._backend
        manifests = listing(backend, MANIFESTS)
        self._identify(database, id, manifests)
        # Even a stale catalog is right about what it saw deleted.
        tx.run("DELETE FROM loose WHERE upload IS NOT NULL")
        deleted = set(tx.column("SELECT id FROM loose"))
        for table in _REBUILT:
            tx.run(f"DELETE FROM {table}")

        runs = self._documents(RUNS)
        for run in runs:
            checkpoints.store_policy(tx, run["name"], Retention(**run["retention"]))
        for manifest in manifests:
            if manifest not in deleted:
                self._add(manifest)
        for run in runs:
            for tag, step in run["tags"].items():
                if checkpoints.at_step(tx, run["name"], step):
                    checkpoints.set_tags(tx, run["name"], step, [tag])
        for found in self._documents(TYPES):
            checkpoints.store_type(tx, found["name"], dumps(found["description"]))
        # Blobs that no manifest names become garbage, unless a damaged one may have named them.
        if not listing(backend, DAMAGED):
            rest = [{"hash": hash, "size": 0, "checked": None} for hash in blobs]
            tx.run_for_each(_NEW_BLOB, rest)
        counted = ("runs WHERE checkpoints > 0", "checkpoints", "tags", "types")
        runs, count, tags, types = (tx.value(f"SELECT count(*) FROM {what}") for what in counted)
        return Recovered(runs, count, tags, types, self._damaged)

    def _identify(self, database: Database, id: str | None, manifests: list[str]) -> None:
        tx = self._tx
        migrate(tx)
        known = identity(tx)
        if known is None:
            set_identity(tx, self._backend, known := id or uuid.uuid4().hex)
        elif id != known and (
            id or not tx.value("SELECT 1 FROM checkpoints WHERE id IN :ids LIMIT 1", ids=manifests)
        ):
            raise another_repository(self._backend, database)
        if id is None:
            write_marker(self._backend, known)

    def _add(self, id: str) -> None:
        tx = self._tx
        try:
            manifest = read_manifest(self._backend, id)
        except Damaged:
            return self._set_aside(manifest_key(id))
        record, content = dumps(manifest["checkpoint"]), manifest["content"]
        checkpoint, sequence = decode_record(record), manifest["checkpoint"]["sequence"]
        run, step = checkpoint.run, checkpoint.step
        # Of two manifests for one step, the later overwrote the earlier.
        sql = "SELECT id, sequence FROM checkpoints WHERE run = :run AND step = :step"
        for other, its_sequence in tx.rows(sql, run=run, step=step):
            if its_sequence > sequence:
                return checkpoints.add_loose(tx, id, run, step, sequence)
            checkpoints.remove(tx, other)
        # Never checked, so the next save that reuses one hashes it first.
        blobs = [{"hash": hash, "size": size, "checked": 0} for hash, size in content["blobs"]]
        tx.run_for_each(_NEW_BLOB, blobs)
        hashes = dumps(sorted(hash for hash, _ in content["blobs"]))
        entry = Entry(checkpoint, sequence, hash_of(dumps(content).encode()), record, hashes)
        checkpoints.add(tx, entry, checkpoints.policy_of(tx, run))

    def _documents(self, folder: str) -> list[Json]:
        found = []
        for name in listing(self._backend, folder):
            try:
                found.append(read_sealed(self._backend, f"{folder}/{name}.json"))
            except Damaged:
                self._set_aside(f"{folder}/{name}.json")
        return found

    def _set_aside(self, key: str) -> None:
        if (data := self._backend.get(key)) is not None:
            self._backend.put(f"{DAMAGED}/{key.partition('/')[2]}", data)
            self._backend.remove([key])
            self._damaged += 1

"""Rebuilding a lost, damaged or stale catalog from the repository's files."""

import os
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from io import BytesIO

from treevault_schemas.errors import Forbidden, RepositoryError
from treevault_storage.backends import Backend, open_backend
from treevault_storage.catalog import tables
from treevault_storage.catalog.databases import Database
from treevault_storage.catalog.databases.sqlite import InMemory, SQLite
from treevault_storage.catalog.transactions import Catalog, Transaction
from treevault_storage.catalog.unsound import UnsoundCatalog
from treevault_storage.layout import DAMAGED, FORMAT, LOG, MARKER, listing
from treevault_storage.log.files import Replayed, entry_key, replay, sealed, write_snapshot
from treevault_storage.log.ledger import logged_records
from treevault_storage.log.records import Head, Records
from treevault_storage.marker import (
    Marker,
    foreign_catalog,
    has_same_marker,
    is_served_by,
    new_head,
    read_marker,
    write_marker,
)
from treevault_storage.opening import (
    database_for,
    has_files,
    is_absent,
    is_embedded,
    open_ledger,
    records_in,
)
from treevault_storage.packs.files import Packs
from treevault_storage.runs.listing import every_run
from treevault_storage.threads import ask_each
from treevault_storage.upkeep import format1
from treevault_storage.upkeep.rebuild import rebuild


@dataclass(frozen=True, slots=True)
class Recovered:
    runs: int
    checkpoints: int
    tags: int
    types: int
    damaged: int
    """The files that were gone or failed their hash, which are now in the folder `damaged`."""


def recover(location: str | os.PathLike[str], catalog: str | None = None) -> Recovered:
    """Make the catalog say what the files say. Removes no pack.

    Stop whatever writes to the repository first: running uploads and leases are forgotten.
    """
    backend = open_backend(location)
    database = database_for(backend, catalog)
    marker, has_log = read_marker(backend), bool(listing(backend, LOG))
    if marker is None and not (has_log or format1.exists(backend)):
        raise RepositoryError(f"there is no repository at {backend.location}")
    if isinstance(database, SQLite) and not is_absent(database) and not _is_usable(database):
        _set_aside(database)
    known = len(listing(backend, DAMAGED))
    embedded = is_embedded(backend, database)
    root, folder = _service_around(backend)
    # A project shares its service's database, so an older copy that was put back has no empty one.
    put_back = root is not None and not embedded and _is_catalog_of(root, database)
    with closing(Catalog(database, marker.namespace if marker else folder)) as opened:
        if marker.format == 1 if marker else not has_log:
            format1.upgrade(backend, opened, marker, embedded, recovering=True)
            marker = read_marker(backend)
        state = _replay(backend, database)
        head = None
        with suppress(UnsoundCatalog):
            head = opened.read(lambda tx: (r := records_in(tx, database.name)) and r.head)
        if head and not embedded:
            _check_own(head, backend, database, marker, state, put_back)
        if head and head.number > state.number:
            with suppress(UnsoundCatalog):
                state = opened.read(lambda tx: _with_lost_end(tx, database.name, backend, state))
        if not (state.damaged or listing(backend, LOG)) and has_files(backend):
            state.damaged.append(entry_key(1))  # So that gc spares the packs.
        if marker is None:
            id = head.repository if head else uuid.uuid4().hex
            write_marker(backend, marker := Marker(FORMAT, id, folder))
        for key in state.damaged:
            backend.put(f"{DAMAGED}/{key.partition('/')[2]}", backend.get(key) or b"")
        backend.remove(state.spare)

        def fill(tx: Transaction) -> Recovered:
            tx.allow_pauses()
            tables.create_tables(tx)
            new, packs = new_head(backend, marker.id), Packs(backend)
            records = rebuild(tx, database.name, new, packs, state, count_anew=bool(state.damaged))
            return _count(records, damaged)

        damaged = len(listing(backend, DAMAGED)) - known
        # In one transaction: a recovery that is cut short leaves no catalog that seems whole.
        return opened.write(fill)


def _replay(backend: Backend, database: Database) -> Replayed:
    """Read the log. If it is damaged and the catalog is sound, the catalog mends it first."""
    state = replay(backend)
    if state.damaged or state.spare:
        with suppress(RepositoryError):
            ledger = open_ledger(backend, database, "", create=False)
            ledger.flush()
            ledger.snapshot()
            return replay(backend)
    return state


def _with_lost_end(tx: Transaction, name: str, backend: Backend, state: Replayed) -> Replayed:
    """Write the log anew from a catalog that is ahead of it, if the log has lost its last files.

    Those left packs that only the catalog knows. Where an older copy was put back instead, the
    later packs are gone too, and the log is right.
    """
    records = Records(tx, name)
    records.audit()
    files = {id: pack["file"] for id, pack in records.scan("pack/")}
    found = ask_each(lambda id: backend.stat(files[id]), files)
    has_orphans = any(stat and f"pack/{id}" not in state.records for id, stat in found.items())
    if not has_orphans and (found or state.number):  # A server's root may have only settings.
        return state
    if state.number and not all(found.values()):
        return replace(state, damaged=[*state.damaged, entry_key(state.number + 1)])
    number = records.head.number
    write_snapshot(backend, number, BytesIO(sealed(number, logged_records(records))))
    return replay(backend)


def _check_own(
    head: Head,
    backend: Backend,
    database: Database,
    marker: Marker | None,
    state: Replayed,
    put_back: bool,
) -> None:
    """Refuse the catalog of the repository that this one is a copy of, also under the same name."""
    is_older_copy = head.flushed > state.number and not (put_back or has_same_marker(head, backend))
    if (
        is_older_copy
        or not is_served_by(head, backend)
        or (marker and marker.id != head.repository)
    ):
        raise foreign_catalog(database.name, backend, head.location)


def _service_around(backend: Backend) -> tuple[Backend | None, str]:
    """If this is a project, give the root repository and the project's folder in it."""
    above, _, folder = backend.location.rpartition("/projects/")
    if above and "/" not in folder and (root := open_backend(above)).stat(MARKER):
        return root, folder
    return None, ""


def _is_catalog_of(root: Backend, database: Database) -> bool:
    with closing(Catalog(database)) as catalog, suppress(UnsoundCatalog):
        head = catalog.read(lambda tx: (r := records_in(tx, database.name)) and r.head)
        return bool(head and has_same_marker(head, root))
    return False


def _is_usable(database: SQLite) -> bool:
    """Tell whether SQLite itself can work with the file. What its rows say does not matter."""

    def probe(tx: Transaction) -> bool:
        if tx.connection.exec_driver_sql("PRAGMA integrity_check").scalar() != "ok":
            return False
        if tables.stored_version(tx) not in (None, format1.CATALOG_VERSION):
            with closing(Catalog(InMemory())) as fresh:
                fresh.write(tables.create_tables)
                if not _schema(tx) >= fresh.read(_schema):
                    return False
            tx.connection.execute(tables.version.update().values(version_num=tables.VERSION))
        return True

    with closing(Catalog(database)) as catalog:
        try:
            return catalog.write(probe)
        except (UnsoundCatalog, Forbidden):
            return False


def _schema(tx: Transaction) -> set[tuple[object, ...]]:
    sql = "SELECT type, name, tbl_name, sql FROM sqlite_master"
    return set(map(tuple, tx.connection.exec_driver_sql(sql)))


def _set_aside(database: SQLite) -> None:
    try:
        os.replace(database.name, f"{database.name}.damaged")
        with suppress(FileNotFoundError):
            os.unlink(f"{database.name}-journal")
    except OSError as error:
        raise Forbidden(
            f"the catalog {database.name} cannot be replaced: {error.strerror}"
        ) from None


def _count(records: Records, damaged: int) -> Recovered:
    runs = list(every_run(records))
    checkpoints, tags = sum(run.count for run in runs), sum(len(run.tags) for run in runs)
    return Recovered(len(runs), checkpoints, tags, len(records.keys("type/")), damaged)

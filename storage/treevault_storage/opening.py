"""Opening and creating a repository, and making sure that the catalog is its own and sound."""

import os
import uuid

from treevault_schemas.errors import Forbidden, InvalidInput, RepositoryError, StorageFull
from treevault_storage.backends import Backend
from treevault_storage.backends.local import Local
from treevault_storage.catalog import tables
from treevault_storage.catalog.databases import WAIT_SECONDS, Database, open_database
from treevault_storage.catalog.databases.sqlite import SQLite
from treevault_storage.catalog.transactions import Catalog, Transaction
from treevault_storage.catalog.unsound import UnsoundCatalog
from treevault_storage.layout import BLOBS, CATALOG, FORMAT, LOG, MARKER, PACKS, REPACKED, listing
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Head, Records
from treevault_storage.marker import (
    Marker,
    foreign_catalog,
    is_served_by,
    new_head,
    read_marker,
    write_marker,
)
from treevault_storage.old_formats import run_records
from treevault_storage.upkeep import format1


def database_for(backend: Backend, url: str | None) -> Database:
    if url:
        return open_database(url)
    if not isinstance(backend, Local):
        raise InvalidInput(
            f"{backend.location} needs a catalog beside it, such as postgresql://host/database"
        )
    return SQLite(f"{backend.location}/{CATALOG}", WAIT_SECONDS)


def is_embedded(backend: Backend, database: Database) -> bool:
    """Tell whether the catalog lies in the repository's directory, and so moves with it."""
    return database.name == f"{backend.location}/{CATALOG}"


def is_absent(database: Database) -> bool:
    """Tell whether connecting would make an empty file."""
    return isinstance(database, SQLite) and not os.path.exists(database.name)


def open_ledger(
    backend: Backend, database: Database, namespace: str, create: bool, *, brief: bool = False
) -> Ledger:
    marker = read_marker(backend) or _check_free(backend, create)
    catalog = Catalog(database, marker.namespace if marker else namespace, brief=brief)
    try:
        embedded = is_embedded(backend, database)
        if marker and (marker.format == 1 or _is_upgrading(catalog)):
            if is_absent(database):
                raise _lost(backend, database)
            try:
                format1.upgrade(backend, catalog, marker, embedded)
            except (Forbidden, StorageFull) as error:
                marker = read_marker(backend) or marker  # The upgrade may have got past it.
                ledger = format1.in_memory(backend, catalog, marker, embedded, str(error))
                catalog.close()
                return ledger
        head = _audited_head(catalog) if marker else None
        if marker is None or head is None:
            marker, head = _create(backend, catalog)
        if head.repository != marker.id or not (embedded or is_served_by(head, backend)):
            raise foreign_catalog(database.name, backend, head.location)
        ledger = Ledger(backend, catalog)
        ledger.check(thorough=True)
        if ledger.read(lambda r: any("deletions" in run for _, run in r.scan("run/", limit=1))):
            ledger.change(run_records.convert)
    except BaseException:
        catalog.close()
        raise
    return ledger


def records_in(tx: Transaction, name: str) -> Records | None:
    """Give the records of this transaction's namespace, or None if the database has none."""
    version = tables.stored_version(tx)
    if version not in (None, tables.VERSION):
        raise UnsoundCatalog.because(name, "is damaged, or was written by another release")
    return Records(tx, name) if version and Records.exist(tx) else None


def _audited_head(catalog: Catalog) -> Head | None:
    def audit(tx: Transaction) -> Head | None:
        if records := records_in(tx, catalog.database.name):
            records.audit()
        return records.head if records else None

    return None if is_absent(catalog.database) else catalog.read(audit)


def _is_upgrading(catalog: Catalog) -> bool:
    def is_marked(tx: Transaction) -> bool:
        records = records_in(tx, catalog.database.name)
        return bool(records and records.get_text(format1.UPGRADE))

    return not is_absent(catalog.database) and catalog.read(is_marked)


def has_files(backend: Backend) -> bool:
    return any(listing(backend, folder) for folder in (LOG, PACKS, REPACKED, BLOBS))


def _check_free(backend: Backend, create: bool) -> Marker | None:
    """Raise unless a repository may be made here. Returns the marker of one that just was."""
    if has_files(backend) or format1.exists(backend):
        if marker := read_marker(backend):
            return marker
        raise RepositoryError(
            f"{backend.location} holds files named like a repository's, but no {MARKER}; "
            "if it is one, run `treevault recover`, and otherwise choose another place"
        )
    if not create:
        raise RepositoryError(f"there is no repository at {backend.location}")
    if isinstance(backend, Local):
        backend.make_root()
    return None


def _create(backend: Backend, catalog: Catalog) -> tuple[Marker, Head]:
    """Make whichever is lacking of the marker and the catalog of a repository that is empty."""
    name = catalog.database.name

    def create(tx: Transaction) -> tuple[Marker, Head]:
        records, marker = records_in(tx, name), read_marker(backend)
        if records and marker:  # Another process was quicker.
            return marker, records.head
        if records:
            raise foreign_catalog(name, backend, records.head.location)
        if has_files(backend):
            raise _lost(backend, catalog.database)
        tables.create_tables(tx)
        if marker is None:
            write_marker(backend, marker := Marker(FORMAT, uuid.uuid4().hex, catalog.namespace))
        Records.clear(tx, head := new_head(backend, marker.id))
        return marker, head

    if has_files(backend) and is_absent(catalog.database):
        raise _lost(backend, catalog.database)
    return catalog.write(create)


def _lost(backend: Backend, database: Database) -> UnsoundCatalog:
    return UnsoundCatalog(
        f"the catalog of {backend.location} is not in {database.name}: name the catalog that it "
        "was created with or, if that is lost, rebuild it with `treevault recover`"
    )

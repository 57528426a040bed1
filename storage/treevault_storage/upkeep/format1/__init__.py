"""The upgrade from format 1, and all that treevault knows of that format.

It copies no array bytes: each blob becomes a pack where it lies. The steps, each safe to repeat:

1. A transaction retires the old tables, so that a process of the old release fails from then on,
   and keeps what only they knew under the record `upgrade`.
2. The manifests are written into packs, and all records into a snapshot.
3. The marker says format 2.
4. The old manifests and the files of runs and types are removed.
5. The transaction that held the lock since step 2 fills the catalog, and drops `upgrade`.
"""

import uuid
from collections.abc import Callable
from typing import TypeVar

from treevault_schemas.errors import Forbidden
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.catalog import tables
from treevault_storage.catalog.databases.sqlite import InMemory
from treevault_storage.catalog.transactions import Catalog, Transaction
from treevault_storage.catalog.unsound import UnsoundCatalog
from treevault_storage.layout import FORMAT, LOG, listing
from treevault_storage.log.files import Replayed, replay
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.marker import (
    Marker,
    foreign_catalog,
    is_served_by,
    new_head,
    read_marker,
    write_marker,
)
from treevault_storage.packs.files import Packs
from treevault_storage.upkeep.format1 import old_catalog, old_files
from treevault_storage.upkeep.format1.old_catalog import CATALOG_VERSION
from treevault_storage.upkeep.format1.old_files import exists
from treevault_storage.upkeep.format1.overlay import Overlay
from treevault_storage.upkeep.rebuild import rebuild

__all__ = ["CATALOG_VERSION", "UPGRADE", "exists", "in_memory", "upgrade"]

T = TypeVar("T")

UPGRADE = "upgrade"


def upgrade(
    backend: Backend,
    catalog: Catalog,
    marker: Marker | None,
    embedded: bool,
    *,
    recovering: bool = False,
) -> None:
    """Upgrade in place. Raises Forbidden, with nothing changed, where it may not write."""
    name = catalog.database.name

    def retire(tx: Transaction) -> None:
        if (current := read_marker(backend)) and current.format == FORMAT:
            return
        id, facts = _facts(tx, name, backend, marker, embedded, recovering)
        if tables.stored_version(tx) == CATALOG_VERSION:
            old_catalog.retire(tx)
        tables.create_tables(tx)
        Records.clear(tx, new_head(backend, id))
        records = Records(tx, name)
        records.put(UPGRADE, facts)
        records.write()

    def convert(tx: Transaction) -> None:
        records = Records(tx, name)
        if (facts := records.get(UPGRADE)) is None:
            return  # Another process has done it.
        tx.allow_pauses()
        id, current = records.head.repository, read_marker(backend)
        if not (embedded or is_served_by(records.head, backend)):
            raise foreign_catalog(name, backend, records.head.location)
        if current and current.format == FORMAT:
            state, fresh = replay(backend), False
        else:
            backend.remove(listing(backend, LOG))
            state, fresh = Replayed(old_files.convert(backend, facts)), True
        records = rebuild(tx, name, records.head, Packs(backend), state, count_anew=fresh)
        if fresh:
            write_marker(backend, Marker(FORMAT, id))
        old_files.remove(backend)
        records.head.marker = new_head(backend, id).marker
        records.write()

    # A catalog that can be written may lie beside files that cannot.
    backend.put(probe := f"{LOG}/upgrading", b"")
    backend.remove([probe])
    catalog.write(retire)
    catalog.write(convert)


class _ReadOnly(Ledger):
    refusal = ""

    def change(self, function: Callable[[Records], T], *, freeing: bool = False) -> T:
        raise Forbidden(self.refusal)


def in_memory(
    backend: Backend, catalog: Catalog, marker: Marker, embedded: bool, cause: str
) -> Ledger:
    """Upgrade the repository in memory, for reading only. `cause` is why it cannot be written."""
    name, overlay, memory = catalog.database.name, Overlay(backend), Catalog(InMemory())

    def fill(tx: Transaction) -> None:
        fresh = marker.format != FORMAT
        state = Replayed(old_files.convert(overlay, facts)) if fresh else replay(overlay)
        tables.create_tables(tx)
        rebuild(tx, name, new_head(backend, id), Packs(overlay), state, count_anew=fresh)

    id, facts = catalog.read(lambda tx: _facts(tx, name, backend, marker, embedded, False))
    memory.write(fill)
    ledger = _ReadOnly(overlay, memory)
    ledger.refusal = overlay.refusal = (
        f"{backend.location} is read-only, since it could not be upgraded from format 1 when it "
        f"was opened ({cause})"
    )
    return ledger


def _facts(
    tx: Transaction,
    name: str,
    backend: Backend,
    marker: Marker | None,
    embedded: bool,
    recovering: bool,
) -> tuple[str, Json]:
    """Give the repository's id, and what only its catalog knows."""
    version = tables.stored_version(tx)
    if version == CATALOG_VERSION:
        id, location = old_catalog.identity(tx)
        facts = old_catalog.facts(tx)
    elif version and Records.exist(tx) and (facts := (records := Records(tx, name)).get(UPGRADE)):
        id, location = records.head.repository, records.head.location
    elif version and Records.exist(tx) and not embedded:
        raise foreign_catalog(name, backend, Records(tx, name).head.location)
    elif recovering:
        return marker.id if marker else uuid.uuid4().hex, old_catalog.NO_FACTS
    else:
        raise UnsoundCatalog.because(name, f"does not hold the catalog of {backend.location}")
    if not embedded and (location != backend.location or (marker and marker.id != id)):
        raise foreign_catalog(name, backend, location)
    return marker.id if marker else id, facts

"""A repository's size and settings, from its catalog alone.

Opening a repository audits all its records, which is too slow for a list of a thousand projects.
"""

from contextlib import closing
from typing import NamedTuple

from treevault_schemas.errors import RepositoryError
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import open_backend
from treevault_storage.caller import Caller
from treevault_storage.catalog.databases import open_database
from treevault_storage.catalog.transactions import Catalog, Transaction
from treevault_storage.marker import read_marker
from treevault_storage.opening import database_for, is_absent, records_in
from treevault_storage.runs.change import Change
from treevault_storage.settings import Settings


class Glance(NamedTuple):
    stored_bytes: int
    settings: dict[str, Json]


def glance(location: str, catalog: str | None, namespace: str, prefix: str) -> Glance:
    """Read the stored bytes, and the settings that start with `prefix`. The log is not read."""
    if catalog:
        database = open_database(catalog)
    else:
        backend = open_backend(location)
        database, marker = database_for(backend, None), read_marker(backend)
        # A vault that was moved here keeps the namespace that it was created with.
        namespace = marker.namespace if marker else namespace

    def read(tx: Transaction) -> Glance | None:
        records = records_in(tx, database.name)
        if records is None:
            return None
        return Glance(records.head.stored, Settings(Change(records, Caller())).list(prefix))

    if not is_absent(database):
        with closing(Catalog(database, namespace)) as opened:
            if found := opened.read(read):
                return found
    raise RepositoryError(f"the catalog of {location} is not in {database.name}")

"""Opening and creating a repository: its format version, and which catalog is its own."""

import json
import os
import uuid

from sqlalchemy import inspect

from treevault_schemas.errors import InvalidInput, RepositoryError
from treevault_storage import migrations
from treevault_storage.backends import Backend
from treevault_storage.backends.local import Local
from treevault_storage.catalog import Catalog, Transaction
from treevault_storage.databases import WAIT_SECONDS, Database, open_database
from treevault_storage.databases.sqlite import SQLite
from treevault_storage.documents import dumps
from treevault_storage.layout import BLOBS, CATALOG, FORMAT, MANIFESTS, MARKER, RUNS, TYPES, listing
from treevault_storage.tables import metadata


def database_for(backend: Backend, url: str | None) -> Database:
    if url:
        return open_database(url)
    if not isinstance(backend, Local):
        raise InvalidInput(
            f"{backend.location} needs a catalog beside it, such as postgresql://host/database"
        )
    return SQLite(f"{backend.location}/{CATALOG}", WAIT_SECONDS)


def open_catalog(backend: Backend, database: Database, create: bool) -> Catalog:
    catalog = Catalog(database)
    try:
        id = read_marker(backend) or _create(backend, catalog, create)
        known = None if _is_absent(database) else catalog.read(identity)
        if known is None:
            raise RepositoryError(
                f"the catalog of {backend.location} is not in {database.name}: name the catalog "
                "that it was created with or, if that is lost, rebuild it with `treevault recover`"
            )
        if known != id:
            raise another_repository(backend, database)
        if catalog.read(_revision) != migrations.HEAD:
            catalog.write(migrate)
    except BaseException:
        catalog.close()
        raise
    return catalog


def read_marker(backend: Backend) -> str | None:
    """The repository's id, or None if there is no repository."""
    data = backend.get(MARKER)
    if data is None:
        return None
    try:
        marker = json.loads(data)
    except ValueError:
        marker = None
    match marker:
        case {"format": int(version)} if version > FORMAT:
            raise RepositoryError(
                f"{backend.location} has format {version}, and this treevault reads format "
                f"{FORMAT}; upgrade treevault"
            )
        case {"format": 1, "id": str(id)} if id:
            return id
    raise RepositoryError(
        f"{backend.location}/{MARKER} is damaged or not treevault's; if this is a repository, "
        "move that file away and run `treevault recover`"
    )


def write_marker(backend: Backend, id: str) -> None:
    backend.put(MARKER, json.dumps({"format": FORMAT, "id": id}).encode() + b"\n")


def identity(tx: Transaction) -> str | None:
    """The id of the catalog's repository, or None if the database holds no catalog."""
    return tx.value("SELECT id FROM repository") if _revision(tx) else None


def migrate(tx: Transaction) -> None:
    revision = _revision(tx)
    if revision is None:
        taken = set(inspect(tx.connection).get_table_names())
        # A PostgreSQL database may serve others too. A file of this name is someone's own.
        if taken & set(metadata.tables) or (taken and tx.connection.dialect.name == "sqlite"):
            raise RepositoryError(
                f"the catalog's database holds another program's tables: {', '.join(sorted(taken))}"
            )
    if revision != migrations.HEAD:
        migrations.upgrade(tx.connection, revision)


def set_identity(tx: Transaction, backend: Backend, id: str) -> None:
    sql = "INSERT INTO repository (id, location) VALUES (:id, :location)"
    tx.run(sql, id=id, location=dumps(backend.location))


def another_repository(backend: Backend, database: Database) -> RepositoryError:
    return RepositoryError(
        f"the catalog {database.name} belongs to another repository than {backend.location}"
    )


def _create(backend: Backend, catalog: Catalog, allowed: bool) -> str:
    """The catalog comes first and the marker last, so any process can finish what another began."""
    if any(listing(backend, folder) for folder in (MANIFESTS, RUNS, TYPES, BLOBS)):
        if id := read_marker(backend):  # Another process was quicker.
            return id
        raise RepositoryError(
            f"{backend.location} holds files named like a repository's, but no {MARKER}; "
            "if it is one, run `treevault recover`, and otherwise choose another place"
        )
    if not allowed:
        raise RepositoryError(f"there is no repository at {backend.location}")

    def begin(tx: Transaction) -> str:
        migrate(tx)
        for id, location in tx.rows("SELECT id, location FROM repository"):
            used = tx.value("SELECT EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM blobs)")
            if (used or location != dumps(backend.location)) and read_marker(backend) != id:
                raise another_repository(backend, catalog.database)
            return str(id)
        set_identity(tx, backend, id := uuid.uuid4().hex)
        return id

    if isinstance(backend, Local):
        backend.create()
    id = catalog.write(begin)
    write_marker(backend, id)
    return id


def _revision(tx: Transaction) -> str | None:
    if not inspect(tx.connection).has_table(migrations.VERSION_TABLE):
        return None
    revision: str = tx.value(f"SELECT version_num FROM {migrations.VERSION_TABLE}")
    if revision > migrations.HEAD:
        raise RepositoryError("a newer treevault has written this catalog; upgrade treevault")
    return revision


def _is_absent(database: Database) -> bool:
    """Connecting would make an empty file."""
    return isinstance(database, SQLite) and not os.path.exists(database.name)

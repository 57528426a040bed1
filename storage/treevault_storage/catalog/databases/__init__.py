"""What differs between the databases that can hold a catalog."""

from typing import Protocol

from sqlalchemy import Engine, make_url
from sqlalchemy.exc import ArgumentError

from treevault_schemas.errors import InvalidInput, RepositoryError, TreevaultError
from treevault_storage.catalog.databases.sqlite import SQLite

WAIT_SECONDS = 60
"""How long a transaction waits for other processes before the catalog counts as unavailable."""


class Database(Protocol):
    name: str
    """Messages show this name, so it has no password."""
    engine: Engine
    """In autocommit mode: transactions are begun by the statements below."""
    one_connection: bool
    begin_read: str
    """This SQL starts a transaction that sees one state of the catalog."""

    def begin_write(self, namespace: str) -> str:
        """Give the SQL to start a transaction beside which no process writes to that namespace."""

    def translate(self, error: BaseException) -> TreevaultError | None:
        """Turn a driver's error into treevault's. Returns None for any other error."""

    def size(self) -> int:
        """Give the bytes that it takes of this machine's disk."""


def open_database(url: str) -> Database:
    """Describe the database at this URL, without connecting to it."""
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    kind = parsed and parsed.get_backend_name()
    if parsed and kind == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return SQLite(str(parsed.database), WAIT_SECONDS)
    # An unescaped @ in a password would move the rest of it into the host, and so into messages.
    if parsed and kind in ("postgresql", "postgres") and "@" not in (parsed.host or ""):
        try:
            from treevault_storage.catalog.databases.postgresql import PostgreSQL
        except ModuleNotFoundError as error:
            raise RepositoryError(
                f"PostgreSQL needs {error.name}: install treevault's `postgres` extra"
            ) from None
        return PostgreSQL(parsed, WAIT_SECONDS)
    raise InvalidInput(
        "a catalog is postgresql://user:password@host/database, with any @ in the password "
        "written as %40, or sqlite:///path"
    )

"""A catalog in one SQLite file."""

import os
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

from sqlalchemy import StaticPool, create_engine

from treevault_schemas.errors import (
    Forbidden,
    RepositoryError,
    StorageFull,
    TreevaultError,
    Unavailable,
)
from treevault_schemas.limits import MiB

_PRAGMAS = (
    # A rollback journal, since WAL is unsafe on network file systems. Keeping its file between
    # transactions spares two directory updates each.
    "journal_mode = PERSIST",
    f"journal_size_limit = {MiB}",
    "synchronous = EXTRA",
    "fullfsync = ON",
    "temp_store = MEMORY",
    "cache_size = -16384",
)


class SQLite:
    # Threads take turns on one connection. With one each, they would sleep in the busy handler.
    one_connection = True
    begin_read = "BEGIN"
    begin_write = "BEGIN IMMEDIATE"
    each = "json_each({})"

    def __init__(self, path: str, wait: float) -> None:
        self.path = Path(path).absolute()
        self.name = str(self.path)
        self._wait = wait
        self.engine = create_engine(
            "sqlite://",
            creator=self._connect,
            poolclass=StaticPool,
            isolation_level="AUTOCOMMIT",
            paramstyle="named",
        )

    def translate(self, error: BaseException) -> TreevaultError | None:
        if not isinstance(error, sqlite3.Error):
            return None
        code = getattr(error, "sqlite_errorcode", 0)
        kind, cause = code & 0xFF, f"the catalog {self.name}: {error}"
        if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return Unavailable(f"{cause}; another process has held it for {self._wait} s")
        if is_corrupt(error) or code == sqlite3.SQLITE_READONLY_DBMOVED:
            return RepositoryError(
                f"the catalog {self.name} is damaged or was removed ({error}); "
                "rebuild it with `treevault recover`"
            )
        if kind == sqlite3.SQLITE_READONLY:
            return Forbidden(cause)
        if kind == sqlite3.SQLITE_FULL or self._disk_is_full():
            return StorageFull(f"{cause}; delete checkpoints or make room")
        return Forbidden(cause) if kind == sqlite3.SQLITE_CANTOPEN else RepositoryError(cause)

    def size(self) -> int:
        with suppress(OSError):
            return os.stat(self.name).st_size
        return 0

    def _disk_is_full(self) -> bool:
        """SQLite reports ENOSPC from an open or an fsync as an I/O error."""
        with suppress(OSError):
            return shutil.disk_usage(self.path.parent).free == 0
        return False

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.name, self._wait, check_same_thread=False)
        try:
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection


def is_corrupt(error: BaseException | None) -> bool:
    kind = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return kind in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

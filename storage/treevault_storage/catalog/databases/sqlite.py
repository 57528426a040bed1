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
from treevault_storage.catalog.unsound import UnsoundCatalog

_PRAGMAS = (
    # A rollback journal, since WAL is unsafe on network file systems. Keeping its file between
    # transactions spares two directory updates each.
    "journal_mode = PERSIST",
    f"journal_size_limit = {MiB}",
    "synchronous = EXTRA",
    "fullfsync = ON",
    # Damage must not be able to bring back a row that was removed.
    "secure_delete = ON",
    "cell_size_check = ON",
    "temp_store = MEMORY",
    "cache_size = -16384",
)


_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_SCHEMA,
)


class SQLite:
    # Threads take turns on one connection. With one each, they would sleep in the busy handler.
    one_connection = True
    begin_read = "BEGIN"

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

    def begin_write(self, namespace: str) -> str:
        return "BEGIN IMMEDIATE"

    def translate(self, error: BaseException) -> TreevaultError | None:
        if not isinstance(error, sqlite3.Error | UnicodeDecodeError):
            return None
        code = getattr(error, "sqlite_errorcode", 0)
        kind, cause = code & 0xFF, f"the catalog {self.name}: {error}"
        if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return Unavailable(f"{cause}; another process has held it for {self._wait} s")
        # Our statements are fixed, so one that makes no sense has met a damaged schema.
        if kind in _DAMAGE or code in (0, sqlite3.SQLITE_READONLY_DBMOVED):
            return UnsoundCatalog.because(self.name, f"is damaged or was removed ({error})")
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
        # SQLite would make the file 0644 whatever the umask, and then a group could not share it.
        # An existing one is never opened here: closing it would drop this process's locks on it.
        with suppress(OSError):
            os.close(os.open(self.name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        connection = sqlite3.connect(self.name, self._wait, check_same_thread=False)
        try:
            for pragma in _PRAGMAS:
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection


class InMemory(SQLite):
    """A catalog that lasts as long as it is open."""

    def __init__(self) -> None:
        super().__init__("in memory", 0)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(":memory:", check_same_thread=False)

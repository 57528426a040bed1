"""A catalog in a PostgreSQL database, which any number of machines can share."""

import re
import zlib
from functools import cache

import psycopg
from sqlalchemy import URL, Engine, create_engine
from sqlalchemy.exc import TimeoutError as PoolTimeout

from treevault_schemas.errors import (
    Forbidden,
    RepositoryError,
    StorageFull,
    TreevaultError,
    Unavailable,
)
from treevault_storage.catalog.unsound import UnsoundCatalog

_LOCK = int.from_bytes(b"treevaul")
_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}
_PASSING = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,  # A primary that is being failed over.
    PoolTimeout,
)
_DAMAGE = (
    psycopg.IntegrityError,
    psycopg.errors.DataCorrupted,
    psycopg.errors.IndexCorrupted,
    psycopg.errors.UndefinedTable,
)


class PostgreSQL:
    one_connection = False
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: URL, wait: int) -> None:
        self.name = URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database
        ).render_as_string()
        self._wait = wait
        self.engine = _engine(url, wait)

    def begin_write(self, namespace: str) -> str:
        return (
            # At a stricter level, the snapshot would be older than the lock.
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            # One commit can outgrow the statistics, and a scan in a loop would then take hours.
            "SET LOCAL enable_seqscan = off; SET LOCAL jit = off;"
            f"SET LOCAL lock_timeout = '{self._wait}s';"
            # A replica that hangs must not keep the lock.
            f"SET LOCAL idle_in_transaction_session_timeout = '{5 * self._wait}s';"
            "SELECT set_config('synchronous_commit', 'on', true)"
            " WHERE current_setting('synchronous_commit') = 'off';"
            f"SELECT pg_advisory_xact_lock({_LOCK + zlib.crc32(namespace.encode())})"
        )

    def translate(self, error: BaseException) -> TreevaultError | None:
        if not isinstance(error, psycopg.Error | PoolTimeout):
            return None
        cause = f"the catalog {self.name}: {' '.join(str(error).split())}"
        # libpq gives no SQLSTATE for a connection that was refused.
        if "authentication failed" in cause or "no password supplied" in cause:
            return Forbidden(cause)
        if re.search(r'(database|role) ".*" does not exist', cause):
            return RepositoryError(cause)
        if isinstance(error, psycopg.errors.DiskFull):
            return StorageFull(cause)
        if isinstance(error, psycopg.errors.InsufficientPrivilege):
            return Forbidden(cause)
        if isinstance(error, _PASSING):
            return Unavailable(cause)
        if isinstance(error, _DAMAGE):
            return UnsoundCatalog.because(self.name, f"is damaged ({' '.join(str(error).split())})")
        return RepositoryError(cause)

    def size(self) -> int:
        return 0


@cache
def _engine(url: URL, wait: int) -> Engine:
    """Give one pool for each database, however many repositories of this process use it."""
    # Without a stated encoding, a SQL_ASCII database answers with bytes in place of text.
    query = {**_TIMEOUTS, "client_encoding": "utf8", **url.query}
    return create_engine(
        url.set(drivername="postgresql+psycopg", query=query),
        isolation_level="AUTOCOMMIT",
        pool_pre_ping=True,
        pool_timeout=wait,
        # A plan prepared while a table was small would go on scanning it.
        connect_args={"prepare_threshold": None},
    )

"""A catalog in a PostgreSQL database, which any number of machines can share."""

import re

import psycopg
from sqlalchemy import URL, create_engine
from sqlalchemy.exc import TimeoutError as PoolTimeout

from treevault_schemas.errors import (
    Forbidden,
    RepositoryError,
    StorageFull,
    TreevaultError,
    Unavailable,
)

_LOCK = int.from_bytes(b"treevaul")
_TIMEOUTS = {"connect_timeout": "10", "keepalives_idle": "30", "tcp_user_timeout": "60000"}


class PostgreSQL:
    one_connection = False
    begin_read = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    each = "json_array_elements_text(CAST({} AS json))"

    def __init__(self, url: URL, wait: int) -> None:
        self.name = URL.create(
            "postgresql", url.username, None, url.host, url.port, url.database
        ).render_as_string()
        self.begin_write = (
            # At a stricter level, the snapshot would be older than the lock.
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            # One commit can outgrow the statistics, and a scan in a loop would then take hours.
            "SET LOCAL enable_seqscan = off; SET LOCAL jit = off;"
            f"SET LOCAL lock_timeout = '{wait}s';"
            # A replica that hangs must not keep the lock.
            f"SET LOCAL idle_in_transaction_session_timeout = '{5 * wait}s';"
            "SELECT set_config('synchronous_commit', 'on', true)"
            " WHERE current_setting('synchronous_commit') = 'off';"
            f"SELECT pg_advisory_xact_lock({_LOCK})"
        )
        self.engine = create_engine(
            url.set(drivername="postgresql+psycopg", query={**_TIMEOUTS, **url.query}),
            isolation_level="AUTOCOMMIT",
            pool_pre_ping=True,
            pool_timeout=wait,
            # A plan prepared while a table was small would go on scanning it.
            connect_args={"prepare_threshold": None},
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
        if isinstance(
            error, psycopg.errors.InsufficientPrivilege | psycopg.errors.ReadOnlySqlTransaction
        ):
            return Forbidden(cause)
        if isinstance(
            error,
            psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout | PoolTimeout,
        ):
            return Unavailable(cause)
        return RepositoryError(cause)

    def size(self) -> int:
        return 0

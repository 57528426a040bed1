"""Transactions on the catalog. Writers run one at a time, across all processes."""

import os
import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import ClauseElement, Connection
from sqlalchemy.exc import DBAPIError

from treevault_schemas.errors import RepositoryError, TreevaultError, Unavailable
from treevault_storage.catalog.databases import WAIT_SECONDS, Database

T = TypeVar("T")
Row = tuple[Any, ...]

_NO_ROOM = re.compile("too many (clients|connections)|remaining connection slots")
_COMPILED: dict[tuple[str, ClauseElement], tuple[str, dict[str, Any]]] = {}


class Transaction:
    """Runs statements on the rows of one namespace, which each gets as the parameter `_space`.

    A statement is compiled once and then goes straight to the driver: a small save has thirty.
    """

    def __init__(self, connection: Connection, namespace: str) -> None:
        self.connection, self.namespace = connection, namespace
        self._cursor = connection.connection.cursor()

    def rows(self, statement: ClauseElement, /, **values: object) -> list[Row]:
        sql, constants = self._compiled(statement)
        self._cursor.execute(sql, {**constants, **values, "_space": self.namespace})
        return self._cursor.fetchall()  # type: ignore[return-value]

    def run(self, statement: ClauseElement, rows: Sequence[Mapping[str, object]] = ({},)) -> None:
        """Run the statement once for each set of parameters."""
        if rows:
            sql, constants = self._compiled(statement)
            self._cursor.executemany(
                sql, [{**constants, **values, "_space": self.namespace} for values in rows]
            )

    def command(self, sql: str) -> None:
        self._cursor.execute(sql)

    def allow_pauses(self) -> None:
        """Lift the limit on standing idle, for work that reads a whole repository's files."""
        if self.connection.dialect.name == "postgresql":
            self.command("SET LOCAL idle_in_transaction_session_timeout = 0")

    def _compiled(self, statement: ClauseElement) -> tuple[str, dict[str, Any]]:
        key = self.connection.dialect.name, statement
        if key not in _COMPILED:
            compiled = statement.compile(self.connection)
            _COMPILED[key] = str(compiled), dict(compiled.params or {})
        return _COMPILED[key]


@dataclass(slots=True, eq=False)
class _Write:
    function: Callable[[Transaction], Any]
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Catalog:
    def __init__(self, database: Database, namespace: str = "", *, brief: bool = False) -> None:
        """A `brief` catalog keeps no connection to a database server between its transactions."""
        self.database, self.namespace, self._brief = database, namespace, brief
        self._connection: Connection | None = None
        self._closed = False
        self._start()
        with _forking:
            _catalogs.add(self)

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._waiting: list[_Write] = []

    def read(self, function: Callable[[Transaction], T]) -> T:
        """Give what `function` finds in one state of the catalog."""
        with (
            self._turn() if self.database.one_connection else nullcontext(),
            self._transaction(self.database.begin_read) as transaction,
        ):
            return function(transaction)

    def write(self, function: Callable[[Transaction], T]) -> T:
        """Do all that `function` does, durably, or none of it.

        Threads that wait meanwhile share the next transaction, and so its syncs: whichever gets
        the turn runs the functions of all.
        """
        write = _Write(function)
        with self._turn(write) as group:
            if group:
                self._write_all(group)
        if write.error is not None:
            raise write.error
        return write.result  # type: ignore[no-any-return]

    def close(self) -> None:
        with self._turn():
            self._closed = True
            # The namespaces of one PostgreSQL database share its connections.
            if self.database.one_connection or not self.namespace:
                self._disconnect(close=True)

    def _connect(self) -> AbstractContextManager[Connection]:
        if not self.database.one_connection:
            return self._connect_to_server()
        self._connection = self._connection or self.database.engine.connect()
        return nullcontext(self._connection)

    def _connect_to_server(self) -> Connection:
        """Wait while the server has no room, as when all the ranks of a job come at once."""
        deadline, pause = time.monotonic() + WAIT_SECONDS, 0.05
        while True:
            try:
                return self.database.engine.connect()
            except DBAPIError as error:
                if not _NO_ROOM.search(str(error)) or time.monotonic() > deadline:
                    raise
            time.sleep(random.SystemRandom().uniform(0, pause := min(2 * pause, 3)))

    def _disconnect(self, close: bool) -> None:
        if self._connection:
            connection, self._connection = self._connection, None
            with suppress(DBAPIError):  # Rolling back can fail in a damaged database.
                connection.close()
        self.database.engine.dispose(close)

    def _write_all(self, group: list[_Write]) -> None:
        committing = False
        try:
            with self._transaction(self.database.begin_write(self.namespace)) as transaction:
                if len(group) == 1:
                    group[0].result = group[0].function(transaction)
                else:
                    for write in group:
                        self._write_one(transaction, write)
                committing = True
        except TreevaultError as error:
            for write in group:
                write.error, write.done = type(error)(str(error)), True
            raise
        except BaseException:
            # Ctrl-C. Before the commit nothing has happened, so the other threads start again.
            for write in group:
                write.done = committing
                write.error = Unavailable("a commit was interrupted") if committing else None
            raise
        for write in group:
            write.done = True

    def _write_one(self, transaction: Transaction, write: _Write) -> None:
        transaction.command("SAVEPOINT one")
        try:
            write.result = write.function(transaction)
        except Exception as error:
            if self.database.translate(error):
                raise
            write.error = error
            transaction.command("ROLLBACK TO one")
        transaction.command("RELEASE one")

    @contextmanager
    def _turn(self, write: _Write | None = None) -> Iterator[list[_Write]]:
        """Wait to be the one thread at work, or for another to do `write`. Gives what to write."""
        me = threading.get_ident()
        if self._holder == me:
            raise Unavailable(
                "the vault was used by a signal handler that interrupted a call to it; "
                "set a flag in the handler and save from the training loop"
            )
        group: list[_Write] = []
        try:
            with self._changed:
                self._waiting += [write] if write else []
                self._changed.wait_for(lambda: self._holder is None or (write and write.done))
                if not (write and write.done):
                    self._holder = me
                    if write:
                        group, self._waiting = list(dict.fromkeys([*self._waiting, write])), []
            yield group
        finally:
            with self._changed:
                if write in self._waiting:
                    self._waiting.remove(write)
                if self._holder == me:
                    self._holder = None
                    self._changed.notify_all()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[Transaction]:
        if self._closed:
            raise RepositoryError("the vault is closed")
        try:
            with self._connect() as connection:
                try:
                    transaction = Transaction(connection, self.namespace)
                    transaction.command(begin)
                    yield transaction
                    transaction.command("COMMIT")
                    if self._brief and not self.database.one_connection:
                        connection.invalidate()
                except BaseException as error:
                    # Closed while a traceback holds its cursor, SQLite would keep its locks.
                    kept = isinstance(error, TreevaultError) and not self._brief
                    if self.database.one_connection or kept:
                        connection.connection.rollback()
                    else:
                        connection.invalidate()
                    raise
        except Exception as error:
            cause = getattr(error, "orig", None) or error
            if translated := self.database.translate(cause):
                raise translated from cause
            raise


# SQLite keeps its file locks in process memory too. A child forked in the middle of a transaction
# would inherit a lock that nobody ever releases, so a fork waits for running transactions.
_catalogs: weakref.WeakSet[Catalog] = weakref.WeakSet()
_forking = threading.RLock()
_paused: list[Any] = []


def _before_fork() -> None:
    _forking.acquire()
    for catalog in list(_catalogs):
        if catalog.database.one_connection:
            turn = catalog._turn()
            turn.__enter__()
            _paused.append(turn)


def _after_fork_in_parent() -> None:
    while _paused:
        _paused.pop().__exit__(None, None, None)
    _forking.release()


def _after_fork_in_child() -> None:
    for catalog in list(_catalogs):
        catalog._start()
        # Closing a socket's connection would end the parent's session too.
        catalog._disconnect(close=catalog.database.one_connection)
    _after_fork_in_parent()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)

"""Transactions on the catalog. Writers run one at a time, across all processes."""

import json
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Connection, text

from treevault_schemas.errors import RepositoryError, TreevaultError, Unavailable
from treevault_storage.databases import Database

T = TypeVar("T")
Row = tuple[Any, ...]

SECOND = 1_000_000
_STATEMENTS: dict[type, dict[str, str]] = {}
"""Each statement as each kind of database takes it."""


def now() -> int:
    """The catalog's clock, in microseconds."""
    return time.time_ns() // 1000


class Transaction:
    """Runs SQL that both databases understand, with `:name` parameters.

    A list of strings goes as one parameter, however long: `IN :hashes` or `FROM :hashes`.
    Statements are compiled once and then go straight to the driver, since a small save has twenty.
    """

    def __init__(self, connection: Connection, compiled: Callable[[str], str]) -> None:
        self.connection, self._compiled = connection, compiled
        self._cursor = connection.connection.cursor()

    def run(self, sql: str, /, **values: object) -> int:
        """Returns the number of rows changed."""
        for name, value in values.items():
            if type(value) is list:
                values[name] = json.dumps(value)
        self._cursor.execute(self._compiled(sql), values or ())
        return self._cursor.rowcount

    def run_for_each(self, sql: str, rows: Sequence[Mapping[str, object]]) -> None:
        if rows:
            self._cursor.executemany(self._compiled(sql), rows)

    def rows(self, sql: str, /, **values: object) -> list[Row]:
        self.run(sql, **values)
        return self._cursor.fetchall()  # type: ignore[return-value]

    def column(self, sql: str, /, **values: object) -> list[Any]:
        return [row[0] for row in self.rows(sql, **values)]

    def value(self, sql: str, /, **values: object) -> Any:
        """The first column of the first row, or None."""
        return next(iter(self.column(sql, **values)), None)


@dataclass(slots=True, eq=False)
class _Write:
    function: Callable[[Transaction], Any]
    done: bool = False
    result: Any = None
    error: BaseException | None = None


class Catalog:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._statements = _STATEMENTS.setdefault(type(database), {})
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
        """What `function` finds in one state of the catalog."""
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
            self._disconnect(close=True)

    def _connect(self) -> AbstractContextManager[Connection]:
        if not self.database.one_connection:
            return self.database.engine.connect()
        self._connection = self._connection or self.database.engine.connect()
        return nullcontext(self._connection)

    def _disconnect(self, close: bool) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
        self.database.engine.dispose(close)

    def _write_all(self, group: list[_Write]) -> None:
        committing = False
        try:
            with self._transaction(self.database.begin_write) as transaction:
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
        transaction.run("SAVEPOINT one")
        try:
            write.result = write.function(transaction)
        except Exception as error:
            if self.database.translate(error):
                raise
            write.error = error
            transaction.run("ROLLBACK TO one")
        transaction.run("RELEASE one")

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
                    transaction = Transaction(connection, self._compiled)
                    transaction.run(begin)
                    yield transaction
                    transaction.run("COMMIT")
                except BaseException as error:
                    # Closed while a traceback holds its cursor, SQLite would keep its locks.
                    if self.database.one_connection or isinstance(error, TreevaultError):
                        connection.connection.rollback()
                    else:
                        connection.invalidate()
                    raise
        except Exception as error:
            cause = getattr(error, "orig", None) or error
            if translated := self.database.translate(cause):
                raise translated from cause
            raise

    def _compiled(self, sql: str) -> str:
        if sql not in self._statements:
            spelled = re.sub(r"\bIN (:\w+)", r"IN (SELECT value FROM \1)", sql)
            spelled = re.sub(r"\bFROM (:\w+)", "FROM " + self.database.each.format(r"\1"), spelled)
            self._statements[sql] = str(text(spelled).compile(self.database.engine))
        return self._statements[sql]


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

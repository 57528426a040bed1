"""The SQLite catalog of format 1: the little that only it knew, and shutting its users out."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from treevault_schemas.errors import RepositoryError
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend

CATALOG = "catalog.sqlite"
_TABLES = (
    *("repository", "runs", "checkpoints", "loose", "tags", "types", "unmirrored"),
    *("blobs", "uses", "holds", "pins", "receipts"),
)
_MESSAGE = "this repository has a newer format now; upgrade treevault"


def facts(backend: Backend) -> Json:
    """Return the manifests that are no checkpoints, and the runs and types whose files lag behind.

    The checkpoints' records are there for those whose manifests turn out to be damaged. Without a
    readable catalog there are no facts, and the files say all that was acknowledged.
    """
    with suppress(sqlite3.DatabaseError), _connected(backend, "ro") as catalog:
        catalog.execute("BEGIN")
        names = _table_names(catalog)
        if "treevault_records" in names:  # An upgrade to format 2 was cut short.
            sql = "SELECT value FROM treevault_records WHERE key = ?"
            for (value,) in catalog.execute(sql, [b"upgrade"]):
                return json.loads(value)
        return _facts(catalog, "retired_" if "retired_runs" in names else "")
    return {"deleted": [], "checkpoints": {}, "runs": {}, "types": {}}


def retire(backend: Backend) -> None:
    """Put in each table's place a view that fails, with a message, whoever uses it."""
    if backend.remote or not backend.stat(CATALOG):
        return
    try:
        with _connected(backend, "rw") as catalog:
            catalog.execute("BEGIN IMMEDIATE")
            tables = _table_names(catalog).intersection(_TABLES)
            for name in tables:
                catalog.execute(f"ALTER TABLE {name} RENAME TO retired_{name}")
            for name in tables:
                catalog.execute(f'CREATE VIEW {name} AS SELECT * FROM "{_MESSAGE}"')
            catalog.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise RepositoryError(f"{backend.location} cannot be upgraded now: {error}") from None


@contextmanager
def _connected(backend: Backend, mode: str) -> Iterator[sqlite3.Connection]:
    url = f"{Path(backend.location, CATALOG).absolute().as_uri()}?mode={mode}"
    with closing(sqlite3.connect(url, timeout=60, isolation_level=None, uri=True)) as catalog:
        yield catalog


def _table_names(catalog: sqlite3.Connection) -> set[str]:
    return {
        name for (name,) in catalog.execute("SELECT name FROM sqlite_master WHERE type='table'")
    }


def _facts(catalog: sqlite3.Connection, prefix: str) -> Json:
    def rows(table: str, columns: str) -> list[Json]:
        return catalog.execute(f"SELECT {columns} FROM {prefix}{table}").fetchall()

    lagging, tags = set(rows("unmirrored", "folder, name")), rows("tags", "run, name, step")
    taken, loose = set(rows("checkpoints", "run, step")), rows("loose", "id, upload, run, step")
    return {
        # An unfinished save must not replace the checkpoint that was acknowledged at its step.
        "deleted": [id for id, upload, run, step in loose if not upload or (run, step) in taken],
        "checkpoints": dict(rows("checkpoints", "id, record")),
        "runs": {
            name: {
                "tags": {tag: step for run, tag, step in tags if run == name},
                "retention": json.loads(policy or "{}"),
            }
            for name, policy in rows("runs", "name, retention")
            if ("runs", name) in lagging
        },
        "types": {
            name: json.loads(description)
            for name, description in rows("types", "name, description")
            if ("types", name) in lagging
        },
    }

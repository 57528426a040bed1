"""The catalog of format 1: the little that only it knew, and shutting its users out."""

import json

from sqlalchemy import column, select, table

from treevault_schemas.tree.scalars import Json
from treevault_storage.catalog.transactions import Transaction

CATALOG_VERSION = "0001"
NO_FACTS: Json = {"deleted": [], "checkpoints": {}, "runs": {}, "types": {}}
_TABLES = (
    *("repository", "runs", "checkpoints", "loose", "tags", "types", "unmirrored"),
    *("blobs", "uses", "holds", "pins", "receipts"),
)
_MESSAGE = "this repository now has format 2; upgrade treevault"


def identity(tx: Transaction) -> tuple[str, str]:
    """Give the id of the repository, and where it was created."""
    id, location = (_rows(tx, "repository", "id", "location") or [("", '""')])[0]
    return id, json.loads(location)


def facts(tx: Transaction) -> Json:
    """Give the manifests that are no checkpoints, and the runs and types whose files lag behind.

    The checkpoints' records are there for those whose manifests turn out to be damaged.
    """
    lagging = set(_rows(tx, "unmirrored", "folder", "name"))
    tags = _rows(tx, "tags", "run", "name", "step")
    taken = set(_rows(tx, "checkpoints", "run", "step"))
    loose = _rows(tx, "loose", "id", "upload", "run", "step")
    return {
        # An unfinished save must not replace the checkpoint that was acknowledged at its step.
        "deleted": [id for id, upload, run, step in loose if not upload or (run, step) in taken],
        "checkpoints": dict(_rows(tx, "checkpoints", "id", "record")),
        "runs": {
            name: {
                "tags": {tag: step for run, tag, step in tags if run == name},
                "retention": json.loads(policy or "{}"),
            }
            for name, policy in _rows(tx, "runs", "name", "retention")
            if ("runs", name) in lagging
        },
        "types": {
            name: json.loads(description)
            for name, description in _rows(tx, "types", "name", "description")
            if ("types", name) in lagging
        },
    }


def retire(tx: Transaction) -> None:
    """Put in each table's place a view that fails, with a message, whoever uses it."""
    if tx.connection.dialect.name == "sqlite":
        for name in _TABLES:
            tx.command(f"DROP TABLE {name}")
        for name in _TABLES:
            tx.command(f'CREATE VIEW {name} AS SELECT * FROM "{_MESSAGE}"')
        return
    tx.command(
        "CREATE FUNCTION treevault_retired() RETURNS boolean LANGUAGE plpgsql IMMUTABLE"
        f" AS $$ BEGIN RAISE EXCEPTION '{_MESSAGE}'; END $$"
    )
    for name in _TABLES:
        tx.command(
            f"TRUNCATE {name}; ALTER TABLE {name} RENAME TO treevault_retired_{name};"
            f"CREATE VIEW {name} AS SELECT * FROM treevault_retired_{name}"
            " WHERE treevault_retired() WITH CHECK OPTION"
        )


def _rows(tx: Transaction, name: str, *columns: str) -> list[Json]:
    found = table(name, *map(column, columns))
    return [tuple(row) for row in tx.connection.execute(select(found))]

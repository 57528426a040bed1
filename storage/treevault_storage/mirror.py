"""Tags, retention and types as files, from which a lost catalog gets them back.

A change marks its run or type in the transaction that makes it. The file is written afterwards,
so it never holds what the catalog refused, and a crash in between leaves the mark for gc.
"""

from dataclasses import asdict

from treevault_storage.backends import Backend
from treevault_storage.catalog import Catalog, Transaction
from treevault_storage.checkpoints import policy_of
from treevault_storage.documents import dumps, seal
from treevault_storage.layout import RUNS, named_key


def mirror(backend: Backend, catalog: Catalog) -> None:
    """Bring the marked files up to date."""

    def write(tx: Transaction) -> None:
        # Inside the transaction, or a slow writer could put an older state over a newer one.
        for folder, name in tx.rows("SELECT folder, name FROM unmirrored"):
            backend.put(named_key(folder, name), document(tx, folder, name))
        tx.run("DELETE FROM unmirrored")

    catalog.write(write)


def document(tx: Transaction, folder: str, name: str) -> bytes:
    if folder == RUNS:
        tags = tx.rows("SELECT name, step FROM tags WHERE run = :run ORDER BY name", run=name)
        policy = asdict(policy_of(tx, name))
        return seal(name=dumps(name), tags=dumps(dict(tags)), retention=dumps(policy))
    description = tx.value("SELECT description FROM types WHERE name = :name", name=name)
    return seal(name=dumps(name), description=description)

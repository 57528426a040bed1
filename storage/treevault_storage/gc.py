"""Removing the files that the catalog records as deleted or abandoned, and no others."""

import time

from treevault_schemas.checkpoints import Collected
from treevault_schemas.errors import RepositoryError
from treevault_storage import holds
from treevault_storage.backends import Backend
from treevault_storage.catalog import Catalog, Row, Transaction, now
from treevault_storage.layout import MANIFESTS, blob_key, listing, manifest_key
from treevault_storage.space import with_reserve

_BATCH = 128
_FREE = """NOT EXISTS (SELECT 1 FROM pins WHERE blob = hash)
    AND NOT EXISTS (SELECT 1 FROM uses WHERE blob = hash)"""
_ABANDONED = "NOT EXISTS (SELECT 1 FROM holds WHERE holds.id = upload)"


def work_to_do(tx: Transaction) -> Row:
    """Whether there is garbage, a file to mirror, and a receipt to remove."""
    return tx.rows(
        f"""SELECT EXISTS (SELECT 1 FROM holds WHERE expires < :now)
        OR EXISTS (SELECT 1 FROM loose WHERE {_ABANDONED})
        OR EXISTS (SELECT 1 FROM blobs WHERE unused = 1 AND {_FREE}),
        EXISTS (SELECT 1 FROM unmirrored), EXISTS (SELECT 1 FROM receipts WHERE expires < :now)""",
        now=now(),
    )[0]


def remove_old_receipts(tx: Transaction) -> None:
    tx.run("DELETE FROM receipts WHERE expires < :now", now=now())


def loose_at(tx: Transaction, run: str, step: int) -> list[str]:
    return tx.column(
        """SELECT id FROM loose WHERE run = :run AND upload IS NULL AND step = :step
        ORDER BY sequence""",
        run=run,
        step=step,
    )


def collect(backend: Backend, catalog: Catalog) -> Collected:
    if problem := staleness(backend, catalog):
        raise RepositoryError(problem)
    manifests, candidates = with_reserve(backend, catalog, _find)
    # Manifests go before their blobs, so that a recovery never finds a checkpoint in part.
    remove_manifests(backend, catalog, manifests)
    sizes: list[int] = []
    for at in range(0, len(candidates), _BATCH):
        started = time.monotonic()
        sizes += _remove_blobs(backend, catalog, candidates[at : at + _BATCH])
        if at + _BATCH < len(candidates):
            time.sleep((time.monotonic() - started) / 4)  # Other processes get the lock.
    backend.tidy()
    return Collected(len(sizes), sum(sizes))


def staleness(backend: Backend, catalog: Catalog) -> str | None:
    """Why the catalog cannot be trusted to know every checkpoint, if it cannot."""
    stored = listing(backend, MANIFESTS)
    unknown = catalog.read(
        lambda tx: tx.column(
            """SELECT value FROM :ids WHERE NOT EXISTS (SELECT 1 FROM checkpoints WHERE id = value)
            AND NOT EXISTS (SELECT 1 FROM loose WHERE id = value)""",
            ids=stored,
        )
    )
    for id in unknown:
        # A row outlives its file, so this one is unknown unless both went after the listing.
        if backend.size(manifest_key(id)) is not None:
            return (
                f"the catalog is stale: it does not know {manifest_key(id)}, so nothing is "
                "collected; rebuild it with `treevault recover`"
            )
    return None


def remove_manifests(backend: Backend, catalog: Catalog, ids: list[str]) -> None:
    """Of loose manifests that no commit can finish any more."""
    if ids:
        backend.remove([manifest_key(id) for id in ids])
        with_reserve(
            backend, catalog, lambda tx: tx.run("DELETE FROM loose WHERE id IN :ids", ids=ids)
        )


def _find(tx: Transaction) -> tuple[list[str], list[str]]:
    holds.end_expired(tx)
    tx.run(f"UPDATE loose SET upload = NULL WHERE upload > '' AND {_ABANDONED}")
    return (
        # Oldest first: an overwritten manifest must not outlive the one that replaced it.
        tx.column("SELECT id FROM loose WHERE upload IS NULL ORDER BY sequence"),
        tx.column(f"SELECT hash FROM blobs WHERE unused = 1 AND {_FREE}"),
    )


def _remove_blobs(backend: Backend, catalog: Catalog, hashes: list[str]) -> list[int]:
    """Returns the sizes of the files removed."""

    def mark(tx: Transaction) -> None:
        tx.run(
            f"UPDATE blobs SET checked = NULL, going = :now WHERE hash IN :hashes AND {_FREE}",
            hashes=hashes,
            now=now(),
        )

    def unlink(tx: Transaction) -> None:
        # Under the lock, which a writer needs to claim a blob back. A gc that dies leaves the
        # marks, so the blobs count as absent, and one that stalls cannot remove a new copy.
        going = "FROM blobs WHERE hash IN :hashes AND going IS NOT NULL"
        rows = tx.rows(f"SELECT hash, stored {going}", hashes=hashes)
        sizes.update({hash: size or backend.size(blob_key(hash)) or 0 for hash, size in rows})
        backend.remove([blob_key(hash) for hash, _ in rows])
        tx.run(f"DELETE {going}", hashes=hashes)

    sizes: dict[str, int] = {}
    with_reserve(backend, catalog, mark)
    with_reserve(backend, catalog, unlink)
    return [size for size in sizes.values() if size]

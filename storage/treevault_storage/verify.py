"""Checking every checkpoint against its files, beside whatever else the repository is doing."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from treevault_schemas.arrays import Array
from treevault_schemas.checkpoints import Checkpoint, Damage, Verified
from treevault_schemas.chunks import Blob, Extent
from treevault_schemas.content import Content
from treevault_schemas.errors import Damaged, TreevaultError
from treevault_schemas.paths import leaves_with_paths
from treevault_storage import checkpoints, claims
from treevault_storage.backends import Backend
from treevault_storage.blobs import Blobs
from treevault_storage.catalog import Catalog, Transaction
from treevault_storage.documents import decode_record, read_content, read_sealed
from treevault_storage.gc import staleness
from treevault_storage.layout import DAMAGED, RUNS, TYPES, blob_key, listing, named_key
from treevault_storage.mirror import mirror

_THREADS = 8
_PAGE = 500


def verify(backend: Backend, catalog: Catalog, full: bool) -> Verified:
    count, damage = 0, []
    with ThreadPoolExecutor(_THREADS, "treevault-verify") as pool:
        check = _BlobCheck(backend, catalog, pool, full)
        for checkpoint in _every_checkpoint(catalog):
            try:
                content = read_content(backend, checkpoint)
                paths = check.damaged_paths(content)
                cause = "stored bytes are gone or fail their hash" if paths else ""
            except Damaged as error:
                paths, cause = (), str(error)
            if cause and not catalog.read(partial(checkpoints.exists, id=checkpoint.id)):
                continue  # It was deleted meanwhile.
            count += 1
            damage += [Damage(checkpoint.ref, paths, cause)] if cause else []
        check.record()
    stale = staleness(backend, catalog)
    problems = [stale] if stale else _mend_mirrors(backend, catalog)
    if set_aside := listing(backend, DAMAGED):
        problems.append(
            f"a recovery could not read {len(set_aside)} of the repository's files and moved them "
            f"to {DAMAGED}/; remove that folder once you have given them up"
        )
    return Verified(count, len(check.seen), tuple(damage), tuple(problems))


class _BlobCheck:
    """Reads each sound blob once, however many checkpoints share it."""

    def __init__(
        self, backend: Backend, catalog: Catalog, pool: ThreadPoolExecutor, full: bool
    ) -> None:
        self._backend, self._catalog, self._pool, self._full = backend, catalog, pool, full
        self._blobs = Blobs(backend, catalog)
        self._results: list[tuple[str, int, int | None]] = []
        self.seen: dict[Blob, bool] = {}

    def damaged_paths(self, content: Content) -> tuple[str, ...]:
        # A bad one is looked at again: gc may have taken it from a checkpoint that is gone.
        blobs = [blob for blob in content.blobs if not self.seen.get(blob)]
        sql = "SELECT hash, stored, checked FROM blobs WHERE hash IN :hashes"
        rows = self._catalog.read(lambda tx: tx.rows(sql, hashes=[blob.hash for blob in blobs]))
        known = {hash: (stored, checked) for hash, stored, checked in rows}

        def is_sound(blob: Blob) -> bool:
            stored, checked = known.get(blob.hash, (0, None))
            if not self._full and checked and self._backend.size(blob_key(blob.hash)) == stored:
                return True
            size = self._blobs.sound_size(blob)
            if checked is not None:
                self._results.append((blob.hash, checked, size))
            return size is not None

        self.seen.update(zip(blobs, self._pool.map(is_sound, blobs), strict=True))
        if len(self._results) >= _PAGE:
            self.record()
        if all(self.seen[blob] for blob in blobs):
            return ()
        arrays = [item for item in leaves_with_paths(content.tree) if type(item[1]) is Array]
        paths = [path for path, leaf in arrays if not all(map(self._reads, leaf.extents()))]
        # Damage may miss every leaf of a shared blob. It is damage to the file all the same.
        return tuple(
            paths
            or [path for path, leaf in arrays if not all(self.seen[e.blob] for e in leaf.extents())]
        )

    def record(self) -> None:
        results, self._results = self._results, []
        with suppress(TreevaultError):  # A repository that cannot be written can still be checked.
            self._catalog.write(lambda tx: claims.record_checked(tx, results))

    def _reads(self, extent: Extent) -> bool:
        return self.seen[extent.blob] or (
            extent.size < extent.blob.size
            and self._blobs.read_one(extent, memoryview(bytearray(extent.size)))
        )


def _every_checkpoint(catalog: Catalog) -> Iterator[Checkpoint]:
    def page(tx: Transaction) -> list[str]:
        return tx.column(
            """SELECT record FROM checkpoints WHERE (run, step) > (:run, :step)
            ORDER BY run, step LIMIT :limit""",
            run=run,
            step=step,
            limit=_PAGE,
        )

    run, step = "", 0
    while found := list(map(decode_record, catalog.read(page))):
        yield from found
        run, step = found[-1].run, found[-1].step


def _mend_mirrors(backend: Backend, catalog: Catalog) -> list[str]:
    """Write again the files of runs and types that are damaged. Returns why not, if it cannot."""

    def mirrored(tx: Transaction) -> list[tuple[str, str]]:
        runs = "SELECT name FROM runs WHERE retention IS NOT NULL UNION SELECT run FROM tags"
        return [(RUNS, name) for name in tx.column(runs)] + [
            (TYPES, name) for name in tx.column("SELECT name FROM types")
        ]

    problems = []
    for folder, name in catalog.read(mirrored):
        try:
            read_sealed(backend, named_key(folder, name))
        except Damaged as damage:
            try:
                catalog.write(partial(checkpoints.mark_unmirrored, folder=folder, name=name))
                mirror(backend, catalog)
            except TreevaultError as error:
                problems.append(f"{damage}, and could not be written again: {error}")
    return problems

"""What the views and uploads of one open repository share."""

import threading
from collections.abc import Callable

from treevault_schemas.errors import RepositoryError
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_storage.backends import Backend
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records
from treevault_storage.packs import holds
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import Hold
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.uses import Stored, get_manifest
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import RunState
from treevault_storage.upkeep.housekeeping import Housekeeping


class Opened:
    """The catalog is opened by the first use of `ledger` or `housekeeping`."""

    def __init__(self, backend: Backend, open_ledger: Callable[[], Ledger]) -> None:
        self.packs = Packs(backend)
        self.manifests = Manifests(self.packs)
        self._open_ledger, self._opening = open_ledger, threading.Lock()
        self._catalog: tuple[Ledger, Housekeeping] | None = None
        self._closed = False

    @property
    def ledger(self) -> Ledger:
        return (self._catalog or self.open_catalog())[0]

    @property
    def housekeeping(self) -> Housekeeping:
        return (self._catalog or self.open_catalog())[1]

    def open_catalog(self) -> tuple[Ledger, Housekeeping]:
        with self._opening:
            if self._closed:
                raise RepositoryError("the vault is closed")
            if self._catalog is None:
                ledger = self._open_ledger()
                self.packs.backend = ledger.backend  # That of a read-only format 1 is an overlay.
                self._catalog = ledger, Housekeeping(ledger, self.packs)
            return self._catalog

    def close(self) -> None:
        self._closed = True
        if self._catalog:
            self.housekeeping.close()
            self.ledger.catalog.close()

    def look(self, ref: Ref) -> tuple[Checkpoint, Stored]:
        """Give the checkpoint that the ref means, and its manifest's record."""
        return self.ledger.read(lambda records: _look(records, ref))

    def hold(self, id: str, ref: Ref) -> tuple[Checkpoint, Stored]:
        """Look the ref up, and keep its manifest from gc until the hold ends."""

        def hold(records: Records) -> tuple[Checkpoint, Stored]:
            checkpoint, manifest = _look(records, ref)
            held = holds.get(records, id) or Hold()
            held.manifests = sorted({*held.manifests, manifest.id})
            holds.keep(records, id, held)
            return checkpoint, manifest

        return self.ledger.change(hold)


def _look(records: Records, ref: Ref) -> tuple[Checkpoint, Stored]:
    run = RunState.load(records, ref.run)
    entry = resolve(run, ref.at)
    return run.checkpoint(entry), get_manifest(records, entry["manifest"])

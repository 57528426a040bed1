"""What the views and uploads of one open repository share."""

from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.refs import Ref
from treevault_storage.catalog.records import Records
from treevault_storage.log.ledger import Ledger
from treevault_storage.packs import holds
from treevault_storage.packs.files import Packs
from treevault_storage.packs.holds import Hold
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.uses import Stored, get_manifest
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import RunState
from treevault_storage.upkeep.housekeeping import Housekeeping


class Opened:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.packs = Packs(ledger.backend)
        self.manifests = Manifests(self.packs)
        self.housekeeping = Housekeeping(ledger, self.packs)

    def look(self, ref: Ref) -> tuple[Checkpoint, Stored]:
        """The checkpoint that the ref means, and its manifest's record."""
        return self.ledger.read(lambda records: _look(records, ref))

    def hold(self, id: str, ref: Ref) -> tuple[Checkpoint, Stored]:
        """The same, with the manifest kept from gc until the hold ends."""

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

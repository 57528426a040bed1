"""What the views and uploads of one open repository share."""

from collections.abc import Callable
from typing import TypeVar

from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_storage.backends import Backend
from treevault_storage.log.commit import Log
from treevault_storage.log.records import Records
from treevault_storage.maintenance.housekeeping import Housekeeping
from treevault_storage.opening import Opener
from treevault_storage.packs import holds
from treevault_storage.packs.integrity import Trust
from treevault_storage.packs.manifests import Manifests
from treevault_storage.packs.reader import Packs
from treevault_storage.packs.usage import Stored, get_manifest, is_in_use
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import RunState

T = TypeVar("T")


class Opened:
    def __init__(self, backend: Backend, timeout: float) -> None:
        self.backend, self.packs = backend, Packs(backend)
        self.manifests, self.trust = Manifests(self.packs), Trust(self.packs)
        self.log = Log(backend, Opener(self.packs), timeout)
        self.housekeeping = Housekeeping(self.log, self.packs)

    def close(self) -> None:
        self.housekeeping.close()
        self.log.closed = True

    def look(self, ref: Ref) -> tuple[Checkpoint, Stored]:
        """Return the checkpoint that the ref means, and its manifest's record."""
        return self.log.read(lambda records: look(records, ref))

    def hold(self, id: str, ref: Ref) -> tuple[Checkpoint, Stored]:
        """Look the ref up, and keep its manifest from gc until the hold ends."""

        def keep(manifest: str) -> str:
            self.backend.touch(key := holds.key_of(id, "manifest", manifest))
            return key

        if not self.log.state.marker.log and not self.log.refresh().marker.log:
            return self.look(ref)  # Reading an old format changes nothing.
        checkpoint, manifest = self.keeping(lambda records: look(records, ref), keep)
        assert manifest, "a ref that was found has a manifest"
        return checkpoint, manifest

    def keeping(
        self, find: Callable[[Records], tuple[T, Stored | None]], keep: Callable[[str], str]
    ) -> tuple[T, Stored | None]:
        """Find a manifest and write its hold with `keep`, again if gc may have missed the hold."""
        while True:
            found, manifest = self.log.read(find)
            key = keep(manifest.id if manifest else "")
            if manifest is None or self.log.read(lambda r: is_in_use(r, manifest.id)):  # noqa: B023
                return found, manifest
            self.backend.remove([key])


def look(records: Records, ref: Ref) -> tuple[Checkpoint, Stored]:
    run = RunState.load(records, ref.run)
    entry = resolve(run, ref.at)
    return run.checkpoint(entry), get_manifest(records, entry["manifest"])
